"""Formats the `--help` of a command."""

import shutil
import textwrap
from collections.abc import Iterator

from deftly.cli.base import Command
from deftly.cli.flags import Flag, FlagGroup, format_flag, list_flags

DESCRIPTION_COLUMN = 28
MIN_WIDTH = 60
MAX_WIDTH = 120


def list_command_groups(command_class: type[Command]) -> list[FlagGroup]:
    """Return every flag of a command, in the order of `--help`."""
    own_flags = sorted(list_flags(command_class), key=lambda flag: flag.name == "json")
    groups = [FlagGroup("Options", "", own_flags), *command_class.list_option_groups()]
    common_names = command_class.common_flags
    if not common_names:
        return groups
    flags = {flag.name: flag for group in groups for flag in group.flags}
    other_groups = (
        group._replace(flags=[flag for flag in group.flags if flag.name not in common_names])
        for group in (*groups[1:], groups[0]._replace(title="Output"))
    )
    common_group = FlagGroup("Common options", "", [flags[name] for name in common_names])
    return [common_group, *(group for group in other_groups if group.flags)]


def list_usages(name: str, command_class: type[Command]) -> list[str]:
    arguments = [
        flag.format_usage() if flag.is_required else f"[{flag.format_usage()}]"
        for flag in list_flags(command_class)
        if flag.is_required or flag.is_positional
    ]
    return [f"deftly {name} {usage} [OPTIONS]" for usage in command_class.usages] or [
        " ".join(["deftly", name, *arguments, "[OPTIONS]"])
    ]


def _wrap_text(text: str, first_prefix: str, indent: int) -> list[str]:
    width = min(max(shutil.get_terminal_size().columns, MIN_WIDTH), MAX_WIDTH)
    return textwrap.wrap(
        text, width, initial_indent=first_prefix, subsequent_indent=" " * indent, break_on_hyphens=False
    )


def _format_entry(label: str, text: str) -> Iterator[str]:
    """Yield the lines of `text` in the description column, beside `label` if that fits."""
    prefix = f"  {label}"
    if len(prefix) + 2 > DESCRIPTION_COLUMN or not text:
        yield prefix
        prefix = ""
    yield from _wrap_text(text, prefix.ljust(DESCRIPTION_COLUMN), DESCRIPTION_COLUMN)


def _format_flag_entry(flag: Flag) -> Iterator[str]:
    default = flag.format_default()
    text = flag.format_description() + f" Default: {default}." * bool(default)
    return _format_entry(flag.format_usage(), text.strip())


def format_help(name: str, summary: str, command_class: type[Command], describe_all: bool = False) -> str:
    """Return the help text. Unless `describe_all`, a command with `common_flags` only names its other flags."""
    groups = list_command_groups(command_class)
    described_count = 1 if command_class.common_flags and not describe_all else len(groups)
    lines = ["usage: " + "\n       ".join(list_usages(name, command_class)), "", *_wrap_text(summary, "", 0)]
    for group in groups[:described_count]:
        lines += ["", f"{group.title}:", *_wrap_text(group.description, "  ", 2)]
        lines += [line for flag in group.flags for line in _format_flag_entry(flag)]
    if groups[described_count:]:
        lines += ["", f"Other options, which `deftly {name} --help-all` describes:"]
    for group in groups[described_count:]:
        lines += _format_entry(group.title, " ".join(format_flag(flag.name) for flag in group.flags))
    return "\n".join(lines)
