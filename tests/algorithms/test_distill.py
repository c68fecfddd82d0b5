import shutil
from functools import partial

import numpy as np
import pytest

import deftly
from deftly.diffusion.config import DISTILLATION_METHODS
from deftly.errors import InputError
from deftly.models.backbones.config import NetworkConfig
from shared_runs import generate_bimodal_episodes, measure_mode_frequencies, train_bimodal_run, train_fork_run
from toys import compute_fork_fractions, generate_reach_episodes

pytestmark = pytest.mark.usefixtures("quickly")


class FailAtStep(deftly.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_start(self, trainer):
        if trainer.step == self.step:
            raise InterruptedError


@pytest.mark.parametrize("method", DISTILLATION_METHODS)
@pytest.mark.slow
def test_one_step_student_keeps_both_modes(tmp_path_factory, tmp_path, method):
    teacher = train_fork_run(tmp_path_factory.getbasetemp())
    assert (
        compute_fork_fractions(deftly.load(teacher, sampling_steps=1))[0] < 0.02
    )  # in one step, the teacher loses a mode
    deftly.distill(teacher, tmp_path, method=method, steps=1500, batch_size=256)
    left_fraction, between_fraction = compute_fork_fractions(deftly.load(tmp_path))
    assert deftly.configure(tmp_path)["sampling_steps"] == 1
    # The other two methods supervise the start of the path only through the rest of it, and are less accurate.
    assert left_fraction == pytest.approx(0.3, abs=0.04 if method == "direct" else 0.12)
    assert between_fraction <= (0.03 if method == "direct" else 0.15)
    if method == "consistency":
        assert compute_fork_fractions(deftly.load(tmp_path, sampling_steps=3))[1] < between_fraction / 2
    with pytest.raises(InputError, match="already samples in one step"):
        deftly.distill(tmp_path, tmp_path.with_name("second-student"))


@pytest.mark.slow
def test_student_of_a_composition_keeps_its_mode_frequencies(tmp_path_factory, tmp_path, monkeypatch):
    # A narrow student, since the default network takes several times as long per step.
    monkeypatch.setattr("deftly.algorithms.distill.NetworkConfig", partial(NetworkConfig, width=32, depth=2))
    teacher = deftly.compose([train_bimodal_run(tmp_path_factory.getbasetemp())] * 2, tmp_path / "teacher").run
    expected = measure_mode_frequencies(deftly.load(teacher))
    assert expected == pytest.approx([0.7, 0.3], abs=0.05)
    # The student must imitate the teacher, not these actions, whose frequencies are swapped.
    data = generate_bimodal_episodes(0, -1)
    student = deftly.distill(teacher, tmp_path / "student", data=data, steps=600, batch_size=128).run
    assert deftly.configure(student)["sampling_steps"] == 1
    frequencies = measure_mode_frequencies(deftly.load(student))
    assert frequencies == pytest.approx(expected, abs=0.07)
    assert frequencies.sum() > 0.9


def test_distill_validates_the_data_and_the_output_directory(reach_run, tmp_path):
    with pytest.raises(InputError, match="--data"):
        deftly.distill(reach_run, tmp_path / "student")
    with pytest.raises(InputError, match="not the data"):
        deftly.distill(reach_run, tmp_path / "student", data=generate_reach_episodes(3))
    with pytest.raises(InputError, match="inside the teacher"):
        deftly.distill(reach_run, reach_run, data=generate_reach_episodes())


@pytest.mark.parametrize("is_composition", [False, True], ids=["progressive", "samples"])
def test_distillation_resumes_exactly(reach_run, tmp_path, is_composition):
    teacher = tmp_path / "teacher"
    options = {"data": generate_reach_episodes(), "steps": 20, "batch_size": 32, "checkpoint_seconds": 0}
    if is_composition:
        deftly.compose([reach_run, reach_run], teacher)
        options["steps"] = 4
    else:
        deftly.configure(shutil.copytree(reach_run, teacher), sampling_steps=4)
        options["method"] = "progressive"  # step 14 is in the second of its two stages
    deftly.distill(teacher, tmp_path / "a", **options)
    with pytest.raises(InterruptedError):
        deftly.distill(teacher, tmp_path / "b", callbacks=[FailAtStep(options["steps"] * 7 // 10)], **options)
    assert deftly.load(tmp_path / "b", unfinished=True).predict({"state": np.zeros((5, 2, 4))}).shape == (5, 4, 2)
    deftly.distill(teacher, tmp_path / "b", **options)
    assert (tmp_path / "a/weights.safetensors").read_bytes() == (tmp_path / "b/weights.safetensors").read_bytes()
