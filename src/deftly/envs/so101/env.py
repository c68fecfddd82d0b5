"""The SO-101 tasks as a Gymnasium environment."""

import copy
from typing import Any

import gymnasium
import numpy as np

from deftly.envs.rendering import MujocoCameras
from deftly.envs.shifts import SceneShifter, ShiftLayout, parse_shifts
from deftly.envs.so101 import scenes
from deftly.envs.so101.arm import SUBSTEP_COUNT, convert_from_radians, convert_to_radians
from deftly.envs.task import INSTRUCTION_INDEX, Observation
from deftly.specs import Array

STATE = "state"
OBJECT_POSES = "object_poses"
"""x, y and z in meters and yaw in radians, of the cube to move and of its target. A real arm has no such input."""
CAMERAS = {"front": "front", "wrist": "wrist_cam"}
VIDEO_FRAME_SHAPE = (192, 256, 3)
REST_POSE = np.array([0, -95, 88, 65, -90, 5])
REST_POSE_RANGE = np.array([6, 3, 3, 6, 8, 3])
MAX_EPISODE_STEPS = 600
LIFT_HEIGHT = 0.06
SUCCESS_STEPS = 8
"""For how many consecutive steps the goal must hold."""
SHIFT_LAYOUT = ShiftLayout("table", 0.0, ((0.1, -0.22), (0.34, 0.22)), distractor_radius=0.015)


class SO101Env(gymnasium.Env):
    """The reward is 0.5 while the cube is lifted, and 1 on success. A cube in the wrong bin ends the episode."""

    def __init__(self, name: str, shifts: tuple[str, ...] = (), render: bool = False) -> None:
        import mujoco

        self.scene = scenes.SCENES[name]
        self.model = copy.copy(scenes.compile_scene(name, shifts))
        self.data = mujoco.MjData(self.model)
        self._cameras = MujocoCameras(f"so101/{name}{shifts}", self.model, self.data)
        self._shifter = SceneShifter(self.model, parse_shifts(shifts), SHIFT_LAYOUT)
        self._cubes = [self.data.body(f"cube_{index}") for index in range(len(self.scene.cubes))]
        self._targets = [self.data.body(f"target_{index}") for index in range(len(self.scene.targets))]
        self._is_arm_geom = self.model.body_rootid[self.model.geom_bodyid] == self.model.body("base").id
        limits = convert_from_radians(self.model.jnt_range[:6].T).astype(np.float32)
        self.action_space = gymnasium.spaces.Box(*limits)
        shapes = {STATE: (6,), OBJECT_POSES: (8,)} | ({} if self.scene.instruction else {INSTRUCTION_INDEX: (1,)})
        self.observation_space = gymnasium.spaces.Dict(
            {key: gymnasium.spaces.Box(-np.inf, np.inf, shape) for key, shape in shapes.items()}
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Observation, dict]:
        import mujoco

        super().reset(seed=seed)
        mujoco.mj_resetData(self.model, self.data)
        self.data.qpos[:6] = convert_to_radians(REST_POSE + REST_POSE_RANGE * self.np_random.uniform(-1, 1, 6))
        self.data.ctrl[:] = self.data.qpos[:6]
        poses = self.scene.sample_poses(self.np_random)
        radii = []
        for body, (x, y, yaw) in zip([*self._cubes, *self._targets], poses, strict=True):
            quaternion = [np.cos(yaw / 2), 0, 0, np.sin(yaw / 2)]
            model_body = self.model.body(body.id)
            half_size = self.model.geom_size[model_body.geomadr[0], 0]
            radii.append(half_size + 0.03)
            if (mocap_index := model_body.mocapid[0]) >= 0:
                self.data.mocap_pos[mocap_index] = [x, y, 0]
                self.data.mocap_quat[mocap_index] = quaternion
            else:
                self.data.joint(body.name).qpos = [x, y, half_size, *quaternion]
        self._shifter.apply_shifts(seed, np.column_stack([poses[:, :2], radii]))
        counts = (len(self._cubes), len(self._targets) or 1, len(scenes.TRAINING_TEMPLATES))
        self._instruction_index = self.np_random.integers(np.prod(counts), size=1)
        self._goal = tuple(map(int, np.unravel_index(self._instruction_index[0], counts)[:2]))
        self._step_count = 0
        self._goal_step_count = 0
        mujoco.mj_forward(self.model, self.data)
        return self._get_observation(), {}

    def step(self, action: Array) -> tuple[Observation, float, bool, bool, dict]:
        import mujoco

        self.data.ctrl[:] = convert_to_radians(action)
        mujoco.mj_step(self.model, self.data, SUBSTEP_COUNT)
        self._step_count += 1
        cube = self._cubes[self._goal[0]]
        is_lifted = cube.xpos[2] > LIFT_HEIGHT
        placements = {
            (cube_index, target_index)
            for cube_index, any_cube in enumerate(self._cubes)
            for target_index, target in enumerate(self._targets)
            if self._is_placed(any_cube, target)
        }
        is_at_goal = self._goal in placements if self._targets else is_lifted
        self._goal_step_count = (self._goal_step_count + 1) * is_at_goal
        success = self._goal_step_count >= SUCCESS_STEPS
        terminated = success or bool(placements - {self._goal})
        truncated = self._step_count >= MAX_EPISODE_STEPS
        reward = 1.0 if success else 0.5 * is_lifted
        return self._get_observation(), reward, terminated, truncated, {"success": success}

    def _is_placed(self, cube: Any, target: Any) -> bool:
        """Return whether `cube` rests on the block or inside the bin `target`, with the arm not touching it."""
        offset = (cube.xpos - target.xpos) @ target.xmat.reshape(3, 3)
        if self.scene.is_stacking:
            half_width = scenes.BLOCK_HALF_SIZE
            height = scenes.BLOCK_HALF_SIZE + scenes.CUBE_HALF_SIZE
        else:
            half_width = scenes.BIN_HALF_WIDTH
            height = scenes.BIN_WALL + scenes.CUBE_HALF_SIZE
        if max(abs(offset[0]), abs(offset[1])) > half_width or abs(offset[2] - height) > 0.006:
            return False
        geoms = self.data.contact.geom
        return not self._is_arm_geom[geoms[(self.model.geom_bodyid[geoms] == cube.id).any(1)]].any()

    def _get_observation(self) -> Observation:
        cube = self._cubes[self._goal[0]]
        poses = []
        for body in (cube, self._targets[self._goal[1]] if self._targets else cube):
            axes = body.xmat.reshape(3, 3)
            horizontal_axis = axes[:, np.abs(axes[2]).argmin()]  # a cube may have tipped over
            poses += [*body.xpos, np.arctan2(horizontal_axis[1], horizontal_axis[0])]
        state = convert_from_radians(self.data.qpos[:6]).astype(np.float32)
        observation = {STATE: state, OBJECT_POSES: np.array(poses, np.float32)}
        return observation | ({} if self.scene.instruction else {INSTRUCTION_INDEX: self._instruction_index})

    def render(self) -> Any:
        return np.hstack([self.render_observation(key, VIDEO_FRAME_SHAPE) for key in CAMERAS])

    def render_observation(self, key: str, shape: tuple[int, ...]) -> Array:
        return self._cameras.render_image(CAMERAS[key], *shape[:2])
