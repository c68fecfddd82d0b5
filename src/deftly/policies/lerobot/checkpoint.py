"""Reads a `pretrained_model` directory, in any of LeRobot's layouts. Does not import torch."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors

from deftly.errors import InputError, require, require_choice, require_range
from deftly.files import read_json
from deftly.hub import WEIGHTS_FILENAME
from deftly.options import convert_known_keys
from deftly.specs import ActionDim, Array, ModalitySpec, PolicySpec
from deftly_runtime.dataset_statistics import DatasetStatistics, FeatureRange
from deftly_runtime.kinds import find_kind_by_name

STATE = "observation.state"
ENVIRONMENT = "observation.environment_state"
ACTION = "action"
MAX_STEP_FRACTION = 0.15
"""The guard's `max_step` as a fraction of each dimension's range, since a checkpoint records no speeds."""
_STATISTIC_NAMES = {
    "MEAN_STD": ("mean", "std"),
    "MIN_MAX": ("min", "max"),
    "QUANTILES": ("q01", "q99"),
    "QUANTILE10": ("q10", "q90"),
}
_IGNORED_STEPS = ("to_batch_processor", "device_processor")
_IGNORED_KEYS = re.compile(
    r"type|device|dtype|use_amp|push_to_hub|repo_id|private|tags|license|trust_remote_code|drop_n_last_frames"
    r"|crop_is_random|crop_ratio|gradient_checkpointing|do_mask_loss_for_padding"
    r"|(pretrained|compile|optimizer|scheduler)_.*|(input|output)_(shapes|normalization_modes)"
)
"""Keys of config.json that concern training, the hub or the device, or that other keys restate."""


@dataclass(frozen=True)
class Feature:
    type: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class LeRobotConfig:
    """The fields of config.json that inference depends on. Defaults match the versions that lack the field."""

    input_features: dict[str, Feature]
    output_features: dict[str, Feature]
    normalization_mapping: dict[str, str]
    n_obs_steps: int
    horizon: int
    n_action_steps: int
    down_dims: tuple[int, ...]
    kernel_size: int
    n_groups: int
    diffusion_step_embed_dim: int
    use_film_scale_modulation: bool
    num_train_timesteps: int
    beta_schedule: Literal["squaredcos_cap_v2", "linear", "scaled_linear"]
    beta_start: float
    beta_end: float
    prediction_type: Literal["epsilon", "sample"]
    clip_sample: bool
    clip_sample_range: float
    noise_scheduler_type: Literal["DDPM", "DDIM"] = "DDPM"
    num_inference_steps: int | None = None
    vision_backbone: str = "resnet18"
    resize_shape: tuple[int, int] | None = None
    crop_shape: tuple[int, int] | None = None
    use_group_norm: bool = True
    spatial_softmax_num_keypoints: int = 32
    use_separate_rgb_encoder_per_camera: bool = False
    action_feature_names: tuple[str, ...] | None = None

    @property
    def steps(self) -> int:
        return self.num_inference_steps or self.num_train_timesteps

    @property
    def features(self) -> dict[str, Feature]:
        return self.input_features | self.output_features

    @property
    def cameras(self) -> list[str]:
        return [key for key, feature in self.input_features.items() if feature.type == "VISUAL"]

    @property
    def keys(self) -> list[str]:
        """The input keys, in the order in which LeRobot concatenates them. It ignores any other feature."""
        environment_keys = [key for key, feature in self.input_features.items() if feature.type == "ENV"]
        return [STATE, *self.cameras, *environment_keys[:1]]


def is_checkpoint(path: Path) -> bool:
    return (path / "config.json").is_file() and not (path / "run.json").exists()


class Checkpoint:
    """The configuration and normalization statistics of a LeRobot diffusion policy.

    Args:
        path: The `pretrained_model` directory.
        options: `n_executed`, `sampler` and `sampling_steps`, which override the checkpoint's settings.

    Raises:
        InputError: The checkpoint is incomplete, or has a policy type, setting or processor step that is unsupported.
    """

    def __init__(self, path: Path, **options: Any) -> None:
        self.path = path
        raw_config = read_json(path / "config.json")
        policy_type = isinstance(raw_config, dict) and raw_config.get(
            "type", "diffusion" if "down_dims" in raw_config else None
        )
        require(
            policy_type == "diffusion",
            f"{path} holds a LeRobot policy of the type {policy_type!r}. deftly reads 'diffusion'.",
        )
        require((path / WEIGHTS_FILENAME).is_file(), f"{path} has no {WEIGHTS_FILENAME}.")
        raw_config = _convert_legacy_config(raw_config) if "input_shapes" in raw_config else raw_config
        config = convert_known_keys(raw_config, LeRobotConfig, str(path / "config.json"))
        for key, value in raw_config.items():
            is_known = hasattr(config, key) or _IGNORED_KEYS.fullmatch(key)
            require(
                is_known or not value, f"{path / 'config.json'} sets {key} to {value!r}, which deftly cannot honor."
            )
        for name in options:
            require_choice("option for a LeRobot checkpoint", name, ("n_executed", "sampler", "sampling_steps"))
        require_choice("sampler", options.get("sampler", "ddim"), ("ddim", "ddpm"))
        config = replace(
            config,
            n_action_steps=options.get("n_executed", config.n_action_steps),
            noise_scheduler_type=options.get("sampler", config.noise_scheduler_type).upper(),
            num_inference_steps=options.get("sampling_steps", config.steps),
        )
        self.config = config
        require_range("n_executed", config.n_action_steps, 1, config.horizon - config.n_obs_steps + 1)
        require_range("sampling_steps", config.num_inference_steps or 0, 1, config.num_train_timesteps)
        require(
            STATE in config.input_features and ACTION in config.output_features, f"{path} lacks {STATE} or {ACTION}."
        )
        require(
            not config.cameras or config.vision_backbone == "resnet18",
            f"{path} needs {config.vision_backbone}, but deftly supports only resnet18.",
        )
        self.input_names = {key: key for key in config.keys}
        """For each of the network's inputs, the observation key that callers use."""
        self._modes: dict[str, str] = {}
        self.statistics = self._read_statistics()

    def _read_statistics(self) -> dict[str, dict[str, Array]]:
        """Return each feature's normalization statistics by name, such as ``min``, flattened."""
        keys = [*self.config.keys, ACTION]
        if not (self.path / "policy_preprocessor.json").exists():  # up to LeRobot 0.3.3, they are among the weights
            arrays = _read_arrays(
                self.path / WEIGHTS_FILENAME, ("normalize_inputs.buffer_", "unnormalize_outputs.buffer_")
            )
            require(arrays, f"{self.path} has no normalizing statistics. Copy its policy_*processor* files too.")
            return {key: _select_by_prefix(f"{key.replace('.', '_')}.", arrays) for key in keys}
        statistics: dict[str, dict[str, Array]] = {}
        for name, step_keys in (("policy_preprocessor.json", keys[:-1]), ("policy_postprocessor.json", keys[-1:])):
            path = self.path / name
            for step in read_json(path)["steps"]:
                step_type = step.get("registry_name") or step.get("class")
                if step_type in ("normalizer_processor", "unnormalizer_processor"):
                    has_state = "state_file" in step
                    arrays = _read_arrays(self.path / Path(step["state_file"]).name, ("",)) if has_state else {}
                    statistics |= {key: _select_by_prefix(f"{key}.", arrays) for key in step_keys}
                    self._read_modes(step.get("config", {}), step_keys)
                elif step_type == "rename_observations_processor":
                    require(not statistics, f"{path} renames after normalizing, which deftly cannot run.")
                    self._apply_rename_map(step.get("config", {}).get("rename_map") or {})
                else:
                    require(step_type in _IGNORED_STEPS, f"{path} has the step {step_type!r}, which deftly cannot run.")
        return {key: statistics.get(key, {}) for key in keys}

    def _apply_rename_map(self, rename_map: dict[str, str]) -> None:
        """LeRobot's step maps the robot's keys to the network's, so its inverse names the policy's observations."""
        for key in self.config.keys:
            sources = [source for source, target in rename_map.items() if target == key]
            require(
                len(sources) == 1 or not (sources or key in rename_map),
                f"The rename_map of {self.path} gives {key!r} {len(sources)} sources, and deftly needs exactly one.",
            )
            self.input_names[key] = sources[0] if sources else key

    def _read_modes(self, step_config: dict[str, Any], keys: list[str]) -> None:
        """The processor step does the normalization, so its settings override those of config.json."""
        features = self.config.features
        selected = step_config.get("normalize_observation_keys")
        for key in keys if "norm_map" in step_config else ():
            is_selected = key == ACTION or selected is None or key in selected
            self._modes[key] = (
                step_config["norm_map"].get(features[key].type, "IDENTITY") if is_selected else "IDENTITY"
            )

    def get_mode(self, key: str) -> str:
        """Return the normalization mode of a feature, such as MIN_MAX."""
        return self._modes.get(key) or self.config.normalization_mapping.get(self.config.features[key].type, "IDENTITY")

    def get_normalization(self, key: str) -> tuple[Array, Array]:
        """Return the center and scale of a feature: the network's input is ``(value - center) / scale``."""
        mode = self.get_mode(key)
        statistics = self.statistics[key]
        if mode == "IDENTITY" or not statistics:
            return np.zeros(1, np.float32), np.ones(1, np.float32)
        require_choice("normalization", mode, _STATISTIC_NAMES)
        names = _STATISTIC_NAMES[mode]
        require(
            all(np.isfinite(statistics.get(name, np.nan)).all() for name in names),
            f"{self.path} has no finite {names} of {key}.",
        )
        first, second = (statistics[name] for name in names)
        return (first, second) if mode == "MEAN_STD" else ((first + second) / 2, (second - first) / 2)

    def _get_range(self, key: str) -> tuple[Array, Array] | None:
        statistics = self.statistics[key]
        if "min" in statistics:
            return statistics["min"], statistics["max"]
        if "mean" in statistics:
            return statistics["mean"] - 3 * statistics["std"], statistics["mean"] + 3 * statistics["std"]
        return None

    def _is_action_measured(self) -> bool:
        """Return whether the state measures the action, judged by the overlap of their ranges in every dimension."""
        state = self._get_range(STATE)
        action = self._get_range(ACTION)
        if state is None or action is None or state[0].shape != action[0].shape:
            return False
        overlap = np.minimum(state[1], action[1]) - np.maximum(state[0], action[0])
        return bool((overlap >= 0.7 * (np.maximum(state[1], action[1]) - np.minimum(state[0], action[0]))).all())

    def build_spec(self) -> PolicySpec:
        config = self.config
        past_action_count = config.n_obs_steps - 1
        shapes = {key: config.input_features[key].shape for key in config.keys}
        shapes |= {key: (*shapes[key][1:], shapes[key][0]) for key in config.cameras}
        names = config.action_feature_names or [f"action[{dim}]" for dim in range(config.features[ACTION].shape[0])]
        return PolicySpec(
            {self.input_names[key]: shape for key, shape in shapes.items()},
            tuple(ActionDim(name, kind=find_kind_by_name(name)) for name in names),
            rate=None,
            n_obs=config.n_obs_steps,
            horizon=config.horizon - past_action_count,
            n_executed=config.n_action_steps,
            noise_draws=config.steps + 1 if config.noise_scheduler_type == "DDPM" else None,
            modalities={self.input_names[key]: ModalitySpec("image") for key in config.cameras},
            past_action_count=past_action_count,
        )

    def compute_statistics(self) -> DatasetStatistics | None:
        if (action := self._get_range(ACTION)) is None:
            return None
        low, high = action
        max_step = (MAX_STEP_FRACTION * (high - low)).tolist()
        is_measured = self._is_action_measured()
        measured_by = [(self.input_names[STATE], dim) if is_measured else None for dim in range(len(max_step))]
        vectors = {
            self.input_names[key]: FeatureRange(bounds[0].tolist(), bounds[1].tolist())
            for key in self.config.keys
            if key not in self.config.cameras and (bounds := self._get_range(key))
        }
        return DatasetStatistics(low.tolist(), high.tolist(), max_step, max_step, measured_by, vectors)


def _convert_legacy_config(raw_config: dict[str, Any]) -> dict[str, Any]:
    """Convert a LeRobot configuration from before 2025, which has shapes and normalization modes by key."""

    def get_feature_type(key: str) -> str:
        if key.startswith("observation.image"):
            return "VISUAL"
        return {ENVIRONMENT: "ENV", ACTION: "ACTION"}.get(key, "STATE")

    modes = raw_config.get("input_normalization_modes", {}) | raw_config.get("output_normalization_modes", {})
    features = {
        f"{side}_features": {
            key: {"type": get_feature_type(key), "shape": shape} for key, shape in raw_config[f"{side}_shapes"].items()
        }
        for side in ("input", "output")
    }
    mapping = {get_feature_type(key): mode.upper() for key, mode in modes.items()}
    return raw_config | features | {"normalization_mapping": mapping}


def _read_arrays(path: Path, prefixes: tuple[str, ...]) -> dict[str, Array]:
    try:
        with safetensors.safe_open(path, "np") as file:
            pairs = [(name, prefix) for name in file.keys() for prefix in prefixes if name.startswith(prefix)]  # noqa: SIM118
            return {
                name.removeprefix(prefix): file.get_tensor(name).astype(np.float32).ravel() for name, prefix in pairs
            }
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is damaged: {error}") from None


def _select_by_prefix(prefix: str, arrays: dict[str, Array]) -> dict[str, Array]:
    return {
        name.removeprefix(prefix): value for name, value in arrays.items() if name.rpartition(".")[0] + "." == prefix
    }
