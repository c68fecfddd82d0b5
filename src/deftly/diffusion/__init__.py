"""Diffusion and flow models on any space, independent of policies and datasets.

Throughout, ``x = alpha(t)·clean + sigma(t)·noise``, where ``t = 0`` is data and ``t = 1`` is noise.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
