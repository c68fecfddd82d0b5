"""Completes the shape of each object in a point cloud or a depth image."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import trimesh
from numpy.typing import ArrayLike

from deftly.errors import InputError, require, require_choice
from deftly.files import StrPath, write_bytes
from deftly.grasping.completion import Completer, Completion
from deftly.grasping.grasper import MIN_POINTS
from deftly.grasping.inputs import Source, load_observation
from deftly.grasping.segmentation import segment_scene
from deftly.reports.outputs import replace_outputs
from deftly.specs import Array

OUTPUT_SUFFIXES = (".ply", ".npz", ".npy")


class NoObjectError(InputError):
    """The input was valid, but contains no object to complete."""


@dataclass(frozen=True)
class Reconstruction:
    """Completed objects in meters, in the input frame, which is the camera frame for a depth image."""

    objects: dict[int, Completion]
    """By label: the object's mask value, or an index from 1."""

    def to_arrays(self) -> dict[str, Array]:
        """Return `points`, `observed`, `uncertainty` and `object`, with one row for each point of every object."""
        completions = self.objects.values()
        arrays = {
            name: np.concatenate([getattr(completion, name) for completion in completions])
            for name in ("points", "observed", "uncertainty")
        }
        point_counts = [len(completion.points) for completion in completions]
        return arrays | {"object": np.repeat(list(self.objects), point_counts)}

    def to_dict(self) -> dict[str, Any]:
        """Return the per-object summary that ``--json`` prints."""
        objects = {
            str(label): {
                "observed": int(completion.observed.sum()),
                "added": int((~completion.observed).sum()),
                "centre": ((completion.points.min(0) + completion.points.max(0)) / 2).tolist(),
                "uncertainty": float(completion.uncertainty.sum() / max((~completion.observed).sum(), 1)),
                "next_view": completion.next_view.tolist(),
            }
            for label, completion in self.objects.items()
        }
        return {"version": 1, "units": "metres", "objects": objects}

    def write_file(self, path: Path) -> None:
        """Write all of `to_arrays` to a PLY or npz file, or only the points to an npy file."""
        arrays = self.to_arrays()
        file = io.BytesIO()
        if path.suffix.lower() == ".ply":
            points = arrays.pop("points")
            dtypes = {"observed": np.uint8, "uncertainty": np.float32, "object": np.int32}
            attributes: Any = {name: values.astype(dtypes[name]) for name, values in arrays.items()}
            trimesh.Trimesh(points, vertex_attributes=attributes, process=False).export(file, "ply")
        elif path.suffix.lower() == ".npz":
            np.savez(file, allow_pickle=False, **arrays)
        else:
            np.save(file, arrays["points"])
        write_bytes(path, file.getvalue())


def reconstruct(
    source: Source,
    out: StrPath | None = None,
    *,
    intrinsics: Any = None,
    mask: Source | None = None,
    units: Literal["m", "cm", "mm"] | None = None,
    depth_scale: float | None = None,
    scene: bool | None = None,
    camera: ArrayLike | None = None,
    samples: int = 8,
    model: StrPath | None = None,
    seed: int = 0,
) -> Reconstruction:
    """Segment one view of a scene, and complete the occluded surface of each object.

    Args:
        source: A point cloud ``(N, 3)`` or a depth image ``(H, W)``, as an array or a path.
        out: A .ply, .npz or .npy file to write. It does not exist after a failure.
        intrinsics: Required for a depth image: (fx, fy, cx, cy) in pixels, a 3×3 matrix, or a camera file.
        mask: An image ``(H, W)`` with 0 for the background, and one value or color for each object.
        units: The unit of `source`. By default meters, or millimeters for an integer depth image.
        depth_scale: Meters per depth value. By default the camera file's.
        scene: True requires a table or a mask, False skips table detection, and None uses a table if there is one.
        camera: The camera position ``(3,)`` in meters, in a point cloud's frame. By default it is estimated.
        samples: The number of shapes to sample. The result is their median.
        model: A run directory from `train_completer`. By default the pretrained completer.
        seed: Seeds the sampling noise.

    Returns:
        The completed objects in meters, in the input frame.

    Raises:
        InputError: The input is unreadable, invalid or a mesh, or it contains no object.
    """
    paths = [] if out is None else [Path(out).expanduser()]
    for path in paths:
        require_choice("--out extension", path.suffix.lower(), OUTPUT_SUFFIXES)
    with replace_outputs(paths, (source, intrinsics, mask)):
        observation = load_observation(source, intrinsics, mask, None, units, depth_scale=depth_scale)
        table, labels = segment_scene(observation, scene)
        completer = Completer.load(model) if model else Completer.pretrained()

        def complete_object(points: Array) -> Completion:
            require(not observation.is_mesh, "A mesh is already complete. Pass a point cloud or a depth image.")
            require(
                camera is None or observation.intrinsics is None,
                "--camera applies only to a point cloud. A depth image's camera is at the origin.",
            )
            floor = None
            if table is not None:
                center = points.mean(0)
                floor = center - table.to_local(center[None])[0, 2] * table.axes[:, 2], table.axes[:, 2]
            camera_position = np.zeros(3) if observation.intrinsics else camera
            return completer.complete(points, camera_position, samples=samples, floor=floor, seed=seed)

        clouds = {label: observation.points[labels == label] for label in np.unique(labels[labels != 0]).tolist()}
        result = Reconstruction(
            {label: complete_object(points) for label, points in clouds.items() if len(points) >= MIN_POINTS}
        )
        if not result.objects:
            raise NoObjectError("No object was found. Label it with --mask, or use the whole input with --scene no.")
        for path in paths:
            result.write_file(path)
    return result
