import math
import re
from pathlib import Path

import pytest

from deftly.algorithms.config import TrainConfig
from deftly.api import resolve_train_config
from deftly.cli.commands import COMMANDS, parse_command
from deftly.cli.help import list_command_groups
from deftly.cli.main import run
from deftly.diffusion.config import resolve_sampling
from deftly.errors import InputError
from deftly.options import RENAMED_OPTIONS, apply_options, flatten_options
from deftly.recipes.catalog import RECIPES


def parse_line(line):
    name, *arguments = line.split()
    return parse_command(name, "", arguments)


def get_parse_error(line):
    with pytest.raises(InputError) as error:
        parse_line(line)
    return str(error.value)


def get_help(capsys, line):
    assert run(line.split()) == 0
    return capsys.readouterr().out


def test_flags_override_single_values_of_a_recipe():
    command = parse_line("train d --steps 5 --recipe pusht-state --no-terminal-state-features --out r")
    expected = apply_options(RECIPES["pusht-state"], {"steps": 5, "terminal_state_features": False})
    assert resolve_train_config(command.recipe, command.options) == expected
    command = parse_line("train d --out r --recipe pusht-state --process edm")
    config = resolve_train_config(command.recipe, command.options)
    assert resolve_sampling(config.sampling, config.diffusion)[:2] == ("heun", 8)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("train a b --out r --n_obs=3 --obs x y", {"data": ("a", "b"), "n_obs": 3, "obs": ("x", "y")}),
        ("train --out r -- --data", {"data": ("--data",), "out": Path("r")}),
        ("train d --out r --obs", {"obs": ()}),
        ("train d --out r --steps 1 --steps 2", {"steps": 2}),
        ("finetune r --data=demos --out r2 --method full", {"data": ("demos",), "method": "full"}),
        ("serve r --low -inf -1e-3 -.5 --no-guard", {"low": (-math.inf, -1e-3, -0.5), "guard": False}),
        ("grasp c --approach 0 0 -1 --tolerance 5", {"approach": (0, 0, -1), "tolerance": 5}),
        ("cache", {"data": (), "clear": False}),
    ],
)
def test_arguments_are_converted_to_keywords(line, expected):
    arguments = parse_line(line).get_arguments()
    assert {name: arguments[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("train d --lr 0.1", "has no option --lr. Did you mean --learning-rate?"),
        ("distill r --out r2 --lr=0.1", "Did you mean --learning-rate?"),
        ("train d --out r --bakbone dit", "Did you mean --backbone?"),
        ("train d --out r --batch 8", "Did you mean --batch-size?"),
        ("train d --out r --wandb", "has no option --wandb. See deftly train --help."),
        ("train d --out r --no-magnify", "--no-magnify has been renamed to --no-terminal-state-features."),
        ("grasp c --photo p.png", "--photo has been renamed to --rgb-image."),
        ("train d --out r --warm-start 0.5", "--warm-start has been removed."),
        ("eval r --env pusht --replan 0.1", "--replan has been removed."),
        ("configure r --tolerance 0.1", "--tolerance has been removed."),
        ("grasp c --complete", "--complete has been removed."),
        ("grasp c --camera 0 0 0", "--camera has been removed."),
        ("plan --tolerance 1", "has no option --tolerance."),
        ("inspect d --blur 1", "has no option --blur."),
    ],
)
def test_unknown_flag_error_gives_a_remedy(line, message):
    assert message in get_parse_error(line)


@pytest.mark.parametrize("old_name", sorted(RENAMED_OPTIONS.keys() - {"pins"}))  # only Python takes pins
def test_renamed_option_error_names_the_new_flag(old_name):
    old_flag, new_flag = (f"--{name}".replace("_", "-") for name in (old_name, RENAMED_OPTIONS[old_name]))
    errors = [get_parse_error(f"{name} d --out r {old_flag} 1") for name in ("train", "finetune", "augment", "grasp")]
    assert f"{old_flag} has been renamed to {new_flag}." in errors


def test_train_help_describes_the_common_options_and_names_the_others(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    short_help = get_help(capsys, "train --help")
    full_help = get_help(capsys, "train --help-all")
    assert len(short_help.splitlines()) < 80
    assert len(re.findall(r"^  --", short_help, re.MULTILINE)) == 12
    assert short_help.index("--learning-rate") < short_help.index("Offline RL")
    for name in flatten_options(TrainConfig()):
        assert f"--{name.replace('_', '-')}" in short_help.split()
        assert re.search(rf"^  --(\[no-])?{name.replace('_', '-')}\s", full_help, re.MULTILINE)


def test_train_help_names_every_recipe(capsys):
    assert set(RECIPES) <= set(re.findall(r"[\w-]+", get_help(capsys, "train --help")))


def test_finetune_help_shows_both_forms(capsys):
    text = get_help(capsys, "finetune --help")
    assert "deftly finetune RUN --env ENV --out RUN2" in text
    assert "deftly finetune RUN --data DATA ... --out RUN2" in text
    assert text.index("With --env:") < text.index("--rounds") < text.index("With --data:") < text.index("--rank")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_a_description(name):
    groups = list_command_groups(COMMANDS[name])
    assert [flag.name for group in groups for flag in group.flags if not flag.format_description()] == []
