import json
import subprocess
import sys
from functools import partial

import pytest

import deftly
from deftly import api
from deftly.cli.commands import COMMANDS
from deftly.cli.main import COMMAND_SUMMARIES, run
from deftly.evaluation.simulated import evaluate
from toys import REACH_ENV, generate_reach_episodes


def test_help_imports_no_torch():
    program = """
import sys
from deftly.cli.commands import COMMANDS
from deftly.cli.main import run
for command in [[], *([name] for name in COMMANDS)]:
    assert run([*command, "--help"]) == 0
assert run(["train", "--help-all"]) == 0
assert "torch" not in sys.modules"""
    process = subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, text=True, check=True)
    assert process.stdout.count("usage: deftly") == len(COMMANDS) + 2
    assert set(COMMAND_SUMMARIES) == set(COMMANDS)


def test_package_runs_as_a_module():
    command = [sys.executable, "-X", "importtime", "-m", "deftly", "--help"]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: deftly" in process.stdout
    assert "torch" not in process.stderr


def test_standard_output_has_only_the_json_result(tmp_path, capfd, quickly):
    deftly.convert(generate_reach_episodes(3), tmp_path / "data")
    out = str(tmp_path / "my rün [1]")
    assert run(["train", str(tmp_path / "data"), "--out", out, "--steps", "3", "--sampling-steps", "1", "--json"]) == 0
    captured = capfd.readouterr()
    assert json.loads(captured.out)["steps"] == 3
    assert "relative to the state" in captured.err
    flags = ["--episodes", "12", "--n-executed", "8", "--workers", "1", "--no-report", "--json"]
    assert run(["eval", out, "--env", REACH_ENV, *flags]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["episodes"], result["options"]["n_executed"]) == (12, 8)
    assert {"success_rate", "success_interval", "score", "latency_ms", "smoothness"} <= set(result)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train nowhere --out run", "no dataset at nowhere"),
        ("train nowhere --out run --recipe best", "Choose from: pusht-state"),
        ("train nowhere --out run --steps 0", "steps must be between"),
        ("train nowhere --out run --obs a --obs b", "Pass --obs once"),
        ("train nowhere --out run --config missing.json", "no config file at missing.json"),
        ("train nowhere --out run --steps many", "--steps: invalid int value: 'many'"),
        ("train nowhere --out run --optimizer sgd", "--optimizer: invalid choice: 'sgd'"),
        ("train nowhere", "required: --out"),
        ("train --out run", "required: DATA"),
        ("finetune nowhere --out run", "one of --env ENV and --data DATA"),
        ("finetune nowhere --out run --env pusht --data=demos", "one of --env ENV and --data DATA"),
        ("finetune nowhere --out run --env pusht --rank 4", "--rank requires --data"),
        ("finetune nowhere --out run --data demos --rounds 4", "--rounds requires --env"),
        ("finetune nowhere --out run --data demos --workers 2", "--workers requires --env"),
        ("finetune nowhere --out run --data demos --method tune", "renamed to --method full"),
        ("teach nowhere demos --out run", "deftly finetune RUN --data DATA"),
        ("eval nowhere", "one of --env ENV and --data DATA"),
        ("eval nowhere --env pusht", "not a deftly run"),
        ("collect pusht --out demos", "no scripted expert"),
        ("collect metaworld/reach-v3 --out demos --episodes 0", "episodes must be between"),
    ],
)
def test_invalid_input_exits_with_status_2_and_writes_nothing(arguments, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    assert run(arguments.split()) == 2
    captured = capfd.readouterr()
    assert message in captured.err
    assert not captured.out
    assert not list(tmp_path.iterdir())


def test_missing_simulator_error_names_its_extra(monkeypatch, capfd):
    monkeypatch.setitem(sys.modules, "metaworld", None)
    assert run(["collect", "metaworld/reach-v3", "--out", "unused"]) == 2
    assert "'.[metaworld]'" in capfd.readouterr().err


def test_quickstart_collects_trains_and_evaluates(tmp_path, capfd, monkeypatch, quickly):
    monkeypatch.setattr(api, "QUICKSTART_DEMONSTRATIONS", 3)
    monkeypatch.setattr(api, "train", partial(api.train, steps=2, batch_size=8))
    monkeypatch.setattr(
        "deftly.evaluation.simulated.evaluate",
        lambda *arguments, **options: evaluate(*arguments, **options | {"episodes": 1, "report": False}),
    )
    assert run(["quickstart", "--out", str(tmp_path / "run"), "--json"]) == 0
    result = json.loads(capfd.readouterr().out)
    assert (result["episodes"], result["starts_seen_in_training"]) == (1, 0)
    assert deftly.load(tmp_path / "run").spec.observations == {"state": (39,)}


@pytest.mark.slow
def test_quickstart_policy_succeeds(tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(api, "train", partial(api.train, steps=1500, batch_size=256))  # for CPUs without bfloat16
    assert run(["quickstart", "--out", str(tmp_path / "run"), "--json"]) == 0
    captured = capfd.readouterr()
    assert "warning" not in captured.err.lower()
    result = json.loads(captured.out)
    assert result["success_rate"] >= 0.9
    assert (result["episodes"], result["starts_seen_in_training"]) == (100, 0)
    assert result["report"] == str(tmp_path / "run/report.html")
    assert deftly.load(tmp_path / "run").spec.observations == {"state": (39,)}


def test_sigint_is_reported_when_a_library_converts_the_exception():
    program = """
import signal, deftly.cli.main as cli
def convert_interrupt(_):
    try:
        signal.raise_signal(signal.SIGINT)
    except KeyboardInterrupt:
        pass
    raise AttributeError
signal.signal(signal.SIGINT, signal.default_int_handler)
cli._parse_command = convert_interrupt
cli.main()"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (130, "Interrupted. Repeat the command to resume.\n")


def test_no_binding_reports_leaks_at_exit():
    pytest.importorskip("triton")
    program = "import triton._C.libtriton, deftly.cli.main as cli; cli.main()"
    process = subprocess.run([sys.executable, "-c", program, "--version"], capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == (f"{deftly.__version__}\n", "")


def test_sigterm_before_the_server_listens_exits_without_a_traceback():
    program = """
import signal, deftly.cli.main as cli, deftly.serving.server as server
server.load = lambda *_, **__: signal.raise_signal(signal.SIGTERM)
cli.main()"""
    process = subprocess.run([sys.executable, "-c", program, "serve", "run"], capture_output=True, text=True)
    assert (process.returncode, process.stderr) == (143, "Interrupted. Repeat the command to resume.\n")
