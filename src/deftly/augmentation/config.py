"""The options and recipes of `deftly augment`. Does not import torch."""

from dataclasses import dataclass
from typing import Literal

from deftly.errors import require, require_choice, require_range

DEFAULT_INPAINTING_MODEL = "google/ddpm-cifar10-32"


@dataclass(frozen=True)
class CopyConfig:
    """The augmentation method and the number of copies."""

    method: Literal["repaint", "recover", "relabel"] = "repaint"
    """repaint: inpaint new backgrounds. recover: perturb the trajectory and add corrective actions. relabel: assign
    hindsight goals."""
    copies: int = 2
    """Number of augmented copies per episode, in addition to the original."""
    seed: int = 0
    """The random seed."""

    def __post_init__(self) -> None:
        require_range("copies", self.copies, 1, 1000)
        require_range("seed", self.seed, 0, 2**32 - 1)


@dataclass(frozen=True)
class RepaintConfig:
    """Options of --method repaint."""

    cameras: tuple[str, ...] = ()
    """Cameras to inpaint. Default: all."""
    masks: str = "still"
    """Source of the masks of preserved pixels. still: everything except a static, uniformly colored background. sam:
    everything except the background that SAM segments. recorded: the feature CAMERA_mask, from collect. Or a
    directory with CAMERA/EPISODE.npy or .png."""
    background_points: tuple[int, ...] = ()
    """For --masks sam: X Y coordinates of background pixels. Default: pixels of the uniformly colored regions."""
    inpainting_model: str = DEFAULT_INPAINTING_MODEL
    """The name or directory of a diffusers inpainting pipeline or pixel-space model; a directory of images to train a
    small model on; or textures, the random baseline."""
    prompts: tuple[str, ...] = ()
    """For a pipeline: text prompts that describe the background. The copies cycle through them."""
    change: str | None = None
    """For a pipeline: OLD=NEW inpaints the object OLD as NEW and rewrites the instruction. Requires --object-masks."""
    object_masks: str | None = None
    """A directory of masks of the object in --change, with the layout of --masks."""
    paint_steps: int = 10
    """Number of sampling steps per inpainted image."""
    background_count: int | None = None
    """For a pixel-space model: number of backgrounds to sample. Each copy crops, tiles and tints one of them.
    Default: one per copy."""

    def __post_init__(self) -> None:
        require_range("paint_steps", self.paint_steps, 1, 1000)
        require_range("background_count", self.background_count or 1, 1, 100_000)
        require(len(self.background_points) % 2 == 0, "--background-points takes pairs of X and Y.")
        require(self.masks == "sam" or not self.background_points, "--background-points requires --masks sam.")
        require((self.change is None) == (self.object_masks is None), "--change and --object-masks require each other.")
        names = [name.strip() for name in (self.change or "a=b").split("=")]
        require(len(names) == 2 and all(names), "--change must have the form OLD=NEW, such as 'red block=wooden cube'.")


@dataclass(frozen=True)
class MotionConfig:
    """Options of --method recover and relabel. A slice of a feature is written KEY[0:3]."""

    end_effector_key: str | None = None
    """The observed end-effector position, which the actions control."""
    position_action_key: str | None = None
    """The slice of the action that controls this position, as absolute targets or deltas. Default: the first
    dimensions."""
    points: tuple[str, ...] = ()
    """All other observed positions, such as objects and goals. A model learns which move with the end effector."""
    perturbation_std: float = 0.3
    """Standard deviation of the end-effector perturbations, relative to that of its demonstrated positions."""
    object_position_std: float = 0.0
    """Standard deviation of a random shift of each of --points, relative to that of its initial position in the
    dataset."""
    goal: str = "state"
    """For relabel: the feature whose value at the end of a copy becomes its `goal`."""

    def __post_init__(self) -> None:
        require_range("perturbation_std", self.perturbation_std, 0, 3)
        require_range("object_position_std", self.object_position_std, 0, 10)


@dataclass(frozen=True)
class AugmentConfig:
    """All options of `deftly augment`. The output dataset stores them by field name in meta/deftly.json."""

    copying: CopyConfig = CopyConfig()
    repainting: RepaintConfig = RepaintConfig()
    motion: MotionConfig = MotionConfig()

    def __post_init__(self) -> None:
        method = self.copying.method
        require(
            method == "repaint" or self.repainting == RepaintConfig(), f"--method {method} takes no inpainting options."
        )
        require(
            method != "repaint" or self.motion == MotionConfig(), "Motion options require --method recover or relabel."
        )
        require(
            method != "recover" or self.motion.end_effector_key,
            "--method recover requires --end-effector-key, the observed position that the actions control.",
        )


RECIPES = {
    "pusht-backgrounds": AugmentConfig(CopyConfig(copies=3), RepaintConfig(paint_steps=6, background_count=96)),
    "metaworld-recovery": AugmentConfig(
        CopyConfig("recover", copies=40),
        motion=MotionConfig(
            end_effector_key="state[0:3]",
            points=tuple(f"state[{start}:{start + 3}]" for start in (4, 11, 18, 22, 29, 36)),
            object_position_std=1.0,
        ),
    ),
    "hindsight": AugmentConfig(CopyConfig("relabel", copies=4)),
}


def find_recipe(name: str | None) -> AugmentConfig:
    """Return the recipe `name`, or the defaults for None. Raises `InputError` for an unknown name."""
    if name is None:
        return AugmentConfig()
    require_choice("recipe", name, RECIPES)
    return RECIPES[name]
