import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from shapely import affinity, box

import deftly
from deftly.arranging import training
from deftly.arranging.arranger import ArrangementSampler, load_model
from deftly.arranging.moves import plan_moves
from deftly.arranging.parser import parse_instruction
from deftly.arranging.rectangles import compute_separations
from deftly.arranging.scene import Scene
from deftly.cli.commands import parse_command
from deftly.cli.main import run
from deftly.hub import SENTENCE_MODEL, PretrainedModel

OBJECT_SIZES = {
    "plate": (0.2, 0.2),
    "fork": (0.17, 0.025),
    "knife": (0.02, 0.2),
    "red cup": (0.07, 0.07),
    "blue cup": (0.08, 0.08),
    "cup 3": (0.06, 0.06),
}


@pytest.fixture
def scene():
    try:
        PretrainedModel.from_name(SENTENCE_MODEL)
    except deftly.InputError:
        pytest.skip("The sentence model is unavailable")
    positions = [(0.7, 0.2), (1.4, 0.25), (0.6, -0.2), (1.0, 0.0), (1.35, -0.2), (1.05, 0.3)]
    objects = [
        {"name": name, "size": size, "position": [*position, 0.4], "yaw": 0.5 * index}
        for index, ((name, size), position) in enumerate(zip(OBJECT_SIZES.items(), positions, strict=True))
    ]
    return {"table": {"size": [1.2, 0.8], "centre": [1, 0]}, "objects": objects}


def build_polygon(pose, size):
    polygon = affinity.rotate(box(*-np.array(size) / 2, *np.array(size) / 2), pose[2], use_radians=True)
    return affinity.translate(polygon, *pose[:2])


def execute_moves(initial_poses, moves, sizes, table):
    """Return the poses after `moves`, and assert that each move ends on `table` without a collision."""
    poses = np.array(initial_poses)
    for index, pose in moves:
        poses[index] = pose
        polygons = list(map(build_polygon, poses, sizes))
        assert table.contains(polygons[index]) and sum(map(polygons[index].intersects, polygons)) == 1
    return poses


@given(st.integers(0, 10_000))
def test_separation_detects_collisions_and_is_a_lower_bound_of_distance(seed):
    rng = np.random.default_rng(seed)
    poses = rng.uniform(-1, 1, (2, 3)) * [1, 1, 4]
    sizes = rng.uniform(0.1, 1.5, (2, 2))
    separation = compute_separations(torch.tensor(poses), torch.tensor(sizes))[0, 1]
    first, second = map(build_polygon, poses, sizes)
    assert (separation < 0) == first.intersects(second)
    assert separation <= first.distance(second) + 1e-9


@pytest.mark.parametrize(
    ("prompt", "expected_indices", "is_satisfied"),
    [
        ("Line the cups up, please", [3, 4, 5], lambda x, y: np.ptp(y[3:]) < 0.03),
        ("put all the things in a ring", range(6), lambda x, y: np.ptp(np.hypot(x - x.mean(), y - y.mean())) < 0.03),
        (
            "set the table with the plate, fork, knife and red cup",
            range(4),
            lambda x, y: x[1] < x[0] < x[2] and y[3] > y[0],
        ),
        (
            "move cup 3 to the left of the blue cup",
            [5],
            lambda x, y: 0.07 < x[4] - x[5] < 0.25 and abs(y[4] - y[5]) < 0.08,
        ),
        ("draw a line with the cutlery", [1, 2], lambda x, y: np.ptp(y[1:3]) < 0.03),
        ("the red cup goes right in front of the plate", [3], lambda x, y: y[0] - y[3] > abs(x[0] - x[3])),
    ],
)
def test_moves_are_collision_free_and_satisfy_the_instruction(scene, prompt, expected_indices, is_satisfied):
    result = deftly.arrange(scene, prompt)
    assert {index for index, _ in result.moves} == set(expected_indices)
    initial_poses = [[*item["position"][:2], item["yaw"]] for item in scene["objects"]]
    final_poses = execute_moves(initial_poses, result.moves, OBJECT_SIZES.values(), box(0.4, -0.4, 1.6, 0.4))
    np.testing.assert_allclose(final_poses, result.poses, atol=1e-6)
    assert is_satisfied(*final_poses.T[:2])


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("stack the cups", "Unsupported instruction"),
        ("don't put the fork near the plate", "Unsupported qualifier"),
        ("put the bananas in a row", "No object is named 'bananas'"),
        ("put the green cup left of the plate", "green|Name one object"),
        ("put the cup next to the plate", "Name one object, not red cup and blue cup"),
        ("put the fork and the knife in a circle", "takes 3 to 12"),
        ("set the table", "at most one each"),
        ("", "1 to 60 words"),
    ],
)
def test_unsupported_instructions_raise_input_error(scene, prompt, message):
    with pytest.raises(deftly.InputError, match=message):
        deftly.arrange(scene, prompt)


def test_command_writes_outputs_only_for_a_feasible_arrangement(scene, tmp_path, capsys):
    path = tmp_path / "scene.json"
    path.write_text(json.dumps(scene))
    assert run(["arrange", str(path), "--prompt", "put the cups in a row", "--out", str(tmp_path), "--json"]) == 0
    assert [move["position"][2] for move in json.loads(capsys.readouterr().out)["moves"]] == [0.4] * 3
    assert (tmp_path / "arrangement.png").read_bytes().startswith(b"\x89PNG")

    path.write_text(json.dumps(scene | {"table": {"size": [0.4, 0.4]}}))
    assert run(["arrange", str(path), "--prompt", "put everything in a row", "--out", str(tmp_path / "new")]) == 2
    assert "no collision-free arrangement" in capsys.readouterr().err and not (tmp_path / "new").exists()
    with pytest.raises(deftly.InputError, match="no collision-free arrangement") as error:
        parse_command("arrange", "", [str(path), "--prompt", "put everything in a row", "--out", str(tmp_path)])()
    assert error.value.result["moves"] == []
    assert list(tmp_path.glob("arrangement.*")) == []


def test_guidance_reduces_collision_cost(scene):
    model = load_model()
    goal = parse_instruction("put the plate next to the red cup", list(OBJECT_SIZES), model.reader)
    sampler = ArrangementSampler(Scene.read(scene), goal)
    unguided_cost, guided_cost = (
        sampler.compute_cost(sampler.sample(model, 64, torch.Generator().manual_seed(0), guided))
        for guided in (False, True)
    )
    assert guided_cost.mean() < 0.5 * unguided_cost.mean()


def test_swapping_two_objects_requires_a_temporary_pose():
    initial_poses = torch.tensor([[-0.1, 0, 0], [0.1, 0, 0]])
    target_poses = initial_poses.flip(0)
    sizes = torch.full((2, 2), 0.1)
    moves = plan_moves(initial_poses, target_poses, sizes, torch.tensor([0.6, 0.6]))
    assert len(moves) == 3
    final_poses = execute_moves(initial_poses.numpy(), moves, sizes.numpy(), box(-0.3, -0.3, 0.3, 0.3))
    np.testing.assert_allclose(final_poses, target_poses)
    assert plan_moves(initial_poses, target_poses, sizes, torch.tensor([0.3, 0.1])) is None


def test_trained_run_loads(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "fit_instruction_classifier", lambda: torch.ones(()))
    model = load_model(training.train_arranger(tmp_path, examples=8, steps=3))
    assert model.reader.all()
