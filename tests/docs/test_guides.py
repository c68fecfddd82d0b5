"""Runs the commands and the Python blocks of each documentation page in order, with minimal step and episode counts."""

import os
import re
import shlex
from functools import partial
from itertools import pairwise
from pathlib import Path

import pytest

import deftly
import deftly.registry
import stand_ins
from deftly.cli.main import run
from deftly.hub import SENTENCE_MODEL, PretrainedModel

ROOT = Path(__file__).parents[2]
GENERATED_PAGES = ("api.md", "commands.md")
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))
    if re.search("^(deftly [a-z]|```python)", page.read_text(), re.MULTILINE) and page.name not in GENERATED_PAGES
]
MINIMAL_ARGUMENTS = {
    **dict.fromkeys(["train", "finetune --data", "distill"], "--steps 2 --batch-size 8"),
    "collect": "--episodes 2 --workers 1",
    "eval": "--episodes 1 --no-report",
    "compare": "--episodes 1 --samplers euler --sampling-steps 1",
    "finetune": "--rounds 1 --episodes 1 --check-episodes 1 --workers 1 --batch-size 8",
    "suite": "--demonstrations 1 --episodes 1 --steps 2",
    "serve": "--port 0 --action-kinds position",
    "export": "--sampling-steps 1",
    "train-grasper": "--objects 8 --steps 2",
    "train-planner": "--paths 2 --steps 2",
}
SO101_ARGUMENTS = {"collect": "--obs state wrist:24x32", "eval": "--n-executed 40"}
EXPENSIVE_EXAMPLES = "pusht-backgrounds|dinov2|DP3|MT10|train-grasper|pretrained_model"
"""These download models, or take minutes. They run only where $DEFTLY_TEST_DATA is set."""
DUPLICATE_EXPORT_PAGES = ("README.md", "so101.md")
"""Their `export` is skipped: robots.md runs it on the same kind of run, and also loads the file."""
SLOW_PAGES = ("hierarchies.md", "reinforcement.md")
SHARED_DATASETS = {"my-demos": "arm", "my-recording": "arm", "demos": "metaworld", "door-demos": "door"}
SENTENCE_MODEL_PAGES = ("arranging.md", "combining.md", "perception.md", "evaluation.md")


def iterate_examples(page):
    """Yield each Python block, and each `deftly` command in the other blocks."""
    for language, text in re.findall(r"^ *```(\w+)\n(.*?)```", page.read_text(), re.DOTALL | re.MULTILINE):
        if language == "python":
            yield text
        else:
            yield from re.findall(r"^ *(deftly [a-z].*)", text.replace("\\\n", ""), re.MULTILINE)


def run_command(text):
    arguments = shlex.split(text, comments=True)[1:]
    for previous, argument in pairwise(arguments):
        if argument in stand_ins.FILE_WRITERS and previous != "--out":
            stand_ins.ensure_file(argument)
    command = "finetune --data" if arguments[0] == "finetune" and "--data" in arguments else arguments[0]
    # An untrained policy runs every episode to its time limit, so its chunks are long and its images small.
    arguments += SO101_ARGUMENTS.get(command, "").split() * ("so101/" in text)
    assert run([*arguments, *MINIMAL_ARGUMENTS.get(command, "").split()]) == 0, text


def run_python_block(text, namespace):
    paths = [namespace[name] for name in re.findall(r"\((path|run)\b", text)]
    for path in {*re.findall(r'(?<!Writer\()"([^"]+)"', text), *paths} & set(stand_ins.FILE_WRITERS):
        stand_ins.ensure_file(path)
    text = re.sub(r"\b(steps|episodes)=[\d_]{3,}", r"\1=2", text)
    exec(text.replace("seconds=30", "seconds=0.1"), namespace)


@pytest.fixture
def unregister_page_components():
    """Remove the components that a page registers, so that other tests do not find them."""
    yield
    for components in deftly.registry._components.values():
        for name in [name for name, component in components.items() if component.__module__ == "__main__"]:
            del components[name]


@pytest.fixture
def share_datasets(tmp_path_factory, monkeypatch):
    """Write each dataset that the pages only read, and decode its videos, once for all pages."""
    directory = tmp_path_factory.getbasetemp() / "guides"
    directory.mkdir(exist_ok=True)
    monkeypatch.setenv("DEFTLY_CACHE", str(directory / "cache"))

    def link_dataset(write_dataset, name, path):
        if not (directory / name).exists():
            write_dataset(directory / name)
        path.symlink_to(directory / name)

    for name, shared_name in SHARED_DATASETS.items():
        writer = partial(link_dataset, stand_ins.FILE_WRITERS[name], shared_name)
        monkeypatch.setitem(stand_ins.FILE_WRITERS, name, writer)


@pytest.mark.usefixtures("quickly", "share_datasets", "unregister_page_components")
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, id=page.name, marks=[pytest.mark.slow] * (page.name in SLOW_PAGES)) for page in PAGES],
)
def test_examples_run(page, tmp_path, monkeypatch):
    if page.name in SENTENCE_MODEL_PAGES:
        try:
            PretrainedModel.from_name(SENTENCE_MODEL)
        except deftly.InputError as error:
            pytest.skip(str(error))
    (tmp_path / "home").mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setattr("deftly.augmentation.recovery.TRAINING_STEPS", 2)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    monkeypatch.setattr(deftly.Server, "serve_forever", lambda server: server.close())
    namespace = stand_ins.create_namespace() | ({"state": [0.0] * 39} if page.name == "perception.md" else {})
    for text in iterate_examples(page):
        if re.search(EXPENSIVE_EXAMPLES, text) and "DEFTLY_TEST_DATA" not in os.environ:
            continue
        if text.startswith("deftly export") and page.name in DUPLICATE_EXPORT_PAGES:
            continue
        if re.match("deftly [a-z]", text):
            run_command(text)
        else:
            run_python_block(text, namespace)
