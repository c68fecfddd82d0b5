"""Registers the policy type `deftly` with LeRobot, which finds the other modules by their names."""

from lerobot_policy_deftly.configuration_deftly import DeftlyConfig as DeftlyConfig
