import itertools
import json

import numpy as np
import pytest
import torch

import deftly
from deftly.algorithms.offline_rl.dql import DQL
from deftly.diffusion.types import NoiseLevel
from deftly.policies.critics import Critic
from deftly.policies.diffuser import PlanValueModel
from delayed_reward import POLICY_OPTIONS, generate_demonstrations, measure_success_rate

pytestmark = pytest.mark.usefixtures("quickly")

TRAINING_OPTIONS = POLICY_OPTIONS | {"batch_size": 64, "steps": 120, "learning_rate": 6e-3}
# The diffusers regress Monte Carlo returns with a Huber loss, which estimates their median. The median return of the
# first positive action is low, so their plans must span both decisions. They fail with a horizon of 1.
ALGORITHM_OPTIONS = {
    "idql": {"sampling_steps": 2},
    "fql": {"value_weight": 5},
    "dql": {"value_weight": 30, "reconstruction": 0.1, "sampling_steps": 2, "steps": 150},
    "diffuser": {"horizon": 2},
    "adapt-diffuser": {"horizon": 2},
    "decision-diffuser": {},
}


def train_run(directory, recipe, **options):
    deftly.train(generate_demonstrations(), directory, recipe=recipe, **TRAINING_OPTIONS | options)
    return deftly.load(directory, compiled=False)


def test_behavior_cloning_rarely_earns_the_delayed_reward(tmp_path):
    assert 0.03 < measure_success_rate(train_run(tmp_path, None)) < 0.3


@pytest.mark.parametrize("algorithm", ALGORITHM_OPTIONS)
def test_algorithm_earns_the_delayed_reward(algorithm, tmp_path):
    assert measure_success_rate(train_run(tmp_path, algorithm, **ALGORITHM_OPTIONS[algorithm])) > 0.85


@pytest.mark.parametrize("algorithm", ["idql", "diffuser"], ids=["bellman_backup", "monte_carlo_return"])
def test_zero_discount_misses_the_delayed_reward(algorithm, tmp_path):
    assert measure_success_rate(train_run(tmp_path, algorithm, discount=0, **ALGORITHM_OPTIONS[algorithm])) < 0.03


def test_diffuser_takes_noise_per_candidate_and_inpaints_a_prefix(tmp_path):
    policy = train_run(tmp_path, "diffuser", steps=5, sampling_steps=2, candidates=3)
    rng = np.random.default_rng(0)
    history = {"state": rng.normal(size=(5, 1, 3))}
    noise = rng.normal(size=policy.spec.noise_shape(5))
    assert noise.shape == (3, 5, 1, 4)
    actions = policy.predict_horizon(history, noise, prefix=np.full((5, 1, 1), 0.25), prefix_mask=np.ones((5, 1)))
    np.testing.assert_allclose(actions, 0.25, atol=1e-6)


def test_dql_critic_gradient_reaches_the_actor_through_every_sampling_step(tmp_path):
    train_run(tmp_path, "dql", steps=2)
    policy = deftly.load_model(tmp_path).requires_grad_(True)
    algorithm = DQL(policy, value_weight=1, reconstruction_weight=0)
    outputs = []

    def record_output(module, inputs, output):
        output.retain_grad()
        outputs.append(output)

    policy.get_backbone().register_forward_hook(record_output)
    observation = {"state": torch.randn(64, 1, 3)}
    features = policy.compute_features(observation)
    chunk = algorithm.sample_chunk(features, torch.randn(64, 1, 1))
    algorithm.compute_ascent_loss(features, chunk, observation).backward()
    assert [bool(output.grad.any()) for output in outputs] == [True] * 4
    assert next(policy.context_encoder.parameters()).grad.any()
    assert all(parameter.grad is None for parameter in algorithm.critic.parameters())


def test_analytic_plan_value_gradient_matches_autograd():
    model = PlanValueModel(3, 8)
    features = torch.randn(5, 3)
    level = NoiseLevel(0.4, 0.6, 0.4)
    plans = torch.randn(5, 4, 2, requires_grad=True)
    (expected,) = torch.autograd.grad(model(features, plans, level)[0].sum(), plans)
    torch.testing.assert_close(model.compute_gradient(features, plans, level), expected)


def test_critic_divergence_is_reported_and_the_checkpoint_resumes_exactly(tmp_path, monkeypatch):
    reference_run = tmp_path / "reference"
    resumed_run = tmp_path / "resumed"
    options = {"steps": 12, "checkpoint_seconds": 0}
    train_run(reference_run, "idql", **options)
    forward = Critic.forward
    call_indices = itertools.count()
    with monkeypatch.context() as patch:
        patch.setattr(Critic, "forward", lambda *inputs: forward(*inputs) + 1e4 * (next(call_indices) >= 28))
        with pytest.raises(deftly.NonFiniteError, match=r"critic_loss inf.* checkpoint is kept"):
            train_run(resumed_run, "idql", **options)
    policy = deftly.load(resumed_run, unfinished=True, compiled=False)
    assert np.isfinite(policy.predict({"state": np.zeros((10, 1, 3))})).all()
    train_run(resumed_run, "idql", **options)
    assert (resumed_run / "weights.safetensors").read_bytes() == (reference_run / "weights.safetensors").read_bytes()
    assert json.loads((reference_run / "config.json").read_text())["algorithm"] == "idql"
