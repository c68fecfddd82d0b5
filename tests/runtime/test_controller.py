"""The controller: rate limiting, holds, splicing and blending."""

import time
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest

import deftly_runtime
from benchmarks.robots.guard_cases import SimulatedClock
from deftly_runtime import Controller, Policy
from deftly_runtime.rate_limiter import RateLimiter
from deftly_runtime.simulated import SimulatedLatencyExecutor
from scripted_policy import INITIAL_OBSERVATION, STATISTICS, build_policy
from toy_simulator import Reach


def test_fast_loop_is_rate_limited_with_warning(caplog):
    controller = Controller(build_policy(), blend=False)
    start_time = time.monotonic()
    for _ in range(21):
        controller.step(INITIAL_OBSERVATION)
    assert time.monotonic() - start_time >= 20 / 50 - 1e-3
    rate_limiter = RateLimiter(30)
    with mock.patch("deftly_runtime.rate_limiter.time", SimulatedClock()):
        for _ in range(20):
            rate_limiter.wait_for_step()
    assert "faster than the policy's 30 Hz" in caplog.text


@pytest.mark.parametrize("failure", ["no observation", "nan observation", "late", "nan action"])
def test_failure_causes_logged_hold_and_motion_resumes(failure, caplog):
    is_failing = False

    def predict_chunk(inputs):
        return np.tile(np.float32([0.9, np.nan if is_failing and failure == "nan action" else 0.5, 0]), (1, 8, 1))

    executor = SimulatedLatencyExecutor(lambda: 20 if is_failing and failure == "late" else 1)
    controller = Controller(build_policy(engine=predict_chunk), blend=False, executor=executor)
    invalid = {"no observation": None, "nan observation": {"state": [np.nan, 1]}}.get(failure, INITIAL_OBSERVATION)
    actions = []
    for step_index in range(60):
        is_failing = 10 <= step_index < 25
        actions.append(controller.step(invalid if is_failing else INITIAL_OBSERVATION))
        executor.tick()
    np.testing.assert_array_equal(actions[24], [actions[20][0], 0, 0])  # the grip's command, not its measured 1
    assert actions[-1][1] == 0.5
    assert caplog.text.count("Holding position") == caplog.text.count("Resuming motion") == 1


@pytest.mark.parametrize("delays", [[0], [1], [3], [1, 3, 2]])
def test_chunks_are_spliced_after_executed_steps(delays):
    """Each action is the index of the step that it is for, so any offset is detected."""
    rng = np.random.default_rng(0)
    policy = build_policy(
        statistics=replace(STATISTICS, high=[99] * 3, max_step=[99] * 3, vectors={}),
        engine=lambda inputs: (inputs["state"][:, -1:, :1] + np.arange(8)[:, None]).repeat(3, 2),
    )
    executor = SimulatedLatencyExecutor(lambda: rng.choice(delays))
    controller = Controller(policy, blend=False, executor=executor)
    for step_index in range(60):
        assert controller.step({"state": [step_index, 0]})[0] == step_index
        executor.tick()
    assert controller.held == 0
    assert controller.chunks > 13


def test_delayed_policy_succeeds_and_chunks_continue_executed_actions(reach_file, monkeypatch):
    chunks = []
    sample = Policy.sample

    def record_sample(*args, **kwargs):
        chunk = sample(*args, **kwargs)
        chunks.append((executor.step_count, chunk))
        return chunk

    monkeypatch.setattr(Policy, "sample", record_sample)
    executor = SimulatedLatencyExecutor(lambda: 2)
    controller = Controller(deftly_runtime.load(reach_file), executor=executor, max_step=9)
    env = Reach()
    state, _ = env.reset(seed=3)
    actions = []
    for _ in range(30):
        actions.append(controller.step({"state": state}))
        state, *_, info = env.step(actions[-1])
        executor.tick()
    assert info["is_success"]
    for step_index, chunk in chunks[2:-1]:
        np.testing.assert_allclose(chunk[0, :2], actions[step_index : step_index + 2], atol=1e-4)


def test_run_holds_while_observe_blocks_and_when_it_raises():
    sent = []
    call_indices = iter(range(99))

    def observe():
        if (call_index := next(call_indices)) == 5:
            while sent[-1][1]:
                time.sleep(0.01)
        elif call_index > 6 and sent[-1][1]:
            raise OSError("unplugged")
        return INITIAL_OBSERVATION

    with pytest.raises(OSError, match="unplugged"):
        Controller(build_policy(), blend=False).run(observe, sent.append, seconds=20)
    assert [action[1] for action in (sent[0], sent[-2], sent[-1])] == [0.5, 0.5, 0]
