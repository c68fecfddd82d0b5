"""Named configurations, each of which reproduces a documented result."""

from dataclasses import replace

from deftly.algorithms.config import HierarchyConfig, RewardConfig, TrainConfig
from deftly.algorithms.defaults import fill_fixed_defaults, fill_options
from deftly.diffusion.config import DiffusionConfig, SamplingConfig
from deftly.errors import require_choice
from deftly.features.config import FeatureConfig, HorizonConfig, SensorConfig, SplitConfig
from deftly.models.backbones.config import NetworkConfig
from deftly.recipes.manipspace import CUBE_HIERARCHY, SCENE_SKILLS
from deftly.training.config import TrainingConfig


def _build_offline_rl_recipe(
    algorithm: str, dropout: float = 0.0, guidance: float = 1.0, noise_scale: float = 1.0
) -> TrainConfig:
    """Critics take the current state and a whole chunk. Their target network is the EMA, so `ema_decay` is low.

    A `noise_scale` below 1 keeps ranked or guided samples near the data, where the value estimates are accurate.
    """
    return TrainConfig(
        features=FeatureConfig(terminal_state_features=False, history_dropout=0),
        horizons=HorizonConfig(n_obs=1, horizon=5, n_executed=5),
        network=NetworkConfig(width=128 if RewardConfig(algorithm).create_algorithm().predicts_states else 96, depth=2),
        diffusion=DiffusionConfig(condition_dropout=dropout),
        sampling=SamplingConfig("euler", None if algorithm == "fql" else 4, guidance=guidance, noise_scale=noise_scale),
        training=TrainingConfig(batch_size=256, learning_rate=2e-3, ema_decay=0.97),
        split=SplitConfig(holdout=0),
        offline_rl=RewardConfig(algorithm),
    )


_BENCHMARK_RECIPES = {
    "pusht-state": TrainConfig(
        features=FeatureConfig(
            obs=("state",),
            points=("state[0:2]", "action[0:2]"),
            frame="state[2:5]",
            # The goal's axis of symmetry is the table's anti-diagonal, so the task is invariant to that reflection.
            symmetries=("state[0:4] = 512 - state[1,0,3,2]; state[4] = pi/2 - state[4]; action = 512 - action[1,0]",),
            action_names=("x", "y"),
            action_units=("px",),
            action_kinds=("position",),
            rate=10.0,
        ),
        sampling=SamplingConfig(sampler="euler", sampling_steps=4, noise_scale=0.6),
        training=TrainingConfig(steps=4000),
        split=SplitConfig(holdout=0),
    ),
    "pusht-image": TrainConfig(
        features=FeatureConfig(
            obs=("img", "agent_pos=state[0:2]"),
            state_noise=0,
            symmetries=("img = antitranspose(img); agent_pos = 512 - agent_pos[1,0]; action = 512 - action[1,0]",),
            action_names=("x", "y"),
            action_units=("px",),
            action_kinds=("position",),
            rate=10.0,
        ),
        sensors=SensorConfig(encoders=("cnn",), scene_augment=0, noise_samples=8),
        network=NetworkConfig(width=128, depth=4),
        sampling=SamplingConfig(sampler="euler", sampling_steps=4, noise_scale=0.6),
        training=TrainingConfig(steps=26_000),
        split=SplitConfig(holdout=0),
    ),
    "metaworld-state": TrainConfig(
        features=FeatureConfig(obs=("state",)),
        sampling=SamplingConfig(sampler="euler", sampling_steps=4),
        training=TrainingConfig(steps=1500),
        split=SplitConfig(holdout=0),
    ),
    "metaworld-points": TrainConfig(
        features=FeatureConfig(obs=("agent_pos", "points")),
        sensors=SensorConfig(cloud_origin="agent_pos[0:3]"),
        sampling=SamplingConfig(sampler="euler", sampling_steps=4),
        training=TrainingConfig(steps=2000),
        split=SplitConfig(holdout=0),
    ),
    "metaworld-language": TrainConfig(
        features=FeatureConfig(obs=("state", "task")),
        diffusion=DiffusionConfig(condition_dropout=0.1),
        sampling=SamplingConfig(sampler="euler", sampling_steps=4, guidance=1.5),
        training=TrainingConfig(steps=6000),
        split=SplitConfig(holdout=0),
    ),
    "cube-hierarchy": CUBE_HIERARCHY,
    "scene-skills": SCENE_SKILLS,
    "video-plans": TrainConfig(
        # Without state noise, the policy identifies each of the few demonstrations by its state, and ignores the plan.
        features=FeatureConfig(state_noise=1.0),
        horizons=HorizonConfig(n_obs=1, horizon=8),
        network=NetworkConfig(depth=2),
        sampling=SamplingConfig(sampler="euler", sampling_steps=4, noise_scale=0.5),
        training=TrainingConfig(steps=2000),
        split=SplitConfig(holdout=0),
        high_level=HierarchyConfig("tracks"),
    ),
    "diffuser": _build_offline_rl_recipe("diffuser", noise_scale=0.5),
    "adapt-diffuser": _build_offline_rl_recipe("adapt-diffuser", noise_scale=0.5),
    "decision-diffuser": _build_offline_rl_recipe("decision-diffuser", dropout=0.25, guidance=1.2, noise_scale=0.5),
    "dql": _build_offline_rl_recipe("dql"),
    "idql": _build_offline_rl_recipe("idql", noise_scale=0.7),
    "fql": _build_offline_rl_recipe("fql"),
}
RECIPES = {
    name: fill_options(fill_fixed_defaults(recipe), {"trim_idle": False}) for name, recipe in _BENCHMARK_RECIPES.items()
} | {
    # `obs` and the horizons are not set, because each dataset has its own cameras and rate.
    "vla": TrainConfig(sensors=SensorConfig(encoders=("smolvlm",))),
}


def find_recipe(name: str | None, process: str | None = None) -> TrainConfig:
    """Return the recipe `name`, or the default configuration if `name` is None.

    If `process` differs from the recipe's, the recipe's sampler and step count are reset to that process's defaults.

    Raises:
        InputError: If `name` is not a key of `RECIPES`.
    """
    if name is None:
        return TrainConfig()
    require_choice("recipe", name, RECIPES)
    recipe = RECIPES[name]
    if process in (None, recipe.diffusion.process):
        return recipe
    return replace(recipe, sampling=replace(recipe.sampling, sampler=None, sampling_steps=None))
