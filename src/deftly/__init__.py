"""Diffusion models for robot manipulation.

Names are imported on first use, so ``import deftly`` is instant and loads no torch.
"""

import os

import lazy_loader

__version__ = "0.2.0"

# torch's idle threads spin for milliseconds by default. If any other program wants a core, that makes
# training twenty times slower; a short spin costs nothing on a quiet machine. It is read when torch loads.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
