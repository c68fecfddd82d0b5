import re
import shlex

import pytest

import deftly
import write_api
from deftly.algorithms.config import ContinualConfig, DistillConfig
from deftly.algorithms.online_rl.config import OnlineConfig
from deftly.api import resolve_train_config
from deftly.augmentation.config import find_recipe
from deftly.cli.commands import parse_command
from deftly.options import apply_options

DOCS_DIRECTORY = write_api.DOCS_DIRECTORY


@pytest.mark.parametrize("page_name", write_api.PAGE_GENERATORS)
def test_generated_page_is_current(page_name):
    is_current = (DOCS_DIRECTORY / page_name).read_text(encoding="utf-8") == write_api.PAGE_GENERATORS[page_name]()
    assert is_current, "Run make format."  # a diff of the pages would take pytest minutes


def test_reference_lists_every_public_name():
    assert set(write_api.list_public_objects("deftly")) == set(deftly.__all__)


def test_documented_commands_have_valid_option_values():
    pages = [DOCS_DIRECTORY.parent / "README.md", *DOCS_DIRECTORY.glob("*.md")]
    text = "\n".join(page.read_text(encoding="utf-8") for page in pages).replace("\\\n", "")
    for name, arguments in re.findall(r"^deftly (train|distill|finetune|augment) (.*)", text, re.MULTILINE):
        command = parse_command(name, "", shlex.split(arguments, comments=True))
        if name == "train":
            resolve_train_config(command.recipe, command.options)
        elif name == "augment":
            apply_options(find_recipe(command.recipe), command.options)
        elif name == "distill":
            apply_options(DistillConfig(), command.options)
        else:
            apply_options(OnlineConfig() if command.env else ContinualConfig(), command.options)
