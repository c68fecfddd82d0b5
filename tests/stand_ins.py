"""Small fixtures for the files and variables that the documentation's examples refer to."""

import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import trimesh
import zarr
from PIL import Image

import deftly
import planning_problems
import scenes
import test_grasp_scenes
from panda import READY, write_urdf
from recordings import write_video

MINIMAL_TRAINING_OPTIONS = {"steps": 2, "batch_size": 8}


def create_arm_episodes(camera="observation.images.wrist", count=24):
    """The state is an end-effector pose and five object values. The end effector rotates, and then the object moves."""
    rng = np.random.default_rng(0)
    steps = np.arange(41)[:, None]
    episodes = []
    for _ in range(count):
        positions = rng.uniform(-0.5, 0.5, 3) + 0.01 * steps
        angles = np.clip((steps - 8) / 8, 0, 1)
        object_states = rng.uniform(-1, 1, 5) + rng.uniform(0.5, 1, 5) * np.clip((steps - 24) / 8, 0, 1)
        state = np.c_[positions, np.sin(angles), 0 * positions[:, :2], np.cos(angles), object_states].astype(np.float32)
        images = np.stack([scenes.render_image(position) for position in positions[:-1]])
        episodes.append({"state": state[:-1], "goal": state[[-1] * 40], camera: images, "action": state[1:, :7]})
    return episodes


def write_pusht_dataset(path):
    rng = np.random.default_rng(0)
    steps = np.arange(41)[:, None]
    sinusoids = [rng.uniform(100, 400, 5) + 60 * np.sin(steps * rng.uniform(0.05, 0.2, 5)) for _ in range(6)]
    episodes = np.array(sinusoids) / [1, 1, 1, 1, 100]
    states = np.concatenate(episodes[:, :-1], dtype="f4")
    next_states = np.concatenate(episodes[:, 1:], dtype="f4")
    store = zarr.storage.ZipStore(path, mode="w") if path.suffix == ".zip" else zarr.storage.LocalStore(path)
    with store:
        group = zarr.create_group(store, zarr_format=2)
        images = np.stack([scenes.render_image(position / 256 - 1, 96, 96) for position in states[:, :2]])
        data = group.create_group("data")
        for name, values in {"state": states, "action": next_states[:, :2], "img": images}.items():
            data.create_array(name, data=values)
        group.create_group("meta").create_array("episode_ends", data=np.arange(1, 7) * 40)


def write_hdf5_dataset(path):
    with h5py.File(path, "w") as file:
        for index, episode in enumerate(create_arm_episodes(count=60)):
            file[f"data/demo_{index}/obs/state"] = episode["state"]
            file[f"data/demo_{index}/actions"] = episode["action"]


def write_rgbd_files(path):
    """Write a depth image to `path`, and color.png and camera.json to the working directory."""
    millimeters = (1000 * np.nan_to_num(test_grasp_scenes.DEPTH)).astype(np.uint16)
    Image.fromarray(millimeters).save(path)
    Image.new("RGB", (320, 240)).save("color.png")
    intrinsics = dict(zip(["fx", "fy", "cx", "cy"], test_grasp_scenes.INTRINSICS, strict=True))
    Path("camera.json").write_text(json.dumps(intrinsics))


def create_json_writer(page):
    """Return a function that writes the first JSON block of the documentation `page`."""
    text = (Path(__file__).parents[1] / "docs" / page).read_text()
    return lambda path: path.write_text(re.search(r"```json\n(.*?)```", text, re.DOTALL)[1])


def create_dataset_writer(task="pick up the cube", **options):
    return lambda path: deftly.convert(create_arm_episodes(**options), path, rate=30, task=task)


def create_run_writer(data, **options):
    return lambda path: deftly.train(ensure_file(data), path, **MINIMAL_TRAINING_OPTIONS | options)


def create_directory_writer(write_contents):
    return lambda path: (path.mkdir(), write_contents(path))


FILE_WRITERS = {
    **dict.fromkeys(["my-demos", "my-recording"], create_dataset_writer()),
    "monday": lambda path: deftly.convert(ensure_file("tuesday.hdf5"), path, rate=30),
    "DATA": create_dataset_writer(camera="observation.image"),
    "two-cameras": lambda path: deftly.convert(
        [episode | {"top": episode["observation.images.wrist"]} for episode in create_arm_episodes(count=2)],
        path,
        rate=30,
    ),
    "door-demos": create_dataset_writer("open the door"),
    "my-videos": lambda path: write_video(
        path / "0.mp4", create_arm_episodes(count=1)[0]["observation.images.wrist"], 30
    ),
    "tuesday.hdf5": write_hdf5_dataset,
    **dict.fromkeys(["pusht.zip", "pusht.zarr"], write_pusht_dataset),
    "demos": lambda path: deftly.collect("metaworld/pick-place-v3", path, episodes=2, workers=1),
    "runs/pusht": create_run_writer("pusht.zip", recipe="pusht-state"),
    "runs/mt10": create_run_writer("demos", recipe="metaworld-language"),
    **dict.fromkeys(["runs/arm", "runs/state"], create_run_writer("my-demos", obs="state", action_kinds="position")),
    "runs/camera": create_run_writer("my-demos", obs="observation.images.wrist"),
    "outputs/pretrained_model": lambda path: shutil.copytree(
        Path(os.environ["DEFTLY_TEST_DATA"]) / "checkpoints/lerobot_diffusion", path
    ),
    "depth.png": write_rgbd_files,
    "mug.ply": lambda path: trimesh.creation.cylinder(0.03, 0.08).export(path),
    "view.ply": lambda path: trimesh.PointCloud(test_grasp_scenes.POINTS + np.array([0, 0, 0.5])).export(path),
    "my-meshes": create_directory_writer(lambda path: trimesh.creation.box([0.04, 0.1, 0.05]).export(path / "box.obj")),
    "gripper.json": create_json_writer("grasping.md"),
    "scene.json": create_json_writer("arranging.md"),
    **dict.fromkeys(["panda.urdf", "arm.urdf"], lambda path: shutil.copy(write_urdf(Path("..")), path)),
    "scene.yaml": lambda path: planning_problems.write_problem_files(Path()),
    "my-problems": create_directory_writer(planning_problems.write_problem_files),
}


def ensure_file(name):
    """Create `name` in the working directory, unless an earlier example has created it. Return `name`."""
    if not Path(name).exists():
        FILE_WRITERS[name](Path(name))
    return name


def create_namespace():
    """Return the global variables in which a page's Python examples run."""
    episode = create_arm_episodes("top", 1)[0]
    state = np.array([150.0, 300, 250, 240, 0.5])
    points = trimesh.creation.box([0.04, 0.04, 0.08]).sample(1500, seed=0) + np.array([0.5, -0.15, 0.04])
    return {
        "__name__": "__main__",
        "deftly": deftly,
        "numpy": np,
        "path": "DATA",
        "run": "runs/pusht",
        "state": state,
        "history": np.tile(state, (3, 2, 1)),
        "chunks": np.tile(state[:2], (3, 16, 1)),
        "my_episode": lambda: zip(episode["state"], episode["top"], episode["action"], strict=True),
        "robot": SimpleNamespace(observe=lambda: {"state": episode["state"][0]}, send=lambda action: None),
        "points": points,
        "object_points": points,
        "start": READY,
        "problem": planning_problems.WALL_PROBLEM,
    }
