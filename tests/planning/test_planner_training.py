"""`train_planner`: a prior for another arm, and reproducible data and weights."""

import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from arms import write_hobby_urdf
from deftly.errors import InputError
from deftly.geometry import splines
from deftly.planning import Planner, Problem, cylinder, load_robot, sphere, train_planner
from deftly.planning import training as training_module
from deftly.planning.expert_paths import ExpertPathGenerator
from deftly.planning.refinement import Refiner
from deftly.planning.rrt import rrt_connect
from deftly.planning.world import World
from deftly.runs.directory import RunDirectory
from panda import write_urdf
from planning_problems import GOAL, START, WALL_PROBLEM, measure_clearance


@pytest.fixture(scope="module")
def robot(tmp_path_factory):
    return load_robot(write_urdf(tmp_path_factory.mktemp("robot")))


@pytest.mark.slow
def test_trained_prior_avoids_the_obstacle_for_another_arm(tmp_path):
    robot = load_robot(write_hobby_urdf(tmp_path))
    with pytest.raises(InputError, match="another arm"):
        Planner.pretrained(robot)
    start = dict(zip(robot.names, [0, 1, 0.8, 0.7, 0], strict=True)) | {"finger": 0.01}
    problem = Problem(start, [0, -1, 0.8, 0.7, 0], [cylinder("post", 0.3, 0.02, [0.35, 0, 0.15])])
    planner = Planner.load(train_planner(robot, tmp_path / "run", [problem], paths=100, steps=60), robot)
    assert measure_clearance(robot, problem, planner.plan(problem, fallback=False)) >= 0.005
    world = World(robot, problem)
    goal = np.array(problem.goal, float)
    unguided = planner.sample(world, goal, np.random.default_rng(0).standard_normal((32, 14, 5)))
    line = splines.compute_line_control_points(world.start, goal, 16)[None]
    refiner = Refiner(world, 0.0, 100)
    assert np.median(refiner.compute_cost_terms(unguided)[0]) < refiner.compute_cost_terms(line)[0][0] / 2
    assert Planner.default(robot).plan(problem).planner == "straight-lines"


def test_expert_paths_do_not_depend_on_clock(robot, monkeypatch):
    generate_paths = ExpertPathGenerator(
        robot, [Problem(START, GOAL, [*WALL_PROBLEM.obstacles, sphere("ball", 0.15, [0.5, 0, 0.6])])], seed=0
    )
    expected = generate_paths(range(6))
    search_counter = itertools.count()

    def count_search(*arguments, **options):
        next(search_counter)
        return rrt_connect(*arguments, **options)

    monkeypatch.setattr("deftly.planning.expert_paths.rrt_connect", count_search)
    with monkeypatch.context() as patch:
        patch.setattr(time, "monotonic", itertools.count(step=1000.0).__next__)
        actual = generate_paths(range(6))
    assert next(search_counter) > 0
    np.testing.assert_equal(actual, expected)


def test_trained_weights_do_not_depend_on_worker_or_thread_count(robot, tmp_path, monkeypatch, request):
    monkeypatch.setattr(training_module, "SHARD_SIZE", 3)
    monkeypatch.setattr("deftly.envs.shards.get_usable_core_count", lambda: 2)
    parallel_run = train_planner(robot, tmp_path / "parallel", [WALL_PROBLEM], paths=6, steps=2)
    monkeypatch.setattr("deftly.envs.shards.open_worker_pool", lambda _: ThreadPoolExecutor(1))
    thread_count = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(2 if thread_count == 1 else 1)
    serial_run = train_planner(robot, tmp_path / "serial", [WALL_PROBLEM], paths=6, steps=2)
    assert RunDirectory(parallel_run).weights.read_bytes() == RunDirectory(serial_run).weights.read_bytes()
