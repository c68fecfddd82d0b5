"""Selects where torch.compile is faster than eager execution: on CUDA, with Triton installed."""

import importlib.util

import torch

MIN_COMPILED_STEPS = 50_000
"""An unmeasured estimate of the step count from which compilation saves more than it takes, beside a CUDA graph."""


def can_compile(device: torch.device) -> bool:
    return device.type == "cuda" and importlib.util.find_spec("triton") is not None
