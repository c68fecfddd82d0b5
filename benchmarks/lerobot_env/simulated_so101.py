"""Run lerobot-rollout for one episode of the simulated SO-101, and print its outcome. Runs in LeRobot's environment.

simulated_so101.py PYTHON ENV SEED EPISODE [options of lerobot-rollout]
"""

import json
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

from ideal_robot import JOINT_KEYS, IdealArm, IdealArmConfig
from lerobot.scripts import lerobot_rollout
from simulator_client import CAMERAS, SimulatorClient


class SimulatedArm(IdealArm):
    """Each command advances the simulator by one step."""

    def __init__(self, config, simulator, episode):
        super().__init__(config)
        self.simulator = simulator
        self.reply = simulator.send_request(episode=episode)

    @property
    def action_features(self):
        return dict.fromkeys(JOINT_KEYS, float)

    @property
    def observation_features(self):
        return self.action_features | {name: self.reply[name].shape for name in CAMERAS}

    def get_observation(self):
        positions = dict(zip(JOINT_KEYS, self.reply["state"].tolist(), strict=True))
        return positions | {name: self.reply[name] for name in CAMERAS}

    def send_action(self, action):
        if self.reply["done"]:
            raise KeyboardInterrupt  # as its user ends a rollout
        self.commands.append(action)
        self.reply = self.simulator.send_request(action=[float(action[key]) for key in JOINT_KEYS])
        return action


python, env, seed, episode, *options = sys.argv[1:]
sys.argv[1:] = ["--robot.type=ideal_arm", "--return_to_initial_position=false", "--play_sounds=false", *options]
with tempfile.TemporaryDirectory() as directory:
    robot = SimulatedArm(
        IdealArmConfig(calibration_dir=Path(directory)), SimulatorClient(python, env, seed), int(episode)
    )
    with mock.patch("lerobot.rollout.context.make_robot_from_config", lambda config: robot), suppress(SystemExit):
        lerobot_rollout.main()  # a dry run exits
print(json.dumps({"success": bool(robot.reply["success"]), "steps": len(robot.commands)}))
