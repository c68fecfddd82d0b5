"""Time parameterization of a spline within the joint limits, and the collision check of the resulting trajectory."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.interpolate import CubicSpline

from deftly.geometry.splines import compute_basis
from deftly.planning import kernels
from deftly.planning.limits import Scaling
from deftly.planning.robot import Robot
from deftly.planning.world import World
from deftly.specs import Array

POINTS_PER_SPAN = 12
MIN_POINTS = 150


@dataclass(frozen=True)
class Trajectory:
    """A rest-to-rest trajectory. It is piecewise cubic, so cubic and quintic interpolation both reproduce it."""

    joint_names: list[str]
    times: Array
    """``(K,)`` seconds. The other arrays are ``(K, n)``, in radians or meters, and seconds."""
    positions: Array
    velocities: Array
    accelerations: Array

    def to_dict(self) -> dict[str, Any]:
        """Return the fields of ROS 2's trajectory_msgs/JointTrajectory."""
        timestamps = [divmod(round(1e9 * time), 10**9) for time in self.times]
        rows = zip(
            self.positions.tolist(), self.velocities.tolist(), self.accelerations.tolist(), timestamps, strict=True
        )
        points = [
            {
                "positions": positions,
                "velocities": velocities,
                "accelerations": accelerations,
                "effort": [],
                "time_from_start": {"sec": seconds, "nanosec": nanoseconds},
            }
            for positions, velocities, accelerations, (seconds, nanoseconds) in rows
        ]
        return {"joint_names": self.joint_names, "points": points}

    def at(self, times: Array) -> Array:
        """Return the positions ``(N, n)`` at `times` ``(N,)``, in seconds. They are clipped to the duration."""
        return CubicSpline(self.times, self.positions, bc_type="clamped")(np.clip(times, 0, self.times[-1]))


@kernels.compile_kernel
def _compute_durations(
    first_derivative: Array, second_derivative: Array, max_velocity: Array, max_acceleration: Array
) -> Array:
    """Return the minimum durations ``(K - 1,)`` of a uniform grid's intervals, by a forward and a backward pass.

    The derivatives ``(K, n)`` are absolute values, with respect to the path parameter.
    """
    count = len(first_derivative)
    step = 1 / (len(first_derivative) - 1)
    squared_speeds = np.full(count, 1e4)
    for i in range(count):
        for j in range(len(max_velocity)):
            squared_speeds[i] = min(
                squared_speeds[i],
                (max_velocity[j] / (first_derivative[i, j] + 1e-9)) ** 2,
                0.7 * max_acceleration[j] / (second_derivative[i, j] + 1e-9),
            )
    squared_speeds[0] = squared_speeds[-1] = 0
    for direction in (1, -1):
        for i in range(count - 1) if direction == 1 else range(count - 1, 0, -1):
            path_acceleration = 1e9
            for j in range(len(max_velocity)):
                path_acceleration = min(
                    path_acceleration,
                    (max_acceleration[j] - second_derivative[i, j] * squared_speeds[i])
                    / (max(first_derivative[i, j], first_derivative[i + direction, j]) + 1e-9),
                )
            squared_speeds[i + direction] = min(
                squared_speeds[i + direction], squared_speeds[i] + 2 * step * path_acceleration
            )
    return 2 * step / (np.sqrt(squared_speeds[:-1]) + np.sqrt(squared_speeds[1:]))


def parameterize_time(robot: Robot, control_points: Array, scaling: Scaling) -> Trajectory:
    """Return the trajectory along the spline `control_points` ``(C, n)``, within the robot's limits times `scaling`."""
    control_point_count = len(control_points)
    max_velocity = scaling.velocity * robot.max_velocity
    max_acceleration = scaling.acceleration * robot.max_acceleration
    point_count = max(MIN_POINTS, POINTS_PER_SPAN * (control_point_count - 3) + 1)
    positions, first_derivative, second_derivative = (
        compute_basis(control_point_count, point_count, order) @ control_points for order in range(3)
    )
    positions[[0, -1]] = control_points[[0, -1]]
    durations = _compute_durations(np.abs(first_derivative), np.abs(second_derivative), max_velocity, max_acceleration)
    times = np.r_[0, durations.cumsum()]
    curve = CubicSpline(times, positions, bc_type="clamped")
    velocities = curve(times, 1)
    velocities[[0, -1]] = 0
    accelerations = curve(times, 2)
    # Acceleration is linear between points, and velocity stays within its three Bézier points.
    peak_velocity = np.abs(np.r_[velocities, velocities[:-1] + accelerations[:-1] * np.diff(times)[:, None] / 2]).max(0)
    time_scale = 1.0001 * max(
        1, (peak_velocity / max_velocity).max(), np.sqrt(np.abs(accelerations) / max_acceleration).max()
    )
    return Trajectory(
        robot.names, times * time_scale, positions, velocities / time_scale, accelerations / time_scale**2
    )


def is_trajectory_valid(world: World, trajectory: Trajectory, clearance: float) -> bool:
    """Return whether `trajectory` stays within the position limits and keeps `clearance`, in meters.

    Each cubic lies in the convex hull of its Bézier points, so its chord is checked with their deviation as padding.
    """
    q = trajectory.positions
    thirds = np.diff(trajectory.times)[:, None] / 3
    inner_points = np.stack([q[:-1] + thirds * trajectory.velocities[:-1], q[1:] - thirds * trajectory.velocities[1:]])
    chords = np.diff(q, axis=0)
    fractions = (((inner_points - q[:-1]) * chords).sum(2) / (np.square(chords).sum(1) + 1e-30)).clip(0, 1)
    deviations = np.abs(inner_points - q[:-1] - fractions[..., None] * chords)
    paddings = (deviations @ (world.arm.lever_arms.max(0) + kernels.CLEARANCE_RECOVERY_RATE)).max(0)
    lower = np.minimum(world.robot.lower, q[[0, -1]].min(0))
    upper = np.maximum(world.robot.upper, q[[0, -1]].max(0))
    hull = np.concatenate([q, *inner_points])
    is_within_limits = bool((lower - 1e-9 <= hull).all() and (hull <= upper + 1e-9).all())
    return is_within_limits and world.is_path_clear(q, clearance, paddings)
