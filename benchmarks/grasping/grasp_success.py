"""Grasps on YCB objects, evaluated in simulation. DATA contains ycb/ and acronym/. A missing grasp is a failure.

`ranked` evaluates the top 10 grasps, and `unranked` raw samples. `time` times 100 grasps, and requires an idle machine.
"""

import time
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import build_parser, format_success, print_table, write_table
from benchmarks.grasping.ycb import iterate_objects
from deftly.grasping import Grasper, Gripper, views
from deftly.grasping.clouds import compute_voxels, estimate_normals
from deftly.grasping.collisions import count_contacts
from deftly.grasping.grasper import select_distinct_poses
from deftly.grasping.physics import HELD

parser = build_parser(__doc__, "data")
parser.add_argument("part", choices=["ranked", "unranked", "time"])
parser.add_argument("--run", type=Path, help="default: the pretrained grasper")
parser.add_argument("--views", type=int, default=6)
parser.add_argument("--other-runs", type=Path, nargs="+", default=[], help="more graspers, for `unranked`")
parser.add_argument("--other-views", type=int, default=3, help="views per object for --other-runs")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument(
    "--development", action="store_true", help="skip the held-out objects, list the others, and write no results file"
)
args = parser.parse_args()
gripper = Gripper()
grasper = Grasper.load(args.run) if args.run else Grasper.pretrained()


def iterate_cases(view_count):
    """Yield each object of `iterate_objects`, its `view_count` partial clouds, and its random generator."""
    for index, ycb_object in enumerate(iterate_objects(args.data, args.out, args.development)):
        triangles = ycb_object[2].triangles
        clouds = [
            views.render_random_view(triangles, np.random.default_rng([args.seed, index, view]))
            for view in range(view_count)
        ]
        yield ycb_object, clouds, np.random.default_rng([args.seed, index])


def generate_heuristic_grasps(points, count, rng):
    """Close along surface normals, centered on the enclosed points; drop collisions; rank by distance to centroid."""
    points = compute_voxels(points, 0.004)[0]
    indices = rng.integers(len(points), size=1500)
    normals = estimate_normals(points)[indices]
    normals *= np.where(((points[indices] - points.mean(0)) * normals).sum(1, keepdims=True) < 0, -1, 1)
    poses = views.sample_grasp_poses(
        points[indices] - rng.uniform(0.02, 0.036, (1500, 1)) * normals, normals, gripper, rng
    )
    *_, low, high = count_contacts(points, poses, gripper).T
    poses[:, :3, 3] += (low + high)[:, None] / 2 * poses[:, :3, 0]
    colliding_counts, enclosed_counts, *_ = count_contacts(points, poses, gripper, margin=0.002).T
    poses = poses[(colliding_counts == 0) & (enclosed_counts >= 5)]
    poses = poses[np.linalg.norm(compute_grasp_centers(poses) - points.mean(0), axis=1).argsort()]
    return poses[select_distinct_poses(poses, gripper.pinch_z, count)]


def compute_grasp_centers(poses):
    return poses[:, :3, 3] + gripper.pinch_z * poses[:, :3, 2]


def compute_coverage(reference_poses, sampled_poses):
    """Return the fraction of `reference_poses` that have a sample within 2 cm, at the fingers, and within 30°."""
    distances = np.linalg.norm(
        compute_grasp_centers(reference_poses)[:, None] - compute_grasp_centers(sampled_poses), axis=2
    )
    cosines = np.einsum("aij,bij->abj", reference_poses[:, :3, :3], sampled_poses[:, :3, :3])
    is_aligned = np.abs(cosines[..., 0] + cosines[..., 1]) + cosines[..., 2] > 1 + 2 * np.cos(np.radians(30))
    return (is_aligned & (distances < 0.02)).any(1).mean()


def evaluate_grasps(label, shake_test, pose_batches):
    """Run `shake_test` on each of `pose_batches`, which counts as 10 trials."""
    outcomes = np.concatenate([shake_test(poses) for poses in pose_batches])
    if args.development:
        print(f"{label}: collided, dropped, held = {np.bincount(outcomes, minlength=3)}", flush=True)
    return {"successes": int((outcomes == HELD).sum()), "episodes": 10 * len(pose_batches)}


def measure_ranked_grasps():
    results = defaultdict(list)
    for (name, is_held_out, body, shake_test, _), clouds, rng in iterate_cases(args.views):
        methods = {
            "One view, top 10": [grasper.generate(cloud, 10).poses for cloud in clouds],
            "One view, a heuristic of normals and collisions": [
                generate_heuristic_grasps(cloud, 10, rng) for cloud in clouds
            ],
            "Full cloud, top 10": [
                grasper.generate(views.sample_surface(body.triangles, 4096, rng)[0], 10).poses
                for _ in range(max(args.views // 3, 1))
            ],
        }
        for label, pose_batches in methods.items():
            result = evaluate_grasps(f"{name}, {label}", shake_test, pose_batches)
            results[label].append(result | {"held_out": is_held_out})
    rows = []
    for label, object_results in results.items():
        held_out = [result for result in object_results if result["held_out"]]
        rows.append((label, format_success(*object_results), format_success(*held_out) if held_out else ""))
    write_table("ranked_grasps", ["Method", "All objects", "Held out"], rows, save=not args.development)


def measure_unranked_grasps():
    models = [(f"`{args.run.name}`" if args.run else "`flow`, pretrained", grasper, args.views)]
    models += [(f"`{run.name}`", Grasper.load(run), args.other_views) for run in args.other_runs]
    rows = []
    for label, model, view_count in models:
        results = []
        coverages = []
        for (name, _, _, shake_test, stable_poses), clouds, rng in iterate_cases(view_count):
            pose_batches = [model.sample(cloud, 10, seed=int(rng.integers(999))) for cloud in clouds]
            results.append(evaluate_grasps(f"{name}, {label}", shake_test, pose_batches))
            coverages.append(compute_coverage(stable_poses, model.sample(clouds[0], 1000)))
        rows.append((label, format_success(*results), f"{np.mean(coverages):.0%}"))
    write_table("unranked_grasps", ["Method", "Success", "Coverage"], rows, save=not args.development)


def measure_time():
    measurements = defaultdict(list)
    for _, (cloud,), rng in iterate_cases(1):
        methods = {"deftly": grasper.generate, "heuristic": partial(generate_heuristic_grasps, rng=rng)}
        for label, generate_grasps in methods.items():
            start_time = time.perf_counter()
            grasp_count = len(generate_grasps(cloud, 100))
            measurements[label].append((1000 * (time.perf_counter() - start_time), grasp_count))
    rows = [
        (label, *np.percentile(np.array(values)[1:, 0], [50, 90]).round(), np.mean(values, 0)[1].round())
        for label, values in measurements.items()
    ]
    print_table(["100 grasps", "Median ms", "90th percentile", "Grasps found"], rows)


{"ranked": measure_ranked_grasps, "unranked": measure_unranked_grasps, "time": measure_time}[args.part]()
