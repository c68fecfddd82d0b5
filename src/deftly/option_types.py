"""The types of ``**options``. Generated from the configs by scripts/write_option_types.py."""

from collections.abc import Sequence
from os import PathLike
from typing import TYPE_CHECKING, Literal, TypedDict

from numpy.typing import ArrayLike

from deftly_runtime.specs import ActionKind

if TYPE_CHECKING:
    from deftly.training.callbacks import Callback


class _SharedTrainOptions(TypedDict, total=False):
    """The options of both `train` and `suite`."""

    obs: str | Sequence[str]
    action: str | str | Sequence[str]
    angles: str | Sequence[str]
    points: str | Sequence[str]
    vectors: str | Sequence[str]
    poses: str | Sequence[str]
    rotations: Literal["6d", "so3"] | None
    base_action: str | None
    frame: str | None
    offsets: str | Sequence[str]
    ignore: str | Sequence[str]
    relative: str | Sequence[str]
    symmetries: str | Sequence[str]
    terminal_state_features: bool
    history_dropout: float
    state_noise: float | None
    action_names: str | Sequence[str]
    action_units: str | Sequence[str]
    action_kinds: ActionKind | Sequence[ActionKind]
    rate: float | None
    encoders: str | Sequence[str]
    image_size: int | None
    cloud_points: int | None
    sensor_frames: int | None
    intrinsics: str | Sequence[str]
    crop: str | Sequence[str]
    cloud_origin: str | None
    goal: str | None
    augment: float | None
    scene_augment: float | None
    noise_samples: int | None
    n_obs: int
    horizon: int | None
    n_executed: int | None
    max_delay: int | None
    exclude: str | Sequence[str]
    holdout: float | None
    trim_idle: bool | None
    data_weights: Sequence[float]
    spline_control_points: int | None
    waypoints: float | None
    transforms: str | Sequence[str]
    backbone: str
    width: int | None
    depth: int | None
    preset: Literal["large"] | None
    process: str
    prediction: str | None
    condition_dropout: float
    loss: str | None
    sampler: str | None
    sampling_steps: int | None
    grid: str | None
    eta: float
    noise_scale: float | None
    guidance: float
    steps: int | None
    batch_size: int | None
    optimizer: Literal["auto", "muon", "adamw"]
    learning_rate: float | None
    weight_decay: float
    ema_decay: float
    precision: Literal["auto", "float32", "bfloat16"]
    gradient_accumulation: int | None
    algorithm: str | None
    reward: str | None
    terminal: str | None
    discount: float | None
    value_weight: float | None
    candidates: int | None
    expectile: float | None
    quantile: float | None
    reconstruction: float | None
    hierarchy: Literal["keyposes", "skills", "tracks"] | None
    subgoal: str | Sequence[str]
    keyposes: str | Sequence[str]
    skills: int | None
    skill_horizon: int | None
    videos: str | Sequence[str]


class TrainOptions(_SharedTrainOptions, total=False):
    """The options of `train` and `build_model`: the fields of the groups in `TrainConfig`."""

    episodes: str | None
    seed: int


class SuiteOptions(_SharedTrainOptions, total=False):
    """The options of `suite`: the keywords of `train`, except `episodes` and `seed`."""

    config: str | PathLike[str] | None
    checkpoint_seconds: float
    callbacks: Sequence["Callback"]


class DistillOptions(TypedDict, total=False):
    """The options of `distill`: the fields of the groups in `DistillConfig`."""

    method: str
    teacher_samples: int | None
    steps: int | None
    batch_size: int | None
    optimizer: Literal["auto", "muon", "adamw"]
    learning_rate: float | None
    weight_decay: float
    ema_decay: float
    precision: Literal["auto", "float32", "bfloat16"]
    seed: int
    gradient_accumulation: int | None


class OnlineOptions(TypedDict, total=False):
    """The options of `finetune` with `env`: the fields of `OnlineConfig`."""

    method: str
    instruction: str | None
    rounds: int
    episodes: int
    minutes: float
    check_episodes: int
    discount: float
    exploration: float | None
    max_episode_steps: int | None
    learning_rate: float
    batch_size: int
    seed: int


class ContinualOptions(TypedDict, total=False):
    """The options of `finetune` with `data`: the fields of the groups in `ContinualConfig`."""

    method: Literal["auto", "adapter", "full"]
    rank: int
    instruction: str | None
    existing_instructions: str | Sequence[str]
    new_data_fraction: float | None
    old_data: str | Sequence[str]
    steps: int | None
    batch_size: int | None
    optimizer: Literal["auto", "muon", "adamw"]
    learning_rate: float | None
    weight_decay: float
    ema_decay: float
    precision: Literal["auto", "float32", "bfloat16"]
    seed: int
    gradient_accumulation: int | None


class InferenceOptions(TypedDict, total=False):
    """The options that can change without retraining: `n_executed` and the fields of `SamplingConfig`."""

    n_executed: int | None
    sampler: str | None
    sampling_steps: int | None
    grid: str | None
    eta: float
    noise_scale: float | None
    guidance: float


class LoadOptions(InferenceOptions, total=False):
    """The options of `load` and `steer`: `InferenceOptions` and the limits of `Guard`."""

    kinds: str | Sequence[str] | None
    low: ArrayLike | None
    high: ArrayLike | None
    max_step: ArrayLike | None
    speed_scale: float | None
    rate: float | None


class EvaluateOptions(InferenceOptions, total=False):
    """The options of `evaluate`: `InferenceOptions`, and `device` and `precision` as for `load`."""

    device: str
    precision: Literal["float32", "int8"]
