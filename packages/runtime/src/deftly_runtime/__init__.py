"""Runs a deftly policy on a robot with only NumPy and onnxruntime. Public names are imported lazily."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from deftly_runtime.client import connect as connect
    from deftly_runtime.controller import Controller as Controller
    from deftly_runtime.dry_run_check import dry_run as dry_run
    from deftly_runtime.errors import DeftlyError as DeftlyError
    from deftly_runtime.errors import InputError as InputError
    from deftly_runtime.errors import NonFiniteError as NonFiniteError
    from deftly_runtime.guard import Guard as Guard
    from deftly_runtime.onnx_loader import load as load
    from deftly_runtime.policy import Policy as Policy
    from deftly_runtime.trials import Trials as Trials

_MODULES = {
    "Controller": "controller",
    "DeftlyError": "errors",
    "Guard": "guard",
    "InputError": "errors",
    "NonFiniteError": "errors",
    "Policy": "policy",
    "Trials": "trials",
    "connect": "client",
    "dry_run": "dry_run_check",
    "load": "onnx_loader",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'deftly_runtime' has no attribute {name!r}")
    return getattr(import_module(f"deftly_runtime.{_MODULES[name]}"), name)
