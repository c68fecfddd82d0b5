"""Imports roma at first use, because it loads torch's compiler, which takes longer to import than torch itself."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name.startswith("_"):  # introspection tools request such names
        raise AttributeError(name)
    return getattr(import_module("roma"), name)
