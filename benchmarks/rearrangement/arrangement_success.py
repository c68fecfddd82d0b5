"""Arrangements from instructions and object counts that are not in the training data, with an independent check.

A rejected instruction is a failure. The development and test instructions are disjoint.
"""

import time
from collections import defaultdict
from itertools import combinations, pairwise
from pathlib import Path

import numpy as np
import torch
from shapely import affinity, box

import deftly
from benchmarks.common import build_parser, format_rate, print_table, write_table
from benchmarks.rearrangement.instructions import DEVELOPMENT_TEMPLATES, TEST_TEMPLATES, UNSUPPORTED_TEMPLATES
from deftly.arranging import arranger
from deftly.arranging.parser import parse_instruction
from deftly.arranging.scene import Scene

NAMES = ["mug", "apple", "stapler", "sponge", "candle", "lemon", "wallet", "remote", "jar", "brush", "marker", "tape"]
TABLEWARE_SIZES = {
    "plate": (0.2, 0.2),
    "fork": (0.024, 0.17),
    "knife": (0.02, 0.2),
    "spoon": (0.035, 0.16),
    "napkin": (0.1, 0.15),
    "glass": (0.07, 0.07),
}
TABLE_SIZE = (1.4, 0.9)
METHODS = ["`arrange`", "One unchecked sample, guided", "One unchecked sample, unguided"]
parser = build_parser(__doc__)
parser.add_argument("--run", type=Path, help="default: the pretrained arranger")
parser.add_argument("--scenes", type=int, default=24, help="scenes per structure")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--development", action="store_true", help="use the development set, and write no results file")
args = parser.parse_args()
rng = np.random.default_rng(args.seed)
model = arranger.load_model(args.run)


def build_polygon(item):
    polygon = box(*-np.array(item["size"]) / 2, *np.array(item["size"]) / 2)
    return affinity.translate(affinity.rotate(polygon, item["yaw"], use_radians=True), *item["position"])


def is_collision_free(items):
    """Whether all `items` are within the table, and no two intersect."""
    polygons = list(map(build_polygon, items))
    table = build_polygon({"size": TABLE_SIZE, "position": (0, 0), "yaw": 0})
    has_overlap = any(first.intersects(second) for first, second in combinations(polygons, 2))
    return all(map(table.contains, polygons)) and not has_overlap


def sample_scene(structure):
    """Return a scene of six, eight or ten objects. No training scene has any of these counts."""
    names = rng.permutation(NAMES)[: rng.choice([6, 8, 10])]
    sizes = {str(name): rng.uniform(0.03, [0.09, 0.13]) for name in names}
    if structure == "setting":
        sizes = {name: np.array(size) * rng.uniform(0.85, 1.2) for name, size in TABLEWARE_SIZES.items()}
    items = []
    for name, size in sizes.items():
        while True:
            position = (rng.uniform(-1, 1, 2) * [0.52, 0.3]).tolist()
            item = {
                "name": name,
                "size": rng.permutation(size).tolist(),
                "position": position,
                "yaw": rng.uniform(0, 7),
            }
            if is_collision_free([*items, item]):
                items.append(item)
                break
    return {"table": {"size": TABLE_SIZE}, "objects": items}


def matches_structure(structure, items):
    """Whether `items` form `structure`. In a relation, the first item moves and the second is the anchor."""
    positions = np.array([item["position"] for item in items])
    polygons = list(map(build_polygon, items))
    if structure == "row":
        ordered = [polygons[index] for index in positions[:, 0].argsort()]
        return np.ptp(positions[:, 1]) < 0.03 and max(left.distance(right) for left, right in pairwise(ordered)) < 0.1
    if structure == "circle":
        offsets = (positions - positions.mean(0)) @ [1, 1j]
        angles = np.sort(np.angle(offsets))
        angle_gaps = np.diff(angles, append=angles[0] + 2 * np.pi)
        return np.ptp(abs(offsets)) < 0.15 * abs(offsets).mean() and angle_gaps.max() < 1.4 * angle_gaps.mean()
    if structure == "setting":
        x, y = (dict(zip(TABLEWARE_SIZES, values, strict=True)) for values in (positions - positions[0]).T)
        is_cutlery_vertical = all(
            np.subtract(*polygon.bounds[3::-2]) > 2 * np.subtract(*polygon.bounds[2::-2]) for polygon in polygons[1:4]
        )
        is_ordered = x["napkin"] < x["fork"] < 0 < x["knife"] < x["spoon"] and min(x["glass"], y["glass"]) > 0
        is_aligned = max(abs(y[name]) for name in ("fork", "knife", "spoon")) < 0.04
        is_compact = max(polygon.distance(polygons[0]) for polygon in polygons) < 0.2
        return is_cutlery_vertical and is_ordered and is_aligned and is_compact
    dx, dy = positions[0] - positions[1]
    return polygons[0].distance(polygons[1]) < 0.1 and (structure == "near" or -dx > abs(dy))


def fill_template(template, items, structure=""):
    subject = f"the {items[0]['name']}" if structure in ("left", "near", "") else "all the objects"
    return template.replace("X", subject).replace("Y", f"the {items[1]['name']}")


def sample_unchecked(scene, prompt, guided):
    """Return one sample of the model, without ranking or validation."""
    parsed_scene = Scene.read(scene)
    goal = parse_instruction(prompt, [item.name for item in parsed_scene.items], model.reader)
    candidates = arranger.ArrangementSampler(parsed_scene, goal)
    generator = torch.Generator().manual_seed(int(rng.integers(2**31)))
    poses = (candidates.sample(model, 1, generator, guided)[0] - candidates.yaw_offsets).tolist()
    return [item | {"position": pose[:2], "yaw": pose[2]} for item, pose in zip(scene["objects"], poses, strict=True)]


def build_row(label):
    return label, *(format_rate(sum(map(bool, checks)), len(checks)) for checks in zip(*outcomes[label], strict=True))


outcomes = defaultdict(list)
durations = []
templates_by_structure = DEVELOPMENT_TEMPLATES if args.development else TEST_TEMPLATES
for structure, joined_templates in templates_by_structure.items():
    templates = joined_templates.split("|")
    for index in range(args.scenes):
        scene = sample_scene(structure)
        prompt = fill_template(templates[index % len(templates)], scene["objects"], structure)
        start_time = time.perf_counter()
        try:
            arrangements = [deftly.arrange(scene, prompt, model=args.run).to_dict()["objects"]]
            durations.append(time.perf_counter() - start_time)
            arrangements += [sample_unchecked(scene, prompt, guided) for guided in (True, False)]
        except deftly.InputError as error:
            arrangements = [None] * len(METHODS)
            print(f"Rejected: {prompt}: {str(error)[:60]}")
        for label, items in zip([structure, *METHODS], [arrangements[0], *arrangements], strict=True):
            outcomes[label].append((is_collision_free(items), matches_structure(structure, items)) if items else (0, 0))
print_table(["Structure", "Collision-free", "Correct"], map(build_row, templates_by_structure))
write_table("arrangements", ["Method", "Collision-free", "Correct"], map(build_row, METHODS), save=not args.development)
print(f"Median time: {np.median(durations):.2f} s.")

if not args.development:
    rejection_count = 0
    for template in UNSUPPORTED_TEMPLATES:
        scene = sample_scene("row")
        try:
            deftly.arrange(scene, fill_template(template, scene["objects"]), model=args.run)
            print(f"Accepted an unsupported instruction: {template}")
        except deftly.InputError:
            rejection_count += 1
    print(f"Rejected {rejection_count} of {len(UNSUPPORTED_TEMPLATES)} unsupported instructions.")
