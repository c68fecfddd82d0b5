"""Converts dataclasses to and from JSON through an explicit table of stored keys. Needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType, get_original_bases
from typing import Any, Union, get_args, get_origin, get_type_hints

import msgspec

from deftly.errors import InputError, require

TYPE_KEY = "type"


@cache
def _get_field_types(record_class: type) -> dict[str, Any]:
    """Return the annotations of a dataclass, with the type arguments of a generic base class substituted."""
    arguments: dict[Any, Any] = {}
    for base in get_original_bases(record_class):
        arguments |= dict(zip(getattr(get_origin(base), "__type_params__", ()), get_args(base), strict=False))
    return {name: arguments.get(annotation, annotation) for name, annotation in get_type_hints(record_class).items()}


@dataclass(frozen=True)
class Schema:
    """A stored format. Only what it lists is written or accepted, so renaming a field cannot change the format."""

    records: Mapping[type, str]
    """For each dataclass, its stored keys, separated by spaces. ``key=field`` where the field has another name."""
    tags: Mapping[str, type]
    """The subclasses that may stand where a base class is annotated, by the value of their key ``type``."""

    def get_fields(self, record_class: type) -> dict[str, str]:
        """Return the field name for each stored key."""
        return {entry.partition("=")[0]: entry.rpartition("=")[2] for entry in self.records[record_class].split()}

    def encode(self, value: Any) -> Any:
        if type(value) not in self.records:
            return list(map(self.encode, value)) if isinstance(value, tuple) else value
        tags = [name for name, record_class in self.tags.items() if record_class is type(value)]
        return ({TYPE_KEY: tags[0]} if tags else {}) | {
            key: self.encode(getattr(value, name)) for key, name in self.get_fields(type(value)).items()
        }

    def decode(self, value: Any, annotation: Any, location: str) -> Any:
        """Build an instance of `annotation`. Raises `InputError`, which names `location`, for any mismatch."""
        arguments = get_args(annotation)
        if get_origin(annotation) in (Union, UnionType) and arguments[1:] == (NoneType,):
            return None if value is None else self.decode(value, arguments[0], location)
        if get_origin(annotation) is tuple and isinstance(value, list) and self._is_record(arguments[0]):
            return tuple(self.decode(item, arguments[0], f"{location}[{index}]") for index, item in enumerate(value))
        try:
            if self._is_record(annotation):
                return self._decode_record(dict(msgspec.convert(value, dict[str, Any])), annotation, location)
            return msgspec.convert(value, annotation)
        except (msgspec.ValidationError, TypeError) as error:
            raise InputError(f"Invalid {location}: {error}") from None

    def _is_record(self, annotation: Any) -> bool:
        return annotation in self.records or any(annotation in tagged.__mro__ for tagged in self.tags.values())

    def _decode_record(self, value: dict[str, Any], annotation: Any, location: str) -> Any:
        record_class = annotation
        if any(issubclass(tagged, annotation) for tagged in self.tags.values()):
            tag = value.pop(TYPE_KEY, None)
            record_class = self.tags.get(tag, NoneType)
            require(issubclass(record_class, annotation), f"Invalid {location}: unknown type {tag!r}. Upgrade deftly.")
        names = self.get_fields(record_class)
        for key in value:
            require(key in names, f"Invalid {location}: unknown key `{key}`. Remove or correct it, or upgrade deftly.")
        annotations = _get_field_types(record_class)
        return record_class(
            **{
                names[key]: self.decode(item, annotations[names[key]], f"{location}.{key}")
                for key, item in value.items()
            }
        )
