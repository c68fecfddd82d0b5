"""The table of commands, and the parser of their arguments. Nothing imports torch until a command is called."""

import argparse
import difflib
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from deftly.cli import arranging, augmentation, datasets, grasping, planning, policies, robots
from deftly.cli.base import Command
from deftly.cli.flags import Flag, format_flag, list_flags
from deftly.cli.help import format_help, list_command_groups
from deftly.errors import InputError, require
from deftly.options import RENAMED_OPTIONS

COMMANDS: dict[str, type[Command]] = {
    re.sub(r"\B([A-Z])", r"-\1", name).lower(): value
    for module in (arranging, augmentation, datasets, grasping, planning, policies, robots)
    for name, value in vars(module).items()
    if isinstance(value, type) and issubclass(value, Command) and value is not Command and name[0] != "_"
}
_SAMPLING_COMMANDS = ("train", "eval", "configure", "export", "serve")
_REMOVED_FLAGS = {
    "warm_start": (_SAMPLING_COMMANDS, "For faster sampling, lower --sampling-steps or use deftly distill."),
    "replan": (_SAMPLING_COMMANDS, "--n-executed sets how many actions are executed between predictions."),
    "tolerance": (_SAMPLING_COMMANDS, "It applied to the adaptive sampler. Use --sampler heun with --sampling-steps."),
    "complete": (("grasp",), "To grasp completed shapes, run deftly reconstruct and pass its output to grasp."),
    "camera": (("grasp",), "It applied to --complete. deftly reconstruct takes it."),
}
"""For each flag of release 0.1.0 that has no successor, the commands that took it and the remedy."""
_FLAG_SYNONYMS = {
    "bs": "batch_size",
    "epochs": "steps",
    "lr": "learning_rate",
    "output": "out",
    "output_dir": "out",
    "wd": "weight_decay",
}
"""Names that are common in other tools, and that a search for similar spellings would miss."""


class _ArgumentParser(argparse.ArgumentParser):
    def __init__(self, program: str) -> None:
        super().__init__(program, add_help=False, allow_abbrev=False, argument_default=argparse.SUPPRESS)
        self._negative_number_matcher = re.compile(r"-(\.?\d|inf)")  # argparse would take -inf for a flag

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help.")

    def add_flag(self, flag: Flag) -> None:
        keywords: dict[str, Any] = {"nargs": flag.nargs, "metavar": flag.metavar and flag.metavar.text}
        keywords |= {"choices": flag.choices} if flag.choices else {"type": flag.item_type}
        if flag.is_positional:
            self.add_argument(flag.name, **keywords)
        elif flag.item_type is bool:
            self.add_argument(format_flag(flag.name), action=argparse.BooleanOptionalAction)
        else:
            self.add_argument(format_flag(flag.name), required=flag.is_required, **keywords)


def _describe_unknown_flag(command_name: str, name: str, valid_names: Collection[str]) -> str:
    flag = format_flag(name)
    base_name = name.removeprefix("no_")
    if base_name in RENAMED_OPTIONS:
        new_name = name.removesuffix(base_name) + RENAMED_OPTIONS[base_name]
        if new_name in valid_names:
            return f"{flag} has been renamed to {format_flag(new_name)}."
    commands, remedy = _REMOVED_FLAGS.get(base_name, ((), ""))
    if command_name in commands:
        return f"{flag} has been removed. {remedy}"
    synonym = _FLAG_SYNONYMS.get(name, "")
    completions = [valid_name for valid_name in valid_names if name and valid_name.startswith(name)]
    matches = (
        [synonym] if synonym in valid_names else completions or difflib.get_close_matches(name, valid_names, 1, 0.7)
    )
    hint = (
        f"Did you mean {' or '.join(map(format_flag, matches))}?" if matches else f"See deftly {command_name} --help."
    )
    return f"deftly {command_name} has no option {flag}. {hint}"


def _normalize_flags(command_name: str, arguments: Sequence[str], flags: Mapping[str, Flag]) -> list[str]:
    """Return `arguments` with hyphens in every flag. Raises `InputError` for an unknown or a repeated flag."""
    valid_names = [name for name, flag in flags.items() if not flag.is_positional]
    valid_names += [f"no_{name}" for name in valid_names if flags[name].item_type is bool]
    normalized = list(arguments)
    seen_names = set()
    for index, argument in enumerate(arguments):
        if argument == "--":
            break
        if not (match := re.fullmatch(r"--([^=\s]+)(=.*)?", argument, re.DOTALL)):
            continue
        name = match[1].replace("-", "_")
        if name not in valid_names:
            raise InputError(_describe_unknown_flag(command_name, name, valid_names))
        require(  # argparse would silently keep only the last values
            not (name in seen_names and name in flags and flags[name].nargs),
            f"Pass {format_flag(name)} once, followed by all its values.",
        )
        seen_names.add(name)
        normalized[index] = format_flag(name) + (match[2] or "")
    return normalized


def parse_command(name: str, summary: str, arguments: Sequence[str]) -> Command:
    """Return the command `name` with its `arguments` parsed.

    Raises:
        InputError: If a flag is unknown, missing or of the wrong type.
        SystemExit: After printing the help, which starts with `summary`.
    """
    command_class = COMMANDS[name]
    if {"-h", "--help", "--help-all"} & set(arguments):
        print(format_help(name, summary, command_class, describe_all="--help-all" in arguments))
        raise SystemExit(0)
    flags: dict[str, Flag] = {}
    for group in list_command_groups(command_class):
        flags |= {flag.name: flag for flag in group.flags if flag.name not in flags}  # finetune's forms share some
    parser = _ArgumentParser(f"deftly {name}")
    for flag in flags.values():
        parser.add_flag(flag)
    namespace = parser.parse_args(_normalize_flags(name, arguments, flags))
    values = vars(namespace)
    values |= {key: tuple(value) for key, value in values.items() if isinstance(value, list)}
    field_values = {flag.name: values.pop(flag.name) for flag in list_flags(command_class) if flag.name in values}
    return command_class(**field_values, options=values)
