"""deftly's controller and guard, behind LeRobot's interface."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from lerobot.policies.pretrained import PreTrainedPolicy

import deftly_runtime
from deftly_runtime.errors import require
from deftly_runtime.guarded_policy import GuardedPolicy
from lerobot_policy_deftly.configuration_deftly import DeftlyConfig


def load_unguarded_policy(source: str, directory: Path = Path()) -> deftly_runtime.Policy:
    """Load a file or connect to a server. The guard is applied per row of the batch, by its controller."""
    if "://" in source:
        return deftly_runtime.connect(source, guard=False)
    return deftly_runtime.load(directory / source, guard=False)


class DeftlyPolicy(PreTrainedPolicy):
    config_class = DeftlyConfig
    name = "deftly"

    def __init__(self, config: DeftlyConfig, directory: Path = Path(), **kwargs: Any) -> None:
        super().__init__(config)
        self.policy = load_unguarded_policy(config.source, directory)
        options: dict[str, Any] = {
            "kinds": config.action_kinds,
            "low": config.low,
            "high": config.high,
            "max_step": config.max_step,
            "speed_scale": config.speed_scale,
            "rate": config.rate,
        }
        self.limits: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self.guard = deftly_runtime.Guard(self.policy, **self.limits)
        self.controllers: list[deftly_runtime.Controller | GuardedPolicy] = []
        if config.pose is None:
            self.guard.require_measured("Pass the robot's starting position, as an action, with --policy.pose.")
        names = self.guard.names.tolist()
        require(
            config.action_feature_names in (None, names),
            f"action_feature_names is {config.action_feature_names}, but the policy's actions are {names}.",
        )
        config.action_feature_names = names
        if not config.dry_run:  # the dry run prints the limits itself
            print(self.guard)

    @classmethod
    def from_pretrained(
        cls, pretrained_name_or_path: str | Path, *, config: Any = None, **kwargs: Any
    ) -> "DeftlyPolicy":
        return cls(config or DeftlyConfig.from_pretrained(pretrained_name_or_path), Path(pretrained_name_or_path))

    def reset(self) -> None:
        self.controllers = []

    def drop_queued_actions(self) -> None:
        """LeRobot calls this when the instruction changes. The guard keeps its last command."""
        for controller in self.controllers:
            controller.drop_queued_actions()

    def _extract_observation(self, batch: dict[str, Any], row: int) -> dict[str, Any]:
        observation = {}
        for name in self.policy.spec.observations:
            key = self.config.keys.get(name, name)
            modality = self.policy.spec.modalities.get(name)
            require(
                key in batch, f"The policy takes {name!r}, but LeRobot gives {list(batch)}. Map it with --policy.keys."
            )
            value = batch[key] if isinstance(batch[key], str) else batch[key][row]
            if modality is not None and modality.kind == "image":  # LeRobot's images are channel-first, in [0, 1]
                value = (255 * value).round().to(torch.uint8).permute(1, 2, 0)
            observation[name] = value if isinstance(value, str) else value.cpu().numpy()
        return observation

    def _create_controller(self) -> deftly_runtime.Controller | GuardedPolicy:
        controller = (
            deftly_runtime.Controller(self.policy, **self.limits)
            if self.config.realtime
            else GuardedPolicy(self.policy, self.guard, realtime=False)
        )
        controller.reset(pose=self.config.pose)
        return controller

    def select_action(self, batch: dict[str, Any], **kwargs: Any) -> torch.Tensor:
        batch_size = next(
            len(value) for key, value in batch.items() if key.startswith("observation") and value is not None
        )
        observations = [self._extract_observation(batch, row) for row in range(batch_size)]
        if self.config.dry_run:
            result = deftly_runtime.dry_run(self.policy, lambda: observations[0], frames=1, **self.limits)
            print(result)
            raise SystemExit(not result.ok)
        self.controllers = self.controllers or [self._create_controller() for _ in observations]
        actions = [
            controller.act(observation) if isinstance(controller, GuardedPolicy) else controller.step(observation)
            for controller, observation in zip(self.controllers, observations, strict=True)
        ]
        return torch.from_numpy(np.stack(actions))

    def forward(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("This policy supports only select_action. It blends its own chunks.")

    predict_action_chunk = get_optim_params = forward
