"""Environment components from outside deftly. Worker processes import this module, so it does not import torch."""

import os
import sys
from dataclasses import dataclass

import gymnasium
import numpy as np
import pytest

import deftly
from deftly.envs import Task
from deftly.envs.registry import find_task, find_tasks, is_suite
from deftly.errors import InputError
from deftly.registry import load_plugins, register_component
from toy_simulator import Reach


class ProcessIdReward(gymnasium.RewardWrapper):
    """Reports which process simulated each step."""

    def reward(self, reward):
        return os.getpid()


@register_component("env", "custom_reach")
@dataclass(frozen=True)
class CustomReachConfig:
    max_steps: int = 40
    prefix: str = ""

    def build_task(self, name):
        return Task(
            "reach",
            self.build_env,
            rate=20.0,
            build_expert=lambda: lambda observation: observation["state"][2:],
            compute_score=lambda rewards, success: float(rewards[0]),
            instructions=(self.prefix + name,),
        )

    def build_env(self, render):
        return ProcessIdReward(gymnasium.wrappers.TimeLimit(Reach(), self.max_steps))


@pytest.mark.parametrize(
    ("specifier", "expected_instruction"),
    [
        ("custom_reach", ""),
        ("custom_reach/left/far", "left/far"),
        ("custom_reach(max_steps=3, prefix='go ')", "go "),
        ("custom_reach(prefix='a/b), c', max_steps=3)/left", "a/b), cleft"),
    ],
)
def test_specifier_passes_options_and_task_name(specifier, expected_instruction):
    task = find_task(specifier)
    assert not is_suite(specifier)
    assert (task.name, task.instructions) == (specifier, (expected_instruction,))
    assert [task.name for task in find_tasks(f"{specifier}, custom_reach/right")] == [specifier, "custom_reach/right"]


@pytest.mark.parametrize(
    ("specifier", "message"),
    [
        ("custom_reach(size=3)", "unknown key"),
        ("custom_reach(max_steps=3, prefix=", "Cannot parse"),
        ("pusht/left", "Unknown Push-T task 'left'"),
    ],
)
def test_invalid_specifier_raises_input_error(specifier, message):
    with pytest.raises(InputError, match=message):
        find_task(specifier)


def test_collect_runs_custom_task_in_workers_and_records_its_options(tmp_path):
    data = deftly.collect("custom_reach(max_steps=30, prefix='go ')/left", tmp_path, episodes=2, workers=2)
    assert list(data.tasks) == ["go left"] * 2
    assert os.getpid() not in data.read("next.reward")
    for episode in data:
        np.testing.assert_array_equal(episode["action"], episode["state"][:, 2:])
    with pytest.raises(InputError, match="another dataset"):
        deftly.collect("custom_reach(max_steps=20, prefix='go ')/left", tmp_path, episodes=2, workers=2)


def test_evaluate_runs_custom_task_in_workers(reach_run):
    specifier = "custom_reach(max_steps=40, prefix='go ')"
    result = deftly.evaluate(reach_run, specifier, episodes=20, workers=2, report=False)
    assert result.env == specifier
    assert result.score != os.getpid()
    assert result.success_rate > 0.8


@pytest.fixture
def installed_plugins(tmp_path, monkeypatch):
    """Install one plugin that registers an environment, and one that fails to import."""
    metadata_directory = tmp_path / "env_plugins-1.0.dist-info"
    metadata_directory.mkdir()
    (metadata_directory / "METADATA").write_text("Name: env-plugins\nVersion: 1.0\n")
    entry_points = "[deftly.plugins]\nworking = working_env_plugin\nbroken = missing_env_plugin\n"
    (metadata_directory / "entry_points.txt").write_text(entry_points)
    (tmp_path / "working_env_plugin.py").write_text(
        "from deftly.registry import register_component\n"
        f"from {__name__} import CustomReachConfig\n"
        "@register_component('env', 'plugin_reach')\n"
        "class PluginConfig(CustomReachConfig): pass\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    load_plugins.cache_clear()
    yield
    load_plugins.cache_clear()


def test_plugins_load_on_demand_and_unknown_name_lists_families_and_failures(installed_plugins):
    find_task("custom_reach")
    assert "working_env_plugin" not in sys.modules
    assert find_task("plugin_reach/left").instructions == ("left",)
    for specifier in ("missing", "missing/left", "missing(size=3)"):
        with pytest.raises(InputError, match=r"'missing.*The plugin 'broken' failed to load") as error:
            find_task(specifier)
        for family in ("pusht", "metaworld", "ogbench", "robosuite", "custom_reach", "plugin_reach"):
            assert family in str(error.value)
