import av
import numpy as np
import pytest
import torch

import deftly
from toys import TINY_OPTIONS

OPTIONS = TINY_OPTIONS | {
    "holdout": 0,
    "sampler": "euler",
    "sampling_steps": 3,
    "noise_scale": 0.5,
    "n_executed": 2,
    "n_obs": 1,
}
SWITCH_POSITIONS = np.array([-1.0, 0.0, 1.0])


def step_switches(state, action):
    """The state is a finger's position, whether it presses, and three switches. The first switch unlocks the last."""
    state = state.copy()
    is_near = np.abs(SWITCH_POSITIONS - state[0]) < 0.15
    is_near[2] &= state[2] > 0.5
    if action[1] > 0.5 > state[1]:
        state[2:] = np.abs(state[2:] - is_near)
    state[0] += np.clip(action[0] - state[0], -0.3, 0.3)
    state[1] = action[1] > 0.5
    return state


def generate_switch_episodes(episode_count=150):
    """Each episode toggles one switch, so none demonstrates a sequence."""
    rng = np.random.default_rng(0)
    episodes = []
    while len(episodes) < episode_count:
        state = np.r_[rng.uniform(-1, 1), rng.integers(2, size=4)]
        switch = rng.integers(3)
        if switch == 2 and not state[2]:
            continue
        initial_value = state[2 + switch]
        states = []
        actions = []
        for _ in range(14):
            offset = SWITCH_POSITIONS[switch] - state[0]
            should_press = abs(offset) < 0.05 and state[2 + switch] == initial_value and not state[1]
            states.append(state)
            actions.append([state[0] + np.clip(offset, -0.3, 0.3), should_press])
            state = step_switches(state, actions[-1])
        episodes.append({"state": np.float32(states), "goal": np.float32([state] * 14), "action": np.float32(actions)})
    return episodes


def record_switch_changes(policy, switches, goal):
    """Run one episode, and return the switches' values after each change."""
    state = np.r_[0.4, 0, switches]
    changes = []
    policy.reset(seed=0)
    for _ in range(60):
        next_state = step_switches(state, policy.act({"state": state, "goal": np.r_[0, 0, goal]}))
        if (next_state[2:] != state[2:]).any():
            changes.append(next_state[2:].tolist())
        state = next_state
    return changes


@pytest.mark.slow
def test_skills_are_chained_in_an_undemonstrated_order(tmp_path, quickly):
    options = {"hierarchy": "skills", "obs": ["state", "goal=state"], "subgoal": ["state[2:5]"], "steps": 700}
    result = deftly.train(generate_switch_episodes(), tmp_path, **OPTIONS | options | {"sampling_steps": 2})
    assert "Found 3 skills" in result.notes[-1]
    policy = deftly.load(tmp_path)
    assert record_switch_changes(policy, [0, 1, 0], [0, 1, 1]) == [[1, 1, 0], [1, 1, 1], [0, 1, 1]]
    assert record_switch_changes(policy, [0, 1, 0], [0, 1, 0]) == []


def test_high_level_proposes_the_next_keypose_and_low_level_reaches_it(tmp_path, quickly):
    options = {"hierarchy": "keyposes", "obs": ["state", "goal"], "subgoal": ["state[0]"], "keyposes": ["action[1]"]}
    deftly.train(generate_switch_episodes(), tmp_path, **OPTIONS | options | {"steps": 500, "ignore": ["goal[0:2]"]})
    model = deftly.load_model(tmp_path).requires_grad_(False)
    goals = torch.tensor([[0.0, 0, 0, 0, 0], [0, 0, 1, 1, 0], [0, 0, 1, 0, 1]])  # each toggles one switch
    for position in (-0.5, 0.5):
        observation = {"state": torch.tensor([position, 0, 1, 0, 0]).expand(3, 1, 5), "goal": goals[:, None]}
        conditioning = model.high_level.sample_conditioning(model.low_level, observation, torch.zeros(3, 1))
        displacements = model.high_level.delta_normalizer.denormalize(conditioning[:, -2]).numpy()
        expected = pytest.approx(SWITCH_POSITIONS - position, abs=0.1)
        assert displacements == expected
        assert np.zeros(3) != expected  # a displacement of zero
        assert np.zeros(3) - position != expected  # a keypose at the origin
        assert (conditioning[:, :-2] == conditioning[0, :-2]).all()  # the goal reaches the low level only as a keypose
    assert record_switch_changes(deftly.load(tmp_path), [1, 0, 0], [1, 1, 0])[0] == [1, 1, 0]


def generate_moving_blob(seed, channel):
    """A blob in the RGB `channel` moves right if it is red, and left if it is blue."""
    start = np.random.default_rng(seed).uniform(12, 20, 2)
    velocity = np.array([-1.0 if channel == 2 else 1.0, 0])
    positions = start + np.arange(10)[:, None] * velocity
    rows, columns = np.indices((32, 32))
    images = np.zeros((10, 32, 32, 3), np.uint8)
    images[..., channel] = [255 * np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / 18) for x, y in positions]
    return {"camera": images, "action": np.float32([velocity] * 10)}


@pytest.mark.slow
def test_tracks_transfer_a_motion_from_videos_without_actions(tmp_path, skip_compilation):
    (tmp_path / "videos").mkdir()
    for index in range(24):
        with av.open(tmp_path / "videos" / f"{index}.mkv", "w") as container:
            stream = container.add_stream("ffv1", 10, width=32, height=32, pix_fmt="bgr0")
            for image in generate_moving_blob(index, 2 * (index % 2))["camera"]:
                container.mux(stream.encode(av.VideoFrame.from_ndarray(image)))
            container.mux(stream.encode())
    # The demonstrations move in both directions, but are all green, so they do not show what red and blue mean.
    demos = [generate_moving_blob(50 + index, 2 * (index % 2)) for index in range(4)]
    demos = [demo | {"camera": demo["camera"].max(-1, keepdims=True) * np.uint8([0, 1, 0])} for demo in demos]
    options = {"obs": "camera", "steps": 300, "batch_size": 32, "horizon": 4, "width": 64, "sampling_steps": 2}
    run = tmp_path / "run"
    deftly.train(demos, run, recipe="video-plans", videos=[str(tmp_path / "videos")], **options)
    images = np.stack([generate_moving_blob(99, channel)["camera"][:1] for channel in (0, 2)])
    policy = deftly.load(run)
    chunks = policy.predict({"camera": images}, np.zeros(policy.spec.noise_shape(2)))
    assert chunks[:, 0, 0] == pytest.approx([1, -1], abs=0.4)
    assert "Above: a sampled plan" in (run / "report.html").read_text()


SKILL_OPTIONS = {"hierarchy": "skills", "subgoal": ["state[2:5]"], "obs": ["state", "goal"]}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skills": 3}, "goes with --hierarchy skills"),
        (SKILL_OPTIONS | {"obs": ["state"]}, "goal=KEY"),
        (SKILL_OPTIONS | {"skills": 9}, "too many"),
        (SKILL_OPTIONS | {"skill_horizon": 8}, "Lower --skill-horizon"),
        ({"hierarchy": "keyposes", "subgoal": ["action"]}, "not of the action"),
        ({"hierarchy": "keyposes", "algorithm": "idql"}, "not both"),
        ({"hierarchy": "tracks"}, "needs cameras"),
        ({"offsets": ["state[0]", "state[0:2]"]}, "of one size"),
        ({"obs": ["state"], "ignore": ["state"]}, "leaves no vector"),
        ({"waypoints": 0.1, "action_kinds": "delta"}, "Waypoints are positions"),
    ],
)
def test_invalid_options_are_rejected_before_the_run_is_created(tmp_path, options, message):
    with pytest.raises(deftly.InputError, match=message):
        deftly.train(generate_switch_episodes(20), tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
