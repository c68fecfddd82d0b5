"""The dry run, on live observations and on a recording."""

from dataclasses import replace

import numpy as np
import pytest

import deftly
from deftly.cli.main import run
from deftly_runtime.dataset_statistics import compute_thumbnail
from deftly_runtime.specs import ModalitySpec
from scripted_policy import INITIAL_OBSERVATION, SPEC, STATISTICS, build_policy
from toys import generate_reach_episodes

FRONT, WRIST = np.random.default_rng(0).integers(60, 200, (2, 8, 8, 3), np.uint8).repeat(4, 1).repeat(4, 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "No problem"),
        ({"state": [1, -0.5]}, "elbow and grip appear to be swapped"),
        ({"state": [0.5, 1]}, "elbow is 0.5, but started at -0.6 to -0.4"),
        ({"state": [-28.6, 57]}, "degrees, not radians"),
        ({"front": WRIST, "wrist": FRONT}, "front shows what wrist showed"),
        ({"front": FRONT[..., ::-1]}, "BGR"),
        ({"wrist": WRIST[::-1, ::-1]}, "wrist is upside down"),
        ({"wrist": WRIST // 8}, "wrist has a brightness"),
        ({"wrist": np.roll(WRIST, 8, 0)}, "Has the camera moved"),
        ({"wrist": WRIST[::2]}, "resolution"),
    ],
)
def test_dry_run_reports_difference_from_training_data(change, message):
    images = {"front": FRONT, "wrist": WRIST}
    spec = replace(
        SPEC,
        observations=SPEC.observations | dict.fromkeys(images, FRONT.shape),
        modalities=dict.fromkeys(images, ModalitySpec("image")),
    )
    thumbnails = {key: [compute_thumbnail(image).ravel().tolist()] for key, image in images.items()}
    policy = build_policy(spec, replace(STATISTICS, thumbnails=thumbnails))
    result = deftly.dry_run(policy, lambda: INITIAL_OBSERVATION | images | change)
    assert message in str(result)
    assert result.ok == (not change)


def test_dry_run_reports_dimension_order():
    result = deftly.dry_run(build_policy(), lambda: INITIAL_OBSERVATION, names={"state": ["grip", "elbow"]})
    assert result.problems == ("state is ordered grip, elbow, but was elbow, grip in training.",)


def test_dry_run_command_compares_rate_of_recording(reach_run, tmp_path, capsys):
    for rate, status in ((20, 0), (30, 1)):
        deftly.convert(generate_reach_episodes(2), tmp_path / str(rate), rate=rate)
        assert run(["dry-run", str(reach_run), "--data", str(tmp_path / str(rate))]) == status
    assert "30 Hz" in capsys.readouterr().err
