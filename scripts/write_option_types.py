"""Writes src/deftly/option_types.py from the config dataclasses. `make format` runs it, and a test keeps it current."""

import ast
import inspect
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from deftly.algorithms.config import ContinualConfig, DistillConfig, TrainConfig
from deftly.algorithms.online_rl.config import OnlineConfig
from deftly.policies.config import INFERENCE_OPTIONS
from deftly_runtime.guard import LIMIT_OPTIONS, Guard
from deftly_runtime.specs import ActionKind

MODULE_PATH = Path(__file__).parents[1] / "src/deftly/option_types.py"
HEADER = '''"""The types of ``**options``. Generated from the configs by scripts/write_option_types.py."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Literal, TypedDict

from numpy.typing import ArrayLike

from deftly_runtime.specs import ActionKind

if TYPE_CHECKING:
    from deftly.training.callbacks import Callback
'''
SUITE_PARAMETERS = ("episodes", "seed")
"""Options of `train` that `suite` declares as its own parameters."""
TRAIN_PARAMETERS = {
    "config": "str | PathLike[str] | None",
    "checkpoint_seconds": "float",
    "callbacks": 'Sequence["Callback"]',
}
"""Parameters of `train` that `suite` passes on."""
ENGINE_PARAMETERS = {"device": "str", "precision": 'Literal["float32", "int8"]'}
"""Parameters of `load` that `evaluate` takes as options."""


def format_type(annotation: Any) -> str:
    """Return the source text of the type that `apply_options` accepts for a field of the type `annotation`."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if annotation == ActionKind:
        return "ActionKind"
    if origin is Literal:
        return f"Literal{list(arguments)}".replace("'", '"')
    if origin in (Union, UnionType):
        return " | ".join(map(format_type, arguments))
    if origin is tuple:
        item_type = format_type(arguments[0])
        accepts_single_item = arguments[0] is str or get_origin(arguments[0]) is Literal
        return f"{item_type} | " * accepts_single_item + f"Sequence[{item_type}]"
    return "None" if annotation is NoneType else annotation.__name__


def list_option_types(config_class: Any) -> dict[str, str]:
    """Return the type of each option of a config dataclass, without its groups."""
    types: dict[str, str] = {}
    for field in fields(config_class):
        types |= list_option_types(field.type) if is_dataclass(field.type) else {field.name: format_type(field.type)}
    return types


def list_guard_types() -> dict[str, str]:
    """Return the annotations of the limits of `Guard` as written, which keeps the alias `ArrayLike`."""
    nodes = ast.walk(ast.parse(inspect.getsource(Guard)))
    constructor = next(node for node in nodes if isinstance(node, ast.FunctionDef) and node.name == "__init__")
    types = {parameter.arg: ast.unparse(parameter.annotation) for parameter in constructor.args.kwonlyargs}
    return select_types(types, LIMIT_OPTIONS)


def select_types(types: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    return {name: types[name] for name in names}


def format_class(name: str, base: str, docstring: str, types: Mapping[str, str]) -> str:
    lines = [f"class {name}({base}, total=False):", f'    """{docstring}"""', ""]
    return "\n".join(lines + [f"    {key}: {annotation}" for key, annotation in types.items()]) + "\n"


def generate_module() -> str:
    train_types = list_option_types(TrainConfig)
    shared_types = {name: annotation for name, annotation in train_types.items() if name not in SUITE_PARAMETERS}
    classes = [
        format_class("_SharedTrainOptions", "TypedDict", "The options of both `train` and `suite`.", shared_types),
        format_class(
            "TrainOptions",
            "_SharedTrainOptions",
            "The options of `train` and `build_model`: the fields of the groups in `TrainConfig`.",
            select_types(train_types, SUITE_PARAMETERS),
        ),
        format_class(
            "SuiteOptions",
            "_SharedTrainOptions",
            "The options of `suite`: the keywords of `train`, except `episodes` and `seed`.",
            TRAIN_PARAMETERS,
        ),
        format_class(
            "DistillOptions",
            "TypedDict",
            "The options of `distill`: the fields of the groups in `DistillConfig`.",
            list_option_types(DistillConfig),
        ),
        format_class(
            "OnlineOptions",
            "TypedDict",
            "The options of `finetune` with `env`: the fields of `OnlineConfig`.",
            list_option_types(OnlineConfig),
        ),
        format_class(
            "ContinualOptions",
            "TypedDict",
            "The options of `finetune` with `data`: the fields of the groups in `ContinualConfig`.",
            list_option_types(ContinualConfig),
        ),
        format_class(
            "InferenceOptions",
            "TypedDict",
            "The options that can change without retraining: `n_executed` and the fields of `SamplingConfig`.",
            select_types(train_types, INFERENCE_OPTIONS),
        ),
        format_class(
            "LoadOptions",
            "InferenceOptions",
            "The options of `load` and `steer`: `InferenceOptions` and the limits of `Guard`.",
            list_guard_types(),
        ),
        format_class(
            "EvaluateOptions",
            "InferenceOptions",
            "The options of `evaluate`: `InferenceOptions`, and `device` and `precision` as for `load`.",
            ENGINE_PARAMETERS,
        ),
    ]
    return "\n\n".join([HEADER, *classes])


if __name__ == "__main__":
    MODULE_PATH.write_text(generate_module(), encoding="utf-8")
