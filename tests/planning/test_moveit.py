"""Every field of a scene, request, limits file, SRDF or URDF is honored, or refused by name."""

import copy
import json
import tarfile

import numpy as np
import pytest
import yaml

from deftly.cli.commands import parse_command
from deftly.cli.main import run
from deftly.errors import DeftlyError, InputError
from deftly.planning import Planner, Pose, Problem, load_problem, load_robot
from deftly.planning.world import World
from panda import format_collision, format_joint
from planning_problems import write_problem_files

SPHERE_COLLISION = format_collision('sphere radius="0.05"', (0.5, 0, 0))
URDF = (
    f'<robot name="cell"><link name="base"/><link name="torso"/><link name="left">{SPHERE_COLLISION}</link>'
    f'<link name="right">{SPHERE_COLLISION}</link>'
    + format_joint("lift", "prismatic", "base", "torso", (0, 0, 0), low=0, high=0.4)
    + format_joint("left_joint", "revolute", "torso", "left", (0, 0, 0))
    + format_joint("right_joint", "revolute", "base", "right", (1, 0, 0), low=-3.2, high=3.2)
    + "</robot>"
)
SRDF = """<robot name="cell">
  <group name="arm"><joint name="left_joint"/></group>
  <group name="chain"><chain base_link="torso" tip_link="left"/></group>
  <group name="links"><link name="left"/></group>
  <group name="nested"><group name="arm"/><joint name="lift"/></group>
  <group name="branched"><group name="arm"/><joint name="right_joint"/></group>
  <group name="misspelled"><joint name="left_joint"/><joint name="lfit"/></group>
</robot>"""
BOX = {
    "id": "box",
    "primitives": [{"type": 1, "dimensions": [0.1, 0.1, 0.1]}],
    "primitive_poses": [{"position": [0, 0, 1], "orientation": [0, 0, 0, 1]}],
}
MESSAGES = {
    "scene": {
        "robot_state": {"joint_state": {"name": ["lift", "left_joint", "right_joint"], "position": [0, 0.3, 0]}},
        "world": {"collision_objects": [BOX]},
    },
    "request": {
        "start_state": {"is_diff": True, "joint_state": {"name": ["left_joint"], "position": [-1]}},
        "goal_constraints": [{"joint_constraints": [{"joint_name": "left_joint", "position": 1}]}],
    },
}
OBJECT = "scene/world/collision_objects/0"
GOAL = "request/goal_constraints/0"
RIGHT_ARM_IN_PATH = {"scene/robot_state/joint_state/position": [0, 0, np.pi]}


def write_robot(directory, urdf=URDF, srdf=SRDF):
    (directory / "cell.srdf").write_text(srdf)
    (directory / "cell.urdf").write_text(urdf)
    return directory / "cell.urdf"


def write_messages(directory, changes):
    """Write MESSAGES, with each slash-separated path in `changes` set to its value."""
    messages = copy.deepcopy(MESSAGES)
    for path, value in changes.items():
        *parents, key = path.split("/")
        node = messages
        for parent in parents:
            node = node[int(parent)] if isinstance(node, list) else node.setdefault(parent, {})
        node[key] = value
    for name, message in messages.items():
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(message))
    return directory / "scene.yaml", directory / "request.yaml"


def build_plan_arguments(directory, changes):
    scene, request = write_messages(directory, changes)
    options = ["--robot", write_robot(directory), "--scene", scene, "--request", request, "--out", directory]
    return list(map(str, options))


def build_transform(frame, child, translation, rotation=(0, 0, 0, 1)):
    transform = {"translation": translation, "rotation": list(rotation)}
    return {"header": {"frame_id": frame}, "child_frame_id": child, "transform": transform}


def build_matrix(first, second, is_allowed):
    rows = [{"enabled": [False, is_allowed]}, {"enabled": [is_allowed, False]}]
    return {"scene/allowed_collision_matrix": {"entry_names": [first, second], "entry_values": rows}}


def is_motion_clear(directory, changes, srdf=SRDF):
    robot = load_robot(write_robot(directory, srdf=srdf))
    return World(robot, load_problem(*write_messages(directory, changes))).is_path_clear(np.array([[-1.0], [1.0]]))


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return load_robot(write_robot(tmp_path_factory.mktemp("robot")))


def test_fixed_frame_is_named_by_its_header(tmp_path):
    quarter_turn = [0.5**0.5, 0, 0, 0.5**0.5]
    changes = {
        "scene/fixed_frame_transforms": [build_transform("camera", "world", [2, 0, 3], quarter_turn)],
        "scene/robot_state/multi_dof_joint_state": {"transforms": [{"translation": [0.5, 0, 0]}]},
        "scene/world/collision_objects": [BOX, BOX | {"id": "detected", "header": {"frame_id": "camera"}}],
    }
    obstacles = load_problem(*write_messages(tmp_path, changes), "base").obstacles
    np.testing.assert_allclose([shape.frame[:3, 3] for shape in obstacles], [[-0.5, 0, 1], [1.5, -1, 3]], atol=1e-12)


@pytest.mark.parametrize(
    ("group", "expected"),
    [(None, ["left_joint"]), ("chain", ["left_joint"]), ("links", ["left_joint"]), ("nested", ["lift", "left_joint"])],
)
def test_group_has_only_its_own_joints(tmp_path, group, expected):
    assert load_robot(write_robot(tmp_path), group=group).names == expected


def test_passive_joint_is_not_planned(tmp_path):
    srdf = SRDF.replace("</robot>", '<passive_joint name="lift"/></robot>')
    assert load_robot(write_robot(tmp_path, srdf=srdf), group="nested").names == ["left_joint"]


def test_pose_goal_uses_the_locked_torso_height(robot):
    start = {"lift": 0.25, "left_joint": 0, "right_joint": 0}
    plan = Planner(robot).plan(Problem(start, Pose([0, 0, 0.25], [0, 0, np.sin(0.4), np.cos(0.4)])))
    np.testing.assert_allclose(plan.path[-1], [0.8], atol=1e-4)
    with pytest.raises(InputError, match="no value for lift, right_joint"):
        Planner(robot).plan(Problem([0], [1]))


def test_start_state_overrides_scene_joint_values(tmp_path):
    problem = load_problem(*write_messages(tmp_path, RIGHT_ARM_IN_PATH))
    assert problem.start == {"lift": 0, "left_joint": -1, "right_joint": np.pi}
    assert problem.replace_start(["left_joint"], np.array([0.5])).start == problem.start | {"left_joint": 0.5}
    assert is_motion_clear(tmp_path, {})
    assert not is_motion_clear(tmp_path, RIGHT_ARM_IN_PATH)


def test_collision_matrix_overrides_srdf(tmp_path):
    srdf = SRDF.replace("</robot>", '<disable_default_collisions link="right"/></robot>')
    assert is_motion_clear(tmp_path, RIGHT_ARM_IN_PATH, srdf)
    assert not is_motion_clear(tmp_path, RIGHT_ARM_IN_PATH | build_matrix("left", "right", False), srdf)
    assert is_motion_clear(tmp_path, RIGHT_ARM_IN_PATH | build_matrix("left", "right", True))
    enabled_srdf = srdf.replace("</robot>", '<enable_collisions link1="left" link2="right"/></robot>')
    assert not is_motion_clear(tmp_path, RIGHT_ARM_IN_PATH, enabled_srdf)


def test_collision_matrix_allows_an_obstacle(tmp_path):
    blocked = {f"{OBJECT}/primitive_poses": [{"position": [0.5, 0, 0]}]}
    defaults = {"scene/allowed_collision_matrix": {"default_entry_names": ["box"], "default_entry_values": [True]}}
    assert not is_motion_clear(tmp_path, blocked)
    assert is_motion_clear(tmp_path, blocked | build_matrix("left", "box", True))
    assert is_motion_clear(tmp_path, blocked | defaults)


@pytest.mark.parametrize("touch_links", [[], ["right"]])
def test_attached_object_leaves_the_world_and_may_touch_its_touch_links(tmp_path, touch_links):
    ball = BOX | {"primitives": [{"type": 2, "dimensions": [0.05]}], "primitive_poses": [{"position": [1.5, 0, 0]}]}
    attachment = {"link_name": "left", "object": ball, "touch_links": touch_links}
    changes = {"request/start_state/attached_collision_objects": [attachment]}
    assert load_problem(*write_messages(tmp_path, changes)).obstacles == []
    assert is_motion_clear(tmp_path, changes) == bool(touch_links)


@pytest.mark.parametrize("operation", [1, "REMOVE", "remove", "\x01", b"\x01"])
def test_remove_operation_deletes_the_object(tmp_path, operation):
    objects = [BOX, BOX | {"id": "other", "operation": "\0"}, BOX | {"operation": operation}]
    problem = load_problem(*write_messages(tmp_path, {"scene/world/collision_objects": objects}))
    assert [shape.name for shape in problem.obstacles] == ["other"]


def test_neutral_fields_of_a_ros_dump_are_accepted(robot, tmp_path):
    header = {"stamp": {"sec": 0, "nanosec": 0}, "frame_id": "world"}
    zero = {"x": 0.0, "y": 0.0, "z": 0.0}
    empty_lists = {key: [] for key in ("position_constraints", "orientation_constraints", "visibility_constraints")}
    changes = {
        "scene/is_diff": False,
        "scene/robot_model_name": "cell",
        "scene/link_padding": [{"link_name": "left", "padding": 0.0}],
        "scene/link_scale": [{"link_name": "left", "scale": 1.0}],
        "scene/world/octomap": {"header": header, "octomap": {"binary": False, "resolution": 0.0, "data": []}},
        f"{OBJECT}/pose": {"position": zero, "orientation": zero | {"w": 0.0}},
        f"{OBJECT}/primitives/0/polygon": {"points": []},
        f"{OBJECT}/type": {"key": "", "db": ""},
        f"{OBJECT}/meshes": [],
        "request/start_state/joint_state/velocity": [0.001],
        "request/start_state/multi_dof_joint_state": {"header": header, "twist": [{"linear": zero, "angular": zero}]},
        "request/path_constraints": {"name": "", "joint_constraints": [], **empty_lists},
        "request/trajectory_constraints": {"constraints": []},
        "request/max_cartesian_speed": 0.0,
        "request/group_name": "chain",
        "request/allowed_planning_time": 5.0,
        f"{GOAL}/joint_constraints": [
            {"joint_name": "left_joint", "position": 1},
            {"joint_name": "lift", "position": 0},
        ],
    }
    problem = load_problem(*write_messages(tmp_path, changes))
    assert problem.timeout == 5
    np.testing.assert_array_equal(Planner(robot).plan(problem).path[[0, -1]], [[-1], [1]])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("request/max_velocity_scaling", 0.1, "max_velocity_scaling'"),
        ("request/max_velocity_scaling_factor", 2, "max_velocity_scaling_factor"),
        ("request/max_cartesian_speed", 0.1, "max_cartesian_speed"),
        ("request/group_name", "absent", "group_name 'absent'"),
        ("request/group_name", "nested", "--group nested"),
        ("request/planner_id", "LIN", "planner_id"),
        ("request/path_constraints/joint_constraints", [{"position": 0}], "path_constraints"),
        ("request/start_state/joint_state/velocity", [0.5], "velocity is 0.5 for left_joint"),
        ("request/start_state/joint_state/velocities", [0], "velocities"),
        ("request/start_state/multi_dof_joint_state/twist", [{"linear": [1, 0, 0]}], "twist"),
        (f"{GOAL}/joint_constraints/0/tolerance", 0.1, "'tolerance'"),
        (f"{GOAL}/joint_constraints/0/joint_name", "right_joint", "goal sets right_joint"),
        (f"{GOAL}/visibility_constraints", [{"weight": 1}], "visibility_constraints"),
        ("scene/is_diff", True, "is_diff"),
        ("scene/robot_model_name", "ur5", "robot_model_name"),
        ("scene/robot_state/joint_state/velocity", [0, 0, 1], "velocity is 1 for right_joint"),
        ("scene/robot_state/joint_state/name", ["lift", "left_joint", "rihgt_joint"], "rihgt_joint"),
        ("scene/fixed_frame_transforms", [build_transform("world", "camera", [1, 0, 0])], "child_frame_id 'camera'"),
        ("scene/fixed_frame_transforms", [build_transform("", "camera", [1, 0, 0])], "header.frame_id"),
        ("scene/fixed_frame_transforms", [build_transform("right", "right", [0, 0, 0])], "planning frame"),
        ("scene/world/collision_objects", [BOX, BOX], "repeats the id 'box'"),
        (f"{OBJECT}/operation", 3, "MOVE"),
        (f"{OBJECT}/header/frame", "camera", "'frame'"),
        (f"{OBJECT}/primitives/0/scale", 2, "'scale'"),
    ],
)
def test_unsupported_message_field_is_refused(robot, tmp_path, path, value, message):
    with pytest.raises(InputError, match=message):
        Planner(robot).plan(load_problem(*write_messages(tmp_path, {path: value})))


@pytest.mark.parametrize(
    ("wall_fields", "world_fields", "message"),
    [
        ({"primitives": [{"type": "cone", "dimensions": [1, 1]}]}, None, "wall' is a cone"),
        ({"planes": [{"coef": [0, 0, 1, 0]}]}, None, "'planes'"),
        ({"primitive_poses": []}, None, "1 primitives and 0 poses"),
        ({"header": {"frame_id": "camera"}}, None, "frame 'camera'"),
        ({"pose": {"positon": [1, 0, 0]}}, None, "'positon'"),
        ({"primitives": [{"type": "box", "dimensions": [400, 20, 450]}]}, None, "in meters"),
        (None, {"octomap": {"octomap": {"data": [1]}}}, "octomap"),
        (None, {"colision_objects": [1]}, "colision_objects"),
    ],
    ids=range(8),
)
def test_unsupported_obstacle_is_refused(tmp_path, wall_fields, world_fields, message):
    with pytest.raises(InputError, match=message):
        load_problem(*write_problem_files(tmp_path, wall_fields, world_fields))


@pytest.mark.parametrize(
    ("old", "new", "group", "message"),
    [
        ("<collision>", "<collision><orign/>", None, "<orign>"),
        ("<geometry>", '<geometry><box size="1 1 1"/>', None, "2 shapes"),
        ("<collision>", '<collision><origin xyz="1 0 0"/>', None, "2 <origin>"),
        ("rpy=", "quat_xyzw=", None, "quat_xyzw"),
        ('<link name="base"/>', '<link name="base"/><link name="left"/>', None, "named 'left'"),
        ('<group name="arm">', '<disable_colisions/><group name="arm">', None, "<disable_colisions>"),
        ("base_link=", "base=", None, "'base'"),
        ("", "", "branched", "not one serial chain"),
        ("", "", "misspelled", "lfit"),
    ],
)
def test_unsupported_robot_description_is_refused(tmp_path, old, new, group, message):
    with pytest.raises(InputError, match=message):
        load_robot(write_robot(tmp_path, URDF.replace(old, new), SRDF.replace(old, new)), group=group)


@pytest.mark.parametrize(
    ("limits", "request_fields", "velocity", "acceleration"),
    [
        ({"default_velocity_scaling_factor": 0.05}, {}, 0.1, 0.5),
        ({"default_velocity_scaling_factor": 1.0}, {}, 0.5, 0.5),
        ({"default_velocity_scaling_factor": 0.05}, {"max_velocity_scaling_factor": 0.1}, 0.2, 0.2),
        ({"default_acceleration_scaling_factor": 0.1}, {"max_velocity_scaling_factor": 0.2}, 0.4, 0.2),
        ({}, {"max_acceleration_scaling_factor": 1.0}, 0.5, 2),
        ({"joint_limits": {"left_joint": {"max_deceleration": -1, "has_jerk_limits": False}}}, {}, 0.5, 0.25),
    ],
)
def test_scaling_factors_limit_the_trajectory(tmp_path, limits, request_fields, velocity, acceleration):
    (tmp_path / "limits.yaml").write_text(yaml.safe_dump({"joint_limits": {}} | limits))
    robot = load_robot(write_robot(tmp_path), limits=tmp_path / "limits.yaml")
    problem = load_problem(
        *write_messages(tmp_path, {f"request/{key}": value for key, value in request_fields.items()})
    )
    assert np.multiply(
        robot.resolve_scaling(None, problem), [*robot.max_velocity, *robot.max_acceleration]
    ) == pytest.approx([velocity, acceleration])
    trajectory = Planner(robot).plan(problem).trajectory
    assert np.abs(trajectory.velocities).max() <= velocity
    assert np.abs(trajectory.accelerations).max() <= acceleration


@pytest.mark.parametrize("key", ["max_velocty", "max_jerk", "max_effort", "has_acceleration_limits"])
def test_unsupported_joint_limit_is_refused(tmp_path, key):
    (tmp_path / "limits.yaml").write_text(yaml.safe_dump({"joint_limits": {"left_joint": {key: 1}}}))
    with pytest.raises(InputError, match=key):
        load_robot(write_robot(tmp_path), limits=tmp_path / "limits.yaml")


def test_command_uses_the_group_name_and_leaves_no_file_without_a_plan(tmp_path):
    goal = [{"joint_name": "left_joint", "position": 1}, {"joint_name": "lift", "position": 0.2}]
    changes = {"request/group_name": "nested", f"{GOAL}/joint_constraints": goal}
    assert run(["plan", *build_plan_arguments(tmp_path, changes)]) == 0
    assert json.loads((tmp_path / "plan.json").read_text())["joint_names"] == ["lift", "left_joint"]
    with pytest.raises(DeftlyError, match=r"timeout=0\.01 s") as error:
        parse_command(
            "plan", "", build_plan_arguments(tmp_path, RIGHT_ARM_IN_PATH | {"request/allowed_planning_time": 0.01})
        )()
    assert not isinstance(error.value, InputError)
    assert (error.value.result["solved"], error.value.result["points"]) == (False, [])
    assert list(tmp_path.glob("plan.*")) == []


@pytest.mark.realdata
@pytest.mark.parametrize(
    ("name", "archive_path", "joint_count"),
    [("panda", "motionbenchmaker.tar.gz", 7), ("ur5", "ur5/problems.tar.gz", 6), ("fetch", "fetch/problems.tar.gz", 8)],
)
def test_unedited_motionbenchmaker_problem_is_solved(demos_directory, tmp_path, name, archive_path, joint_count):
    directory = demos_directory.parent / "planning"
    with tarfile.open(directory / archive_path) as archive:
        members = [member for member in archive if "/table_pick" in member.name and member.name.endswith("0001.yaml")]
        archive.extractall(tmp_path, members, filter="data")
    robot = load_robot(directory / name / f"{name}_spherized.urdf")
    problem = load_problem(next(tmp_path.rglob("scene*")), next(tmp_path.rglob("request*")), robot.base)
    assert Planner(robot.select_group(problem.group)).plan(problem).path.shape[1] == joint_count
