"""An action's kind comes from metadata, names, the robot type or the user, and never from its values."""

from dataclasses import replace

import numpy as np
import pytest

import deftly
import deftly_runtime
from deftly.cli.main import run as run_command
from deftly.data.action_kinds import find_action_kinds
from deftly.errors import InputError
from deftly_runtime.kinds import find_kind_by_name
from toys import TINY_OPTIONS, generate_reach_episodes

TRAINING_OPTIONS = TINY_OPTIONS | {"steps": 2, "rate": 30}
ARM_JOINTS = ["shoulder_pan", "shoulder_lift", "elbow_flex", "wrist_flex", "wrist_roll", "gripper"]


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("position", "gripper.pos kLeftElbow.q joint_pos_3 joint_position[0] ee.wx ee.gripper_pos eef_pos_x qpos[1]"),
        ("velocity", "x.vel screwdriver_vel linear_velocity wheelVel joint_velocities[2] base_vel_y"),
        ("delta", "delta_x delta_pos action.delta_joints[3] eef_pos_delta"),
        (
            "unknown",
            "x gripper action[0] elbow.torque rel_pos d_pos_x pos_vel max_velocity velocity_gain purpose position_mode",
        ),
    ],
)
def test_naming_conventions(kind, names):
    assert {name: find_kind_by_name(name) for name in names.split()} == dict.fromkeys(names.split(), kind)


@pytest.mark.parametrize(
    ("robot_type", "names", "expected"),
    [
        ("so100", [f"main_{name}" for name in ARM_JOINTS], ["position"] * 6),
        ("so101_follower", [f"action[{dim}]" for dim in range(6)], ["position"] * 6),
        ("so101_follower", [f"action[{dim}]" for dim in range(4)], ["unknown"] * 4),
        ("so101_follower", ["delta_x", "delta_y", "delta_z", "gripper"], ["delta"] * 3 + ["unknown"]),
        ("Unitree_G1_Inspire", ["kLeftShoulderPitch", "kRightHandPinky"], ["position"] * 2),
        ("aloha", ["left_waist", "base_linear"], ["unknown"] * 2),
        ("lekiwi", ARM_JOINTS, ["unknown"] * 6),
        (None, ARM_JOINTS, ["unknown"] * 6),
    ],
)
def test_robot_type_determines_only_its_own_joints(robot_type, names, expected):
    assert find_action_kinds(names, robot_type) == expected


def test_unknown_kind_allows_act_but_not_robot_control(tmp_path, capsys, quickly):
    run = tmp_path / "run"
    observation = {"state": [0.1, 0.2, 0.5, 0.5]}
    deftly.train(generate_reach_episodes(), run, **TRAINING_OPTIONS)
    policy = deftly.load(run)
    assert [dim.kind for dim in policy.spec.actions] == ["unknown"] * 2
    assert np.abs(policy.act(observation) - [0.1, 0.2]).max() < 0.04
    exported = tmp_path / "a.onnx"
    assert run_command(["export", str(run), "--out", str(exported)]) == 0
    assert "--action-kinds" in capsys.readouterr().out
    for start_control in (
        policy.hold,
        lambda: deftly.Controller(policy),
        lambda: deftly.Server(policy, port=0),
        lambda: deftly_runtime.load(exported),
    ):
        with pytest.raises(InputError, match="--action-kinds"):
            start_control()
    assert "--action-kinds" in deftly.dry_run(policy, lambda: observation).problems[0]
    controller = deftly.Controller(deftly_runtime.load(exported, kinds="position"), blend=False)
    assert controller.step(observation).shape == (2,)


def test_named_velocity_is_absolute_holds_at_zero_and_rejects_another_kind(tmp_path, quickly):
    options = TRAINING_OPTIONS | {"action_names": ["elbow.pos", "screwdriver.vel"]}
    deftly.train(generate_reach_episodes(), tmp_path / "run", **options)
    policy = deftly.load(tmp_path / "run", compiled=False)
    guard = deftly.Guard(policy)
    assert guard.hold(np.array([0.3, 0.4])).tolist() == pytest.approx([0.3, 0])
    assert deftly.load_model(tmp_path / "run").config.get_features().relative_state_indices == (0, None)
    with pytest.raises(InputError, match=r"screwdriver\.vel is declared as a velocity"):
        deftly.Guard(policy, kinds="position")
    with pytest.raises(InputError, match=r"screwdriver\.vel is declared as a velocity"):
        deftly.train(generate_reach_episodes(), tmp_path / "other", **options, action_kinds="position")


def test_dry_run_reports_kind_mismatch(reach_run, tmp_path, capsys):
    actions = [deftly.ActionDim(f"action[{dim}]", "m", "velocity") for dim in range(2)]
    deftly.convert(
        replace(deftly.open_dataset(generate_reach_episodes(2)), actions=actions), tmp_path / "data", rate=20
    )
    assert run_command(["dry-run", str(reach_run), "--data", str(tmp_path / "data")]) == 1
    assert "The kind of action[0] is velocity in the recording" in capsys.readouterr().err
