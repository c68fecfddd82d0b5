"""A scripted expert with a human operator's imperfections.

It waits before it starts, pauses, varies its speed and its approach, corrects imprecise waypoints, and sometimes
misses the cube and retries. It starts from any state, so it can also take over from a policy.
"""

from collections.abc import Iterator

import numpy as np

from deftly.envs.so101 import scenes
from deftly.envs.so101.arm import RATE, Kinematics, convert_from_radians, convert_to_radians
from deftly.envs.so101.env import OBJECT_POSES, STATE
from deftly.envs.task import Observation
from deftly.specs import Array

MISS_PROBABILITY = 0.15
PAUSE_PROBABILITY = 0.2
JOINT_SPEED = 1.3
"""The mean speed of the fastest joint in a motion, in radians per second."""
GRASP_HEIGHT = 0.011
TREMOR_STD = np.deg2rad(0.25)
TREMOR_CORRELATION = 0.9
CLOSED_ANGLE = np.deg2rad(-5)
NEUTRAL_YAW = np.pi / 2
"""Of the gripper, relative to the direction from the base, with the wrist camera facing outwards."""
IK_SEED = np.deg2rad([0, 0, 0, 80, -90])
Motion = Iterator[Array]
"""Joint targets ``(6,)`` in radians, one per step."""


class Teleoperator:
    """An `Expert` for one episode. The first observation seeds its randomness."""

    def __init__(self, scene_name: str, is_takeover: bool = False) -> None:
        self.scene = scenes.SCENES[scene_name]
        self.kinematics = Kinematics(scenes.compile_scene(scene_name))
        self.is_takeover = is_takeover
        self.motion: Motion | None = None
        self.tremor = np.zeros(6)
        self.velocity = np.zeros(6)
        self.is_moving = False

    def __call__(self, observation: Observation) -> Array:
        self.angles = convert_to_radians(observation[STATE])
        self.cube_pose, self.target_pose = observation[OBJECT_POSES].reshape(2, 4).astype(np.float64)
        if self.motion is None:
            self.rng = np.random.default_rng(np.frombuffer(observation[STATE].tobytes(), np.uint32))
            self.command = self.angles
            self.speed = JOINT_SPEED * self.rng.uniform(0.75, 1.3)
            self.open_angle = np.deg2rad(self.rng.uniform(32, 50))
            self.motion = self._perform_task()
        innovation = TREMOR_STD * np.sqrt(1 - TREMOR_CORRELATION**2) * self.rng.standard_normal(6)
        self.tremor = TREMOR_CORRELATION * self.tremor + innovation * self.is_moving
        return convert_from_radians(next(self.motion) + self.tremor)

    def _perform_task(self) -> Motion:
        if not self.is_takeover:
            yield from self._wait(self.rng.uniform(0.2, 1.5))
        self.is_moving = True
        should_miss = not self.is_takeover and self.rng.random() < MISS_PROBABILITY
        while True:
            if not self._is_holding_cube():
                yield from self._grasp_cube(should_miss)
                should_miss = False
            elif self.scene.targets:
                yield from self._place_cube()
            else:
                yield from self._move_by([0, 0, 0.05], CLOSED_ANGLE)

    def _get_tool_pose(self) -> tuple[Array, float]:
        position, rotation = self.kinematics.compute_pose(self.angles[:5])
        return position, np.arctan2(rotation[1, 0], rotation[0, 0])

    def _is_holding_cube(self) -> bool:
        is_near = np.linalg.norm(self._get_tool_pose()[0] - self.cube_pose[:3]) < 0.025
        return bool(is_near and self.cube_pose[2] > 0.02 and self.angles[5] < np.deg2rad(20))

    def _select_yaw(self, pose: Array) -> float:
        """Return the yaw of a face of the object at `pose`: usually the one that needs the least wrist roll."""
        neutral_yaw = np.arctan2(pose[1], pose[0]) + NEUTRAL_YAW + self.rng.normal(0, 0.15)
        return neutral_yaw + (pose[3] - neutral_yaw + np.pi / 4) % (np.pi / 2) - np.pi / 4

    def _sample_error(self, std: float) -> Array:
        return self.rng.normal(0, std, 3) * [1, 1, 0.5]

    def _grasp_cube(self, should_miss: bool) -> Motion:
        yaw = self._select_yaw(self.cube_pose)
        strategy = str(self.rng.choice(["direct", "high", "low"], p=[0.5, 0.25, 0.25]))
        if np.linalg.norm(self._get_tool_pose()[0] - self.cube_pose[:3]) < 0.06:
            strategy = "direct"
            yield from self._move_by([0, 0, max(0.045 - self._get_tool_pose()[0][2], 0)], self.open_angle)
        center = np.r_[self.cube_pose[:2], 0]
        if strategy == "high":  # looks from above, with the gripper still closed
            waypoint = center * 0.85 + [0, 0, 0.11] + self._sample_error(0.02)
            yield from self._move_to(waypoint, yaw + self.rng.normal(0, 0.3), self.command[5], stops=False)
        waypoint = center * 0.85 + [0, 0, 0.05] if strategy == "low" else center + np.array([0, 0, 0.065])
        yield from self._move_to(waypoint + self._sample_error(0.012), yaw + self.rng.normal(0, 0.15), self.open_angle)
        yield from self._pause_sometimes()
        center = np.r_[self.cube_pose[:2], 0]
        if should_miss:  # misjudges the depth
            direction = yaw + self.rng.choice([-1, 1]) * np.pi / 2
            center += self.rng.uniform(0.022, 0.03) * np.array([np.cos(direction), np.sin(direction), 0])
        yield from self._move_to(
            np.r_[center[:2], 0.038] + self._sample_error(0.003), yaw, self.open_angle, stops=False
        )
        grasp_position = np.r_[center[:2], GRASP_HEIGHT] + self._sample_error(0.002)
        yield from self._move_to(grasp_position, yaw + self.rng.normal(0, 0.04), self.open_angle)
        yield from self._pause_sometimes()
        yield from self._interpolate(np.r_[self.command[:5], CLOSED_ANGLE])
        yield from self._move_by([0, 0, self.rng.uniform(0.03, 0.05)], CLOSED_ANGLE, stops=False)

    def _place_cube(self) -> Motion:
        if self.scene.is_stacking:
            yaw = self._select_yaw(self.target_pose)
            height = 2 * scenes.BLOCK_HALF_SIZE + scenes.CUBE_HALF_SIZE + 0.003
            waypoints = [(0.03, 0.01), (0.012, 0.003), (0, 0.0015)]
        else:
            yaw = np.arctan2(self.target_pose[1], self.target_pose[0]) + NEUTRAL_YAW + self.rng.normal(0, 0.2)
            height = scenes.BIN_HEIGHT + self.rng.uniform(0.015, 0.03)
            waypoints = [(0.03, 0.012), (0, 0.005)]
        yield from self._move_by([0, 0, max(0.065 - self.cube_pose[2], 0)], CLOSED_ANGLE, stops=False)
        for clearance, std in waypoints:
            if not self._is_holding_cube():
                return
            position = np.r_[self.target_pose[:2], height + clearance] + self._sample_error(std)
            yield from self._move_to(position + self._get_tool_pose()[0] - self.cube_pose[:3], yaw, CLOSED_ANGLE)
            yield from self._pause_sometimes()
        yield from self._interpolate(np.r_[self.command[:5], 0.7 * self.open_angle])
        yield from self._move_by([0, 0, 0.04], self.command[5])
        yield from self._wait(0.3)

    def _move_by(self, offset: list[float], gripper_angle: float, stops: bool = True) -> Motion:
        position, yaw = self._get_tool_pose()
        return self._move_to(position + offset, yaw, gripper_angle, stops)

    def _move_to(self, position: Array, yaw: float, gripper_angle: float, stops: bool = True) -> Motion:
        return self._interpolate(np.r_[self.kinematics.solve_ik(position, yaw, IK_SEED), gripper_angle], stops)

    def _interpolate(self, goal: Array, stops: bool = True) -> Motion:
        """Follow a cubic from the current command and velocity. Unless it `stops`, it ends early, to blend."""
        start = self.command
        seconds = (0.25 + np.abs(goal - start).max() / self.speed * 0.8) * self.rng.uniform(0.8, 1.3)
        step_count = round(seconds * RATE)
        tangent = self.velocity * min(step_count, 10)
        for step in range(1, round(step_count * (1 if stops else 0.8)) + 1):
            phase = step / step_count
            command = start + (goal - start) * phase**2 * (3 - 2 * phase) + tangent * phase * (1 - phase) ** 2
            self.velocity = command - self.command
            self.command = command
            yield command

    def _wait(self, seconds: float) -> Motion:
        self.velocity = np.zeros(6)
        yield from [self.command] * round(seconds * RATE)

    def _pause_sometimes(self) -> Motion:
        if self.rng.random() < PAUSE_PROBABILITY:
            yield from self._wait(self.rng.uniform(0.15, 0.7))
