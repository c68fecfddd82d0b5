"""Recipes for OGBench's cubes and scene.

`state` holds 12 joint values; the end effector's position and the cosine and sine of its yaw; the gripper's opening and
contact; each cube's position, quaternion and yaw cosine and sine; and in the scene, two buttons, a drawer and a window.
"""

from collections.abc import Iterator
from itertools import islice, product
from typing import Any

from deftly.algorithms.config import HierarchyConfig, TrainConfig
from deftly.diffusion.config import SamplingConfig
from deftly.features.config import FeatureConfig, HorizonConfig, SplitConfig
from deftly.models.backbones.config import NetworkConfig
from deftly.training.config import TrainingConfig

END_EFFECTOR_OFFSET = 12
CUBE_OFFSETS = (19, 28)


def _iterate_cube_symmetries() -> Iterator[str]:
    """Yield every combination of swapping the cubes, rotating them by 90 degrees, and reflecting x and y."""
    for swap, rotate, flip_x, flip_y in islice(product((False, True), repeat=4), 1, None):
        flip_yaw = flip_x != flip_y
        # Each assignment is (key, target index, source index, whether to negate).
        assignments = [("action", dim, dim, negate) for dim, negate in ((0, flip_x), (1, flip_y), (3, flip_yaw))]
        for dim, negate in ((0, flip_x), (1, flip_y), (4, flip_yaw)):
            assignments.append(("state", END_EFFECTOR_OFFSET + dim, END_EFFECTOR_OFFSET + dim, negate))
        cube_dims = {0: (0, flip_x), 1: (1, flip_y), 2: (2, False), 7: (7 + rotate, rotate), 8: (8 - rotate, flip_yaw)}
        offset_pairs = zip(CUBE_OFFSETS, CUBE_OFFSETS[:: -1 if swap else 1], strict=True)
        for key, (target_offset, source_offset) in product(("state", "goal"), offset_pairs):
            for dim, (source_dim, negate) in cube_dims.items():
                assignments.append((key, target_offset + dim, source_offset + source_dim, negate))
        yield "; ".join(
            f"{key}[{target}] = {'-' * negate}{key}[{source}]" for key, target, source, negate in assignments
        )


def _build_recipe(hierarchy: HierarchyConfig, steps: int, **features: Any) -> TrainConfig:
    return TrainConfig(
        features=FeatureConfig(obs=("state", "goal"), relative=("none",), terminal_state_features=False, **features),
        horizons=HorizonConfig(horizon=8),
        network=NetworkConfig(depth=3),
        sampling=SamplingConfig(sampler="euler", sampling_steps=4, noise_scale=0.5),
        training=TrainingConfig(steps=steps, batch_size=256),
        split=SplitConfig(holdout=0),
        high_level=hierarchy,
    )


CUBE_HIERARCHY = _build_recipe(
    HierarchyConfig("keyposes", subgoal=("state[12:15]", "state[17]"), keyposes=("state[17]",)),
    steps=4000,
    # The joints and the quaternions are redundant, and only the cubes' positions define a goal.
    ignore=("state[0:12,22:26,31:35]", "goal[0:19,22:28,31:37]"),
    offsets=("state[12:15]", "state[19:22]", "state[28:31]", "goal[19:22]", "goal[28:31]"),
    symmetries=tuple(_iterate_cube_symmetries()),
)
SCENE_SKILLS = _build_recipe(
    # The cube's position, each button's state, and the positions of the drawer and the window.
    HierarchyConfig("skills", subgoal=("state[19:22]", "state[29,33,36,38]")),
    steps=5000,
    ignore=("state[0:12,22:26,31,35,37,39]",),
    # A cube is invariant to yaw rotations by multiples of 90 degrees.
    symmetries=(
        "state[26] = -state[27]; state[27] = state[26]",
        "state[26:28] = -state[26:28]",
        "state[26] = state[27]; state[27] = -state[26]",
    ),
    offsets=("state[12:15]", "state[19:22]"),
)
