"""`deftly plan`: its output files, --limits and --cloud."""

import json

import numpy as np

from browser import render_page_text
from deftly.cli.main import run
from deftly.planning import Problem, load_robot
from deftly.planning.world import World
from panda import write_urdf
from planning_problems import GOAL, START, WALL, write_problem_files


def test_command_writes_a_joint_trajectory_and_a_report_only_on_success(tmp_path, capsys):
    urdf = write_urdf(tmp_path)
    scene, request = write_problem_files(tmp_path)
    limits = tmp_path / "limits.yaml"
    limits.write_text("joint_limits: {joint1: {has_velocity_limits: true, max_velocity: 0.4}}")
    arguments = list(
        map(str, ["plan", "--robot", urdf, "--scene", scene, "--request", request, "--out", tmp_path, "--json"])
    )
    assert run([*arguments, "--limits", str(limits)]) == 0
    points = json.loads(capsys.readouterr().out)["points"]
    assert points == json.loads((tmp_path / "plan.json").read_text())["points"]
    world = World(load_robot(urdf), Problem(START, GOAL, [WALL]))
    assert world.is_path_clear(np.array([point["positions"] for point in points]))
    assert 0.09 < max(abs(point["velocities"][0]) for point in points) <= 0.1
    assert points[-1]["time_from_start"]["sec"] >= 16
    assert "<canvas" in (tmp_path / "plan.html").read_text()
    assert "deftly plan" in render_page_text(tmp_path / "plan.html")
    # The cloud is not subsampled: its one colliding point among millions is detected.
    np.save(tmp_path / "cloud.npy", np.r_[np.full((4_000_000, 3), 2, np.float32), [[0, 0, 0.333]]])
    assert run([*arguments, "--cloud", str(tmp_path / "cloud.npy")]) == 2
    assert "penetrates the obstacle 'cloud.npy'" in capsys.readouterr().err
    write_problem_files(tmp_path, {"meshes": [{"vertices": [1]}]})
    assert (run(arguments), list(tmp_path.glob("plan.*"))) == (2, [])
