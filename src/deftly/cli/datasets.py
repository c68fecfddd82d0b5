"""The commands `collect`, `inspect`, `convert` and `cache`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

import deftly
from deftly.cli.base import Command, CommandOutput, DataArgument, format_report_rows
from deftly.cli.flags import Metavar
from deftly.data.mixture import select_episodes
from deftly.data.problems import FAULT_KINDS, summarize_problems
from deftly.errors import require


@dataclass(frozen=True)
class Collect(Command):
    env: Annotated[str, Metavar("ENV", is_positional=True)]
    """A task such as metaworld/pick-place-v3, or a suite such as metaworld/MT10."""
    out: Path
    """The LeRobot v3.0 directory to write."""
    episodes: int = 100
    """The number of episodes to keep per task."""
    obs: tuple[str, ...] = ()
    """The observations to record, such as agent_pos, corner:480x640, corner_depth or points. Default: the state."""
    instructions: tuple[str, ...] = ()
    """Instructions that replace the task's own. The episodes cycle through them."""
    noisy: float = 0.0
    """The fraction of episodes with noise added to the expert's actions. Their failures are kept, for offline RL."""
    noise: float | None = None
    """The standard deviation of that noise, as a fraction of half the action's range. Default: 1."""
    play: bool = False
    """Record OGBench play data by its published protocol, with the rewards of its single tasks."""
    seed: int = 0
    """The random seed of the initial states."""
    workers: int | None = None
    """The number of worker processes. Default: one per core."""

    def __call__(self) -> CommandOutput:
        return summarize_dataset(deftly.collect(**self.get_arguments()))


@dataclass(frozen=True)
class Inspect(Command):
    data: DataArgument
    """A dataset in any supported format, or hf://owner/name. Several are mixed."""
    out: Path | None = None
    """The path of the HTML report. Default: a file in the cache directory."""
    report: bool = True
    """Write the report."""
    video: bool = True
    """Decode every camera frame. With --no-video, only missing videos are detected."""

    def __call__(self) -> CommandOutput:
        result = deftly.inspect(**self.get_arguments())
        rows = [
            *result.get_overview_rows(),
            ("",),
            *result.get_feature_rows(),
            ("",),
            ("Problems", str(len(result.problems) or "none found")),
        ]
        rows += summarize_problems(result.problems)
        if kinds := sorted({problem.kind for problem in result.problems if problem.episode is not None} & FAULT_KINDS):
            rows.append(("To leave them out", f"deftly train DATA --exclude {' '.join(kinds)}"))
        return asdict(result), [*rows, *format_report_rows(result)]


@dataclass(frozen=True)
class Convert(Command):
    data: DataArgument
    """A dataset in any supported format, or hf://owner/name. Several are mixed."""
    out: Path
    """The LeRobot v3.0 directory to write."""
    episodes: str | None = None
    """A range such as 0:80, or the name of a mask. Default: all."""
    leave_out: tuple[str, ...] = ()
    """Features to exclude."""
    rate: float | None = None
    """The control rate in Hz, if the source does not record it."""
    task: str = ""
    """The instruction, if the source has none."""
    lossless: bool = False
    """Encode cameras losslessly, in much larger files."""

    def __call__(self) -> CommandOutput:
        return summarize_dataset(deftly.convert(**self.get_arguments()))


@dataclass(frozen=True)
class Cache(Command):
    data: DataArgument = ()
    """A dataset whose cameras to decode. Without one, the cache is only listed."""
    cameras: tuple[str, ...] = ()
    """The keys of the cameras to decode. Default: all."""
    size: tuple[int, int] | None = None
    """The height and width in pixels to resize to, for `cached_frames`. Default: as `train` downsamples."""
    episodes: str | None = None
    """A range such as 0:80, or the name of a mask. Default: all."""
    clear: bool = False
    """First remove every entry and compiled graph. Other files in the cache directory are kept."""

    def __call__(self) -> CommandOutput:
        require(
            self.data or not (self.cameras or self.size or self.episodes),
            "--cameras, --size and --episodes require DATA, the dataset to cache.",
        )
        removed = deftly.clear_cache() if self.clear else []
        if self.data:
            from deftly.features.streams import cache_cameras

            dataset = deftly.open_dataset(self.data, self.episodes)
            require(dataset.cameras, f"{dataset.source} has no cameras.")
            cache_cameras(
                dataset.select(select_episodes(dataset, self.episodes)), self.cameras or dataset.cameras, self.size
            )
        entries = deftly.list_cache()
        rows = [(entry.key, str(entry.shape), f"{entry.bytes / 1e6:,.0f} MB", entry.source) for entry in entries]
        summary = f"{len(entries)} entries in the cache" + f", after removing {len(removed)}" * self.clear
        return {"entries": list(map(asdict, entries)), "removed": len(removed)}, [*rows, (f"{summary}.",)]


def summarize_dataset(data: Any) -> CommandOutput:
    result = {"data": data.source, "episodes": len(data), "frames": data.frames}
    return result, [(name.capitalize(), str(value)) for name, value in result.items()]
