"""An ideal SO-101 with one camera, which LeRobot records or drives. Runs in LeRobot's environment.

ideal_robot.py record DATASET
ideal_robot.py rollout LOG [options of lerobot-rollout]
"""

import json
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
from lerobot.datasets.lerobot_dataset import LeRobotDataset
from lerobot.robots import Robot, RobotConfig

JOINT_NAMES = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]
JOINT_KEYS = [f"{name}.pos" for name in JOINT_NAMES]
REST_POSITIONS = 25.0 * np.arange(6) - 60
IMAGE_SHAPE = (48, 64, 3)


def render_image(positions):
    image = np.full(IMAGE_SHAPE, 100, np.uint8)
    column = int(np.clip(30 + 2 * (positions[0] - REST_POSITIONS[0]), 0, 56))
    image[20:28, column : column + 8] = (220, 40, 40)
    return image


def record_dataset(root):
    vector = {"dtype": "float32", "shape": (6,), "names": JOINT_KEYS}
    camera = {"dtype": "video", "shape": IMAGE_SHAPE, "names": ["height", "width", "channels"]}
    features = {"action": vector, "observation.state": vector, "observation.images.front": camera}
    dataset = LeRobotDataset.create("local/arm", 30, root=root, robot_type="so_follower", features=features)
    for frequencies in np.random.default_rng(0).uniform(0.05, 0.15, (4, 6)):
        positions = REST_POSITIONS
        for step in range(60):
            action = REST_POSITIONS + 10 * np.sin(frequencies * step)
            frame = {"action": np.float32(action), "observation.state": np.float32(positions), "task": "wave"}
            dataset.add_frame(frame | {"observation.images.front": render_image(positions)})
            positions = positions + 0.6 * (action - positions)
        dataset.save_episode()
    dataset.finalize()


@RobotConfig.register_subclass("ideal_arm")
@dataclass
class IdealArmConfig(RobotConfig):
    pass


class IdealArm(Robot):
    """An arm that reaches each command immediately, and lists its joints in the reverse order of the recording."""

    config_class = IdealArmConfig
    name = "ideal_arm"
    is_calibrated = True
    is_connected = False

    def __init__(self, config):
        super().__init__(config)
        self.positions = dict(zip(JOINT_KEYS, REST_POSITIONS.tolist(), strict=True))
        self.commands = []

    @property
    def action_features(self):
        return dict.fromkeys(JOINT_KEYS[::-1], float)

    @property
    def observation_features(self):
        return self.action_features | {"front": IMAGE_SHAPE}

    def connect(self, calibrate=True):
        self.is_connected = True

    def disconnect(self):
        self.is_connected = False

    def configure(self):
        """The arm has no settings."""

    calibrate = configure

    def get_observation(self):
        return self.positions | {"front": render_image([self.positions[name] for name in JOINT_KEYS])}

    def send_action(self, action):
        self.positions = dict(action)
        self.commands.append(self.positions | {"time": time.monotonic()})
        return action


def run_rollout(log_path, options):
    from lerobot.scripts import lerobot_rollout

    robot = IdealArm(IdealArmConfig(calibration_dir=log_path.parent))
    sys.argv[1:] = ["--robot.type=ideal_arm", "--return_to_initial_position=false", "--play_sounds=false", *options]
    try:
        with mock.patch("lerobot.rollout.context.make_robot_from_config", lambda config: robot):
            lerobot_rollout.main()
    finally:
        log_path.write_text(json.dumps(robot.commands))


if __name__ == "__main__":
    if sys.argv[1] == "record":
        record_dataset(Path(sys.argv[2]))
    else:
        run_rollout(Path(sys.argv[2]), sys.argv[3:])
