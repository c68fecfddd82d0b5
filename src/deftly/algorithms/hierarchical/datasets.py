"""Training windows with the labels of each kind of high level."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deftly.algorithms.hierarchical.segmentation import MIN_EFFECT_STD, Skills, find_next_marked
from deftly.console import track_progress
from deftly.data.dataset import Dataset
from deftly.features.demonstrations import Demonstrations
from deftly.features.streams import open_streams
from deftly.features.windows import DemonstrationWindows, concatenate_states, split_states
from deftly.policies.high_level.keyposes import KEYPOSE_DELTA
from deftly.policies.high_level.point_tracking import compute_tracks
from deftly.policies.high_level.skills import SKILL, SKILL_OUTCOME, SkillStatistics
from deftly.policies.high_level.tracks import TRACK_STEPS, TRACKS, VIDEO_TRACKS
from deftly.policies.wrapper_configs import HierarchicalConfig
from deftly.randomness import sample_integers, sample_uniform
from deftly.specs import Array
from deftly.training.interfaces import Batch

HINDSIGHT_FRACTION = 0.5
"""The fraction of examples whose goal is relabeled with the next thing that their episode achieves."""
GOAL_TOLERANCE = 0.2
"""Columns have reached their goal within this fraction of the distance that their skill usually moves them."""
TRACKING_BLOCK_FRAMES = 256


class SubgoalDataset(DemonstrationWindows):
    def __init__(self, demos: Demonstrations, config: HierarchicalConfig) -> None:
        self.horizons = config.base.horizons
        super().__init__(demos, config.base.features, self.horizons.n_obs, self.horizons.horizon)
        self.spec = config.high_level
        self.states = demos.states


class KeyposeDataset(SubgoalDataset):
    def __init__(self, demos: Demonstrations, config: HierarchicalConfig, is_keypose: Array) -> None:
        super().__init__(demos, config)
        self.next_keyposes = find_next_marked(is_keypose, demos.ends, self.horizons.n_executed)
        ignored = self.features.ignored or ()
        columns = [
            column for column, goal in zip(self.spec.source, self.spec.goal, strict=False) if goal not in ignored
        ]
        # Something is achieved at a keypose if what a goal specifies differs from the keypose before.
        frames = np.union1d(np.flatnonzero(is_keypose), np.r_[0, demos.ends[:-1]])
        values = self.states[:, columns]
        is_achievement = np.zeros_like(is_keypose)
        is_achievement[frames[1:]] = (np.abs(np.diff(values[frames], axis=0)) > MIN_EFFECT_STD * values.std(0)).any(1)
        self.next_achievements = find_next_marked(is_achievement, demos.ends, self.horizons.n_executed)

    def get_batch(self, indices: Tensor, include_sensors: bool = True) -> Batch:
        frames = indices.numpy()
        delta = (self.states[self.next_keyposes[frames]] - self.states[frames])[:, self.spec.subgoal]
        return super().get_batch(indices, include_sensors) | {KEYPOSE_DELTA: torch.from_numpy(delta)}

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> Batch:
        indices = sample_integers(generator, len(self), batch_size)
        batch = self.get_batch(indices)
        if not self.spec.source:
            return batch
        goal = list(self.spec.goal)
        is_relabeled = sample_uniform(generator, batch_size, 1, 1) < HINDSIGHT_FRACTION
        achieved = torch.from_numpy(self.states[self.next_achievements[indices.numpy()]][:, None, self.spec.source])
        states = concatenate_states(batch, self.features, self.horizons.n_obs)
        states[..., goal] = torch.where(is_relabeled, achieved, states[..., goal])
        return batch | split_states(states, self.features)


class SkillDataset(SubgoalDataset):
    def __init__(self, demos: Demonstrations, config: HierarchicalConfig, skills: Skills) -> None:
        super().__init__(demos, config)
        self.skills = skills
        self.world = self.states[:, self.spec.subgoal]

    def get_batch(self, indices: Tensor, include_sensors: bool = True) -> Batch:
        frames = indices.numpy()
        labels = {SKILL: self.skills.labels[frames], SKILL_OUTCOME: self.world[self.skills.end_frames[frames]]}
        return super().get_batch(indices, include_sensors) | {
            key: torch.from_numpy(value) for key, value in labels.items()
        }

    def _iterate_outcomes(self) -> Iterator[tuple[Array, Array]]:
        """Yield for each skill the world ``(segment_count, size)`` before and after it."""
        skills = self.skills
        for skill in range(skills.skill_count):
            starts = skills.start_frames[skills.labels[skills.start_frames] == skill]
            yield self.world[starts], self.world[skills.end_frames[starts]]

    def compute_skill_statistics(self) -> SkillStatistics:
        residual_stds, distances = [], []
        for before, after in self._iterate_outcomes():
            inputs = np.c_[before, np.ones(len(before))]
            residual_stds.append((after - inputs @ np.linalg.lstsq(inputs, after)[0]).std(0))
            distances.append(np.linalg.norm(after - before, axis=1).mean())
        free_mask = np.array(residual_stds) > MIN_EFFECT_STD * self.world.std(0)
        return SkillStatistics(self.world, self.skills.effect_mask, free_mask, GOAL_TOLERANCE * np.array(distances))


def _track_episode(images: Array, horizon: int) -> Array:
    """Return the tracks ``(T, TRACK_DIM)`` of one episode's `images`."""
    steps = [max(horizon * (index + 1) // TRACK_STEPS, 1) for index in range(TRACK_STEPS)]
    starts = range(0, len(images), TRACKING_BLOCK_FRAMES)
    blocks = (torch.tensor(images[start : start + TRACKING_BLOCK_FRAMES + horizon]) for start in starts)
    return torch.cat([compute_tracks(block, steps)[:TRACKING_BLOCK_FRAMES].flatten(1) for block in blocks]).numpy()


class TrackDataset(SubgoalDataset):
    """The sensors and `VIDEO_TRACKS` of a sampled batch come from any video, and the rest from the demonstrations.

    Args:
        videos: Datasets, each with its key for every sensor.
    """

    def __init__(
        self, demos: Demonstrations, config: HierarchicalConfig, videos: Sequence[tuple[Dataset, list[str]]]
    ) -> None:
        super().__init__(demos, config)
        sensors = self.features.sensors
        datasets = [demos.source, *(data for data, _ in videos)]
        self.video_streams = [self.streams]
        for data, keys in videos:
            renamed = [replace(sensor, key=key) for sensor, key in zip(sensors, keys, strict=True)]
            self.video_streams.append(open_streams(data, renamed))
        self.cameras = [sensor.name for sensor in sensors if not sensor.is_instruction]
        self.first_frames = np.cumsum([0, *(data.frames for data in datasets)])
        tracks = []
        with track_progress("Tracking", sum(map(len, datasets))) as update_progress:
            for data, streams in zip(datasets, self.video_streams, strict=True):
                for frames in map(np.arange, data.starts, data.ends):
                    horizon = self.horizons.horizon
                    tracks.append(np.hstack([_track_episode(streams[name][frames], horizon) for name in self.cameras]))
                    update_progress(len(tracks))
        self.tracks = torch.from_numpy(np.concatenate(tracks))

    def get_batch(self, indices: Tensor, include_sensors: bool = True) -> Batch:
        return super().get_batch(indices, include_sensors=False) | {TRACKS: self.tracks[indices]}

    def get_video_batch(self, indices: Tensor) -> Batch:
        """Return frames of the videos, whose indices continue from those of the demonstrations."""
        videos = np.searchsorted(self.first_frames, indices.numpy(), side="right") - 1
        locations = list(zip(videos, indices.numpy() - self.first_frames[videos], strict=True))
        return {VIDEO_TRACKS: self.tracks[indices]} | {
            name: torch.from_numpy(
                np.stack([self.video_streams[video][name][frame[None]] for video, frame in locations])
            )
            for name in self.streams
        }

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> Batch:
        batch = super().sample_batch(batch_size, generator)
        return batch | self.get_video_batch(sample_integers(generator, len(self.tracks), batch_size))


DATASET_CLASSES: dict[str, Callable[[Demonstrations, HierarchicalConfig, Any], SubgoalDataset]] = {
    "keyposes": KeyposeDataset,
    "skills": SkillDataset,
    "tracks": TrackDataset,
}
