"""The options that select and describe a policy's observations and actions. Needs no torch."""

from dataclasses import dataclass
from typing import Literal

from deftly.data.selectors import KEY_SEPARATOR
from deftly.errors import require, require_range
from deftly.specs import ActionKind

MAX_HORIZON = 512


@dataclass(frozen=True)
class FeatureConfig:
    """The observations and the action. A selector is written KEY, KEY[0:2] or KEY[0,2]."""

    obs: tuple[str, ...] = ()
    """Features to observe, and `task` for the instruction. NAME=KEY[0:2] slices and renames.
    Default: the standard features of the dataset's format."""
    action: str | tuple[str, ...] = "action"
    """The feature, or part of one, to predict; or several, which are concatenated. Other options call it `action`."""
    angles: tuple[str, ...] = ()
    """Dimensions that wrap around, in radians; or in degrees, as in 'action[0]:degrees'."""
    points: tuple[str, ...] = ()
    """Positions in the world, each of 2 or 3 dimensions."""
    vectors: tuple[str, ...] = ()
    """Displacements, velocities or forces along the world's axes, each of 2 or 3 dimensions."""
    poses: tuple[str, ...] = ()
    """Observed x, y, angle. Or, observed or as an action, x, y, z and a rotation, whose representation is the
    suffix: :xyzw, :wxyz, :rotvec, or Euler axes such as :xyz (fixed), :ZYX (moving) and :xyz-degrees."""
    rotations: Literal["6d", "so3"] | None = None
    """How an action's rotations are generated: in the 6D representation, by default, or by geodesic flow on SO(3)."""
    base_action: str | None = None
    """A feature that holds another model's action. The policy observes it, and predicts a correction."""
    frame: str | None = None
    """An observed pose in which points, vectors and poses are also expressed, and actions are predicted; or none.
    Default: the object's, if the state is a planar effector and one object's x, y and angle."""
    offsets: tuple[str, ...] = ()
    """Observed positions, such as of the end effector, objects and goals, whose differences are inputs too."""
    ignore: tuple[str, ...] = ()
    """Observed dimensions to exclude from the network's input. Callers still pass whole observations."""
    relative: tuple[str, ...] = ("auto",)
    """Actions to predict as offsets from the state: auto, none, or such as action[0:2]=state[0:2]."""
    symmetries: tuple[str, ...] = ()
    """Each adds a copy of the data, such as 'state[0] = -state[0]; action[0] = -action[0]'."""
    terminal_state_features: bool = True
    """Add the input tanh((x - center) / width) for each observed dimension that ends near one value in all episodes."""
    history_dropout: float = 0.25
    """The fraction of examples whose history is replaced by the latest state, so that a stalled policy resumes."""
    state_noise: float | None = None
    """Training noise on the state, in standard deviations. Default: 1 if only an arm's joints are observed, and
    otherwise 0."""
    action_names: tuple[str, ...] = ()
    """One name per action dimension."""
    action_units: tuple[str, ...] = ()
    """One unit per action dimension, or one for all."""
    action_kinds: tuple[ActionKind, ...] = ()
    """One kind per action dimension, or one for all. A robot is driven only if metadata, names or this declare it."""
    rate: float | None = None
    """The control rate in Hz, if the dataset does not record it."""

    def __post_init__(self) -> None:
        if not isinstance(self.action, str):
            object.__setattr__(self, "action", KEY_SEPARATOR.join(self.action))
        require_range("history_dropout", self.history_dropout, 0, 1)
        require_range("state_noise", self.state_noise or 0, 0, 4)
        if self.rate is not None:
            require_range("rate", self.rate, 0.001, 100_000)

    def list_frames(self) -> list[str]:
        """Return the selector of the reference frame, if there is one."""
        return [] if self.frame is None or self.frame == "none" else [self.frame]


@dataclass(frozen=True)
class SensorConfig:
    """How the cameras, depth maps, point clouds and instruction in --obs are encoded."""

    encoders: tuple[str, ...] = ()
    """ENCODER for every sensor of its modality, or KEY=ENCODER; the suffix :MODEL selects other pretrained weights.
    Images take keypoints, cnn, resnet18, resnet18-pretrained, timm, dinov2, siglip or smolvlm; point clouds take
    pointnet, local-pointnet or scene-tokens."""
    image_size: int | None = None
    """The maximum side, in pixels, of downsampled images and depth maps. Default: 96 for keypoints; for other encoders
    128."""
    cloud_points: int | None = None
    """The number of points to keep of each point cloud. Default: 512."""
    sensor_frames: int | None = None
    """How many of each sensor's n_obs frames are encoded. Default: 1, the latest."""
    intrinsics: tuple[str, ...] = ()
    """KEY=FX,FY,CX,CY converts a depth map to a point cloud."""
    crop: tuple[str, ...] = ()
    """KEY=X0,Y0,Z0,X1,Y1,Z1 or KEY=none. Default: a box around all points that move in the data."""
    cloud_origin: str | None = None
    """An observed position in the point clouds' frame, such as the end effector's, to center them on."""
    goal: str | None = None
    """A camera whose image of the finished task is also an input, as the observation `goal`."""
    augment: float | None = None
    """The strength of data augmentation: image shifts, color jitter and point jitter. Default: 1."""
    scene_augment: float | None = None
    """The strength of the random lighting, backgrounds and distractors in camera images; 0 is none. Default: 1,
    but 0 with --hierarchy or rewards."""
    noise_samples: int | None = None
    """Noise samples per encoded observation, which amortize the cost of encoding. Default: 4 with a camera, else 8."""

    def __post_init__(self) -> None:
        limits = {"image_size": (16, 1024), "cloud_points": (32, 16_384), "sensor_frames": (1, 64)}
        for name, (low, high) in (
            limits | {"augment": (0, 4), "scene_augment": (0, 1.5), "noise_samples": (1, 64)}
        ).items():
            if (value := getattr(self, name)) is not None:
                require_range(name, value, low, high)


@dataclass(frozen=True)
class SplitConfig:
    """Which episodes to train on."""

    episodes: str | None = None
    """A range such as 0:80, or the name of one of the dataset's masks. Default: all."""
    exclude: tuple[str, ...] = ()
    """Episodes to leave out: indices or ranges, or a kind of problem that `inspect` reports, such as jump."""
    holdout: float | None = None
    """The fraction of the rest to hold out for `eval --data`. Default: 0.1, but at most ten episodes, and none of
    fewer than 20."""
    trim_idle: bool | None = None
    """Do not imitate the frames before an episode's first motion. Default: on."""
    data_weights: tuple[float, ...] = ()
    """For several datasets, the relative number of examples from each. Default: its number of frames."""

    def __post_init__(self) -> None:
        for weight in self.data_weights:
            require_range("data_weights", weight, 1e-6, 1e12)
        require_range("holdout", self.holdout or 0, 0, 0.9)


@dataclass(frozen=True)
class HorizonSpec:
    """A `HorizonConfig` with its defaults filled in."""

    n_obs: int
    horizon: int
    n_executed: int
    max_delay: int = 0

    def __post_init__(self) -> None:
        require_range("n_obs", self.n_obs, 1, 64)
        require_range("horizon", self.horizon, 1, MAX_HORIZON)
        require(
            1 <= self.n_executed <= self.horizon,
            f"n_executed ({self.n_executed}) must be between 1 and horizon ({self.horizon}).",
        )
        require_range("max_delay", self.max_delay, 0, self.horizon - 1)


@dataclass(frozen=True)
class HorizonConfig:
    """The receding horizon, in control steps."""

    n_obs: int = 2
    """Steps of observation history."""
    horizon: int | None = None
    """Actions predicted at a time. Default: 1.6 seconds, or a quarter of an episode if that is less; 16 to 64."""
    n_executed: int | None = None
    """Actions of each predicted chunk that are executed before predicting again. Default: 0.4 seconds, or 3/8 of the
    horizon if that is less; at least 4."""
    max_delay: int | None = None
    """Also train on up to this many actions that execute while a chunk is computed, for late replies. Default: 0."""

    def __post_init__(self) -> None:
        self.resolve_horizons()

    def resolve_horizons(self) -> HorizonSpec:
        """Return the spec. An unset horizon gets its most permissive value, so that the others can be validated."""
        horizon = MAX_HORIZON if self.horizon is None else self.horizon
        return HorizonSpec(self.n_obs, horizon, 1 if self.n_executed is None else self.n_executed, self.max_delay or 0)


@dataclass(frozen=True)
class InputConfig:
    """The options that decide what a policy reads from a dataset."""

    features: FeatureConfig = FeatureConfig()
    sensors: SensorConfig = SensorConfig()
    horizons: HorizonConfig = HorizonConfig()
    split: SplitConfig = SplitConfig()
