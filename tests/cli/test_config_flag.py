"""`--config` on the commands that train."""

import json
from pathlib import Path

import pytest

import deftly
from deftly.cli.main import run
from deftly.runs.directory import RunDirectory
from toys import REACH_ENV, generate_reach_episodes

TRAIN_FLAGS = "--steps 3 --batch-size 8 --width 16 --depth 1 --sampling-steps 2"


@pytest.fixture(scope="module")
def dataset_path(tmp_path_factory):
    return deftly.convert(generate_reach_episodes(3), tmp_path_factory.mktemp("config") / "data").source


@pytest.fixture(autouse=True)
def working_directory(dataset_path, tmp_path, monkeypatch, quickly):
    monkeypatch.chdir(tmp_path)
    Path("data").symlink_to(dataset_path)


def run_command(line):
    assert run(line.split()) == 0


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("train data", f"{TRAIN_FLAGS} --recipe metaworld-state --process ddpm --seed 3 --action-names x y"),
        ("distill base", "--steps 2 --batch-size 8 --learning-rate 0.01"),
        ("finetune base --data=data", "--steps 2 --batch-size 8 --method full"),
        (
            f"finetune base --env {REACH_ENV} --workers 1",
            "--method dppo --rounds 1 --episodes 1 --check-episodes 1 --batch-size 8",
        ),
    ],
    ids=["train", "distill", "finetune-data", "finetune-env"],
)
def test_stored_config_reproduces_and_identifies_the_run(command, flags, capsys):
    if "base" in command:
        run_command(f"train data --out base {TRAIN_FLAGS}")
    run_command(f"{command} --out first {flags}")
    first = RunDirectory("first")
    run_command(f"{command} --out second --config first/config.json")
    assert RunDirectory("second").compute_weights_digest() == first.compute_weights_digest()
    assert RunDirectory("second").config.read_text() == first.config.read_text()
    modification_time = first.weights.stat().st_mtime_ns
    run_command(f"{command} --out first --config first/config.json")
    assert first.weights.stat().st_mtime_ns == modification_time
    assert run(f"{command} --out first --config first/config.json --seed 9".split()) == 2
    assert "holds a different run" in capsys.readouterr().err


def test_flags_override_the_file_which_overrides_the_recipe():
    options = {"steps": 2, "batch_size": 8, "width": 16, "sampling_steps": 3, "horizon": 8, "seed": 5}
    Path("options.json").write_text(json.dumps(options, indent=2), encoding="utf-8-sig", newline="\r\n")
    # 0 is also the default seed, which must still override the file.
    run_command("train data --out run --recipe metaworld-state --config options.json --horizon 6 --seed 0")
    stored = json.loads(RunDirectory("run").config.read_text())
    assert stored.items() >= (options | {"horizon": 6, "seed": 0, "sampler": "euler", "obs": ["state"]}).items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"blur": 1}', "renamed to 'state_noise'"),
        ('{"stepz": 1}', "Unknown option 'stepz'"),
        ('{"steps": "3"}', "Expected `int | null`, got `str`"),
        ("[1]", "options.json must hold a JSON object"),
        ("steps: 3", "options.json is not valid JSON"),
    ],
)
def test_invalid_config_file_exits_with_status_2(text, message, capsys):
    Path("options.json").write_text(text)
    assert run(["train", "data", "--out", "run", "--config", "options.json"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()
