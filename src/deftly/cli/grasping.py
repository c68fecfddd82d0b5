"""The commands `grasp`, `reconstruct` and `train-grasper`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import deftly
from deftly.cli.base import Command, CommandOutput, NoResultError
from deftly.cli.flags import Metavar
from deftly.files import read_json
from deftly.options import convert_value

_SCENE_VALUES = {"yes": True, "no": False}


@dataclass(frozen=True)
class Grasp(Command):
    source: Annotated[Path, Metavar("INPUT", is_positional=True)]
    """A point cloud (PLY, PCD, npy), a mesh (PLY, OBJ, STL, OFF, GLB), or a depth image (PNG, TIFF, npy)."""
    out: Path = Path("runs/grasps")
    """Output directory for grasps.json, grasps.png and grasps.html."""
    intrinsics: str | None = None
    """Camera intrinsics of a depth image: FX,FY,CX,CY in pixels, or a JSON file."""
    mask: Path | None = None
    """Segmentation image with 0 for the background, and one value or color for each object."""
    rgb_image: Path | None = None
    """Color image, registered to the depth image."""
    units: Literal["m", "cm", "mm"] | None = None
    """Length unit of the input. Default: meters, or millimeters for an integer depth image. Results are in meters."""
    depth_scale: Annotated[float | None, Metavar("METERS")] = None
    """Meters per depth value, such as 0.0001 for a RealSense D405. Default: the camera file's depth_scale."""
    scene: Literal["auto", "yes", "no"] = "auto"
    """Whether to detect a table and segment the objects on it, or to treat the input as one object."""
    count: int = 10
    """Maximum number of grasps per object."""
    approach: tuple[float, float, float] | None = None
    """Required approach direction of the gripper, in the input frame."""
    tolerance: float = 30.0
    """Maximum angle to --approach, in degrees."""
    region: tuple[float, float, float, float] | None = None
    """Sphere that must contain the pinch point: x, y, z and radius, in meters."""
    target: str | None = None
    """Text description of the object to grasp. Requires --rgb-image."""
    part: str | None = None
    """Text description of the part of --target to grasp."""
    model: Path | None = None
    """Run directory from train-grasper. Default: the pretrained grasper for the Panda hand."""
    seed: int = 0
    """The random seed."""

    def __call__(self) -> CommandOutput:
        with self.guard_outputs("grasp", self.out):
            return self._run_grasp()

    def _run_grasp(self) -> CommandOutput:
        from deftly.grasping.visualization import format_grasp_table, write_grasp_files

        arguments: dict[str, Any] = self.get_arguments() | {"scene": _SCENE_VALUES.get(self.scene)}
        del arguments["out"]
        result = deftly.grasp(**arguments)
        if not len(result.grasps):
            raise NoResultError(f"No grasp. {result.grasps.reason}", result.to_dict())
        paths = write_grasp_files(result, self.out)
        rows = [*format_grasp_table(result), ("",)]
        return result.to_dict() | paths, [*rows, *((name.capitalize(), path) for name, path in paths.items())]


@dataclass(frozen=True)
class Reconstruct(Command):
    source: Annotated[Path, Metavar("INPUT", is_positional=True)]
    """One view: a point cloud (PLY, PCD, npy), or a depth image (PNG, TIFF, npy)."""
    out: Path
    """Output file: .ply or .npz for the points with their uncertainty, or .npy for only the points."""
    intrinsics: str | None = None
    """Camera intrinsics of a depth image: FX,FY,CX,CY in pixels, or a JSON file."""
    mask: Path | None = None
    """Segmentation image with 0 for the background, and one value or color for each object."""
    units: Literal["m", "cm", "mm"] | None = None
    """Length unit of the input. Default: meters, or millimeters for an integer depth image. Results are in meters."""
    depth_scale: Annotated[float | None, Metavar("METERS")] = None
    """Meters per depth value, such as 0.0001 for a RealSense D405. Default: the camera file's depth_scale."""
    scene: Literal["auto", "yes", "no"] = "auto"
    """Whether to detect a table and segment the objects on it, or to treat the input as one object."""
    camera: tuple[float, float, float] | None = None
    """Camera position in the point cloud's frame, in meters. Default: the viewing direction is estimated."""
    samples: int = 8
    """Number of shapes to sample. The result is their median, and its uncertainty is their standard deviation."""
    model: Path | None = None
    """Run directory from deftly.grasping.train_completer. Default: the pretrained completer."""
    seed: int = 0
    """The random seed."""

    def __call__(self) -> CommandOutput:
        from deftly.grasping.reconstruction import NoObjectError, Reconstruction

        arguments: dict[str, Any] = self.get_arguments() | {"scene": _SCENE_VALUES.get(self.scene)}
        try:
            result = deftly.reconstruct(**arguments).to_dict()
        except NoObjectError as error:
            raise NoResultError(str(error), Reconstruction({}).to_dict() | {"reason": str(error)}) from None
        rows = [("Object", "Observed", "Added", "Uncertainty", "Next view direction")]
        for label, summary in result["objects"].items():
            direction = ", ".join(f"{value:.2f}" for value in summary["next_view"])
            uncertainty = f"{summary['uncertainty']:.3f} m"
            rows.append((label, str(summary["observed"]), str(summary["added"]), uncertainty, direction))
        return result | {"file": str(self.out)}, [*rows, ("",), ("File", str(self.out))]


@dataclass(frozen=True)
class TrainGrasper(Command):
    out: Path
    """Run directory."""
    method: Literal["flow", "energy", "latent"] = "flow"
    """The generative model: flow matching, an energy-based model, or flow in a latent space."""
    gripper: Path | None = None
    """JSON file with the gripper dimensions that differ from the Panda's."""
    meshes: tuple[str, ...] = ()
    """Files or directories of meshes in meters, or of ACRONYM's .h5 files. They supply half of the objects."""
    objects: int | None = None
    """Number of objects on which to test antipodal grasps."""
    steps: int | None = None
    """Optimizer steps in each of the three stages."""
    seed: int = 0
    """The random seed."""

    def __call__(self) -> CommandOutput:
        from deftly.grasping import Gripper, train_grasper

        gripper = convert_value(read_json(self.gripper), Gripper, str(self.gripper)) if self.gripper else Gripper()
        arguments: dict[str, Any] = self.get_arguments() | {"gripper": gripper}
        run = str(train_grasper(**arguments))
        return {"run": run}, [("Run", run)]
