"""Distribution shifts of a MuJoCo scene. They change what cameras see, and never the dynamics or the initial state."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from deftly.envs.textures import Color, Texture
from deftly.errors import require, require_choice
from deftly.specs import Array

SHIFTS = ("camera", "lighting", "background", "distractors")
TUNING_SUFFIX = ":tuning"
CAMERA_TRANSLATION = 0.03
"""In meters."""
CAMERA_ROTATION = np.deg2rad(3)
LIGHT_INTENSITIES = ((0.45, 0.75), (1.2, 1.5))
"""The ranges of the factor on all lights: dimmer, or brighter."""
DISTRACTOR_COUNT = 4
PLACEMENT_ATTEMPTS = 200


@dataclass(frozen=True)
class AppearanceSet:
    """What the shifts draw from."""

    light_colors: tuple[Color, ...]
    textures: tuple[Texture, ...]
    distractor_colors: tuple[Color, ...]
    distractor_shapes: tuple[str, ...]


TUNING_SET = AppearanceSet(
    light_colors=((1, 0.9, 0.75), (0.8, 0.9, 1), (0.9, 1, 0.85)),
    textures=(
        Texture("checks", (0.25, 0.25, 0.28), (0.6, 0.6, 0.62)),
        Texture("clouds", (0.1, 0.35, 0.2), (0.2, 0.5, 0.3)),
        Texture("stripes", (0.85, 0.85, 0.8), (0.35, 0.45, 0.65)),
        Texture("grain", (0.08, 0.08, 0.08), (0.22, 0.2, 0.2)),
        Texture("clouds", (0.55, 0.4, 0.5), (0.85, 0.75, 0.7)),
    ),
    distractor_colors=((0.4, 0.8, 0.2), (0.5, 0.2, 0.7), (0.95, 0.95, 0.95), (0.2, 0.8, 0.9), (0.7, 0.5, 0.2)),
    distractor_shapes=("sphere", "box"),
)
"""For choosing options and defaults. It shares no texture or color with `TEST_SET`."""
TEST_SET = AppearanceSet(
    light_colors=((1, 0.82, 0.62), (0.72, 0.85, 1), (1, 0.85, 0.95), (1, 1, 0.8)),
    textures=(
        Texture("planks", (0.45, 0.28, 0.16), (0.2, 0.11, 0.06)),
        Texture("veins", (0.92, 0.92, 0.9), (0.45, 0.45, 0.5)),
        Texture("gingham", (0.9, 0.9, 0.9), (0.15, 0.45, 0.5)),
        Texture("speckles", (0.3, 0.3, 0.3), (0.7, 0.68, 0.65)),
        Texture("grid", (0.1, 0.2, 0.35), (0.8, 0.8, 0.7)),
        Texture("speckles", (0.55, 0.55, 0.3), (0.4, 0.42, 0.2)),
    ),
    distractor_colors=(
        (0.95, 0.55, 0.1),
        (0.95, 0.6, 0.75),
        (0.1, 0.5, 0.5),
        (0.4, 0.25, 0.15),
        (0.5, 0.5, 0.5),
        (0.9, 0.9, 0.3),
        (0.1, 0.1, 0.35),
    ),
    distractor_shapes=("cylinder", "ellipsoid", "capsule", "box"),
)


def parse_shifts(specifiers: Sequence[str]) -> dict[str, AppearanceSet]:
    """Return the appearance set of each shift in `specifiers`, which are ``NAME`` or ``NAME:tuning``."""
    shifts = {}
    for specifier in specifiers:
        name = specifier.removesuffix(TUNING_SUFFIX)
        require_choice("shift", name, SHIFTS)
        require(name not in shifts, f"--shift names {name!r} twice.")
        shifts[name] = TEST_SET if name == specifier else TUNING_SET
    return shifts


@dataclass(frozen=True)
class ShiftLayout:
    """The parts of a scene that shifts need to know."""

    table_material: str
    table_height: float
    """In meters, as are the other fields."""
    distractor_bounds: tuple[tuple[float, float], tuple[float, float]]
    """The minimum x and y, then the maximum."""
    distractor_radius: float


def add_shift_assets(spec: Any, shifts: dict[str, AppearanceSet]) -> None:
    """Add the materials and the geoms of `shifts` to the `mujoco.MjSpec`. Existing elements keep their indices."""
    for index, texture in enumerate(shifts["background"].textures if "background" in shifts else ()):
        texture.add_material(spec, f"shift_table_{index}")
    for index in range(DISTRACTOR_COUNT * ("distractors" in shifts)):
        body = spec.worldbody.add_body(name=f"distractor_{index}")
        body.add_geom(name=f"distractor_{index}", size=[0.01] * 3, contype=0, conaffinity=0)


class SceneShifter:
    """Applies `shifts` to a `mujoco.MjModel` that has their assets, with new values in each episode."""

    def __init__(self, model: Any, shifts: dict[str, AppearanceSet], layout: ShiftLayout) -> None:
        self.model = model
        self.shifts = shifts
        self.layout = layout
        self.table_geoms = np.flatnonzero(model.geom_matid == model.material(layout.table_material).id)
        headlight = model.vis.headlight
        self.light_colors = [model.light_diffuse, model.light_ambient, headlight.diffuse, headlight.ambient]
        arrays = [model.cam_pos, model.cam_quat, model.light_dir, *self.light_colors]
        self.initial_values = [(array, array.copy()) for array in arrays]

    def apply_shifts(self, seed: int | None, keep_out_circles: Array) -> None:
        """Sample each shift. No distractor enters `keep_out_circles` ``(N, 3)``: x, y and radius, in meters."""
        for array, initial_value in self.initial_values:
            array[:] = initial_value
        for name, appearances in self.shifts.items():
            rng = np.random.default_rng(None if seed is None else [seed, 2, SHIFTS.index(name)])
            if name == "camera":
                self._move_cameras(rng)
            elif name == "lighting":
                self._change_lights(rng, appearances)
            elif name == "background":
                material = self.model.material(f"shift_table_{rng.integers(len(appearances.textures))}")
                self.model.geom_matid[self.table_geoms] = material.id
            else:
                self._place_distractors(rng, appearances, keep_out_circles)

    def _move_cameras(self, rng: np.random.Generator) -> None:
        """Move the cameras that are fixed in the world. One on the robot is bolted to it."""
        import mujoco

        for camera in np.flatnonzero(self.model.body_weldid[self.model.cam_bodyid] == 0):
            direction, axis = (vector / np.linalg.norm(vector) for vector in rng.standard_normal((2, 3)))
            self.model.cam_pos[camera] += CAMERA_TRANSLATION * direction
            mujoco.mju_quatIntegrate(self.model.cam_quat[camera], axis, CAMERA_ROTATION)

    def _change_lights(self, rng: np.random.Generator, appearances: AppearanceSet) -> None:
        gain = rng.uniform(*rng.choice(LIGHT_INTENSITIES)) * rng.choice(appearances.light_colors)
        for colors in self.light_colors:
            colors *= gain
        directions = np.column_stack([rng.uniform(-1, 1, (self.model.nlight, 2)), -np.ones(self.model.nlight)])
        self.model.light_dir[:] = directions / np.linalg.norm(directions, axis=1, keepdims=True)

    def _place_distractors(self, rng: np.random.Generator, appearances: AppearanceSet, circles: Array) -> None:
        import mujoco

        for index in range(DISTRACTOR_COUNT):
            shape = rng.choice(appearances.distractor_shapes)
            size = self.layout.distractor_radius * rng.uniform(0.6, 1.2, 3)
            positions = rng.uniform(*self.layout.distractor_bounds, (PLACEMENT_ATTEMPTS, 2))
            gaps = (np.linalg.norm(positions[:, None] - circles[:, :2], axis=-1) - circles[:, 2]).min(1) - size.max()
            position = positions[np.argmax(np.minimum(gaps, 0))]
            circles = np.vstack([circles, [*position, size.max()]])
            half_height = {"sphere": size[0], "cylinder": size[1], "capsule": size[0] + size[1]}.get(shape, size[2])
            body = self.model.body(f"distractor_{index}")
            body.pos = [*position, self.layout.table_height + half_height]
            mujoco.mju_axisAngle2Quat(body.quat, np.array([0.0, 0, 1]), rng.uniform(0, np.pi))
            geom = self.model.geom(f"distractor_{index}")
            geom.type = getattr(mujoco.mjtGeom, f"mjGEOM_{shape.upper()}").value
            geom.size = size
            geom.rgba[:3] = rng.choice(appearances.distractor_colors)
