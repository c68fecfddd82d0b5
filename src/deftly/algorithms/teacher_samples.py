"""A dataset's observations, with a teacher's samples in place of its actions."""

import torch
from torch import Tensor

from deftly.console import track_progress
from deftly.data.dataset import ACTION
from deftly.errors import NonFiniteError
from deftly.features.demonstrations import Demonstrations
from deftly.features.windows import DemonstrationWindows
from deftly.inference.source import PolicySource, build_instructions
from deftly.training.interfaces import Batch
from deftly.transforms.feature_spec import FeatureSpec

BATCH_SIZE = 256
SENSOR_BATCH_SIZE = 16


class TeacherSampleDataset(DemonstrationWindows):
    """`sample_count` windows, spread evenly over `demos`. They depend only on `seed`, so resuming is exact."""

    @torch.no_grad()
    def __init__(
        self, demos: Demonstrations, features: FeatureSpec, teacher: PolicySource, sample_count: int, seed: int
    ) -> None:
        model = teacher.load_model(raw_inputs=False)
        model.optimize_for_inference()
        spec = model.spec
        super().__init__(demos, features, spec.n_obs, spec.horizon)
        instructions = build_instructions(teacher.policy)
        windows = DemonstrationWindows(demos, teacher.policy.get_features(), spec.n_obs, spec.horizon, instructions)
        generator = torch.Generator().manual_seed(seed)
        self.window_indices = torch.randperm(len(windows), generator=generator)[
            torch.arange(sample_count) % len(windows)
        ]
        chunks: list[Tensor] = []
        with track_progress("Sampling the teacher", sample_count) as update_progress:
            for indices in self.window_indices.split(SENSOR_BATCH_SIZE if features.has_visual_sensors else BATCH_SIZE):
                noise = torch.randn(spec.noise_shape(len(indices)), generator=generator)
                chunks.append(model.sample_actions(windows.get_batch(indices), noise))
                update_progress(sum(map(len, chunks)))
        self.chunks = torch.cat(chunks)
        if not self.chunks.isfinite().all():
            raise NonFiniteError(f"{teacher.path} computed a non-finite action. Its weights may be damaged.")

    def __len__(self) -> int:
        return len(self.chunks)

    def get_batch(self, indices: Tensor, include_sensors: bool = True) -> Batch:
        return super().get_batch(self.window_indices[indices], include_sensors) | {ACTION: self.chunks[indices]}
