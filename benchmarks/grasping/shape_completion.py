"""Shape completion of YCB objects from one view. DATA contains ycb/.

The Chamfer distance is the mean of both directions' mean distances, to 6,000 points of the true surface. Every cloud
is first downsampled to 3 mm voxels, so that both sides of an object have equal weight.
"""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from benchmarks.common import build_parser, print_table, write_table
from deftly.geometry.mesh_io import read_mesh
from deftly.grasping import Completer, views
from deftly.grasping.clouds import compute_voxels

parser = build_parser(__doc__, "data")
parser.add_argument("--run", type=Path, help="default: the pretrained completer")
parser.add_argument("--views", type=int, default=2)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--development", action="store_true", help="skip the held-out objects, and write no results file")
args = parser.parse_args()
completer = Completer.load(args.run) if args.run else Completer.pretrained()


def compute_chamfer_mm(points, surface_tree):
    points = compute_voxels(points, 0.003)[0]
    return 500 * (surface_tree.query(points)[0].mean() + KDTree(points).query(surface_tree.data)[0].mean())


def mirror_points(points, view_direction, plane_depth):
    return np.r_[points, points + 2 * np.outer(plane_depth - points @ view_direction, view_direction)]


def compute_surface_coverage(triangles, first_view, surface_tree, camera_direction, rng):
    """Return the percentage of the surface within 5 mm of `first_view` or of a view from `camera_direction`."""
    camera_rotation = Rotation.align_vectors([-camera_direction], [[0, 0, 1]])[0].as_matrix()
    second_view = views.render_view(triangles, camera_rotation, rng)
    return 100 * np.mean(KDTree(np.r_[first_view, second_view]).query(surface_tree.data)[0] < 0.005)


distances = defaultdict(list)
held_out_distances = defaultdict(list)
coverages = defaultdict(list)
uncertainty_error_pairs = []
for index, name in enumerate(sorted(json.loads((args.data / "ycb/mass_kg.json").read_text()))):
    is_held_out = index % 3 == 2
    if args.development and is_held_out:
        continue
    triangles = np.array(read_mesh(args.data / f"ycb/{name}.ply").triangles)
    rng = np.random.default_rng([args.seed, index])
    surface_tree = KDTree(views.sample_surface(triangles, 6000, rng)[0])
    for _ in range(args.views):
        camera_rotation = Rotation.random(rng=rng).as_matrix()
        view_direction = camera_rotation[:, 2]
        points = views.render_view(triangles, camera_rotation, rng)
        completion = completer.complete(points, points.mean(0) - view_direction)
        depths = points @ view_direction
        clouds = {
            "Completed": completion.points,
            "Completed, without the camera position": completer.complete(points).points,
            "The view alone": points,
            "Mirrored at its centroid": mirror_points(points, view_direction, depths.mean()),
            "Mirrored at its far end": mirror_points(points, view_direction, np.quantile(depths, 0.95)),
        }
        for label, cloud in clouds.items():
            distances[label].append(compute_chamfer_mm(cloud, surface_tree))
            if is_held_out:
                held_out_distances[label].append(distances[label][-1])
        camera_directions = {
            "Proposed": completion.next_view,
            "Random": Rotation.random(rng=rng).apply([0, 0, 1]),
            "Opposite": view_direction,
        }
        for label, direction in camera_directions.items():
            coverages[label].append(compute_surface_coverage(triangles, points, surface_tree, direction, rng))
        is_generated = ~completion.observed
        if is_generated.any():
            error = surface_tree.query(completion.points[is_generated])[0].mean()
            uncertainty_error_pairs.append((completion.uncertainty[is_generated].mean(), error))

rows = [
    (label, f"{np.mean(values):.2f}", "" if args.development else f"{np.mean(held_out_distances[label]):.2f}")
    for label, values in distances.items()
]
write_table("shape_completion", ["Chamfer distance in mm", "All", "Held out"], rows, save=not args.development)
rows = [
    (label, f"{np.mean(values):.1f}% ± {1.96 * np.std(values) / len(values) ** 0.5:.1f}")
    for label, values in coverages.items()
]
print_table(["Second view", "Surface observed"], rows)
correlation = np.corrcoef(np.transpose(uncertainty_error_pairs))[0, 1]
print(f"Correlation of a view's uncertainty with its error: {correlation:.2f}")
