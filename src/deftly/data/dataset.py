"""The format-independent representation of a dataset and its episodes."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deftly.data.action_kinds import find_action_kinds
from deftly.data.action_metadata import create_placeholder_names
from deftly.data.feature import Feature, create_concatenated_feature
from deftly.data.joined import join_action_dims, join_features
from deftly.data.problems import DataError, Problem, create_missing_video_problem, require_downloaded
from deftly.data.selectors import KEY_SEPARATOR, Selector, parse_selector
from deftly.errors import InputError, require
from deftly.specs import ActionDim, Array, describe_shapes

ACTION = "action"
MAX_FRAMES = 100_000_000


class EpisodeOrigin(NamedTuple):
    """Identifies an episode independently of any selection or mixture."""

    paths: tuple[Path, ...]
    descriptions: tuple[Path, ...]
    index: int  # type: ignore[assignment]
    aliases: Mapping[str, str]


def list_file_versions(path: Path) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of the file `path`, or of each file in that directory."""
    files = sorted(path.rglob("*")) if path.is_dir() else [path] * path.exists()
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


@dataclass(frozen=True, eq=False, repr=False)
class Dataset(Sequence["Episode"]):
    """A sequence of episodes. ``data[3]["action"]`` is ``(T, A)``; features are read on demand."""

    features: Mapping[str, Feature]
    lengths: Array
    format: str = "arrays"
    paths: tuple[Path, ...] = ()
    descriptions: tuple[Path, ...] = ()
    """The metadata files that determine which frames are read."""
    rate: float | None = None
    """The control rate in Hz, or None if unknown."""
    actions: Sequence[ActionDim] | None = None
    robot_type: str | None = None
    """LeRobot's name of the robot that recorded it, such as ``so101_follower``."""
    tasks: Sequence[str] = ()
    """Each episode's instruction at its first step, if the dataset has them."""
    labels: Sequence[str] = ()
    """Each episode's name in the source."""
    masks: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """Named subsets of the episodes."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Maps a feature's original key, which remains valid, to the LeRobot key under which it was written."""
    chosen: tuple[int, ...] | None = None
    """The source index of each episode, or None if this is not a selection."""
    problems: Sequence[Problem] = ()
    """The problems detected while opening. `inspect` detects more."""
    task_changes: Mapping[int, Mapping[int, str]] = field(default_factory=dict)
    """For each episode whose instruction changes: the new instruction, by the step at which it starts."""
    has_paraphrases: bool = False
    """Whether all of `tasks` are known to describe one task."""
    origins: Sequence[EpisodeOrigin] = ()
    """Empty unless this is a selection or a mixture."""
    part_indices: Sequence[int] = ()
    """If `open_dataset` was given several sources, the index of each episode's source."""

    def __post_init__(self) -> None:
        reasons = "".join(f" {problem}" for problem in self.problems[:3])
        require(self.lengths.sum() > 0, f"{self.source} has no episodes with frames.{reasons}")
        require(self.lengths.sum() <= MAX_FRAMES, f"{self.source} has more than {MAX_FRAMES:,} frames.")
        if self.actions is not None and ACTION in self.features:
            size = int(np.prod(self.features[ACTION].shape))
            require(
                len(self.actions) == size,
                f"{self.source} declares {len(self.actions)} action dimensions, but its action has {size}.",
            )

    @classmethod
    def from_episodes(cls, episodes: Sequence[Mapping[str, ArrayLike]], **details: Any) -> "Dataset":
        """Create a dataset from in-memory arrays.

        Args:
            episodes: One ``{key: (T, ...)}`` mapping per episode, which may also contain the string ``task``.
            details: Other fields of `Dataset`, such as `rate`.

        Returns:
            The dataset, without empty episodes.

        Raises:
            InputError: If there are no frames, or the episodes differ in their keys or frame shapes.
        """
        require(len(episodes), "There are no episodes.")
        if all(isinstance(episode, dict) and isinstance(episode.get("task"), str) for episode in episodes):
            details = {"tasks": [episode["task"] for episode in episodes]} | details
            episodes = [{key: value for key, value in episode.items() if key != "task"} for episode in episodes]
        episode_arrays = [convert_episode_to_arrays(episode, index) for index, episode in enumerate(episodes)]
        lengths = np.array([len(next(iter(arrays.values()))) for arrays in episode_arrays])
        shapes = {
            index: {key: value.shape[1:] for key, value in arrays.items()}
            for index, arrays in enumerate(episode_arrays)
            if lengths[index]
        }
        first_index = next(iter(shapes), 0)
        for index, episode_shapes in shapes.items():
            require(
                episode_shapes == shapes[first_index],
                f"Episode {index} has {describe_shapes(episode_shapes)}, "
                f"but episode {first_index} has {describe_shapes(shapes[first_index])}.",
            )
        concatenated = {
            key: np.concatenate([episode_arrays[index][key] for index in shapes]) for key in shapes.get(first_index, ())
        }
        features = {key: create_concatenated_feature(values, lengths.cumsum()) for key, values in concatenated.items()}
        return cls(features, lengths, **details).without_empty_episodes()

    @property
    def source(self) -> str:
        return " + ".join(map(str, self.paths)) or "the data"

    @cached_property
    def ends(self) -> Array:
        """Each episode's exclusive end, as an index into the concatenated frames."""
        return self.lengths.cumsum()

    @property
    def starts(self) -> Array:
        return self.ends - self.lengths

    @property
    def frames(self) -> int:
        return int(self.ends[-1])

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of one frame of each feature."""
        return {key: self.features[key].frame_shape for key in sorted(self.features)}

    @property
    def shapes_with_aliases(self) -> dict[str, tuple[int, ...]]:
        """`shapes`, with an additional entry for each alias."""
        shapes = self.shapes
        return shapes | {alias: shapes[key] for alias, key in self.aliases.items()}

    @property
    def alias_by_key(self) -> dict[str, str]:
        """The alias of each feature that has one."""
        return {key: alias for alias, key in self.aliases.items()}

    @property
    def cameras(self) -> list[str]:
        return [key for key in self.shapes if self.features[key].is_camera]

    def feature(self, key: str) -> Feature:
        """Return the feature of a key, an alias, or selectors that `KEY_SEPARATOR` joins."""
        key = self.aliases.get(key, key)
        if key in self.features or KEY_SEPARATOR not in key:
            return self.features[key]
        return join_features(self.parse_joined_key(key), self.feature, self.read)

    def parse_joined_key(self, key: str) -> list[Selector]:
        return [parse_selector(text, self.shapes_with_aliases) for text in key.split(KEY_SEPARATOR)]

    def action_dims(self, key: str = ACTION) -> list[ActionDim]:
        """Return each dimension's name, unit and kind. Kinds come from metadata, names or `robot_type`."""
        if KEY_SEPARATOR in key and key not in self.features:
            return join_action_dims(self.parse_joined_key(key), self.action_dims)
        feature = self.feature(key)
        if self.actions is not None and key == ACTION:
            dims = list(self.actions)
        else:
            names = feature.names or create_placeholder_names(key, int(np.prod(feature.shape)))
            dims = list(map(ActionDim, names, feature.units or ["unknown"] * len(names)))
        kinds = find_action_kinds([dim.name for dim in dims], self.robot_type)
        return [
            replace(dim, kind=kind) if dim.kind == "unknown" else dim for dim, kind in zip(dims, kinds, strict=True)
        ]

    def with_step_tasks(self, step_tasks: Iterable[Sequence[str]]) -> "Dataset":
        """Return a copy with `step_tasks`: for each episode, one instruction for all steps or one per step."""
        tasks = []
        task_changes = {}
        problems = list(self.problems)
        for episode, texts in enumerate(step_tasks):
            tasks.append(texts[0])
            if changes := {step: texts[step] for step in range(1, len(texts)) if texts[step] != texts[step - 1]}:
                task_changes[episode] = changes
                step = min(changes)
                message = f"changes from {texts[0]!r} to {texts[step]!r}. Train with --obs task to condition on it."
                problems.append(Problem("task_change", message, "task", episode, step))
        has_tasks = any(tasks) or bool(task_changes)
        return replace(self, tasks=tasks if has_tasks else (), task_changes=task_changes, problems=problems)

    def read_tasks(self, episode: int) -> list[str]:
        """Return the instruction at each step of `episode`, or an empty string where there is none."""
        episode = range(len(self))[episode]
        texts = [self.tasks[episode] if self.tasks else ""] * int(self.lengths[episode])
        for step, text in self.task_changes.get(episode, {}).items():
            texts[step:] = [text] * (len(texts) - step)
        return texts

    def list_tasks(self) -> list[str]:
        """List the distinct instructions, including those that start within an episode."""
        later_tasks = (changes.values() for changes in self.task_changes.values())
        return list(dict.fromkeys(chain(self.tasks, *later_tasks)))

    def count_missing_videos(self, key: str) -> int:
        """Count the episodes for which a file of the feature `key` does not exist."""
        files = self.feature(key).files
        return sum(not all(path.exists() for path in files(episode)) for episode in range(len(self)))

    def compute_fingerprint(self, keys: Sequence[str]) -> str:
        """Return a hash of the episode selection, and the size and modification time of each file of `keys`."""
        files = dict.fromkeys(
            path for key in keys for episode in range(len(self)) for path in self.feature(key).files(episode)
        )
        digest = hashlib.sha256(repr((self.lengths.tolist(), self.chosen)).encode())
        for path in (*files, *self.descriptions):
            for version in list_file_versions(path):
                digest.update(repr(version).encode())
        for key in () if files else keys:
            digest.update(self.read(key).tobytes())
        return digest.hexdigest()[:16]

    def get_origin(self, episode: int) -> EpisodeOrigin:
        return (
            self.origins[episode]
            if self.origins
            else EpisodeOrigin(self.paths, self.descriptions, episode, self.aliases)
        )

    def label(self, episode: int) -> str:
        return self.labels[episode] if self.labels else f"episode {episode}"

    def locate(self, frame: int) -> tuple[int, int]:
        """Convert an index into the concatenated frames to an episode index and an index within that episode."""
        episode = int(np.searchsorted(self.ends, frame, side="right"))
        return episode, frame - int(self.starts[episode])

    def read(self, key: str, episode: int | None = None) -> Array:
        """Read a copy of a feature.

        Args:
            key: The feature's key or alias.
            episode: The episode index. By default, all episodes are concatenated.

        Returns:
            ``(T, *frame_shape)``. Images are ``(T, H, W, 3)`` uint8 RGB.

        Raises:
            InputError: If a file is missing or damaged.
        """
        feature = self.feature(key)
        if episode is None:
            if feature.read_all is None or feature.is_camera:
                return np.concatenate([self.read(key, index) for index in range(len(self))])
            with self._translate_read_errors(key, None):
                return np.array(feature.read_all())
        if feature.is_camera:
            frame_dtype = np.dtype((np.uint8, feature.frame_shape))
            return np.fromiter(self.iterate_images(key, episode), frame_dtype, int(self.lengths[episode]))
        with self._translate_read_errors(key, episode):
            loaded = feature.read_episode(episode)
            values = np.array(loaded if isinstance(loaded, np.ndarray) else list(loaded))
            if values.shape != (expected := (int(self.lengths[episode]), *feature.shape)):
                raise ValueError(f"it has shape {values.shape}, not {expected}")
        return values

    def stream(self, key: str, episode: int, start: int = 0) -> Iterator[Array]:
        """Iterate over the frames of any feature `key` in `episode`, from the step `start`."""
        feature = self.feature(key)
        if feature.is_camera:
            yield from self.iterate_images(key, episode, start)
        elif start and feature.read_from is not None:
            with self._translate_read_errors(key, episode):
                yield from islice(feature.read_from(episode, start), int(self.lengths[episode]) - start)
        else:
            yield from self.read(key, episode)[start:]

    def iterate_images(self, key: str, episode: int, start: int = 0) -> Iterator[Array]:
        """Decode the ``(H, W, 3)`` uint8 RGB frames of the camera `key` in `episode`, one at a time, from `start`.

        Raises:
            InputError: If a file is missing, damaged or truncated.
        """
        feature = self.feature(key)
        length = int(self.lengths[episode])
        decoded_count = [start]
        scale = None
        for path in feature.files(episode):
            if not path.exists():
                raise DataError(create_missing_video_problem(path, key, episode))
        with self._translate_read_errors(key, episode, decoded_count):
            if start and feature.read_from is not None:
                images = islice(feature.read_from(episode, start), length - start)
            else:
                images = islice(feature.read_episode(episode), start, length)
            for image in images:
                if image.shape != feature.shape:
                    raise ValueError(f"an image has shape {image.shape}, not {feature.shape}")
                if image.dtype != np.uint8:
                    scale = scale or self._get_pixel_scale(feature)
                    image = np.rint(np.nan_to_num(image) * scale).clip(0, 255).astype(np.uint8)
                yield image.transpose(1, 2, 0) if feature.channels_first else image
                decoded_count[0] += 1
            if decoded_count[0] < length:
                raise ValueError(f"it ends after {decoded_count[0]} of {length} frames")

    def _get_pixel_scale(self, feature: Feature) -> int:
        """Return 255 for floats in [0, 1], or 1 for [0, 255]. It is per dataset, so that a dark episode stays dark."""
        if id(feature) not in self._pixel_scales:
            episode_maxima = (max(np.nanmax(image) for image in feature.read_episode(i)) for i in range(len(self)))
            self._pixel_scales[id(feature)] = (
                255 if next((maximum for maximum in episode_maxima if maximum > 0), 2) <= 1 else 1
            )
        return self._pixel_scales[id(feature)]

    @cached_property
    def _pixel_scales(self) -> dict[int, int]:
        return {}

    @contextmanager
    def _translate_read_errors(
        self, key: str, episode: int | None, decoded_count: list[int] | None = None
    ) -> Iterator[None]:
        try:
            yield
        except (DataError, MemoryError):
            raise
        except Exception as error:  # each decoder has its own exception types for damaged data
            files = self.feature(key).files(episode or 0)
            for file in files:
                require_downloaded(file)
            message = f"{files[0] if len(files) == 1 else self.source} is damaged: {error}"
            if decoded_count is None:
                raise DataError(Problem("unreadable", message, key, episode)) from error
            raise DataError(Problem("truncated_video", message, key, episode, decoded_count[0])) from error

    def select(self, episodes: Sequence[int]) -> "Dataset":
        """Return a dataset of the episodes whose indices are `episodes`, in that order."""
        indices = [range(len(self))[index] for index in episodes]
        if indices == list(range(len(self))):
            return self
        new_indices = {old_index: new_index for new_index, old_index in enumerate(indices)}

        def select_feature(feature: Feature) -> Feature:
            def read_all() -> Array:
                assert feature.read_all is not None
                values = np.asarray(feature.read_all())
                starts = self.starts
                return np.concatenate([values[starts[i] : self.ends[i]] for i in indices])

            return replace(
                feature,
                read_episode=lambda index: feature.read_episode(indices[index]),
                files=lambda index: feature.files(indices[index]),
                read_from=feature.read_from and (lambda index, start: feature.read_from(indices[index], start)),  # type: ignore[misc]
                read_all=read_all if feature.read_all else None,
            )

        return replace(
            self,
            features={key: select_feature(feature) for key, feature in self.features.items()},
            lengths=self.lengths[indices],
            chosen=tuple(indices if self.chosen is None else (self.chosen[i] for i in indices)),
            part_indices=[self.part_indices[i] for i in indices] if self.part_indices else (),
            origins=list(map(self.get_origin, indices)),
            tasks=[self.tasks[i] for i in indices] if self.tasks else (),
            task_changes={index: self.task_changes[i] for index, i in enumerate(indices) if i in self.task_changes},
            labels=[self.label(i) for i in indices],
            masks={name: [new_indices[i] for i in members if i in new_indices] for name, members in self.masks.items()},
            problems=[
                problem if problem.episode is None else replace(problem, episode=new_indices[problem.episode])
                for problem in self.problems
                if problem.episode is None or problem.episode in new_indices
            ],
        )

    def without_empty_episodes(self) -> "Dataset":
        """Return a dataset without the episodes that have no frames, each of which is added to `problems`."""
        problems = [
            Problem("empty_episode", f"{self.label(i)} has no frames, and is left out.")
            for i in np.flatnonzero(self.lengths == 0).tolist()
        ]
        return replace(self, problems=[*self.problems, *problems]).select(np.flatnonzero(self.lengths).tolist())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        selection = range(len(self))[index]
        return self.select(selection) if isinstance(selection, range) else Episode(self, selection)

    def __repr__(self) -> str:
        return f"Dataset({len(self)} episodes, {self.frames} frames: {describe_shapes(self.shapes)})"


@dataclass(frozen=True, eq=False)
class Episode(Mapping[str, Array]):
    """Maps each key to its ``(T, ...)`` array."""

    dataset: Dataset
    index: int

    @property
    def task(self) -> str | None:
        """The instruction at the first step. `Dataset.read_tasks` gives every step's."""
        return self.dataset.tasks[self.index] if self.dataset.tasks else None

    def __getitem__(self, key: str) -> Array:
        return self.dataset.read(key, self.index)

    def __contains__(self, key: object) -> bool:
        keys = self.dataset.features.keys() | self.dataset.aliases.keys()
        return key in keys or (
            len(parts := str(key).split(KEY_SEPARATOR)) > 1 and all(part.partition("[")[0] in keys for part in parts)
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self.dataset.shapes)

    def __len__(self) -> int:
        return len(self.dataset.features)


def convert_episode_to_arrays(episode: Mapping[str, ArrayLike], index: int) -> dict[str, Array]:
    """Convert the values of `episode` to arrays ``(T, ...)``. Raise `InputError`, naming `index`, if T differs."""
    require(
        isinstance(episode, Mapping) and episode,
        f"Episode {index} must map keys to arrays, such as {{'state': (T, D), 'action': (T, A)}}.",
    )
    try:
        arrays = {key: np.atleast_1d(value) for key, value in episode.items()}
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"Episode {index} has frames of unequal shape: {error}") from None
    lengths = {key: len(value) for key, value in arrays.items()}
    require(len(set(lengths.values())) == 1, f"In episode {index}, the features differ in length: {lengths}.")
    return arrays
