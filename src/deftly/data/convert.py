"""Writes any readable dataset as LeRobot v3.0."""

import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from deftly.console import log_message, track_progress
from deftly.data.dataset import ACTION, Dataset
from deftly.data.formats import DataSource, open_dataset
from deftly.data.lerobot_layout import INDEX_COLUMNS
from deftly.data.mixture import select_episodes
from deftly.data.problems import DataError, summarize_problems
from deftly.data.writer import NOMINAL_RATE, DatasetWriter
from deftly.errors import InputError, require, require_choice
from deftly.files import StrPath, require_outside
from deftly.specs import Array


def convert(
    data: DataSource,
    out: StrPath,
    *,
    episodes: str | None = None,
    leave_out: Sequence[str] = (),
    rate: float | None = None,
    task: str = "",
    lossless: bool = False,
) -> Dataset:
    """Write a dataset as LeRobot v3.0. Repeating the call resumes it, or does nothing if it is complete.

    Args:
        data: Any source that `open_dataset` accepts.
        out: The output directory.
        episodes: A range such as ``0:80``, or a mask's name. By default, all episodes.
        leave_out: Features to exclude. Text features and cameras with missing files are always excluded.
        rate: The control rate in Hz, for a source that does not record it.
        task: The instruction for steps that have none.
        lossless: Encode cameras losslessly.

    Returns:
        The dataset at `out`.

    Raises:
        InputError: If the source is damaged, or `out` is inside it or contains other data.
    """
    source = open_dataset(data, episodes)
    source = source.select(select_episodes(source, episodes))
    require_outside(out, source.paths, "the dataset")
    keys = list_copied_keys(source, leave_out)
    rate = source.rate if rate is None else rate
    if rate is None:
        log_message(f"The rate is unknown, so info.json will declare {NOMINAL_RATE} Hz. Set the rate with --rate.")
    if task and source.tasks and all(source.list_tasks()):
        log_message("--task is ignored, because every step of the source has an instruction.")
    video_keys = [
        key
        for key in set(keys) & set(source.cameras)
        if not (declaration := source.feature(key).declaration) or declaration.entry.get("dtype") != "image"
    ]
    if video_keys and not lossless:
        log_message("Cameras are encoded as lossy video. --lossless keeps every pixel.")
    alias_by_key = source.alias_by_key
    with (
        remove_output_on_data_error(out),
        create_matching_writer(source, out, keys, rate=rate, lossless=lossless) as writer,
        track_progress("Converting", len(source), writer.episodes) as update,
    ):
        for index in range(len(source)):
            step_tasks = [text or task for text in source.read_tasks(index)]
            if index < writer.episodes:
                expected_tasks = list(dict.fromkeys(step_tasks))
                require(
                    writer.episode_tasks[index] == expected_tasks,
                    f"{out} contains another dataset: its episode {index} has the tasks {writer.episode_tasks[index]}, "
                    f"not {expected_tasks}. Choose another --out.",
                )
            else:
                writer.add_frames(
                    {alias_by_key.get(key, key): iterate_episode_frames(source, key, index) for key in keys}
                )
                writer.end_episode(step_tasks)
                update(index + 1)
    return open_dataset(out)


@contextmanager
def remove_output_on_data_error(out: StrPath) -> Iterator[None]:
    """Remove the directory `out` if the block created it and the source is damaged: it could never be completed."""
    output_directory = Path(out).expanduser()
    is_new = not output_directory.exists()
    try:
        yield
    except DataError as error:
        if is_new:
            shutil.rmtree(output_directory, ignore_errors=True)
        raise InputError(f"{error} Write a new dataset without it, by --episodes or convert's --leave-out.") from None


def iterate_episode_frames(source: Dataset, key: str, index: int, step_slice: slice = slice(None)) -> Iterable[Array]:
    """Return `step_slice` of the feature `key` in episode `index`: an iterator for a camera, otherwise an array."""
    if key in source.cameras:
        return islice(source.iterate_images(key, index), step_slice.start, step_slice.stop)
    return source.read(key, index)[step_slice]


def create_matching_writer(source: Dataset, out: StrPath, keys: Sequence[str], **options: Any) -> DatasetWriter:
    """Create a writer for the features `keys` of `source`, with their metadata.

    `options` override the arguments of `DatasetWriter`, except that ``origin`` is merged with the default one.
    """
    alias_by_key = source.alias_by_key
    origin = {"data": source.compute_fingerprint(keys), "features": keys, "episodes": len(source)} | options.pop(
        "origin", {}
    )
    defaults: dict[str, Any] = {
        "rate": source.rate,
        "names": {alias_by_key.get(key, key): names for key in keys if (names := source.feature(key).names)},
        "actions": source.action_dims() if ACTION in keys else None,
        "masks": source.masks,
        "robot_type": source.robot_type,
        "units": {
            alias_by_key.get(key, key): units for key in keys if key != ACTION and (units := source.feature(key).units)
        },
        "declarations": {
            alias_by_key.get(key, key): feature.declaration
            for key, feature in source.features.items()
            if feature.declaration and (key in keys or key in INDEX_COLUMNS)
        },
    }
    return DatasetWriter(out, origin=origin, **defaults | options)


def list_copied_keys(source: Dataset, leave_out: Sequence[str]) -> list[str]:
    for key in leave_out:
        require_choice("feature", key, source.shapes)
    for _, text in summarize_problems(source.problems, 1):
        log_message(text)
    reasons = {key: "it contains text" for key, feature in source.features.items() if feature.dtype.kind not in "fiub"}
    for key in source.cameras:
        if source.count_missing_videos(key):
            reasons[key] = "some of its videos are missing; --episodes can select the episodes that have one"
    for key in reasons.keys() - set(leave_out):
        log_message(f"{key!r} is left out, as {reasons[key]}.")
    # The writer generates the index columns. A LeRobot source's timestamps are derived from them too.
    generated_keys = INDEX_COLUMNS.keys() - (
        set() if source.format.startswith(("lerobot", "mixture")) else {"timestamp"}
    )
    return [key for key in source.shapes if key not in {*reasons, *leave_out, *generated_keys}]
