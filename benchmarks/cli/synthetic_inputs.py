"""Write the synthetic inputs of `workloads`, without any download."""

import json
import shutil

import av
import numpy as np
import trimesh
import yaml

import deftly
from benchmarks.cli.workloads import REACH_ENV
from benchmarks.common import build_parser
from panda import READY, write_urdf


def write_joint_dataset(path, episode_count, rng):
    with deftly.DatasetWriter(path, 30, task="wander") as writer:
        for _ in range(episode_count - writer.episodes):
            frequencies = rng.uniform(0.01, 0.04, 14)
            phases = rng.uniform(0, 7, 14)
            positions = np.sin(np.arange(361)[:, None] * frequencies + phases).astype(np.float32)
            writer.add_episode({"state": positions[:-1], "action": positions[1:]})


def write_videos(directory, video_count, rng):
    directory.mkdir(exist_ok=True)
    panorama = np.kron(rng.integers(0, 256, (8, 40, 3), np.uint8), np.ones((8, 8, 1), np.uint8))
    with av.open(directory / "0.mp4", "w") as container:
        stream = container.add_stream("libx264", 30, width=64, height=64, pix_fmt="yuv420p")
        for step in range(250):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(panorama[:, step : step + 64].copy(), "rgb24")))
        container.mux(stream.encode())
    for index in range(1, video_count):
        shutil.copy(directory / "0.mp4", directory / f"{index}.mp4")


def write_point_cloud(path, point_count, rng):
    """Write the points of a cylinder that are visible to a camera at the origin."""
    mesh = trimesh.creation.cylinder(radius=0.025, height=0.1).apply_translation([0.3, 0, 0.4])
    points, faces = trimesh.sample.sample_surface(mesh, 2 * point_count, seed=int(rng.integers(2**31)))
    np.save(path, points[(mesh.face_normals[faces] * points).sum(1) < 0].astype(np.float32))


def write_planning_problem(directory, obstacle_count, rng):
    """Write a problem with a wall between the start and the goal, and boxes in a circle around the arm."""
    boxes = [([0.4, 0.02, 0.45], [0.6, 0, 0.225])]
    for angle in rng.uniform(0, 7, obstacle_count - 1):
        boxes.append(([0.05] * 3, [0.85 * np.cos(angle).item(), 0.85 * np.sin(angle).item(), rng.uniform()]))
    obstacles = [
        {
            "id": f"box {index}",
            "primitives": [{"type": 1, "dimensions": size}],
            "primitive_poses": [{"position": position}],
        }
        for index, (size, position) in enumerate(boxes)
    ]
    joint_names = [f"joint{number}" for number in range(1, 8)]
    start, goal = ((READY + np.array([base_angle, 1, 0, 0, 0, 1, 0])).tolist() for base_angle in (0.8, -0.8))
    constraints = [{"joint_name": name, "position": value} for name, value in zip(joint_names, goal, strict=True)]
    request = {
        "start_state": {"joint_state": {"name": joint_names, "position": start}},
        "goal_constraints": [{"joint_constraints": constraints}],
    }
    (directory / "scene.yaml").write_text(yaml.safe_dump({"world": {"collision_objects": obstacles}}))
    (directory / "request.yaml").write_text(yaml.safe_dump(request))
    write_urdf(directory)


def write_tabletop_scene(path, object_count, rng):
    """Write a scene of up to 12 cups. The remaining objects are books along the far edge."""
    cup_count = min(object_count, 12)
    objects = []
    for index, grid_index in enumerate(rng.permutation(12)[:cup_count].tolist()):
        position = [0.2 * (grid_index % 6) - 0.5, 0.25 * (grid_index // 6) - 0.4]
        objects.append({"name": f"cup {index}", "size": [0.06, 0.06], "position": position})
    for index in range(object_count - cup_count):
        position = [0.1 * (index % 16) - 0.8, 0.35 + 0.1 * (index // 16)]
        objects.append({"name": f"book {index}", "size": [0.06, 0.06], "position": position})
    path.write_text(json.dumps({"table": {"size": [1.8, 1.2]}, "objects": objects}))


def write_inputs(directory, large):
    rng = np.random.default_rng(1)
    count = 1000 if large else 10
    directory.mkdir(parents=True, exist_ok=True)
    write_joint_dataset(directory / "rows", count, rng)
    write_videos(directory / "videos", count, rng)
    write_point_cloud(directory / "cloud.npy", 3_000_000 if large else 3000, rng)
    write_planning_problem(directory, 200 if large else 3, rng)
    write_tabletop_scene(directory / "table.json", 60 if large else 3, rng)
    deftly.train(directory / "rows", directory / "arm", steps=20, batch_size=64, holdout=0.1)
    demonstrations = deftly.collect(REACH_ENV, directory / "demos", episodes=30, seed=1)
    options = {"steps": 300, "batch_size": 128, "width": 416 if large else 128}
    deftly.train(demonstrations, directory / "reach", recipe="metaworld-state", **options)
    (directory / "trials.jsonl").write_text('{"version": 1, "success": true}\n' * count)
    (directory / "done").touch()


if __name__ == "__main__":
    parser = build_parser(__doc__, "directory")
    parser.add_argument("size", choices=["small", "large"])
    args = parser.parse_args()
    write_inputs(args.directory, args.size == "large")
