"""Describes the fields of dataclasses as command-line flags, for the parser, `--help` and the reference."""

import ast
import inspect
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields, is_dataclass
from functools import cache
from itertools import pairwise
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints


class Metavar(NamedTuple):
    """`Annotated` metadata: the placeholder of a field's value in `--help`."""

    text: str
    is_positional: bool = False


@dataclass(frozen=True)
class Flag:
    """One option or positional argument of a command."""

    name: str
    item_type: Any
    """The type of each value: a class or a `Literal`."""
    nargs: int | str | None
    """As for argparse."""
    default: Any
    """`dataclasses.MISSING` if the flag is required."""
    docstring: str
    metavar: Metavar | None = None

    @property
    def is_required(self) -> bool:
        return self.default is MISSING

    @property
    def is_positional(self) -> bool:
        return self.metavar is not None and self.metavar.is_positional

    @property
    def choices(self) -> tuple[str, ...]:
        return get_args(self.item_type) if get_origin(self.item_type) is Literal else ()

    def format_usage(self) -> str:
        if self.item_type is bool:
            return format_flag("[no-]" * bool(self.default) + self.name)
        value = f"{{{','.join(self.choices)}}}" if self.choices else self.item_type.__name__.upper()
        value = self.metavar.text if self.metavar else value
        values = " ".join([value] * self.nargs) if isinstance(self.nargs, int) else value + " ..." * bool(self.nargs)
        return values if self.is_positional else f"{format_flag(self.name)} {values}"

    def format_default(self) -> str:
        """Return the default as it is typed, or an empty string if it is unset."""
        if self.is_required or self.default in (None, ()):
            return ""
        if self.item_type is bool:
            return "on" * self.default
        return " ".join(map(str, self.default)) if isinstance(self.default, tuple) else str(self.default)

    def format_description(self) -> str:
        """Return the docstring, without the default that it states if `default` replaces that."""
        return re.sub(r" (By default|Default:) .*", "", self.docstring) if self.format_default() else self.docstring


class FlagGroup(NamedTuple):
    title: str
    description: str
    flags: list[Flag]


def format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@cache
def _read_field_docstrings(cls: type) -> Mapping[str, str]:
    """Return the string literal that follows each field of `cls`, on one line. Python keeps none of them."""
    definition = ast.parse(inspect.getsource(cls)).body[0]
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(statement.target): " ".join(ast.literal_eval(following.value).split())
        for statement, following in pairwise(definition.body)
        if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr)
    }


def _create_flag(name: str, annotation: Any, default: Any, docstring: str) -> Flag:
    metavar = None
    if get_origin(annotation) is Annotated:
        annotation, metavar = get_args(annotation)
    if get_origin(annotation) in (Union, UnionType):
        *_, annotation = (member for member in get_args(annotation) if member is not NoneType)
    if get_origin(annotation) is not tuple:
        return Flag(name, annotation, None, default, docstring, metavar)
    item_types = get_args(annotation)
    variadic_nargs = "+" if default is MISSING else "*"
    nargs = variadic_nargs if item_types[-1] is ... else len(item_types)
    return Flag(name, item_types[0], nargs, default, docstring, metavar)


def list_flags(config: Any) -> list[Flag]:
    """Return a flag for each field of a dataclass. If `config` is an instance, its values are the defaults."""
    cls = config if isinstance(config, type) else type(config)
    annotations = get_type_hints(cls, include_extras=True)
    docstrings: dict[str, str] = {}
    for base in filter(is_dataclass, reversed(cls.__mro__)):
        docstrings |= _read_field_docstrings(base)
    return [
        _create_flag(name, annotations[name], getattr(config, name, MISSING), docstrings.get(name, ""))
        for name in (field.name for field in fields(cls) if field.metadata.get("is_flag", True))
    ]


def create_flag_group(title: str, config: Any) -> FlagGroup:
    """Return the flags of the dataclass instance `config`, described by its docstring."""
    return FlagGroup(title, " ".join(config.__doc__.split()), list_flags(config))


def list_flag_groups(config: Any) -> list[FlagGroup]:
    """Return one group for each field of `config`, all of which are dataclass instances."""
    return [
        create_flag_group(name.capitalize().replace("_rl", " RL").replace("_", " "), group)
        for name, group in vars(config).items()
    ]
