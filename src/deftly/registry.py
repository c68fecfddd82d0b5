"""The component registry. Built-in and third-party components register in the same way. Needs no torch.

A component is a frozen dataclass: its fields are its options, and its methods depend on its kind. Users and stored
runs name a component by a *specifier*, such as ``unet`` or ``huber(delta=0.5)``, and never by an import path.
"""

import ast
import re
from collections.abc import Callable
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from typing import Any, Literal, get_args

from deftly.errors import InputError, require, require_choice
from deftly.options import convert_value

ComponentKind = Literal["encoder", "backbone", "transform", "loss", "sampler", "algorithm", "env", "format"]
ENTRY_POINT_GROUP = "deftly.plugins"

_NAME = r"[A-Za-z0-9_][\w+.-]*"
_components: dict[str, dict[str, type]] = {kind: {} for kind in get_args(ComponentKind)}


def register_component[T](kind: ComponentKind, name: str) -> Callable[[type[T]], type[T]]:
    """Return a class decorator that registers a dataclass as the component `name`.

    Args:
        kind: encoder, backbone, transform, loss, sampler, algorithm, env or format.
        name: What options such as ``--backbone`` call it: letters, digits and ``_+.-``.

    Raises:
        InputError: If `kind` or `name` is invalid, the class is not a dataclass, or another class has this name.
    """
    require_choice("component kind", kind, _components)
    require(re.fullmatch(_NAME, name), f"The component name {name!r} may contain only letters, digits and _+.-")

    def register(component_class: type[T]) -> type[T]:
        path = _get_class_path(component_class)
        require(is_dataclass(component_class), f"{path} must be a dataclass. Put @dataclass below @register_component.")
        # The same class path may register again, as when a notebook cell is executed twice.
        existing_path = _get_class_path(_components[kind].get(name, component_class))
        require(existing_path == path, f"{path} and {existing_path} both register the {kind} {name!r}. Rename one.")
        _components[kind][name] = component_class
        return component_class

    return register


def _get_class_path(component_class: type) -> str:
    return f"{component_class.__module__}.{component_class.__qualname__}"


@cache
def load_plugins() -> tuple[str, ...]:
    """Import every module in the entry point group ``deftly.plugins``, once. Return a message for each failure."""
    from importlib.metadata import entry_points

    failures = []
    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry_point.load()
        except Exception as error:  # a broken plugin must not disable the built-in components
            failures.append(f"The plugin {entry_point.name!r} failed to load: {type(error).__name__}: {error}")
    return tuple(failures)


def list_components(kind: ComponentKind, *, include_plugins: bool = True) -> dict[str, Any]:
    """Return the registered classes of `kind` by name. `include_plugins` first imports the installed plugins."""
    if include_plugins:
        load_plugins()
    return dict(_components[kind])


def get_component_class(kind: ComponentKind, name: str) -> Any:
    """Return the class registered as `name`. Plugins are imported only if the name is not registered yet.

    Raises:
        InputError: If no component has this name.
    """
    if name not in _components[kind]:
        failures = load_plugins()
        try:
            require_choice(kind, name, _components[kind])
        except InputError as error:
            hint = failures or [f"If a plugin provides the {kind}, install or import it."]
            raise InputError(" ".join([str(error), *hint])) from None
    return _components[kind][name]


def get_component_name(specifier: str) -> str:
    """Return the name in `specifier`, without its options."""
    return specifier.partition("(")[0].strip()


def create_component(kind: ComponentKind, specifier: str, **defaults: Any) -> Any:
    """Instantiate the component that `specifier` names, such as ``huber(delta=0.5)``. Options are Python literals.

    Args:
        defaults: Options that apply unless `specifier` sets them.

    Raises:
        InputError: If the name is unknown, or an option is unknown or has the wrong type.
    """
    name = get_component_name(specifier)
    component_class = get_component_class(kind, name)
    try:
        call = ast.parse(f"component{specifier.strip().removeprefix(name) or '()'}", mode="eval").body
        if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name) or call.args:
            raise ValueError
        options = {str(keyword.arg): ast.literal_eval(keyword.value) for keyword in call.keywords}
    except (SyntaxError, ValueError, TypeError, RecursionError):
        raise InputError(f"Cannot parse the {kind} {specifier!r}. Write NAME or NAME(OPTION=VALUE, ...).") from None
    return convert_value(defaults | options, component_class, f"option of the {kind} {name!r}")


def format_component(component: Any) -> str:
    """Return the specifier of a registered component, with every option that is set, so that defaults may change.

    Raises:
        InputError: If the class of `component` is not registered.
    """
    names = [name for table in _components.values() for name, entry in table.items() if entry is type(component)]
    require(names, f"{_get_class_path(type(component))} is not registered. Decorate it with register_component.")
    options = ", ".join(
        f"{field.name}={value!r}"
        for field in fields(component)
        if (value := getattr(component, field.name)) is not None or field.default not in (None, MISSING)
    )
    return f"{names[0]}({options})" if options else names[0]
