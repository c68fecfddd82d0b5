"""The objects, goals and instructions of each SO-101 task. Lengths are in meters, in the frame of the arm's base."""

from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any

import numpy as np

from deftly.envs.shifts import add_shift_assets, parse_shifts
from deftly.envs.so101.arm import load_arm_spec
from deftly.envs.textures import Texture
from deftly.specs import Array

CUBE_HALF_SIZE = 0.0125
BLOCK_HALF_SIZE = 0.016
BIN_HALF_WIDTH = 0.04
BIN_HEIGHT = 0.03
BIN_WALL = 0.002
"""Half of the thickness."""
MIN_CUBE_DISTANCE = 0.065
"""Leaves room for the open gripper."""
TABLE_TEXTURE = Texture("grain", (0.8, 0.68, 0.5), (0.68, 0.55, 0.38))
COLORS = {
    "red": (0.8, 0.12, 0.1),
    "green": (0.12, 0.6, 0.2),
    "blue": (0.15, 0.3, 0.8),
    "white": (0.92, 0.92, 0.92),
    "black": (0.12, 0.12, 0.12),
}
TRAINING_TEMPLATES = (
    "put the {cube} cube in the {target} bin",
    "pick up the {cube} block and drop it into the {target} box",
    "move the {cube} cube to the {target} container",
    "the {target} bin should get the {cube} block",
    "grab the {cube} one and place it in the {target} tray",
)
EVALUATION_TEMPLATES = (
    "please transfer the {cube} brick into the {target} basket",
    "I need the {cube} cube inside the {target} box",
    "into the {target} tub goes the {cube} piece",
    "take the {cube} object and leave it in the {target} bin",
    "fetch the {cube} die for the {target} container",
)
Bounds = tuple[tuple[float, float], tuple[float, float]]


@dataclass(frozen=True)
class Scene:
    """One of `cubes` is to be lifted, or moved to one of `targets`. Both are named by their colors."""

    instruction: str | None
    """None if it differs between episodes."""
    cubes: tuple[str, ...]
    cube_bounds: Bounds
    targets: tuple[tuple[str, Bounds], ...] = ()
    is_stacking: bool = False
    """Whether the targets are movable blocks, and not bins."""

    def list_instructions(self, templates: tuple[str, ...]) -> tuple[str, ...]:
        """Return one instruction for each cube, target and template, in row-major order."""
        combinations = product(self.cubes, self.targets, templates)
        return tuple(template.format(cube=cube, target=target) for cube, (target, _), template in combinations)

    def sample_poses(self, rng: np.random.Generator) -> Array:
        """Return x, y and yaw ``(N, 3)`` of each cube, then of each target."""
        while True:
            cubes = rng.uniform(*self.cube_bounds, (len(self.cubes), 2))
            distances = np.linalg.norm(cubes[:, None] - cubes, axis=-1)[np.triu_indices(len(cubes), 1)]
            if (distances > MIN_CUBE_DISTANCE).all():
                break
        positions = np.array([*cubes, *(rng.uniform(*bounds) for _, bounds in self.targets)])
        yaws = rng.uniform(-np.pi / 4, np.pi / 4, len(positions))
        yaws[len(cubes) :] *= 1 if self.is_stacking else 0.25
        return np.column_stack([positions, yaws])


_CUBE_BOUNDS = ((0.16, -0.03), (0.28, 0.13))
SCENES = {
    "pick-lift": Scene("pick up the red cube", ("red",), ((0.16, -0.1), (0.28, 0.1))),
    "pick-place": Scene(
        "put the red cube in the bin", ("red",), _CUBE_BOUNDS, (("blue", ((0.17, -0.17), (0.23, -0.13))),)
    ),
    "stack": Scene(
        "stack the red cube on the blue block",
        ("red",),
        _CUBE_BOUNDS,
        (("blue", ((0.17, -0.16), (0.25, -0.1))),),
        is_stacking=True,
    ),
    "language": Scene(
        None,
        ("red", "green", "blue"),
        ((0.16, -0.08), (0.28, 0.08)),
        (("white", ((0.15, -0.19), (0.19, -0.17))), ("black", ((0.15, 0.17), (0.19, 0.19)))),
    ),
}


def _add_box(body: Any, size: Any, position: Any, color: str) -> None:
    import mujoco

    body.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=size, pos=position, rgba=[*COLORS[color], 1], density=700)


def _add_cube(spec: Any, name: str, color: str, half_size: float) -> None:
    body = spec.worldbody.add_body(name=name)
    body.add_freejoint(name=name)
    _add_box(body, [half_size] * 3, [0, 0, 0], color)


def _add_bin(spec: Any, name: str, color: str) -> None:
    body = spec.worldbody.add_body(name=name, mocap=True)
    length = BIN_HALF_WIDTH + BIN_WALL
    _add_box(body, [length, length, BIN_WALL], [0, 0, 0], color)
    for offset in (-BIN_HALF_WIDTH, BIN_HALF_WIDTH):
        _add_box(body, [BIN_WALL, length, BIN_HEIGHT / 2], [offset, 0, BIN_HEIGHT / 2], color)
        _add_box(body, [length, BIN_WALL, BIN_HEIGHT / 2], [0, offset, BIN_HEIGHT / 2], color)


@cache
def compile_scene(name: str, shifts: tuple[str, ...] = ()) -> Any:
    """Return the `mujoco.MjModel` of a key of `SCENES`. It is shared, so copy it before changing it."""
    import mujoco

    scene = SCENES[name]
    spec = load_arm_spec()
    spec.stat.extent = 1.0
    spec.visual.map.znear = 0.005
    spec.visual.quality.shadowsize = 0
    spec.visual.headlight.ambient = [0.35] * 3
    spec.visual.headlight.diffuse = [0.2] * 3
    world = spec.worldbody
    world.add_light(type=mujoco.mjtLightType.mjLIGHT_DIRECTIONAL, dir=[-0.3, 0.3, -1], diffuse=[0.5] * 3)
    world.add_camera(name="front", pos=[0.56, 0, 0.33], xyaxes=[0, 1, 0, -0.62, 0, 0.78], fovy=45)
    TABLE_TEXTURE.add_material(spec, "table")
    world.add_geom(type=mujoco.mjtGeom.mjGEOM_PLANE, size=[0.5, 0.7, 1], pos=[0.3, 0, 0], material="table")
    wall_options = {"contype": 0, "conaffinity": 0, "rgba": [0.7, 0.72, 0.75, 1]}
    world.add_geom(type=mujoco.mjtGeom.mjGEOM_BOX, size=[0.01, 1, 0.5], pos=[-0.21, 0, 0.3], **wall_options)
    for index, color in enumerate(scene.cubes):
        _add_cube(spec, f"cube_{index}", color, CUBE_HALF_SIZE)
    for index, (color, _) in enumerate(scene.targets):
        if scene.is_stacking:
            _add_cube(spec, f"target_{index}", color, BLOCK_HALF_SIZE)
        else:
            _add_bin(spec, f"target_{index}", color)
    add_shift_assets(spec, parse_shifts(shifts))
    return spec.compile()
