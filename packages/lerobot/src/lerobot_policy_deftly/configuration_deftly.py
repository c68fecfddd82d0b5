"""The options that LeRobot's commands take as --policy.NAME."""

from dataclasses import dataclass, field

from lerobot.configs import PreTrainedConfig


@PreTrainedConfig.register_subclass("deftly")
@dataclass
class DeftlyConfig(PreTrainedConfig):
    source: str = "policy.onnx"
    """An exported file, relative to the policy's directory, or a server's ws:// address."""
    keys: dict[str, str] = field(default_factory=dict)
    """LeRobot's name for each of the policy's observations, where they differ."""
    dry_run: bool = False
    """Compare the first observation with the training data, and stop before anything moves."""
    realtime: bool = True
    """Compute chunks while the arm moves, and never step faster than the rate. Set it to false in a simulator."""
    rate: float | None = None
    """The loop's rate in Hz, if it is not the policy's own."""
    speed_scale: float | None = None
    """Above 0 and at most 1. Multiplies every speed limit."""
    action_kinds: list[str] | None = None
    low: list[float] | None = None
    high: list[float] | None = None
    max_step: list[float] | None = None
    pose: list[float] | None = None
    """The robot's position at the start of each episode, as an action. Needed only if no observation measures it."""
    action_feature_names: list[str] | None = None
    """The policy's order of joints, by which LeRobot reorders the robot's. The policy fills it in."""
    device: str | None = "cpu"
    push_to_hub: bool = False

    observation_delta_indices = action_delta_indices = reward_delta_indices = None

    def validate_features(self) -> None:
        """The runtime validates every observation."""

    def get_optimizer_preset(self) -> None:
        raise NotImplementedError("Train this policy with deftly train.")

    get_scheduler_preset = get_optimizer_preset
