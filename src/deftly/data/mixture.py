"""Concatenates datasets into a mixture, and selects episodes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from deftly.data.action_metadata import merge_action_dims
from deftly.data.dataset import ACTION, Dataset
from deftly.data.feature import Feature, create_concatenated_feature
from deftly.data.keys import INTERVENTION_KEY
from deftly.data.problems import Problem
from deftly.data.selectors import parse_selector
from deftly.errors import InputError, require
from deftly.specs import ActionDim, is_same_rate


def mix_datasets(parts: Sequence[Dataset]) -> Dataset:
    """Concatenate the episodes of `parts`, keeping the features and masks that all of them have.

    Raises:
        InputError: If their rates or action declarations differ.
    """
    first = parts[0]
    if len(parts) == 1:
        return first
    if any(INTERVENTION_KEY in part.shapes for part in parts):
        parts = list(map(_add_interventions, parts))
    rated_parts = [part for part in parts if part.rate]
    for part in rated_parts:
        require(
            is_same_rate(part.rate, rated_parts[0].rate),
            f"Cannot mix {rated_parts[0].source} at {rated_parts[0].rate:g} Hz with {part.source} at {part.rate:g} Hz.",
        )
    episode_sources = [(part, episode) for part in parts for episode in range(len(part))]
    features: dict[str, Feature] = {}
    problems = []
    for key in dict.fromkeys(key for part in parts for key in (*part.aliases, *part.shapes)):
        if any(part.aliases.get(name) == key for part in parts for name in features):
            continue
        if difference := _describe_difference(parts, key):
            require(key != ACTION, f"Cannot mix these datasets: {difference}")
            problems.append(Problem("left_out", f"left out of the mixture, as {difference}", key))
        else:
            features[key] = _concatenate_feature(parts, episode_sources, key)
    robot_type = first.robot_type if all(part.robot_type == first.robot_type for part in parts) else None
    actions = _merge_actions(parts, robot_type) if ACTION in features else None
    offsets = np.cumsum([0, *map(len, parts)]).tolist()
    for part, offset in zip(parts, offsets, strict=False):
        problems += [
            problem if problem.episode is None else replace(problem, episode=problem.episode + offset)
            for problem in part.problems
        ]
    return Dataset(
        features,
        np.concatenate([part.lengths for part in parts]),
        "mixture",
        tuple(path for part in parts for path in part.paths),
        tuple(path for part in parts for path in part.descriptions),
        rate=rated_parts[0].rate if rated_parts else None,
        actions=actions,
        robot_type=robot_type,
        tasks=[part[episode].task or "" for part, episode in episode_sources]
        if any(part.tasks for part in parts)
        else (),
        labels=[f"{part.label(episode)} of {part.source}" for part, episode in episode_sources],
        masks={
            name: [
                offset + episode for part, offset in zip(parts, offsets, strict=False) for episode in part.masks[name]
            ]
            for name in first.masks
            if all(name in part.masks for part in parts)
        },
        origins=[part.get_origin(episode) for part, episode in episode_sources],
        chosen=_concatenate_selections(parts),
        problems=problems,
        task_changes={
            index: part.task_changes[episode]
            for index, (part, episode) in enumerate(episode_sources)
            if episode in part.task_changes
        },
    )


def _add_interventions(data: Dataset) -> Dataset:
    """Give `data` one intervention flag per frame. A recording without them was driven by a person throughout."""
    flags = data.read(INTERVENTION_KEY).ravel() if INTERVENTION_KEY in data.shapes else np.ones(data.frames, bool)
    return replace(data, features={**data.features, INTERVENTION_KEY: create_concatenated_feature(flags, data.ends)})


def _merge_actions(parts: Sequence[Dataset], robot_type: str | None) -> list[ActionDim]:
    """Merge the declarations. A kind that follows from one part's robot type is not assumed for another robot."""
    context = "Cannot mix these datasets"
    part_dims = [(part.source, part.action_dims()) for part in parts]
    merged = merge_action_dims(part_dims, context)
    shared = merge_action_dims(
        [(part.source, replace(part, robot_type=robot_type).action_dims()) for part in parts], context
    )
    return [
        dim if all(dims[index].kind != "unknown" for _, dims in part_dims) else shared[index]
        for index, dim in enumerate(merged)
    ]


def _concatenate_selections(parts: Sequence[Dataset]) -> tuple[int, ...] | None:
    """Number the selected episodes of `parts`, so that different selections get different fingerprints."""
    if all(part.chosen is None for part in parts):
        return None
    indices: list[int] = []
    for part in parts:
        offset = max(indices, default=-1) + 1
        indices += [offset + index for index in part.chosen or range(len(part))]
    return tuple(indices)


def _describe_difference(parts: Sequence[Dataset], key: str) -> str | None:
    for part in parts:
        if key not in part[0]:
            return f"{part.source} has no {key!r}."
    # `merge_action_dims` compares the action's names and units.
    for attribute in ("frame_shape",) if key == ACTION else ("frame_shape", "names", "units"):
        known = [(part, value) for part in parts if (value := getattr(part.feature(key), attribute)) is not None]
        for part, value in known:
            if value != known[0][1]:
                return f"{key!r} is {known[0][1]} in {known[0][0].source}, but {value} in {part.source}."
    return None


def _concatenate_feature(parts: Sequence[Dataset], episode_sources: Sequence[tuple[Dataset, int]], key: str) -> Feature:
    feature = max((part.feature(key) for part in parts), key=lambda candidate: candidate.names is not None)
    is_declared_equally = all(part.feature(key).declaration == feature.declaration for part in parts)
    read_episode = Dataset.iterate_images if feature.is_camera else Dataset.read
    return replace(
        feature,
        shape=feature.frame_shape,
        dtype=np.dtype(np.uint8) if feature.is_camera else np.result_type(*(part.feature(key).dtype for part in parts)),
        units=next(filter(None, (part.feature(key).units for part in parts)), None),
        declaration=feature.declaration if is_declared_equally else None,
        read_episode=lambda index: read_episode(episode_sources[index][0], key, episode_sources[index][1]),
        read_from=lambda index, start: episode_sources[index][0].stream(key, episode_sources[index][1], start),
        files=lambda index: episode_sources[index][0].feature(key).files(episode_sources[index][1]),
        read_all=lambda: np.concatenate([part.read(key) for part in parts]),
    )


def select_episodes(data: Dataset, text: str | None) -> list[int]:
    """Return the episode indices that `text` selects.

    Args:
        text: A mask's name, or indices and ranges such as ``0:80`` or ``0:10,12``. None selects all.

    Raises:
        InputError: If `text` is neither a mask nor a valid range.
    """
    if text is None:
        return list(range(len(data)))
    if data.masks.get(text):
        return list(data.masks[text])
    try:
        return list(parse_selector(f"episodes[{text}]", {"episodes": (len(data),)}).indices)
    except InputError:
        masks = f", or a mask: {', '.join(data.masks)}" if data.masks else ""
        raise InputError(
            f"Cannot select {text!r} from {len(data)} episodes. Write a range such as 0:{len(data)}{masks}."
        ) from None
