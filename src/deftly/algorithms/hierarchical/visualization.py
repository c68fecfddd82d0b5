"""Plots predicted point tracks beside the recorded ones."""

import numpy as np
import torch

from deftly.algorithms.hierarchical.datasets import TrackDataset
from deftly.data.dataset import Dataset
from deftly.features.demonstrations import read_demonstrations
from deftly.files import write_bytes
from deftly.inference.source import open_policy
from deftly.policies.hierarchical import HierarchicalPolicy
from deftly.policies.high_level.point_tracking import build_grid
from deftly.policies.high_level.tracks import TRACK_DIM, TRACK_STEPS, TRACKS, TrackPredictor
from deftly.policies.wrapper_configs import HierarchicalConfig
from deftly.reports.plots import plot_tracks
from deftly.runs.directory import RunDirectory

FRAME_COUNT = 5


@torch.no_grad()
def write_track_plot(run: RunDirectory, data: Dataset) -> None:
    """Plot a few frames of the last episode of `data`, from its first camera."""
    source = open_policy(run.path)
    config = source.policy
    model = source.load_model(raw_inputs=False)
    assert isinstance(config, HierarchicalConfig)
    assert isinstance(model, HierarchicalPolicy)
    assert isinstance(model.high_level, TrackPredictor)
    features = config.get_features()
    demos = read_demonstrations(data, features.observations, features.action, [len(data) - 1])
    dataset = TrackDataset(demos, config, [])
    frames = np.linspace(0, len(demos.actions) - 1, FRAME_COUNT + 1)[:-1].astype(int)
    batch = dataset.get_batch(torch.from_numpy(frames)) | dataset.get_video_batch(torch.from_numpy(frames))
    noise = torch.randn(FRAME_COUNT, config.high_level.size, generator=torch.Generator().manual_seed(0))
    predicted = model.high_level.predict_tracks(model.low_level, batch, noise)
    images = dataset.streams[dataset.cameras[0]]
    predicted_paths, recorded_paths = (
        build_grid().view(-1, 1, 2)
        + torch.nn.functional.pad(tracks[:, :TRACK_DIM].view(FRAME_COUNT, -1, TRACK_STEPS, 2), (0, 0, 1, 0))
        for tracks in (predicted, batch[TRACKS])
    )
    later_frames = np.minimum(frames + model.spec.horizon, len(demos.actions) - 1)
    rows = {
        "Predicted": (images[frames], predicted_paths.numpy()),
        "Recorded": (images[later_frames], recorded_paths.numpy()),
    }
    write_bytes(run.plans, plot_tracks(rows))
