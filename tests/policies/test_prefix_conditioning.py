"""`--max-delay`: the network is told which actions execute while it computes."""

import numpy as np
import pytest
import torch

import deftly
from deftly.errors import InputError
from deftly.policies.denoising import Guide
from toys import TINY_OPTIONS, generate_fork_episodes


class ConditioningOnly(Guide):
    """Gives the prefix to the network, and does not inpaint it."""

    def __init__(self, actions, step_count):
        self.prefix = (actions, (torch.arange(actions.shape[1]) < step_count).expand(len(actions), -1))

    def get_prefix(self):
        return self.prefix


def test_chunk_continues_the_mode_of_its_prefix_without_inpainting(tmp_path, quickly):
    episodes = generate_fork_episodes(40, left_fraction=0.5)
    deftly.train(episodes, tmp_path, **TINY_OPTIONS | {"steps": 250, "depth": 1}, max_delay=2, noise_scale=1, holdout=0)
    model = deftly.load_model(tmp_path)
    noise = torch.randn(model.spec.noise_shape(200), generator=torch.Generator().manual_seed(0))

    def compute_left_fraction(episode, step_count):
        guide = ConditioningOnly(torch.from_numpy(episode["action"][:8]).expand(200, -1, -1), step_count)
        return np.mean(
            model.sample_actions({"state": torch.zeros(200, 2, 2)}, noise, [guide])[:, 5, 1].tolist() > np.zeros(200)
        )

    assert compute_left_fraction(episodes[0], 2) > 0.95
    assert compute_left_fraction(episodes[-1], 2) < 0.05
    assert 0.25 < compute_left_fraction(episodes[0], 0) < 0.75


@pytest.mark.slow
def test_exported_graph_conditions_on_the_prefix_as_the_eager_policy_does(tmp_path):
    episodes = generate_fork_episodes(4)
    deftly.train(episodes, tmp_path / "run", **TINY_OPTIONS, max_delay=2)
    exported = deftly.load(deftly.export(tmp_path / "run", tmp_path / "a.onnx", prefix=True).path)
    eager = deftly.load(tmp_path / "run", compiled=False)
    arguments = ({"state": np.zeros((1, 2, 2), np.float32)}, np.ones(eager.spec.noise_shape(1), np.float32))
    prefix = {"prefix": episodes[0]["action"][None, :8], "prefix_mask": np.float32([[1, 1, 0.5, 0, 0, 0, 0, 0]])}
    np.testing.assert_allclose(exported.sample(*arguments, **prefix), eager.sample(*arguments, **prefix), atol=1e-4)


@pytest.mark.parametrize("options", [{"max_delay": 8, "horizon": 8}, {"max_delay": 2, "algorithm": "idql"}])
def test_invalid_max_delay_is_rejected(options):
    with pytest.raises(InputError, match=r"max.delay"):
        deftly.build_model(generate_fork_episodes(2), **options)
