"""Meta-World's 50 Sawyer tasks (Yu et al. 2019), with a different initial state for every seed."""

import copy
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from deftly.envs.instructions import get_instructions
from deftly.envs.rendering import MujocoCameras
from deftly.envs.shifts import SceneShifter, ShiftLayout, add_shift_assets, parse_shifts
from deftly.envs.task import Expert, Observation, Task
from deftly.errors import require_choice, require_extra
from deftly.registry import register_component
from deftly.specs import ActionDim, Array

VIDEO_FRAME_SIZE = 256
CAMERAS = ("corner", "corner2", "corner3", "corner4", "topview", "behindGripper", "gripperPOV")
BACKGROUND_BODIES = ("world", "tablelink", "RetainingWall")
POINT_CLOUD_CAMERA = "corner4"
WORKSPACE_BOUNDS = ((-0.55, 0.3, 0.006), (0.55, 0.97, 0.4))
"""The crop box of point clouds, in meters in the world frame: above the table and inside its rim."""
SHIFT_LAYOUT = ShiftLayout("table_wood", 0.0, ((-0.4, 0.35), (0.4, 0.9)), distractor_radius=0.03)
KEEP_OUT_RADIUS = 0.12


class _MetaWorldEnv(gymnasium.Wrapper):
    """Meta-World ignores ``reset(seed=)`` and has 50 fixed initial states. This samples one from the seed."""

    def __init__(self, name: str, shifts: tuple[str, ...], render: bool) -> None:
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS

        def compile_model(simulator: Any) -> tuple[Any, Any]:
            import mujoco

            spec = mujoco.MjSpec.from_file(simulator.fullpath)
            add_shift_assets(spec, parse_shifts(shifts))
            model = spec.compile()
            return model, mujoco.MjData(model)

        overrides = {"_initialize_simulation": compile_model} if shifts else {}
        self.simulator: Any = type("Simulator", (ALL_V3_ENVIRONMENTS[name],), overrides)()
        self._shifter = SceneShifter(self.simulator.model, parse_shifts(shifts), SHIFT_LAYOUT)
        # The settings of Meta-World's goal-observable classes, except that the initial state is not frozen.
        self.simulator._partially_observable = False
        self.simulator._freeze_rand_vec = False
        self.simulator._set_task_called = True
        self.simulator.seeded_rand_vec = True
        del self.simulator.sawyer_observation_space
        self._cameras = MujocoCameras(f"{name}{shifts}", self.simulator.model, self.simulator.data)
        super().__init__(self.simulator)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        if seed is not None:
            self.simulator.seed(seed)
        state, info = self.simulator.reset()
        if self._shifter.shifts:
            import mujoco

            positions = [state[4:6], state[11:13], state[36:38]]  # of two objects and the goal
            self._shifter.apply_shifts(seed, np.column_stack([positions, np.full(3, KEEP_OUT_RADIUS)]))
            # Updates a copy, since recomputing the simulator's own data would change its solver's warm start.
            data = copy.copy(self.simulator.data)
            mujoco.mj_forward(self.simulator.model, data)
            for name in ("geom_xpos", "geom_xmat", "cam_xpos", "cam_xmat", "light_xdir"):
                getattr(self.simulator.data, name)[:] = getattr(data, name)
        return state, info

    def render(self) -> Any:
        return self.render_observation("corner2", (VIDEO_FRAME_SIZE, VIDEO_FRAME_SIZE, 3))

    def render_observation(self, key: str, shape: tuple[int, ...]) -> Array:
        if key == "points":
            return self._cameras.render_point_cloud(POINT_CLOUD_CAMERA, shape[0], shape[1], WORKSPACE_BOUNDS)
        camera, _, kind = key.partition("_")
        height, width = shape[:2]
        if kind == "mask":
            frame = self._cameras.render_mask(camera, height, width, BACKGROUND_BODIES)
        elif kind == "depth":
            frame = self._cameras.render_depth(camera, height, width)
        else:
            frame = self._cameras.render_image(camera, height, width)
        return frame[::-1, ::-1].copy() if camera.startswith("corner") else frame  # mounted upside down


def _build_expert(name: str) -> Expert:
    from metaworld.policies import ENV_POLICY_MAP

    scripted_policy = ENV_POLICY_MAP[name]()  # type: ignore[abstract]

    def compute_action(observation: Observation) -> Array:
        # The policies warn that their actions will be clipped, and some modify their input, which is a copy.
        with warnings.catch_warnings(action="ignore"):
            return scripted_policy.get_action(observation["state"].astype(np.float64))

    return compute_action


def _compute_score(rewards: Array, success: bool | None) -> float:
    """Return 1 on success, else the best reward over its maximum of 10, which lies beyond the success threshold."""
    return 1.0 if success else float(rewards.max()) / 10


@register_component("env", "metaworld")
@dataclass(frozen=True)
class MetaWorldConfig:
    """``state`` has 39 values: end effector, gripper and objects, the same one step earlier, and the goal."""

    def build_task(self, name: str) -> Task:
        require_extra("metaworld", "metaworld")
        from metaworld.env_dict import ALL_V3_ENVIRONMENTS

        require_choice("Meta-World task", name, ALL_V3_ENVIRONMENTS)
        translation_dims = [ActionDim(axis, "cm", "delta") for axis in ("dx", "dy", "dz")]
        return Task(
            name=f"metaworld/{name}",
            build_env=partial(_MetaWorldEnv, name, ()),
            build_shifted_env=partial(_MetaWorldEnv, name),
            rate=80.0,
            actions=(*translation_dims, ActionDim("grip", "normalised", "position")),
            build_expert=partial(_build_expert, name),
            compute_score=_compute_score,
            trajectory_dims={"hand": (1, 2), "object": (5, 6)},
            observation_aliases={"agent_pos": "state[0:4]", "observation.state": "state[0:4]"},
            render_shapes=dict.fromkeys(CAMERAS, (96, 96, 3))
            | {f"{camera}_{kind}": (96, 96) for camera in CAMERAS for kind in ("depth", "mask")}
            | {"points": (512, 3)},
            instructions=get_instructions(name),
        )
