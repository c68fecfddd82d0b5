"""Reads arrays, images, PCD point clouds and ACRONYM labels. Nothing is unpickled."""

import io
from pathlib import Path

import h5py
import numpy as np
import trimesh
from PIL import Image

from deftly.errors import require
from deftly.geometry.mesh_io import read_mesh, translate_read_errors
from deftly.specs import Array

IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".jpg", ".jpeg")


def read_array(path: Path) -> Array:
    """Return the numeric array in an npy file or an image file."""
    with translate_read_errors(path, "an array"):
        values = np.load(path, allow_pickle=False) if path.suffix.lower() == ".npy" else np.asarray(Image.open(path))
        require(values.dtype.kind in "fiub", f"{path} has the non-numeric dtype {values.dtype}.")
        return values


def read_pcd(path: Path) -> Array:
    """Return the points ``(N, 3)`` of a Point Cloud Library file with the encoding ascii or binary."""
    with translate_read_errors(path, "a PCD file"):
        file = io.BytesIO(path.read_bytes().removeprefix(b"\xef\xbb\xbf"))
        header: dict[str, list[str]] = {}
        while "DATA" not in header:
            require(line := file.readline(), f"{path} has no DATA line, so it is not a PCD file.")
            key, *values = line.decode(errors="replace").split() or [""]
            header[key] = values
        field_names = header["FIELDS"]
        point_count = int(header["POINTS"][0])
        encoding = header["DATA"][0]
        counts = list(map(int, header.get("COUNT", "1" * len(field_names))))
        require(encoding in ("ascii", "binary"), f"{path} has the encoding {encoding}. Save it as binary or ascii.")
        if encoding == "ascii":
            points = np.loadtxt(file, usecols=[sum(counts[: field_names.index(axis)]) for axis in "xyz"], ndmin=2)
        else:
            fields = zip(header["TYPE"], header["SIZE"], counts, strict=True)
            dtype = [("", f"<{type_code.lower()}{size}", (count,)) for type_code, size, count in fields]
            rows = np.frombuffer(file.read(), dtype, point_count)
            points = np.hstack([rows[f"f{field_names.index(axis)}"] for axis in "xyz"])
        require(len(points) == point_count, f"{path} declares {point_count:,} points, but contains {len(points):,}.")
        return points


def read_acronym(path: Path) -> tuple[trimesh.Trimesh, float, Array, Array]:
    """Read an ACRONYM grasp file. Its mesh path is relative to the parent of the file's directory.

    Returns:
        The mesh in meters, its mass in kg, gripper poses ``(N, 4, 4)`` in its frame, and success labels ``(N,)``.
    """
    with translate_read_errors(path, "an ACRONYM file"), h5py.File(path, "r") as file:
        mesh = read_mesh(path.parent.parent / file["object/file"][()].decode()).apply_scale(file["object/scale"][()])
        successes = file["grasps/qualities/flex/object_in_gripper"][()] > 0
        return mesh, float(file["object/mass"][()]), file["grasps/transforms"][()], successes
