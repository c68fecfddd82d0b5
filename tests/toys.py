"""Small tasks and distributions with known solutions."""

import gymnasium
import numpy as np
import torch

from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.diffusion.model import DiffusionModel, get_output_dim
from deftly.diffusion.solver_factory import build_solver
from deftly.diffusion.types import Estimate
from deftly.models.backbones.mlp import ResidualMLP
from deftly.models.initialization import seed_initialization
from toy_simulator import step_toward

TINY_OPTIONS = {"width": 64, "depth": 2, "batch_size": 128, "steps": 40, "horizon": 8, "sampling_steps": 2}


def generate_reach_episodes(episodes=60, seed=0):
    """Return episodes of a point that moves to a goal. State: position, then goal. Action: the next position."""
    rng = np.random.default_rng(seed)
    result = []
    for _ in range(episodes):
        position, goal = rng.uniform(-1, 1, (2, 2))
        states = []
        actions = []
        for _ in range(24):
            states.append([*position, *goal])
            position = step_toward(position, goal)
            actions.append(position)
        result.append({"state": np.float32(states), "action": np.float32(actions)})
    return result


gymnasium.register("toys/Reach-v0", "toy_simulator:Reach", max_episode_steps=40)
REACH_ENV = "toys/Reach-v0"


def generate_fork_episodes(episodes=200, left_fraction=0.3, seed=0):
    """Return episodes with one initial state and two modes: a point passes left (y > 0) or right of an obstacle."""
    rng = np.random.default_rng(seed)
    result = []
    for index in range(episodes):
        side = 1 if index < left_fraction * episodes else -1
        x = np.linspace(0, 1, 13)
        path = np.stack([x, side * np.sin(np.pi * x) * rng.normal(1, 0.03)], 1) + rng.normal(0, 0.002, 2)
        result.append({"state": np.float32(path[:-1]), "action": np.float32(path[1:])})
    return result


def compute_fork_fractions(policy, samples=2000):
    """Return the fractions of chunks from the initial state that are in the left mode, and between the two modes."""
    policy.reset(seed=0)
    offsets = policy.predict({"state": np.zeros((samples, policy.spec.n_obs, 2))})[:, 3, 1] / np.sin(np.pi / 3)
    return np.mean(offsets > 0.5), np.mean(np.abs(offsets) <= 0.5)


def generate_bandit_episodes(episodes=400):
    """Return episodes in which 30% of the actions are near 1, the rewarded mode. The second state has the action."""
    rng = np.random.default_rng(0)
    result = []
    for index in range(episodes):
        action = (1 if index % 10 < 3 else -1) + rng.normal(0, 0.1)
        context = rng.normal()
        result.append(
            {
                "state": np.float32([[context, 0], [context, action]]),
                "action": np.float32([[action], [0]]),
                "rewards": np.float32([np.exp(-((action - 1) ** 2)), 0]),
                "terminals": np.array([True, False]),
            }
        )
    return result


def sample_bandit_actions(policy, count=300):
    """Return the policy's first action in `count` initial states of the bandit task."""
    states = np.c_[np.random.default_rng(1).normal(size=count), np.zeros(count)]
    return policy.predict({"state": states[:, None]})[:, 0, 0]


gymnasium.register("toys/Bandit-v0", "toy_simulator:Bandit")
BANDIT_ENV = "toys/Bandit-v0"


class GaussianMixture:
    """A one-dimensional Gaussian mixture. Calling it evaluates its exact denoiser at points ``(B, T, 1)``."""

    def __init__(self, weights=(0.3, 0.7), means=(-1.5, 0.65), stds=(0.2, 0.3)):
        self.weights, self.means, self.stds = torch.tensor([weights, means, stds], dtype=torch.float64)

    def __call__(self, x, level, _next_level):
        # The components are the first axis, since torch reduces a short last axis slowly.
        weights, means, stds = (values.view(-1, 1, 1, 1) for values in (self.weights, self.means, self.stds))
        variance = (level.alpha * stds) ** 2 + level.sigma**2
        offset = x - level.alpha * means
        posterior = (weights.log() - variance.log() / 2 - offset**2 / (2 * variance)).softmax(0)
        clean = means + level.alpha * stds**2 / variance * offset
        noise = level.sigma / variance * offset
        return Estimate((posterior * clean).sum(0).to(x), (posterior * noise).sum(0).to(x))

    def build_distribution(self):
        return torch.distributions.MixtureSameFamily(
            torch.distributions.Categorical(self.weights), torch.distributions.Normal(self.means, self.stds)
        )

    def sample_points(self, count, generator):
        indices = torch.multinomial(self.weights, count, replacement=True, generator=generator)
        points = self.means[indices] + self.stds[indices] * torch.randn(count, generator=generator)
        return points.float().view(-1, 1, 1)

    def compute_distance(self, samples):
        """Return the Kolmogorov-Smirnov distance of `samples` from the mixture."""
        values = samples.flatten().sort().values.double()
        return (self.build_distribution().cdf(values) - torch.linspace(0, 1, len(values))).abs().max().item()


def build_small_model(space, process="flow", width=16, length=1, **options):
    config = DiffusionConfig(process, **options)
    with seed_initialization(0):
        backbone = ResidualMLP(length, space.feature_dim, get_output_dim(space, config), width, 2)
        return DiffusionModel(backbone, space, config, length, width)


def build_model_solver(model, **options):
    return build_solver(model.config, SamplingConfig(**options), model.space)


def sample_solver_noise(solver, *shape, dtype=torch.float32, seed=0):
    shape = (len(solver.levels), *shape) if solver.is_stochastic else shape
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def optimize_model(model, compute_loss, step_count, learning_rate=3e-3):
    """Minimize ``compute_loss(generator)`` with Adam, for tests that must not depend on `Trainer`."""
    optimizer = torch.optim.Adam(model.parameters(), learning_rate, fused=True)
    generator = torch.Generator().manual_seed(0)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, step_count)
    for _ in range(step_count):
        optimizer.zero_grad()
        compute_loss(generator).mean().backward()
        optimizer.step()
        scheduler.step()
