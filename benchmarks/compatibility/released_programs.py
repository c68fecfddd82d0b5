"""Checks the documented interface of a released checkout against this one, after the changelog's renames.

Every signature in its docs/api.md and every flag of its commands must still exist, and the examples of its pages must
run, with the small stand-in files of the tests.
"""

import inspect
import os
import re
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import pytest

from benchmarks.common import DEFTLY_COMMAND, build_parser, print_table
from deftly.options import RENAMED_OPTIONS

ROOT = Path(__file__).parents[2]
REPLACEMENTS = [
    (r"deftly teach (\S+) ", r"deftly finetune \1 --data "),
    (r"--method tune\b", "--method full"),
    (r"\bLateReplies\b", "SimulatedLatencyExecutor"),
    (r"colour\.png", "color.png"),  # the name of the stand-in file
    *((rf"--{old.replace('_', '-')}\b(?!-)", f"--{new.replace('_', '-')}") for old, new in RENAMED_OPTIONS.items()),
    *((rf"\b{old}=", f"{new}=") for old, new in RENAMED_OPTIONS.items()),
]


def list_missing_names(checkout):
    """Yield each function, method or parameter of the released reference that is gone or has moved."""
    for line in (checkout / "docs/api.md").read_text().splitlines():
        if line.startswith("## "):
            module = import_module(line[3:])
        elif match := re.fullmatch(r"(    \.)?(\w+)\((.*)\)", line):
            if not match[1]:
                owner = getattr(module, match[2], None)
            value = getattr(owner, match[2], None) if match[1] else owner
            label = f"{owner.__name__}.{match[2]}" if match[1] else match[2]
            if value is None:
                yield label
                continue
            parameters = list(inspect.signature(value).parameters)
            names = re.findall(r"(?:^|, )(\w+)(?==|,|$)", re.sub(r"\([^()]*\)", "", match[3]))
            yield from (f"{label}({name}=)" for name in names if name not in parameters)


def read_help(checkout, *arguments):
    paths = os.pathsep.join(str(checkout / path) for path in ("src", "packages/runtime/src"))
    environment = os.environ | {"PYTHONPATH": paths, "COLUMNS": "400"}
    return subprocess.run(
        [*DEFTLY_COMMAND, *arguments, "--help-all" if checkout == ROOT else "--help"],
        capture_output=True,
        text=True,
        env=environment,
    ).stdout


def list_missing_flags(checkout):
    for command in re.findall(r"^    ([a-z][a-z-]+)\s", read_help(checkout), re.MULTILINE):
        old_flags, new_flags = (
            set(re.findall(r"(?<![\w-])--(?:no-|\[no-\])?([a-z][a-z-]+)", read_help(root, name)))
            for root, name in ((checkout, command), (ROOT, command.replace("teach", "finetune")))
        )
        yield from (f"{command} --{flag}" for flag in sorted(old_flags - new_flags - {"help"}))


def run_page(page):
    """Return "ran", or the error of the first example of `page` that fails."""
    from test_guides import test_examples_run

    text = page.read_text()
    for pattern, replacement in REPLACEMENTS:
        text = re.sub(pattern, replacement, text)
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as monkeypatch:
        (upgraded_page := Path(directory, page.name)).write_text(text)
        monkeypatch.setattr("deftly.policies.config.DiffusionPolicyConfig.is_compilable", False)
        monkeypatch.setattr("deftly.evaluation.report.write_report", lambda run: None)
        try:
            test_examples_run(upgraded_page, Path(directory), monkeypatch)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return "ran"


if __name__ == "__main__":
    checkout = build_parser(__doc__, "checkout").parse_args().checkout.resolve()
    sys.path += [str(ROOT / "tests" / name) for name in ("", "docs", "planning", "grasping")]
    changelog = (ROOT / "CHANGELOG.md").read_text()
    missing = [*list_missing_names(checkout), *list_missing_flags(checkout)]
    # The last word of each, as the changelog spells it.
    words = [re.findall(r"[\w-]+", name)[-1] for name in missing]
    print_table(
        ["Gone", "In the changelog"],
        [
            (name, bool(re.search(rf"`[^`]*{word}\b|--{word}\b", changelog)))
            for name, word in zip(missing, words, strict=True)
        ],
    )
    pages = [page for page in (checkout / "README.md", *sorted(checkout.glob("docs/*.md"))) if page.name != "api.md"]
    for page in pages:
        print(f"{page.name}: {run_page(page)}", flush=True)
