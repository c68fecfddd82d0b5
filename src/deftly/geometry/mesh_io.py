"""Reads mesh and point cloud files with trimesh, which the extras `grasping` and `planning` install."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import trimesh

from deftly.errors import InputError, require
from deftly.specs import Array

MESH_SUFFIXES = (".ply", ".obj", ".stl", ".off", ".glb")
MAX_FILE_BYTES = 2**30


@contextmanager
def translate_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Check that `path` is a file of at most `MAX_FILE_BYTES`, and convert the block's exceptions to `InputError`."""
    require(path.is_file(), f"There is no file {path}.")
    require(path.stat().st_size <= MAX_FILE_BYTES, f"{path} is larger than {MAX_FILE_BYTES >> 30} GB.")
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # each parser raises its own exception types
        raise InputError(f"{path} cannot be read as {format_name}: {error!r:.200}") from None


def read_geometry(path: Path) -> trimesh.Trimesh | Array:
    """Return the mesh in `path`, or its vertices ``(N, 3)`` if it has no faces."""
    with translate_read_errors(path, "a mesh or a point cloud"):
        geometry: Any = trimesh.load(path, process=False, skip_materials=True)
        geometry = geometry.to_geometry() if isinstance(geometry, trimesh.Scene) else geometry
        return geometry if len(getattr(geometry, "faces", ())) else np.asarray(geometry.vertices)


def read_mesh(path: Path) -> trimesh.Trimesh:
    """Return the mesh in `path` with duplicate vertices merged. Raise `InputError` if it has no faces."""
    if not isinstance(mesh := read_geometry(path), trimesh.Trimesh):
        raise InputError(f"{path} has no faces.")
    return mesh.process()
