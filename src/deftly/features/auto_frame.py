"""Recognizes planar manipulation, whose actions are best predicted in the object's frame. Needs no torch."""

from typing import Any

import numpy as np

from deftly.features.config import FeatureConfig
from deftly.features.demonstrations import Demonstrations
from deftly.transforms.feature_spec import FeatureSpec


def infer_planar_frame(spec: FeatureSpec, demos: Demonstrations, options: FeatureConfig) -> dict[str, Any]:
    """Return the options `frame` and `points` if the state is a 2D effector and one object's x, y and angle.

    The action must be the effector's target, and the object must stay near the area that the effector visits, so that
    both are in the same unit. Any declared geometry takes precedence.
    """
    is_declared = options.frame or options.points or options.vectors or options.poses or options.ignore
    geometry = spec.state_geometry
    effector = spec.relative_state_indices
    if is_declared or spec.state_dim != 5 or len(effector) != 2 or len(geometry.angles) != 1 or geometry.degrees:
        return {}
    pose = list(range(geometry.angles[0] - 2, geometry.angles[0] + 1))
    if {*effector, *pose} != set(range(5)) or spec.action_geometry.angles:
        return {}
    positions = demos.states[:, pose[:2]]
    std_ratios = positions.std(0) / demos.actions.std(0)
    offsets = np.abs(positions.mean(0) - demos.actions.mean(0)) / demos.actions.std(0)
    if not ((std_ratios > 0.2) & (std_ratios < 2) & (offsets < 1)).all():
        return {}
    columns = [(selector.name, index) for selector in spec.observations for index in range(len(selector.indices))]
    selectors = []
    for group in (pose, effector):
        names, indices = zip(*(columns[column or 0] for column in group), strict=True)
        if len(set(names)) > 1:
            return {}
        selectors.append(f"{names[0]}[{','.join(map(str, indices))}]")
    return {"frame": selectors[0], "points": (selectors[1], "action[0,1]")}
