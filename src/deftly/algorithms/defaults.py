"""The defaults of `deftly train` that depend on the data. Needs no torch."""

import importlib.util
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from deftly.algorithms.config import TrainConfig
from deftly.data.dataset import Dataset
from deftly.data.exclusion import find_excluded_episodes
from deftly.errors import require
from deftly.features.demonstrations import group_episodes, select_features, split_episodes
from deftly.features.sensors import get_modality
from deftly.options import apply_options, flatten_options
from deftly.runs.directory import RunDirectory
from deftly.transforms.sensor_spec import TASK

HORIZON_SECONDS = 1.6
EXECUTED_SECONDS = 0.4
HORIZON_RANGE = (16, 64)
MIN_EXECUTED_STEPS = 4
MIN_CHUNKS_PER_EPISODE = 4
"""Limits the horizon in short episodes, most of whose chunks would otherwise be padding."""
HOLDOUT_FRACTION = 0.1
HOLDOUT_RANGE = (2, 10)
"""In episodes. A dataset that is too small for the minimum holds out none."""
SAMPLING_STEPS = 4
NOISE_SCALE = 0.5
STEPS_PER_ROOT_FRAME = 60
"""With sensors, the step count grows with the square root of the frame count, within `SENSOR_STEP_RANGE`."""
SENSOR_STEP_RANGE = (4000, 30_000)
SENSOR_BATCH_SIZE = 64
CAMERA_OPTIONS = {"batch_size": 32, "scene_augment": 1.0, "noise_samples": 4}
MIN_CAMERA_STEPS = 6000
"""Under scene augmentation, an encoder takes this long to find an object of a few pixels."""
CAMERA_MLP_OPTIONS = {"width": 96, "depth": 2}
"""With cameras, the compute is better spent on more images than on a larger backbone."""
LARGE_PRESET: dict[str | None, dict[str, int]] = {
    None: {"width": 256},
    "image": {"batch_size": 128, "image_size": 192},
    "depth": {"batch_size": 128, "image_size": 192},
    "point_cloud": {"batch_size": 128, "cloud_points": 1024},
}
"""The options of --preset large: for any data, and for each modality in it."""
V1_IMPLIED_OPTIONS = {"encoders": ("cnn",), "noise_samples": 8, "state_noise": 0, "width": 128, "depth": 4}
"""What release 0.1.0 meant by leaving them unset. A recipe may spell them out."""


def fill_options(config: TrainConfig, defaults: Mapping[str, Any]) -> TrainConfig:
    """Return `config` with each of `defaults` in place of an option that is unset."""
    options = flatten_options(config)
    return apply_options(config, {name: value for name, value in defaults.items() if options[name] in (None, ())})


def fill_fixed_defaults(config: TrainConfig) -> TrainConfig:
    """Fill in the horizons and the noise scale regardless of the data, as recipes and methods with critics expect."""
    horizon = config.horizons.horizon or HORIZON_RANGE[0]
    return fill_options(
        config, {"horizon": horizon, "n_executed": min(MIN_EXECUTED_STEPS, horizon), "noise_scale": 1.0}
    )


def read_v1_options(run: RunDirectory | None) -> dict[str, Any]:
    """Return the options of `run` if release 0.1.0 began to train it, and otherwise nothing."""
    config = run.read_manifest()["config"] if run and run.manifest.exists() else {}
    return config["options"] if config.get("command") == "train" and "trim_idle" not in config["options"] else {}


def resolve_defaults(data: Dataset, config: TrainConfig, run: RunDirectory | None = None) -> TrainConfig:
    """Return `config` with its unset options chosen for `data`. A `run` of release 0.1.0 resumes with its own."""
    if stored := read_v1_options(run):
        options = flatten_options(config)
        implied = [
            name for name, value in V1_IMPLIED_OPTIONS.items() if options[name] == value and not stored.get(name)
        ]
        config = apply_options(config, {name: () if name == "encoders" else None for name in implied})
        return fill_options(fill_fixed_defaults(config), {name: stored[name] for name in ("steps", "batch_size")})
    # Finding problems may decode every video, so it is done once.
    excluded = sorted(find_excluded_episodes(data, config.split.exclude))
    config = apply_options(config, {"exclude": list(map(str, excluded))})
    group_count = len(set(group_episodes(data, config.split).values()))
    holdout_count = min(int(HOLDOUT_FRACTION * group_count), HOLDOUT_RANGE[1])
    config = fill_options(config, {"holdout": holdout_count / group_count * (holdout_count >= HOLDOUT_RANGE[0])})
    episodes = data.select(split_episodes(data, config.split)[0])
    vectors, sensors, _ = select_features(data, config)
    modalities = {get_modality(data, selector, config.sensors) for selector in sensors} - {"text"}
    fallback_defaults = {"encoders": ["cnn"]} if "image" in modalities else {}
    if config.network.preset:
        for modality in (None, *sorted(modalities, key=str)):
            config = fill_options(config, LARGE_PRESET[modality])
    if config.offline_rl.create_algorithm().uses_rewards:
        return fill_fixed_defaults(fill_options(config, fallback_defaults))
    defaults: dict[str, Any] = {}
    if modalities:
        step_count = round(STEPS_PER_ROOT_FRAME * math.sqrt(episodes.frames), -2)
        defaults |= {"steps": int(np.clip(step_count, *SENSOR_STEP_RANGE)), "batch_size": SENSOR_BATCH_SIZE}
    if config.high_level.hierarchy:
        return fill_fixed_defaults(fill_options(config, defaults | fallback_defaults))
    defaults |= {"trim_idle": True} | _select_horizons(episodes, config)
    if config.diffusion.process == "flow":
        defaults["noise_scale"] = NOISE_SCALE
        if config.sampling.sampler is None:
            defaults |= {"sampler": "euler", "sampling_steps": SAMPLING_STEPS}
    if "image" in modalities:
        defaults |= CAMERA_OPTIONS | {"steps": max(defaults["steps"], MIN_CAMERA_STEPS)}
        defaults |= CAMERA_MLP_OPTIONS if config.network.backbone == "mlp" else {}
        if has_several_tasks(episodes) and not (config.features.obs or config.features.symmetries):
            require(
                importlib.util.find_spec("transformers"),
                "The episodes have several instructions, which the policy observes through the extra 'pretrained'. "
                "Install it with pip install '.[pretrained]', or list the other observations with --obs.",
            )
            defaults["obs"] = list(dict.fromkeys([*(selector.key for selector in (*vectors, *sensors)), TASK]))
    return fill_fixed_defaults(fill_options(config, defaults))


def has_several_tasks(data: Dataset) -> bool:
    """Whether every episode has an instruction, and these are not known to be paraphrases of one task."""
    return len(data.list_tasks()) > 1 and all(data.list_tasks()) and not data.has_paraphrases


def _select_horizons(data: Dataset, config: TrainConfig) -> dict[str, int]:
    rate = config.features.rate or data.rate or 0
    horizon = min(round(HORIZON_SECONDS * rate), int(np.median(data.lengths)) // MIN_CHUNKS_PER_EPISODE)
    horizon = config.horizons.horizon or int(np.clip(horizon, *HORIZON_RANGE))
    n_executed = max(min(round(EXECUTED_SECONDS * rate), horizon * 3 // 8), MIN_EXECUTED_STEPS)
    return {"horizon": horizon, "n_executed": min(n_executed, horizon)}
