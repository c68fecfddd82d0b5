"""Detects and reads the HDF5 layouts of robomimic (also LIBERO and Isaac Lab), ALOHA and D4RL."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from deftly.data.action_metadata import create_placeholder_names
from deftly.data.dataset import ACTION, Dataset
from deftly.data.formats.flat_arrays import create_flat_dataset
from deftly.data.formats.hdf5_groups import (
    exclude_failures,
    get_node,
    list_arrays,
    locate_episode,
    open_file,
    read_episode_groups,
)
from deftly.data.formats.paths import HDF5_SUFFIXES, get_natural_sort_key, list_files
from deftly.data.formats.robosuite_controllers import find_controller_kinds
from deftly.data.mixture import mix_datasets
from deftly.data.problems import Problem
from deftly.errors import InputError, require
from deftly.specs import ActionDim


def _detect_layout(path: Path) -> str:
    with open_file(path) as file:
        if "data" in file and isinstance(get_node(file, "data"), h5py.Group):
            return "robomimic"
        if ACTION in file and "observations" in file and isinstance(get_node(file, "observations"), h5py.Group):
            return "aloha"
        require(
            "actions" in file or ACTION in file,
            f"{path} contains {', '.join(list(file)[:8]) or 'nothing'}. Supported in HDF5: robomimic's data/demo_N, "
            "ALOHA's action and observations/qpos, and D4RL's actions and observations.",
        )
        return "d4rl"


def read_hdf5(path: Path) -> Dataset:
    files = list_files(path, *HDF5_SUFFIXES)
    last_error = None
    for file in files:
        try:
            layout = _detect_layout(file)
        except OSError as error:  # the first file of a directory may be the only damaged one
            last_error = error
            continue
        if layout == "aloha":
            return _read_aloha(path, files)
        data = (
            _read_robomimic_files(files)
            if layout == "robomimic"
            else mix_datasets([_read_d4rl(file) for file in files])
        )
        return replace(data, paths=(path,))
    raise InputError(f"{path} cannot be read as HDF5: {last_error}")


def _read_aloha(path: Path, files: list[Path]) -> Dataset:
    locations = []
    problems = []
    for episode_path in files:
        try:
            with open_file(episode_path) as file:
                locations.append(locate_episode(file))
        except OSError as error:
            problems.append(Problem("unreadable", f"{episode_path.name} is damaged, and is left out: {error}"))
    # ALOHA passes RGB frames to OpenCV's encoder, which interprets them as BGR.
    return read_episode_groups(exclude_failures(locations, problems), path, "aloha", is_bgr=True, problems=problems)


def _read_json_attribute(group: h5py.Group, attribute: str, *keys: str) -> Any:
    """Return the value at the path `keys` in the JSON of `attribute`, or None if it is missing or invalid."""
    try:
        value = json.loads(group.attrs[attribute])
        for key in keys:
            value = value[key]
    except (KeyError, TypeError, ValueError):
        return None
    return value


def _read_robomimic_files(files: list[Path]) -> Dataset:
    """Mix `files`, excluding any that has only failed episodes. Isaac Lab can export those to a separate file."""
    parts = {file: _read_robomimic(file) for file in files}
    problems = [
        Problem("left_out", f"Every episode of {file} has the attribute success=False, so it is left out.")
        for file, part in parts.items()
        if part is None
    ]
    require(len(problems) < len(files), " ".join(map(str, problems)))
    data = mix_datasets([part for part in parts.values() if part is not None])
    return replace(data, problems=[*problems, *data.problems])


def _add_controller_kinds(data: Dataset, env_kwargs: Any) -> Dataset:
    # Diffusion Policy's *_abs.hdf5 files contain absolute actions, but keep the delta controller in their metadata.
    if ACTION not in data.features or re.search(r"(?<![a-z])abs(olute)?(?![a-z])", data.paths[0].stem.lower()):
        return data
    size = int(np.prod(data.shapes[ACTION]))
    kinds = find_controller_kinds(env_kwargs, size)
    if kinds is None:
        return data
    names = create_placeholder_names(ACTION, size)
    return replace(data, actions=[ActionDim(name, kind=kind) for name, kind in zip(names, kinds, strict=True)])


def _read_robomimic(path: Path) -> Dataset | None:
    """Return None if every episode is marked as failed."""
    with open_file(path) as file:
        data_group = get_node(file, "data")
        problems = []
        groups = {
            name: node
            for name in sorted(data_group, key=get_natural_sort_key)
            if isinstance(node := get_node(data_group, name), h5py.Group)
        }
        locations = [locate_episode(group) for group in groups.values()]
        declared_counts = [("total", data_group, sum(location.length for location in locations), "The file")]
        declared_counts += [
            ("num_samples", group, location.length, location.label)
            for group, location in zip(groups.values(), locations, strict=True)
        ]
        for attribute, group, frame_count, label in declared_counts:
            if group.attrs.get(attribute, frame_count) != frame_count:
                problems.append(
                    Problem(
                        "false_metadata", f"{label} declares {group.attrs[attribute]} frames, but has {frame_count}."
                    )
                )
        locations = exclude_failures(locations, problems)
        if "bddl_file_name" in data_group.attrs:  # LIBERO's create_dataset.py
            locations = [
                replace(location, length=max(location.length - 1, 0), has_late_observations=True)
                for location in locations
            ]
        if groups and not locations:
            return None
        index_by_label = {location.label: index for index, location in enumerate(locations)}
        masks = {}
        for name in get_node(file, "mask") if "mask" in file else ():
            members = np.asarray(get_node(file, f"mask/{name}")[:]).astype(str).tolist()
            masks[name] = sorted(index_by_label[member] for member in members if member in index_by_label)
            if unknown := [member for member in members if member not in groups]:
                problems.append(
                    Problem("false_metadata", f"The mask {name!r} lists {unknown[0]}, which does not exist.")
                )
        rate = _read_json_attribute(data_group, "env_args", "env_kwargs", "control_freq") or _read_json_attribute(
            data_group, "env_info", "control_freq"
        )
        step_settings = [
            _read_json_attribute(data_group, "env_args", "sim_args", name) for name in ("dt", "decimation")
        ]
        task = _read_json_attribute(data_group, "problem_info", "language_instruction")
        env_kwargs = _read_json_attribute(data_group, "env_args", "env_kwargs") or _read_json_attribute(
            data_group, "env_info"
        )
    tasks = ["".join(task).strip('"')] * len(locations) if task else ()
    rate = rate or (1 / (step_settings[0] * step_settings[1]) if all(step_settings) else None)
    dataset = read_episode_groups(
        locations, path, "robomimic", rate=rate and float(rate), tasks=tasks, masks=masks, problems=problems
    )
    return _add_controller_kinds(dataset, env_kwargs)


@dataclass(frozen=True)
class _LazyArray:
    """An HDF5 array whose file is open only during a read."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype

    def __getitem__(self, rows: slice) -> Any:
        with open_file(self.path) as file:
            return get_node(file, self.name)[rows]


def _read_d4rl(path: Path) -> Dataset:
    with open_file(path) as file:
        nodes = {key: array for key, array in list_arrays(file).items() if not key.startswith("metadata/")}
        arrays = {key: _LazyArray(path, array.name, array.shape, array.dtype) for key, array in nodes.items()}
    return create_flat_dataset(arrays, path=path, format="d4rl")
