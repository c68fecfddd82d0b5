import gc
import os
from pathlib import Path

# Test processes run side by side, so each gets one thread. Their children inherit this.
os.environ["OMP_NUM_THREADS"] = "1"

import pytest
from hypothesis import settings

import deftly
from deftly.devices import get_accelerator
from toys import TINY_OPTIONS, generate_reach_episodes

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
gc.set_threshold(10_000)  # as the command line does


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "lerobot_python" in item.fixturenames:
            item.add_marker(pytest.mark.lerobot)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and get_accelerator() == "cpu":
        pytest.skip("There is no GPU")


@pytest.fixture(autouse=True)
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DEFTLY_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def reach_run(tmp_path_factory):
    """A finished run on the reaching task. Tests that write to it must copy it first."""
    path = tmp_path_factory.mktemp("runs") / "reach"
    deftly.train(
        generate_reach_episodes(),
        path,
        **TINY_OPTIONS | {"steps": 400},
        sampler="dpm++",
        noise_scale=1,
        rate=20,
        holdout=0,
        action_units="m",
        action_kinds="position",
    )
    return path


@pytest.fixture(scope="session")
def reach_file(reach_run, tmp_path_factory):
    """The same, exported with a prefix."""
    return deftly.export(reach_run, tmp_path_factory.mktemp("exports") / "reach.onnx", prefix=True).path


@pytest.fixture(scope="session")
def lerobot_python():
    if "DEFTLY_LEROBOT" not in os.environ:
        pytest.skip("DEFTLY_LEROBOT is not set")
    return Path(os.environ["DEFTLY_LEROBOT"]) / "bin/python"


@pytest.fixture(scope="session")
def demos_directory():
    if "DEFTLY_TEST_DATA" not in os.environ:
        pytest.skip("DEFTLY_TEST_DATA is not set")
    return Path(os.environ["DEFTLY_TEST_DATA"]) / "demos"


@pytest.fixture
def skip_compilation(monkeypatch):
    """Policies act in eager torch, since tracing a graph takes longer than training a small one."""
    monkeypatch.setattr("deftly.policies.config.DiffusionPolicyConfig.is_compilable", False)
    monkeypatch.setattr("deftly.policies.external_configs.LeRobotPolicyConfig.is_compilable", False)


@pytest.fixture
def quickly(monkeypatch, skip_compilation):
    """Runs are not compiled, and get no report."""
    monkeypatch.setattr("deftly.algorithms.run_writer.load_for_data", lambda *_: ())
    monkeypatch.setattr("deftly.algorithms.run_writer.sample_modes", lambda *_: [])
    monkeypatch.setattr("deftly.evaluation.report.write_report", lambda run: None)
