"""Writes each episode of a dataset, followed by its augmented copies."""

import json
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from deftly.augmentation.base import Augmenter
from deftly.augmentation.config import AugmentConfig, find_recipe
from deftly.augmentation.preview import write_preview
from deftly.console import log_message, track_progress
from deftly.data.convert import (
    create_matching_writer,
    iterate_episode_frames,
    list_copied_keys,
    remove_output_on_data_error,
)
from deftly.data.dataset import Dataset
from deftly.data.formats import DataSource, open_dataset
from deftly.data.formats.lerobot_metadata import read_sidecar
from deftly.data.keys import COPY_INDEX_KEY, SOURCE_EPISODE_KEY
from deftly.data.mixture import select_episodes
from deftly.errors import require
from deftly.files import StrPath, require_outside
from deftly.options import apply_options

PREVIEW_FILE = "preview.png"
PREVIEW_EPISODE_COUNT = 3
LEGACY_OPTION_NAMES = {
    "background_points": "backdrop",
    "inpainting_model": "painter",
    "background_count": "paintings",
    "end_effector_key": "hand",
    "position_action_key": "moves",
    "perturbation_std": "stray",
    "object_position_std": "scatter",
}
"""The keys under which release 0.1.0 stored these options."""


def _build_augmenter(source: Dataset, config: AugmentConfig) -> Augmenter:
    if config.copying.method == "repaint":
        from deftly.augmentation.repaint import RepaintAugmenter

        return RepaintAugmenter(source, config.repainting, config.copying.seed)
    if config.copying.method == "recover":
        from deftly.augmentation.recovery import RecoveryAugmenter

        return RecoveryAugmenter(source, config.motion, config.copying.seed)
    from deftly.augmentation.hindsight import HindsightAugmenter

    return HindsightAugmenter(source, config.motion.goal)


def _serialize_options(config: AugmentConfig, output_directory: Path) -> dict[str, Any]:
    """Return the options for the dataset's origin, which the writer compares with the stored one before it appends.

    They have the keys of release 0.1.0 if `output_directory` stores the same values under those keys.
    """
    options = json.loads(json.dumps(asdict(config)))
    legacy_options = {
        group: {LEGACY_OPTION_NAMES.get(name, name): value for name, value in values.items()}
        for group, values in options.items()
    }
    stored_origin = (read_sidecar(output_directory) or {}).get("origin") or {}
    return legacy_options if stored_origin.get("augment") == legacy_options else options


def augment(
    data: DataSource,
    out: StrPath,
    *,
    recipe: str | None = None,
    episodes: str | None = None,
    preview: bool = False,
    **options: Any,
) -> Dataset:
    """Write each episode of `data` and its augmented copies as a LeRobot v3.0 dataset. Repeating the call resumes it.

    Args:
        data: The source dataset, which is only read.
        out: The output directory.
        recipe: The name of a recipe that supplies the defaults of `options`.
        episodes: A range such as ``0:80``, or the name of an episode mask. Default: all episodes.
        preview: Stop after the three source episodes that preview.png shows.
        options: Any field of any group in `AugmentConfig`.

    Returns:
        The dataset in `out`.

    Raises:
        InputError: An option is invalid for `data`, or `out` contains a different dataset.
    """
    config = apply_options(find_recipe(recipe), options)
    source = open_dataset(data)
    source = source.select(select_episodes(source, episodes))
    output_directory = Path(out).expanduser()
    require_outside(out, source.paths, "the dataset")
    augmenter = _build_augmenter(source, config)
    omitted_keys = [
        key for key in source.shapes if re.search("reward|success|termina", key) and not augmenter.preserves_rewards
    ]
    if omitted_keys:
        log_message(f"Omitting {', '.join(omitted_keys)}: the source's values are not valid for the copies.")
    keys = list_copied_keys(source, omitted_keys)
    require(
        not {SOURCE_EPISODE_KEY, COPY_INDEX_KEY} & set(keys),
        "The dataset is already augmented. Augment its source, and mix the results.",
    )
    original_names = source.alias_by_key
    copy_count = config.copying.copies
    group_size = copy_count + 1
    episode_masks = {
        name: [group_size * episode + copy_index for episode in members for copy_index in range(group_size)]
        for name, members in source.masks.items()
    }
    origin = {
        "source": [path.name for path in source.paths],
        "augment": _serialize_options(config, output_directory),
        "inputs": augmenter.input_fingerprint,
    }
    preview_path = output_directory / PREVIEW_FILE
    preview_count = min(PREVIEW_EPISODE_COUNT, len(source)) * group_size
    for stop in (preview_count,) if preview else (preview_count, len(source) * group_size):
        with (
            remove_output_on_data_error(out),
            create_matching_writer(source, out, keys, origin=origin, masks=episode_masks, lossless=True) as writer,
            track_progress("Augmenting", stop, min(writer.episodes, stop)) as update_progress,
        ):
            for output_index in range(writer.episodes, stop):
                episode, copy_index = divmod(output_index, group_size)
                if copy_index:
                    rng = np.random.default_rng([config.copying.seed, output_index])
                    copy = augmenter.create_copy(episode, episode * copy_count + copy_index - 1, rng)
                else:
                    copy = augmenter.create_original(episode)
                columns = {
                    original_names.get(key, key): iterate_episode_frames(source, key, episode, copy.steps)
                    for key in keys
                    if key not in copy.changed_features
                } | {original_names.get(key, key): values for key, values in copy.changed_features.items()}
                provenance = {
                    SOURCE_EPISODE_KEY: source.chosen[episode] if source.chosen else episode,
                    COPY_INDEX_KEY: copy_index,
                }
                length = len(range(source.lengths[episode])[copy.steps])
                writer.add_frames(columns | {key: np.full(length, float(value)) for key, value in provenance.items()})
                writer.end_episode(copy.tasks or source.read_tasks(episode)[copy.steps])
                update_progress(output_index + 1)
        if not preview_path.exists():
            write_preview(open_dataset(out)[:preview_count], group_size, config, preview_path)
            log_message(f"{preview_path} shows the first episodes and their copies.")
    return open_dataset(out)
