"""Hard constraints, on a point that moves to a goal."""

import numpy as np
import pytest

import deftly
from deftly.inference.projection import LinearDynamics
from toys import TINY_OPTIONS, generate_reach_episodes

DATA = generate_reach_episodes()
SPHERE = (0.0, 0.03, 0.25)
GOAL = (0.7, 0)


def run_episode(policy):
    """Return the positions. The straight path to `GOAL` passes through `SPHERE`."""
    policy.reset(0)
    positions = [np.array([-0.7, 0.0])]
    for _ in range(70):
        positions.append(policy.act({"state": [*positions[-1], *GOAL]}))
    return np.array(positions)


@pytest.mark.parametrize("kind", ["diffusion", "ensemble", "hierarchy", "exported"])
def test_constraints_hold_at_every_step(reach_run, tmp_path, request, kind):
    run = request.getfixturevalue("reach_file") if kind == "exported" else reach_run
    request.getfixturevalue("quickly")
    if kind == "ensemble":
        run = deftly.compose([reach_run, reach_run], tmp_path).run
    elif kind == "hierarchy":
        options = {"hierarchy": "keyposes", "subgoal": ["state[0:2]"], "steps": 200, "holdout": 0}
        run = deftly.train(DATA, tmp_path, **TINY_OPTIONS | options, action_kinds="position").run
    unconstrained = run_episode(deftly.load(run))
    limits = {"keep_out": [SPHERE], "keep_in": [[-1, -1], [0.65, 1]], "max_step": 0.05}
    constrained = run_episode(deftly.constrain(run, "state[0:2]", data=DATA, **limits))
    for positions, expected in ((unconstrained, False), (constrained, True)):
        assert (np.linalg.norm(positions - SPHERE[:2], axis=1).min() >= SPHERE[2]) == expected
        assert (np.abs(np.diff(positions, axis=0)).max() <= 0.05) == expected
    assert constrained[:, 0].max() <= 0.65
    if kind == "hierarchy":  # projection is local, and this briefly trained policy stalls on the sphere's surface
        assert np.linalg.norm(constrained[-1] - SPHERE[:2]) < 0.3
    else:
        assert np.linalg.norm(constrained[-1] - GOAL) < 0.15


def test_fitted_dynamics_recover_the_true_weights_and_the_noise_bound():
    rng = np.random.default_rng(0)
    histories = rng.normal(size=(3000, 1, 1))
    actions = rng.normal(size=(3000, 3, 1))
    next_positions = histories + 0.5 * actions.cumsum(1) + rng.uniform(-0.01, 0.01, actions.shape)
    dynamics = LinearDynamics.fit_windows(histories, actions, next_positions)
    np.testing.assert_allclose(dynamics.action_weights[:, 0], 0.5 * np.tri(3), atol=1e-3)
    np.testing.assert_allclose(dynamics.max_errors[..., 0], [[0.01] * 3, [0.01, 0.02, 0.02]], atol=2e-3)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        (
            {"keep_out": [(-0.7, 0, 0.3)], "max_step": 0.05},
            r"infeasible .* inside the keep-out region at \[-0.7, 0.0\]",
        ),
        ({"max_step": 0}, "max_step is infeasible"),
        ({"keep_in": [[1, 1], [0, 0]]}, "keep_in is infeasible"),
        ({"keep_out": [(0, 0.3)]}, "3 numbers"),
    ],
)
def test_error_names_the_invalid_constraint(reach_run, limits, message):
    with pytest.raises(deftly.InputError, match=message):
        run_episode(deftly.constrain(reach_run, "state[0:2]", data=DATA, **limits))
