"""The generated cases of `benchmarks/robots/guard_cases.py`, and mutation tests that they detect a faulty guard."""

import json
import subprocess

import pytest

from benchmarks.robots import guard_cases
from deftly_runtime import Controller, Guard
from deftly_runtime.rate_limiter import RateLimiter


@pytest.fixture(scope="module")
def trained_policies(tmp_path_factory):
    return guard_cases.load_trained_policies(guard_cases.train_reaching_run(tmp_path_factory.mktemp("run")))


@pytest.mark.parametrize("path", [*guard_cases.SCRIPTED_PATHS, *guard_cases.TRAINED_PATHS])
def test_commands_respect_limits_and_holds_are_stationary(path, request):
    is_trained = path in guard_cases.TRAINED_PATHS
    case_count = 15 if is_trained or path in ("server", "client") else 60
    policies = request.getfixturevalue("trained_policies") if is_trained else None
    counts, violations = guard_cases.run_cases([path], range(case_count), policies)
    assert violations == []
    assert counts[f"{path}: driven"] > 0.6 * case_count


def test_plugin_commands_respect_limits(lerobot_python):
    command = [lerobot_python, guard_cases.__file__, "--paths", "plugin", "--cases", "60", "--first-seed", "0"]
    result = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
    assert result["violations"] == []
    assert result["cases"]["plugin: driven"] > 36


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "message"),
    [
        (Guard, "get_max_step", lambda self, step_index: 1.1 * self.step, "steps by"),
        (Guard, "hold", lambda self, previous: previous, "moves during a hold"),
        (Guard, "_unwrap_angles", lambda self, action, previous: (action, previous), "outside its range"),
        (RateLimiter, "wait_for_step", lambda self: None, "faster than"),
    ],
)
def test_cases_detect_faulty_guard(monkeypatch, owner, name, replacement, message):
    monkeypatch.setattr(owner, name, replacement)
    assert any(message in text for text in guard_cases.run_cases(["controller"], range(40))[1])


def test_constraints_require_projection_at_every_step(trained_policies, monkeypatch):
    monkeypatch.setattr(Controller, "_project_plan", lambda self, previous: self._plan)
    assert any("keep-out" in text for text in guard_cases.run_cases(["constrained"], range(15), trained_policies)[1])
