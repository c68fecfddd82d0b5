"""Submodules whose weights are stored outside the run."""

from typing import Any

from torch import nn


class ExternalModules(nn.Module):
    """Its submodules move between devices and are traced as usual, but are excluded from every `state_dict`."""

    def __init__(self) -> None:
        super().__init__()
        self._prefix = ""
        self.register_load_state_dict_post_hook(_ignore_missing_keys)

    def state_dict(self, *arguments: Any, **keywords: Any) -> Any:
        return keywords.get("destination", {})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        self._prefix = prefix


def _ignore_missing_keys(module: ExternalModules, result: Any) -> None:
    result.missing_keys[:] = [key for key in result.missing_keys if not key.startswith(module._prefix)]
