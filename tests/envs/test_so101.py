"""The simulated SO-101, its teleoperator, and the shifts of its scene."""

import numpy as np
import pytest

import deftly
from deftly.envs import shifts
from deftly.envs.registry import find_task, shift_task
from deftly.envs.rendering import get_rendering_variables
from deftly.envs.so101 import arm, scenes
from deftly.envs.so101.teleoperator import Teleoperator
from deftly.envs.workers import open_worker_pool
from deftly.errors import InputError
from deftly.evaluation.actor import build_actor
from deftly.inference.source import open_policy


def run_expert(env, seed, expert, edit_observation=lambda observation: observation):
    observation = env.reset(seed=seed)[0]
    actions = []
    done = False
    while not done:
        actions.append(np.clip(expert(edit_observation(observation)), env.action_space.low, env.action_space.high))
        observation, _, terminated, truncated, info = env.step(actions[-1])
        done = terminated or truncated
    return info["success"], np.array(actions), observation


@pytest.mark.parametrize(
    ("name", "low", "high"),
    [("pick-lift", 0.06, 0.2), ("pick-place", 0.012, 0.017), ("stack", 0.042, 0.047), ("language", 0.012, 0.017)],
)
def test_teleoperator_idles_and_then_succeeds(name, low, high):
    task = find_task(f"so101/{name}")
    success, actions, observation = run_expert(task.make_env(), 0, task.build_expert())
    cube, target = observation["object_poses"].reshape(2, 4)
    assert success
    assert low < cube[2] < high
    assert np.linalg.norm(cube[:2] - target[:2]) < (0.016 if name == "stack" else 0.04)
    assert not np.ptp(actions[:6], axis=0).any()


def test_teleoperator_retries_a_missed_grasp(monkeypatch):
    monkeypatch.setattr("deftly.envs.so101.teleoperator.MISS_PROBABILITY", 1)
    success, actions, _ = run_expert(find_task("so101/pick-lift").make_env(), 0, Teleoperator("pick-lift"))
    assert success
    assert (np.diff((actions[:, 5] > 20).astype(int)) == -1).sum() == 2


def test_cube_in_the_wrong_bin_fails():
    def mirror_target(observation):
        return observation | {"object_poses": observation["object_poses"] * [1, 1, 1, 1, 1, -1, 1, 1]}

    success, actions, _ = run_expert(find_task("so101/language").make_env(), 0, Teleoperator("language"), mirror_target)
    assert not success
    assert len(actions) < 400


def test_instructions_name_the_goal_in_wordings_that_training_never_uses():
    task = find_task("so101/language")
    env = task.make_env()
    assert not set(task.instructions) & set(task.evaluation_instructions)
    for seed in range(12):
        observation = env.reset(seed=seed)[0]
        data = env.unwrapped.data
        for position in observation["object_poses"].reshape(2, 4)[:, :3]:
            geom = np.linalg.norm(data.geom_xpos - position, axis=1).argmin()
            (color,) = (
                name for name, rgb in scenes.COLORS.items() if np.allclose(env.unwrapped.model.geom_rgba[geom, :3], rgb)
            )
            assert color in task.instructions[observation["instruction_index"][0]]
            assert color in task.evaluation_instructions[observation["instruction_index"][0]]


def test_units_are_degrees_and_a_gripper_range_of_100():
    space = find_task("so101/stack").make_env().action_space
    np.testing.assert_allclose([space.low[[0, 5]], space.high[[0, 5]]], [[-110, 0], [110, 100]], atol=1e-3)
    np.testing.assert_allclose(arm.convert_to_radians(space.high)[0], np.deg2rad(110), atol=1e-4)


def render_shifted_scenes(name, camera):
    results = {}
    for shift in ("", *shifts.SHIFTS):
        env = shift_task(find_task(name), [shift] * bool(shift)).make_env()
        frames = []
        for seed in (3, 1):
            env.reset(seed=seed)
            frames.append(env.render_observations({camera: (48, 64, 3)})[camera])
        states = [env.step(env.action_space.low * 0 + 0.5)[0]["state"] for _ in range(5)]
        env.reset(seed=3)
        results[shift] = (*frames, env.render_observations({camera: (48, 64, 3)})[camera], np.array(states))
    return results


@pytest.mark.parametrize(
    ("name", "camera"),
    [("so101/pick-place", "front"), pytest.param("metaworld/push-v3", "corner2", marks=pytest.mark.slow)],
)
def test_each_shift_changes_the_image_reproducibly_and_not_the_dynamics(name, camera):
    with open_worker_pool(1, None, **get_rendering_variables()) as pool:
        results = pool.submit(render_shifted_scenes, name, camera).result()
    reference_frame, _, _, reference_states = results.pop("")
    for shift, (frame, _, repeated_frame, states) in results.items():
        changed_fraction = (np.abs(frame.astype(int) - reference_frame).max(-1) > 10).mean()
        assert 0.002 < changed_fraction < (0.1 if shift == "distractors" else 1.01), shift
        np.testing.assert_array_equal(frame, repeated_frame)
        np.testing.assert_array_equal(states, reference_states)


def test_camera_shift_moves_only_the_fixed_camera_by_3_cm_and_3_degrees():
    task = find_task("so101/pick-place")
    cameras = []
    for env in (task.make_env(), shift_task(task, ["camera"]).make_env()):
        env.reset(seed=5)
        env.reset(seed=1)
        cameras.append([env.unwrapped.data.camera(name) for name in ("front", "wrist_cam")])
    (front, wrist), (shifted_front, shifted_wrist) = cameras
    assert np.linalg.norm(front.xpos - shifted_front.xpos) == pytest.approx(0.03)
    assert np.rad2deg(np.arccos((front.xmat @ shifted_front.xmat - 1) / 2)) == pytest.approx(3)
    np.testing.assert_array_equal(wrist.xpos, shifted_wrist.xpos)


def test_tuning_and_test_appearances_are_disjoint():
    for field in ("light_colors", "textures", "distractor_colors"):
        assert not set(getattr(shifts.TUNING_SET, field)) & set(getattr(shifts.TEST_SET, field))
    assert shifts.parse_shifts(["lighting:tuning", "camera"]) == {
        "lighting": shifts.TUNING_SET,
        "camera": shifts.TEST_SET,
    }


@pytest.mark.parametrize(
    ("name", "specifiers", "message"),
    [
        ("so101/stack", ["table"], "background"),
        ("so101/stack", ["camera", "camera:tuning"], "twice"),
        ("Pendulum-v1", ["camera"], "does not support --shift"),
    ],
)
def test_invalid_shift_is_rejected(name, specifiers, message):
    with pytest.raises(InputError, match=message):
        shift_task(find_task(name), specifiers)


def test_language_task_is_collected_trained_and_evaluated_with_the_defaults(tmp_path, quickly, monkeypatch):
    data = deftly.collect("so101/language", tmp_path / "data", episodes=2, obs=["state", "wrist:24x32"], workers=1)
    assert {"observation.state", "observation.images.wrist"} <= set(data.shapes)
    assert (data.rate, data.action_dims()[5].name) == (30, "gripper.pos")
    deftly.train(data, tmp_path / "run", steps=2)
    policy = deftly.load(tmp_path / "run", guard=False)
    assert (list(policy.spec.observations), policy.spec.n_executed) == (["state", "wrist", "task"], 12)

    task = find_task("so101/language")
    adapter = build_actor(policy, open_policy(tmp_path / "run").policy.get_features(), task).adapter
    observations = [task.make_env().reset(seed=seed)[0] | {"wrist": np.zeros((24, 32, 3), np.uint8)} for seed in (1, 3)]
    expected = [policy.instructions(task.evaluation_instructions[row["instruction_index"][0]]) for row in observations]
    np.testing.assert_array_equal(adapter.build_inputs([[row] for row in observations])["task"][:, -1], expected)
    result = deftly.evaluate(tmp_path / "run", task, episodes=1, shift="lighting", n_executed=48, report=False)
    assert (result.shifts, result.successes, result.instruction) == (("lighting",), 0, None)
