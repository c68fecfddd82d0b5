"""The observation history, alone and in `act` and the controller."""

from dataclasses import replace

import numpy as np
import pytest

from deftly_runtime import Controller, Guard, NonFiniteError
from deftly_runtime.guarded_policy import GuardedPolicy
from deftly_runtime.history import ObservationHistory, stack_history
from deftly_runtime.simulated import SimulatedLatencyExecutor
from scripted_policy import SPEC, build_policy, predict_constant_chunk


def build_recording_policy(histories):
    """Its engine appends the history of ``state[0]`` to `histories`, and returns NaN for a negative state."""

    def predict_chunk(inputs):
        histories.append(inputs["state"][0, :, 0].tolist())
        return predict_constant_chunk(inputs) * (np.nan if histories[-1][-1] < 0 else 1)

    return build_policy(replace(SPEC, n_obs=3, n_executed=1), engine=predict_chunk)


def test_history_pads_copies_and_clears():
    history = ObservationHistory(3)
    buffer = np.zeros(1, np.uint8)
    for value, expected in enumerate([[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3]]):
        buffer[0] = value
        history.append({"image": buffer})
        np.testing.assert_array_equal(history.stack()["image"], np.uint8(expected)[:, None], strict=True)
    history.clear()
    history.append({"image": buffer})
    assert history.stack()["image"].ravel().tolist() == [3, 3, 3]


def test_stack_history_takes_latest_frames_and_fills_missing_keys():
    frames = [{"state": 0}, {"state": 1}, {"state": 2, "image": 7}]
    assert {key: value.tolist() for key, value in stack_history(frames, 2).items()} == {
        "state": [1, 2],
        "image": [7, 7],
    }
    assert stack_history(frames, 4)["state"].tolist() == [0, 0, 1, 2]


@pytest.mark.parametrize("interface", ["act", "guarded_act", "controller"])
def test_every_interface_passes_same_history(interface):
    histories = []
    policy = build_recording_policy(histories)
    executor = SimulatedLatencyExecutor(lambda: 0)
    step = {
        "act": policy.act,
        "guarded_act": GuardedPolicy(policy, Guard(policy), realtime=False).act,
        "controller": Controller(policy, blend=False, executor=executor).step,
    }[interface]
    buffer = np.ones(2, np.float32)
    for value in (0.25, 0.5, 0.75, 1):
        buffer[0] = value
        step({"state": buffer})
    assert histories == [[0.25, 0.25, 0.25], [0.25, 0.25, 0.5], [0.25, 0.5, 0.75], [0.5, 0.75, 1]]


def test_failed_act_and_guarded_wrapper_leave_history_unchanged():
    histories = []
    policy = build_recording_policy(histories)
    policy.act({"state": [0.25, 1]})
    with pytest.raises(NonFiniteError):
        policy.act({"state": [-1, 1]})
    GuardedPolicy(policy, Guard(policy), realtime=False).act({"state": [1, 1]})
    policy.act({"state": [0.5, 1]})
    assert histories[-2:] == [[1, 1, 1], [0.25, 0.25, 0.5]]
