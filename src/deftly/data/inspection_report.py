"""The HTML report of a dataset inspection."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from deftly.data.dataset import ACTION, Dataset
from deftly.data.feature import resize_image
from deftly.data.keys import list_default_observations
from deftly.data.problems import DataError, Problem, summarize_problems
from deftly.reports import plots
from deftly.reports.page import Media, Section, write_page

THUMBNAIL_COUNT = 8
THUMBNAIL_HEIGHT = 96


def write_inspection_report(
    path: Path,
    data: Dataset,
    overview: Sequence[Sequence[str]],
    features: Sequence[Sequence[str]],
    problems: Sequence[Problem],
) -> None:
    # Plot episode 0, and the first episodes that have problems.
    problem_episodes = [
        problem.episode for problem in problems if problem.episode is not None and problem.kind != "missing_video"
    ]
    episodes = list(dict.fromkeys([0, *problem_episodes]))[:3]
    sections = [
        Section(
            "Dataset", table=overview, media=[Media(plots.plot_lengths(data.lengths), "The length of each episode.")]
        ),
        Section("Problems", [] if problems else ["None found."], summarize_problems(problems, 20)),
        Section("Features", table=features),
        Section("Signals", media=list(_plot_signals(data, episodes, problems))),
        Section("Cameras", media=list(_plot_thumbnails(data, episodes))),
    ]
    write_page(
        path,
        f"Dataset {' + '.join(source_path.name for source_path in data.paths)}",
        [section for section in sections if section.table or section.media or section.paragraphs],
    )


def _plot_signals(data: Dataset, episodes: list[int], problems: Sequence[Problem]) -> Iterator[Media]:
    keys = [key for key in (*list_default_observations(data)[:2], ACTION) if key in data[0]]
    for episode in episodes if keys else ():
        with suppress(DataError):  # already among the problems
            problem_frames = [
                problem.frame for problem in problems if problem.episode == episode and problem.frame is not None
            ]
            image = plots.plot_signals({key: data.read(key, episode) for key in keys}, problem_frames)
            yield Media(image, f"Episode {episode}." + " Dashed lines mark problems." * bool(problem_frames))


def _plot_thumbnails(data: Dataset, episodes: list[int]) -> Iterator[Media]:
    for key in data.cameras:
        feature = data.feature(key)
        available_episodes = [
            episode
            for episode in dict.fromkeys([*episodes, *range(len(data))])
            if all(path.exists() for path in feature.files(episode))
        ]
        for episode in available_episodes[:3]:
            height, width, _ = feature.frame_shape
            thumbnail_indices = set(np.linspace(0, data.lengths[episode] - 1, THUMBNAIL_COUNT).round().tolist())
            thumbnails = []
            with suppress(DataError):
                for frame_index, image in enumerate(data.iterate_images(key, episode)):
                    thumbnails += (
                        [resize_image(image, (THUMBNAIL_HEIGHT, THUMBNAIL_HEIGHT * width // height))]
                        if frame_index in thumbnail_indices
                        else []
                    )
            if thumbnails:
                yield Media(
                    plots.encode_image(np.concatenate(thumbnails, 1)), f"{key}, episode {episode}, from start to end."
                )
