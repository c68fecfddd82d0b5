"""A table and its objects, as rectangles in meters. For a person at the table, x points right and y points away."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from deftly.errors import require
from deftly.files import StrPath, read_json
from deftly.options import convert_value
from deftly.specs import Array

MAX_OBJECT_COUNT = 200
MAX_LENGTH = 10.0
Length = Annotated[float, msgspec.Meta(gt=0, le=MAX_LENGTH)]
Coordinate = Annotated[float, msgspec.Meta(ge=-1000, le=1000)]


class SceneObject(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: Annotated[str, msgspec.Meta(min_length=1, max_length=200)]
    size: Annotated[list[Length], msgspec.Meta(min_length=2, max_length=3)]
    """Along the object's x and y axes. An optional third value, here and in `position`, is passed through."""
    position: Annotated[list[Coordinate], msgspec.Meta(min_length=2, max_length=3)]
    yaw: Coordinate = 0.0
    """In radians, counterclockwise as seen from above."""


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    size: tuple[Length, Length]
    centre: tuple[Coordinate, Coordinate] = (0.0, 0.0)


class _SceneFile(msgspec.Struct, forbid_unknown_fields=True):
    table: Table
    objects: Annotated[list[SceneObject], msgspec.Meta(min_length=1, max_length=MAX_OBJECT_COUNT)]


@dataclass(frozen=True)
class Scene:
    table: Table
    items: list[SceneObject]

    @classmethod
    def read(cls, source: StrPath | dict[str, Any]) -> "Scene":
        """Parse a JSON file or an equivalent dict. Raises `InputError` for an invalid field or a duplicate name."""
        fields = source if isinstance(source, dict) else read_json(Path(source).expanduser())
        parsed = convert_value(fields, _SceneFile, "scene (its lengths are in meters)")
        name, count = Counter(item.name for item in parsed.objects).most_common(1)[0]
        require(count == 1, f"{count} objects are named {name!r}. Number them, so that each move identifies one.")
        return cls(parsed.table, parsed.objects)

    @property
    def sizes(self) -> Array:
        """``(N, 2)``, in meters."""
        return np.array([item.size[:2] for item in self.items])

    @property
    def poses(self) -> Array:
        """``(N, 3)``: x and y relative to the table's center, and yaw."""
        return np.array([[*item.position[:2], item.yaw] for item in self.items]) - [*self.table.centre, 0]
