"""Mutation fuzzer: each parser must accept a mutated file or raise InputError, within memory and time limits.

For a longer search than the test's: python tests/fuzzing.py RUN EMPTY_DIRECTORY ROUND_COUNT SEED
"""

import json
import random
import re
import resource
import shutil
import signal
import sys
import traceback
import warnings
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "examples"))

import numpy as np
import yaml

import arms
import deftly
import recordings
from deftly.arranging.scene import Scene
from deftly.data.mixture import select_episodes
from deftly.data.selectors import parse_selector
from deftly.data.symmetry import apply_symmetry
from deftly.grasping.camera_files import read_calibration
from deftly.grasping.file_io import read_pcd
from deftly.inference.source import open_policy
from deftly.planning import load_problem, load_robot
from deftly.runs.directory import RunDirectory
from deftly_runtime import protocol

MEMORY_LIMIT_BYTES = 2**30
TIMEOUT_SECONDS = 5
JSON_VALUES = [None, True, 0, -1, 10**9, 10**30, 1e308, "", "x", "nan", "../..", [], [[]], [0] * 9, {}, {"x": 1}]
NUMBERS = [b"-1", b"0", b"nan", b"inf", b"1e999", b"999999999", b"9" * 400, b"", b"1,5"]
TOKENS = [b"\0", b"\xff", b'"', b"\n", b",", b"[" * 5000, b"&a ", b"*a ", b"<", b":", b"\xc3\xa9", b" " * 5000]
YAML_ALIAS_BOMB = "".join(
    f"k{n}: &k{n} {{{', '.join(f'{key}: *k{n - 1}' for key in 'abcdefghi')}}}\n" for n in range(1, 12)
)
REGRESSION_INPUTS = {
    "scene.yaml": [b"k0: &k0 {}\n" + YAML_ALIAS_BOMB.encode(), b"loop: &a {again: *a}", b"{[1]: 2}"],
    "info.json": [b"[" * 100_000],
    "0.csv": [b"action_0\n" + b"1" * 200_000],
}


def mutate_json(node, rng):
    """Return `node` with one nested value replaced or removed."""
    if not (node and isinstance(node, dict | list)) or rng.random() < 0.08:
        return rng.choice(JSON_VALUES)
    key = rng.choice(list(node) if isinstance(node, dict) else range(len(node)))
    if rng.random() < 0.1:
        del node[key]
    else:
        node[key] = mutate_json(node[key], rng)
    return node


def mutate_bytes(content, is_json, rng):
    if is_json and rng.random() < 0.6:
        return json.dumps(mutate_json(json.loads(content), rng)).encode()
    for _ in range(rng.choice([1, 1, 2, 4])):
        offset = rng.randrange(len(content) + 1)
        words = list(re.finditer(rb"[A-Za-z_]+", content))
        numbers = list(re.finditer(rb"-?\d[\d.]*", content))
        edits = [(offset, offset, rng.choice(TOKENS)), (offset, offset + rng.choice([1, 8, 10**6]), b"")]
        edits += [(*rng.choice(numbers).span(), rng.choice(NUMBERS))] * 3 if numbers else []
        edits += [(*rng.choice(words).span(), rng.choice(words)[0])] * 2 if words else []
        start, stop, replacement = rng.choice(edits)
        content = content[:start] + replacement + content[stop:]
    return content


def read_dataset(path):
    for episode in deftly.open_dataset(path):
        for key in episode:
            episode[key]


def iterate_targets(run, directory):
    """Yield each valid file, with a function that parses it."""

    def write_file(name, content):
        (path := directory / name).parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        return path

    csv = write_file(
        "csv/0.csv", b"time,state_0,state_1,action_x (mm),task\n0,1.5,2,3,push\n0.1,4,5,6,push\n0.2,7,8,9,push\n"
    )
    yield csv, lambda: read_dataset(csv.parent)
    lerobot_v2 = recordings.write_lerobot(directory / "v2", "v2.1")
    for name in ("info.json", "episodes.jsonl"):
        yield lerobot_v2 / "meta" / name, lambda: read_dataset(lerobot_v2)
    lerobot_v3 = deftly.convert([{"state": np.zeros((3, 2)), "action": np.ones((3, 2))}] * 4, directory / "v3", rate=10)
    yield directory / "v3/meta/deftly.json", lambda: read_dataset(directory / "v3")
    yield (ranges := write_file("ranges", b"0:2,3")), lambda: select_episodes(lerobot_v3, ranges.read_text("latin1"))
    yield (
        (selector := write_file("selector", b"tip=state[0:3,-1]")),
        lambda: parse_selector(selector.read_text("latin1"), {"state": (9,)}),
    )
    symmetry = write_file("symmetry", b"state[0,1] = 512 - state[1,0]; state[2] = pi/2 - state[2]")
    yield symmetry, lambda: apply_symmetry(symmetry.read_text("latin1"), {"state": np.zeros((2, 3))})

    header = b"FIELDS x y z rgb\nSIZE 4 4 4 4\nTYPE F F F U\nCOUNT 1 1 1 1\nPOINTS 2\nDATA "
    yield (text := write_file("text.pcd", header + b"ascii\n1 2 3 4\n5 6 7 8\n")), lambda: read_pcd(text)
    yield (raw := write_file("raw.pcd", header + b"binary\n" + bytes(32))), lambda: read_pcd(raw)
    intrinsics = write_file("intrinsics.json", {"fx": 600, "fy": 600, "cx": 320, "cy": 240})
    yield intrinsics, lambda: read_calibration(intrinsics)
    cup = {"name": "cup", "size": [0.1, 0.1], "position": [0, 0], "yaw": 0}
    yield (table := write_file("table.json", {"table": {"size": [1, 1]}, "objects": [cup]})), lambda: Scene.read(table)

    urdf = arms.write_hobby_urdf(directory)
    urdf.write_text(re.sub(r"<(box|cylinder)[^>]*>", '<sphere radius="0.02"/>', urdf.read_text()))  # loads faster
    chain = b'<group name="arm"><chain tip_link="palm"/></group><disable_collisions link1="upper" link2="fore"/>'
    srdf = write_file("hobby.srdf", b'<robot name="hobby">' + chain + b"</robot>")
    limits = write_file("limits.yaml", {"joint_limits": {"pan": {"max_velocity": 1, "max_position": 2}}})
    for path in (urdf, srdf, limits):
        yield path, lambda: load_robot(urdf, limits=limits)
    pose = {"position": {"x": 1, "y": 0, "z": 0}, "orientation": [0, 0, 0, 1]}
    wall = {"id": "wall", "primitives": [{"type": 1, "dimensions": [1, 1, 1]}], "primitive_poses": [pose]}
    matrix = {"entry_names": ["wall", "palm"], "entry_values": [[False, True], [True, False]]}
    scene = write_file("scene.yaml", {"world": {"collision_objects": [wall]}, "allowed_collision_matrix": matrix})
    start = {"joint_state": {"name": ["pan"], "position": [0]}, "multi_dof_joint_state": {"transforms": [pose]}}
    goal = {"joint_constraints": [{"joint_name": "pan", "position": 1}]}
    request = write_file(
        "request.yaml", {"start_state": start, "goal_constraints": [goal], "max_velocity_scaling_factor": 1}
    )
    block_style_scene = write_file("block_style_scene.yml", yaml.safe_dump(json.loads(scene.read_text())).encode())
    yield block_style_scene, lambda: load_problem(block_style_scene, request)
    for path in (scene, request):
        yield path, lambda: load_problem(scene, request)

    run_copy = RunDirectory(shutil.copytree(run, directory / "run"))
    yield run_copy.manifest, lambda: open_policy(run_copy.path).policy.get_spec()
    yield run_copy.dataset_statistics, lambda: open_policy(run_copy.path).load_statistics()
    log = write_file("trials.jsonl", b'{"version": 1, "success": true, "policy": "a"}\n' * 2)
    yield log, deftly.Trials(log).summary
    message = write_file("message", protocol.pack_message({"state": np.zeros((2, 4), np.float32), "prompt": "go 1"}))
    yield message, lambda: protocol.unpack_message(message.read_bytes())


class ParserTimeout(BaseException):
    """Derives from BaseException, so that no parser catches it."""


def raise_timeout(*_):
    raise ParserTimeout


def main(run, directory, round_count, seed):
    warnings.simplefilter("ignore")
    rng = random.Random(seed)
    faults = {}
    targets = list(iterate_targets(run, Path(directory)))
    for _, parse in targets:
        parse()
    used_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + MEMORY_LIMIT_BYTES,) * 2)
    signal.signal(signal.SIGPROF, raise_timeout)
    for path, parse in targets:
        original = path.read_bytes()
        mutations = [mutate_bytes(original, path.suffix in (".json", ".yaml"), rng) for _ in range(int(round_count))]
        for content in [*REGRESSION_INPUTS.get(path.name, ()), *mutations]:
            path.write_bytes(content)
            signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
            try:
                parse()
            except (deftly.InputError, OSError):
                pass
            except (Exception, ParserTimeout) as error:
                stack = traceback.extract_tb(error.__traceback__)
                frame = [frame for frame in stack if "/src/deftly" in frame.filename][-1]
                location = f"{path.name}: {type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"
                faults.setdefault(location, f"{error!s:.100}, from {content!r:.300}")
            signal.setitimer(signal.ITIMER_PROF, 0)
        path.write_bytes(original)
    for location, details in faults.items():
        print(location, details)
    print(f"{len(targets)} files, {len(faults)} faults")


if __name__ == "__main__":
    main(*sys.argv[1:])
