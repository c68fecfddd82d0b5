"""The YCB objects of the grasping benchmarks. Every third object, sorted by name, is held out of all tuning."""

import json

import numpy as np

from deftly.geometry.mesh_io import read_mesh
from deftly.grasping import Gripper, shapes, views
from deftly.grasping.physics import COLLIDED, HELD, ShakeTest

MIN_GRASP_COUNT = 20
"""An object is graspable if at least this many antipodal grasps pass the shake test."""


def iterate_objects(data_directory, cache_directory, development=False):
    """Yield each graspable object's name, whether it is held out, its body, its shake test and its stable grasps.

    With `development`, held-out objects are skipped.
    """
    gripper_mesh = read_mesh(data_directory / "acronym/franka_gripper_collision_mesh.stl")
    palm_vertices = max(gripper_mesh.split(), key=lambda part: part.volume).vertices
    masses = json.loads((data_directory / "ycb/mass_kg.json").read_text())
    for index, (name, mass) in enumerate(sorted(masses.items())):
        is_held_out = index % 3 == 2
        if development and is_held_out:
            continue
        mesh = read_mesh(data_directory / f"ycb/{name}.ply")
        cache_path = cache_directory / f"ycb/{name}.npz"
        if not cache_path.exists():
            body = shapes.decompose_mesh(mesh, mass)
            shake_test = ShakeTest(body, Gripper(), palm_vertices)
            poses = views.sample_antipodal_grasps(body.triangles, Gripper(), 20_000, np.random.default_rng(0))
            collision_free = poses[shake_test(poses, 0) != COLLIDED][:2000]
            stable_poses = np.zeros((0, 4, 4))
            for batch in np.split(collision_free, range(150, len(collision_free), 150)):
                stable_poses = np.r_[stable_poses, batch[shake_test(batch) == HELD]]
                if len(stable_poses) >= MIN_GRASP_COUNT:
                    break
            cache_path.parent.mkdir(parents=True, exist_ok=True)
            np.savez(cache_path, *body.parts, stable_poses=stable_poses)
        arrays = dict(np.load(cache_path))
        stable_poses = arrays.pop("stable_poses")
        if len(stable_poses) >= MIN_GRASP_COUNT:
            body = shapes.Body(np.array(mesh.triangles), list(arrays.values()), mass)
            yield name, is_held_out, body, ShakeTest(body, Gripper(), palm_vertices), stable_poses
