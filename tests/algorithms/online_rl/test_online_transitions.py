from dataclasses import replace

import pytest
import torch

import deftly
from deftly.algorithms.online_rl.base import ExplorationActor
from deftly.algorithms.online_rl.config import OnlineConfig
from deftly.algorithms.online_rl.dppo import DPPO
from deftly.envs.registry import find_task
from deftly.envs.rollout import SimulatorPool
from deftly.evaluation.actor import build_actor
from delayed_reward import DELAYED_REWARD_ENV, POLICY_OPTIONS, generate_demonstrations
from toys import REACH_ENV


def collect_dppo_rollouts(run, env, episode_count):
    task = find_task(env)
    model = deftly.load_model(run).requires_grad_(False).eval()
    algorithm = DPPO(model, OnlineConfig())
    policy = deftly.load(run, compiled=False, guard=False)
    adapter = build_actor(policy, model.config.get_features(), task, None).adapter
    with SimulatorPool(task, adapter.render_config, 1) as simulators:
        return algorithm, simulators.collect_rollouts(ExplorationActor(adapter, algorithm), range(episode_count))


@pytest.mark.parametrize("process", ["flow", "ddpm"])
def test_policy_ratio_is_one_until_an_update(process, tmp_path, quickly):
    options = POLICY_OPTIONS | {"horizon": 2, "steps": 3, "process": process, "noise_scale": 0.7, "sampling_steps": 8}
    deftly.train(generate_demonstrations(20), tmp_path, **options)
    algorithm, rollouts = collect_dppo_rollouts(tmp_path, DELAYED_REWARD_ENV, 10)
    transitions = algorithm.build_transitions(rollouts)
    torch.testing.assert_close(algorithm.compute_ratios(transitions), torch.ones(30, 8), atol=1e-4, rtol=0)
    algorithm.policy.get_backbone().head[1].bias.data += 0.1
    assert (algorithm.compute_ratios(transitions) - 1).abs().mean() > 0.01


def test_success_ends_the_return_and_timeout_is_bootstrapped(reach_run):
    algorithm, rollouts = collect_dppo_rollouts(reach_run, REACH_ENV, 4)
    rollout = next(rollout for rollout in rollouts if rollout.success and len(rollout.log) > 1)
    algorithm.build_transitions(rollouts)  # sets the reward scale
    terminated = algorithm.build_transitions([rollout])
    truncated = algorithm.build_transitions([replace(rollout, terminated=False)])
    assert terminated["discounts"].bool().tolist() == [True] * (len(rollout.log) - 1) + [False]
    assert truncated["discounts"].bool().tolist() == [True] * (len(rollout.log) - 1)
    assert terminated["rewards"][-1] > 9 > 1 > terminated["rewards"][:-1].abs().max()
    torch.testing.assert_close(truncated["next"], terminated["features"][1:])
