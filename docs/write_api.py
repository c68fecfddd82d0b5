"""Writes api.md and commands.md from the source. `make format` runs it, and a test keeps the pages current."""

import ast
import re
import textwrap
from functools import cache
from pathlib import Path

import griffe

from deftly.cli.commands import COMMANDS
from deftly.cli.help import list_command_groups, list_usages
from deftly.cli.main import COMMAND_SUMMARIES

DOCS_DIRECTORY = Path(__file__).parent
SOURCE_DIRECTORIES = {
    "deftly": DOCS_DIRECTORY.parent / "src",
    "deftly_runtime": DOCS_DIRECTORY.parent / "packages/runtime/src",
}
PUBLIC_MODULES = ("deftly", "deftly.diffusion", "deftly.grasping", "deftly.planning")
MAX_LINE_LENGTH = 116
API_INTRODUCTION = """# Python reference

Every public name, generated from the source by `make format`. A function's `options` are the flags of its command,
with underscores: the [command reference](commands.md) gives their defaults. `StrPath` is a `str` or a path, `Array` is
a NumPy array, and `DataSource` is anything that `open_dataset` takes.
"""
COMMANDS_INTRODUCTION = """# Command reference

Every option of every command, generated from the source by `make format`. `deftly COMMAND --help` prints the same text.

- `...` marks an option that takes several values, separated by spaces.
- An option without a value is a switch, which `--no-NAME` turns off.
- Where the Default column is empty, the option is unset, and its description says what that means.
- For `train`, `distill` and `finetune`, flags override `--config`, which overrides `--recipe` and the defaults.
  The file is a JSON object of the options that the Python function takes as `**options`, such as
  `{"batch_size": 256, "obs": ["state"]}`. Each run stores its own in `config.json`. The data, the environment and the
  output directory are always given on the command line.
- The exit status is 0 on success, 2 for invalid input, 130 after SIGINT, 143 after SIGTERM, and 1 for other failures.
"""


@cache
def load_modules():
    """Parse both packages without importing them."""
    loader = griffe.GriffeLoader(search_paths=list(SOURCE_DIRECTORIES.values()), allow_inspection=False)
    for package_name in SOURCE_DIRECTORIES:
        loader.load(package_name, try_relative_path=False)
    return loader.modules_collection


@cache
def list_public_objects(module_name):
    """Return the definition of each name that the package re-exports with ``from module import name as name``."""
    directory = SOURCE_DIRECTORIES["deftly"] / module_name.replace(".", "/")
    tree = ast.parse(max(directory.glob("__init__.py*")).read_text(encoding="utf-8"))  # the stub, if there is one
    paths = {
        alias.name: f"{module_name}." * statement.level + f"{statement.module}.{alias.name}"
        for statement in tree.body
        if isinstance(statement, ast.ImportFrom)
        for alias in statement.names
        if alias.asname
    }
    names = sorted(paths, key=lambda name: (name.lower(), name))
    return {name: resolve_alias(load_modules()[paths[name]]) for name in names}


def resolve_alias(member):
    return member.final_target if member.is_alias else member


def indent_lines(lines):
    return [textwrap.indent(line, "    ") for line in lines]


def format_docstring(member):
    return indent_lines(member.docstring.value.splitlines()) if member.docstring else []


def format_signature(name, function):
    """Return the lines of the signature: one, or one per parameter if that is too long."""
    parameters = []
    for parameter in function.parameters:
        kind = parameter.kind.name
        if kind == "keyword_only" and not any(text.startswith("*") for text in parameters):
            parameters.append("*")
        prefix = {"var_positional": "*", "var_keyword": "**"}.get(kind, "")
        annotation = f": {parameter.annotation}" if parameter.annotation else ""
        default = f" = {parameter.default}" if parameter.default is not None and not prefix else ""
        if parameter.name not in ("self", "cls"):
            parameters.append(prefix + parameter.name + annotation + default)
    returns = f" -> {function.returns}" if function.returns and function.name != "__init__" else ""
    line = f"{name}({', '.join(parameters)}){returns}"
    if len(line) <= MAX_LINE_LENGTH:
        return [line]
    return [f"{name}(", *indent_lines(f"{parameter}," for parameter in parameters), f"){returns}"]


def format_function(name, function):
    signatures = [line for overload in function.overloads or [function] for line in format_signature(name, overload)]
    return signatures + format_docstring(function)


def format_attribute(attribute):
    """Return the lines of a field or a property. A group of a config is followed by the group's own fields."""
    value = "" if attribute.value is None or is_assigned_in_constructor(attribute) else f" = {attribute.value}"
    annotation = f": {attribute.annotation}" if attribute.annotation else ""
    suffix = "  (property)" * ("property" in attribute.labels)
    lines = [f".{attribute.name}{annotation}{value}{suffix}", *format_docstring(attribute)]
    if re.fullmatch(r": \w+Config", annotation) and value.startswith(f" = {attribute.annotation}("):
        group = resolve_alias(load_modules()[attribute.annotation.canonical_path])
        lines += format_docstring(group)
        lines += indent_lines(
            line for field in list_members(group) if is_field(field) for line in format_attribute(field)
        )
    return lines


def is_field(member):
    return member.is_attribute and "property" not in member.labels


def list_members(cls):
    """Return the public members of `cls`, with those of its base classes, unless a public base lists them."""
    public_paths = {member.path for name in PUBLIC_MODULES for member in list_public_objects(name).values()}
    members = {}
    for base in (*reversed(cls.mro()), cls):
        if base is cls or base.path not in public_paths:
            members |= base.members
    return [
        member
        for name, member in members.items()
        if not member.is_alias and (name == "__call__" or not name.startswith("_"))
    ]


def format_class(name, cls):
    constructor = cls.all_members.get("__init__")
    has_constructor = constructor is not None and "dataclass" not in cls.labels
    bases = ", ".join(str(base) for base in cls.bases if not str(base).startswith("_"))
    lines = ["@dataclass"] * ("dataclass" in cls.labels) + [f"class {name}" + f"({bases})" * bool(bases)]
    lines += format_docstring(cls)
    sections = [format_function(name, resolve_alias(constructor))] if has_constructor else []
    members = list_members(cls)
    # Attributes that a constructor assigns are internal unless they have a docstring or are declared in the class.
    attributes = [
        member
        for member in members
        if member.is_attribute and (member.docstring or not is_assigned_in_constructor(member))
    ]
    sections.append([line for attribute in attributes for line in format_attribute(attribute)])
    sections += [
        ["@classmethod"] * ("classmethod" in member.labels) + format_function(f".{member.name}", member)
        for member in members
        if member.is_function
    ]
    return lines + [line for section in sections if section for line in ["", *indent_lines(section)]]


def is_assigned_in_constructor(attribute):
    constructor = attribute.parent.members.get("__init__")
    return bool(constructor and constructor.lineno) and constructor.lineno <= attribute.lineno <= constructor.endlineno


def generate_api_page():
    parts = [API_INTRODUCTION]
    for module_name in PUBLIC_MODULES:
        parts.append(f"## {module_name}\n")
        for name, member in list_public_objects(module_name).items():
            lines = (format_class if member.is_class else format_function)(name, member)
            parts += [f"### {module_name}.{name}\n", "\n".join(["```text", *lines, "```\n"])]
    return "\n".join(parts)


def format_flag_row(flag):
    default = flag.format_default()
    cells = (
        f"`{flag.format_usage()}`",
        "required" if flag.is_required else default and f"`{default}`",
        flag.format_description().replace("|", r"\|"),
    )
    return f"| {' | '.join(cells)} |"


def generate_commands_page():
    links = (f"| [`{name}`](#{name}) | {summary} |" for name, summary in COMMAND_SUMMARIES.items())
    parts = [COMMANDS_INTRODUCTION, "\n".join(["| Command | Purpose |", "|---|---|", *links, ""])]
    for name, summary in COMMAND_SUMMARIES.items():
        usages = (f"usage: {usage}" for usage in list_usages(name, COMMANDS[name]))
        parts += [f"## {name}\n", f"{summary}\n", "\n".join(["```text", *usages, "```\n"])]
        for index, group in enumerate(list_command_groups(COMMANDS[name])):
            parts += [f"**{group.title}.** {group.description}".rstrip() + "\n"] * (index > 0)
            rows = map(format_flag_row, group.flags)
            parts.append("\n".join(["| Option | Default | Description |", "|---|---|---|", *rows, ""]))
    return "\n".join(parts)


PAGE_GENERATORS = {"api.md": generate_api_page, "commands.md": generate_commands_page}

if __name__ == "__main__":
    for page_name, generate_page in PAGE_GENERATORS.items():
        (DOCS_DIRECTORY / page_name).write_text(generate_page(), encoding="utf-8")
