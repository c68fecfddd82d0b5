"""The selected features of a dataset, validated, and in memory or memory-mapped. Needs no torch."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from deftly.data.dataset import ACTION, Dataset
from deftly.data.exclusion import find_excluded_episodes
from deftly.data.keys import SOURCE_EPISODE_KEY, is_vector, list_default_observations, list_default_sensors
from deftly.data.mapped import MAX_MEMORY_BYTES, concatenate_rows, gather_rows, iterate_blocks, iterate_slices
from deftly.data.mixture import select_episodes
from deftly.data.problems import DataError
from deftly.data.selectors import KEY_SEPARATOR, Selector, parse_selector
from deftly.data.symmetry import apply_symmetry
from deftly.data.validation import find_non_finite_values
from deftly.errors import InputError, require
from deftly.features.config import InputConfig, SplitConfig
from deftly.features.sensors import GOAL, get_modality, uses_vision_language_model
from deftly.specs import Array, describe_shapes
from deftly.transforms.sensor_spec import TASK
from deftly_runtime.policy import NOISE

MAX_FRAME_VALUES = 8192
MAX_VALUES = 5_000_000_000
MAX_MEMORY_VALUES = 250_000_000
"""The limit of the methods that label every frame, such as those with rewards or a hierarchy."""
MAX_SAMPLE_VALUES = 4_000_000
SAMPLE_SEGMENT_LENGTH = 1000
MAX_SAMPLE_COLUMNS = 64


@dataclass(frozen=True)
class Demonstrations:
    observations: tuple[Selector, ...]
    action: Selector
    features: dict[str, Array]
    """float32 ``(N, ...)`` under each observation's name, then under ``action``."""
    ends: Array
    source: Dataset
    """The same episodes, for their sensors. Symmetries add none."""

    @property
    def actions(self) -> Array:
        """``(N, A)``."""
        return self.features[ACTION]

    @property
    def starts(self) -> Array:
        return np.r_[0, self.ends[:-1]]

    @property
    def value_count(self) -> int:
        return sum(values.size for values in self.features.values())

    @cached_property
    def states(self) -> Array:
        """``(N, D)``: every vector observation, flattened and concatenated. With none, one column of zeros."""
        return self.get_states(np.arange(len(self.actions)))

    def get_states(self, frames: Array) -> Array:
        """Return the rows `frames` ``(N,)`` of `states`, without computing the others."""
        vectors = [gather_rows(self.features[selector.name], frames) for selector in self.observations]
        return concatenate_features(vectors or [np.zeros((len(frames), 1), np.float32)])

    @cached_property
    def sample(self) -> "Demonstrations":
        """These demonstrations, or of large ones, random segments and those with each value's extremes.

        Options and statistics are inferred from it. Its frames need not match those of `source`.
        """
        if self.value_count <= MAX_SAMPLE_VALUES:
            return self
        ends = np.concatenate(
            [
                np.arange(end, start, -SAMPLE_SEGMENT_LENGTH)[::-1]
                for start, end in zip(self.starts, self.ends, strict=True)
            ]
        )
        starts = np.r_[0, ends[:-1]]
        is_selected = np.zeros(len(ends), bool)
        count = math.ceil(len(ends) * MAX_SAMPLE_VALUES / self.value_count)
        is_selected[np.random.default_rng(0).permutation(len(ends))[:count]] = True
        for key, values in self.features.items():
            segments = iterate_slices(values.reshape(len(values), -1), starts, ends)
            extremes = np.array([(-rows.min(1), rows.max(1)) for rows in (segment.T.copy() for segment in segments)])
            # A wide observation has an extreme in nearly every segment. The actions' extremes bound the output.
            is_selected[extremes.argmax(0).T[: None if key == ACTION else MAX_SAMPLE_COLUMNS]] = True
        return self._select_rows(starts[is_selected], ends[is_selected])

    def _select_rows(self, starts: Array, stops: Array) -> "Demonstrations":
        ends = (stops - starts).cumsum()
        features = {
            key: concatenate_rows(
                map(np.array, iterate_slices(values, starts, stops)), (ends[-1], *values.shape[1:]), np.float32
            )
            for key, values in self.features.items()
        }
        return replace(self, features=features, ends=ends)

    def with_symmetries(self, symmetries: Sequence[str]) -> "Demonstrations":
        """Return these episodes, followed by one transformed copy for each of `symmetries`."""
        if not symmetries:
            return self
        frame_count = len(self.actions)
        block_size = MAX_SAMPLE_VALUES * frame_count // self.value_count + 1

        def iterate_copies(key: str) -> Iterator[Array]:
            yield from iterate_blocks(self.features[key])
            for text in symmetries:
                for start in range(0, frame_count, block_size):
                    block = {name: values[start : start + block_size] for name, values in self.features.items()}
                    yield apply_symmetry(text, block)[key]

        copy_count = 1 + len(symmetries)
        features = {
            key: concatenate_rows(iterate_copies(key), (copy_count * frame_count, *values.shape[1:]), np.float32)
            for key, values in self.features.items()
        }
        ends = np.concatenate([self.ends + index * frame_count for index in range(copy_count)])
        return replace(self, features=features, ends=ends)

    def select(self, episodes: Sequence[int]) -> "Demonstrations":
        return replace(
            self._select_rows(self.starts[episodes], self.ends[episodes]), source=self.source.select(episodes)
        )

    def compute_episode_hashes(self) -> list[str]:
        episodes = zip(
            *(iterate_slices(values, self.starts, self.ends) for values in self.features.values()), strict=True
        )
        return [compute_state_hash(concatenate_features(arrays)) for arrays in episodes]

    def compute_digest(self) -> str:
        digest = hashlib.sha256(self.ends.tobytes())
        for block in chain.from_iterable(map(iterate_blocks, self.features.values())):
            digest.update(np.ascontiguousarray(block).data)
        return digest.hexdigest()[:16]


def concatenate_features(arrays: Iterable[Array]) -> Array:
    """Flatten each of `arrays` ``(N, ...)``, and concatenate them to ``(N, D)``."""
    return np.concatenate([array.reshape(len(array), -1) for array in arrays], axis=1)


def compute_state_hash(state: Array) -> str:
    return hashlib.sha256(np.ascontiguousarray(state, np.float32).data).hexdigest()[:12]


def group_episodes(data: Dataset, config: SplitConfig) -> dict[int, int]:
    """Return the index of each selected episode, with that of the recording that it is, or is an augmented copy of."""
    excluded = find_excluded_episodes(data, config.exclude)
    episodes = [episode for episode in select_episodes(data, config.episodes) if episode not in excluded]
    require(episodes, "--exclude leaves no episode.")
    if SOURCE_EPISODE_KEY not in data.shapes:
        return {episode: episode for episode in episodes}
    return dict(zip(episodes, data.read(SOURCE_EPISODE_KEY).ravel()[data.starts[episodes]].tolist(), strict=True))


def split_episodes(data: Dataset, config: SplitConfig) -> tuple[list[int], list[int]]:
    """Return the training episodes and the evenly spaced held-out ones. Augmented copies follow their source."""
    sources = group_episodes(data, config)
    episodes = list(sources)
    groups = list(dict.fromkeys(sources.values()))
    # `train` fills in the fraction. None is what the runs of release 0.1.0 store.
    count = min(len(groups) // 20, 3) if config.holdout is None else math.floor(config.holdout * len(groups) + 1e-9)
    held_out_groups = {groups[(2 * index + 1) * len(groups) // (2 * count)] for index in range(count)}
    held_out = {episode for episode in episodes if sources[episode] in held_out_groups}
    return [episode for episode in episodes if episode not in held_out], sorted(held_out)


def _select_action(data: Dataset, text: str) -> tuple[Selector, set[str]]:
    """Return the action's selector, and the keys that it is read from."""
    if KEY_SEPARATOR in text and text not in data.shapes_with_aliases:
        return Selector(ACTION, text, data.feature(text).shape), {part.key for part in data.parse_joined_key(text)}
    candidates = [key for key in data.shapes if ACTION in key and is_vector(data, key)]
    require(
        text != ACTION or ACTION in data[0],
        f"There is no feature {ACTION!r}. Name one or several with --action, from: "
        f"{describe_shapes({key: data.shapes[key] for key in candidates} or data.shapes)}.",
    )
    action = replace(parse_selector(text, data.shapes_with_aliases), name=ACTION)
    return action, {action.key}


def select_features(data: Dataset, config: InputConfig) -> tuple[tuple[Selector, ...], list[Selector], Selector]:
    """Return the selectors of the vector observations, of the sensors, and of the action."""
    options = config.features
    shapes = data.shapes_with_aliases
    action, action_keys = _select_action(data, str(options.action))
    require(not data.feature(action.key).is_camera, f"{action.key!r} is a camera, so it cannot be the action.")
    default_sensors = (
        [] if options.obs else list_default_sensors(data.select(select_episodes(data, config.split.episodes)))
    )
    default_keys = (key for key in chain(list_default_observations(data), default_sensors) if key not in action_keys)
    observes_task = uses_vision_language_model(config.sensors) and all(data.list_tasks())
    texts = list(options.obs or [*default_keys, *[TASK] * observes_task])
    texts = list(dict.fromkeys([*texts, options.base_action] if options.base_action else texts))
    hint = " ".join(f"{problem.key!r} is {problem.message}" for problem in data.problems if problem.kind == "left_out")
    hint = hint or "Choose with --obs."
    require(texts, f"There is nothing usual to observe among {describe_shapes(data.shapes)}. {hint}")
    if TASK not in shapes and any(text.rpartition("=")[2].strip() == TASK for text in texts):
        shapes[TASK] = ()
    observed = [parse_selector(text, shapes) for text in texts]
    names = [selector.name for selector in observed] + [GOAL] * (config.sensors.goal is not None)
    require(
        len({*names, ACTION, NOISE}) == len(names) + 2,
        f"Observations need names that differ from each other, {ACTION!r} and {NOISE!r}, not {names}. "
        "Rename one with NAME=KEY[...].",
    )
    sensors = [selector for selector in observed if get_modality(data, selector, config.sensors)]
    return tuple(selector for selector in observed if selector not in sensors), sensors, action


def select_demonstrations(data: Dataset, config: InputConfig, episodes: Sequence[int]) -> Demonstrations:
    """Read the vectors that `config` selects. Raise `InputError` unless they are real, finite and within the limits."""
    observations, _, action = select_features(data, config)
    for selector in (*observations, action):
        kind = data.feature(selector.key).dtype.kind
        require(kind in "fiub" and selector.indices, f"{selector.key!r} does not hold real numbers.")
    frame_size = sum(math.prod(selector.source_shape) for selector in (*observations, action))
    require(
        frame_size <= MAX_FRAME_VALUES,
        f"A frame has {frame_size:,} values; the limit is {MAX_FRAME_VALUES:,}. Choose fewer with --obs.",
    )
    value_count = frame_size * int(data.lengths[list(episodes)].sum()) * (1 + len(config.features.symmetries))
    require(value_count <= MAX_VALUES, f"The training data has {value_count:,} values; the limit is {MAX_VALUES:,}.")
    return read_demonstrations(data, observations, action, episodes)


def read_demonstrations(
    data: Dataset,
    observations: tuple[Selector, ...],
    action: Selector,
    episodes: Sequence[int],
    allow_non_finite: bool = False,
) -> Demonstrations:
    """Read `episodes` of `data`. The `InputError` for a non-finite value gives its episode's index in `data`."""
    subset = data.select(episodes)

    def read_values(selector: Selector, index: int | None) -> Array:
        try:
            with np.errstate(over="ignore"):
                values = selector.select_values(subset.read(selector.key, index)).astype(np.float32, copy=False)
        except DataError as error:
            episode = None if error.problem.episode is None else episodes[error.problem.episode]
            raise DataError(replace(error.problem, episode=episode)) from None
        if not (allow_non_finite or np.isfinite(values).all()):
            parts = (
                zip(episodes, np.split(values, subset.ends[:-1]), strict=True)
                if index is None
                else [(episodes[index], values)]
            )
            problems = chain.from_iterable(
                find_non_finite_values(selector.key, *part, selector.indices) for part in parts
            )
            raise InputError(f"{next(problems)} Repair it, or leave it out with --episodes or --obs.")
        return values

    features = {}
    for selector in (*observations, action):
        # Reading a whole feature at once is faster, but loads the episodes that are not selected too.
        is_small = 4 * data.frames * math.prod(selector.source_shape) <= MAX_MEMORY_BYTES
        blocks = (read_values(selector, index) for index in ([None] if is_small else range(len(subset))))
        features[selector.name] = concatenate_rows(blocks, (subset.frames, *selector.shape), np.float32)
    features[ACTION] = features[ACTION].reshape(subset.frames, -1)
    return Demonstrations(observations, action, features, subset.ends, subset)
