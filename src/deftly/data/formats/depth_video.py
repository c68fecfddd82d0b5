"""LeRobot's depth video, whose frames are 12-bit codes of a linear or a logarithmic scale."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from deftly.errors import require_choice
from deftly.specs import Array

DEPTH_PIXEL_FORMAT = "gray12le"
CODE_COUNT = 4096
UNITS_PER_METER = {"m": 1, "mm": 1000}


class DepthQuantizer(NamedTuple):
    """The range and the shift are in meters, and depths in `unit`. The defaults are LeRobot's."""

    depth_min: float = 0.01
    depth_max: float = 10.0
    shift: float = 3.5
    use_log: bool = True
    unit: str = "mm"

    @classmethod
    def from_entry(cls, entry: Mapping[str, Any]) -> "DepthQuantizer":
        info = entry.get("info") or {}
        unit = info.get("depth_unit") or "mm"
        require_choice("depth_unit", unit, UNITS_PER_METER)
        return cls(unit=unit, **{name: info[f"video.{name}"] for name in cls._fields if f"video.{name}" in info})

    def list_depths(self) -> Array:
        """Return each code's depth ``(CODE_COUNT,)``. Code 0 is a sensor's 0, which marks a missing measurement."""
        if self.use_log:
            meters = np.geomspace(self.depth_min + self.shift, self.depth_max + self.shift, CODE_COUNT) - self.shift
        else:
            meters = np.linspace(self.depth_min, self.depth_max, CODE_COUNT)
        return (np.r_[0, meters[1:]] * UNITS_PER_METER[self.unit]).astype(np.float32)

    def quantize_depth(self, depth: Array) -> Array:
        """Return the uint16 code of the nearest depth."""
        depths = self.list_depths()
        return np.searchsorted((depths[1:] + depths[:-1]) / 2, np.nan_to_num(depth, posinf=0)).astype(np.uint16)
