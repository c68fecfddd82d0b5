"""Generated cases for every path to a motor: no step beyond the limit, and no motion during a hold.

Each case drives an erratic policy through one path, on a simulated clock. The expected limits are computed here, from
the case's parameters. The path `plugin` runs in LeRobot's environment, and all others in deftly's.
"""

import argparse
import json
import logging
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass
from functools import partial
from io import StringIO
from itertools import cycle, islice
from unittest import mock

import numpy as np

from deftly_runtime import Controller, Guard, InputError, Policy, connect
from deftly_runtime.dataset_statistics import DatasetStatistics, FeatureRange
from deftly_runtime.guarded_policy import GuardedPolicy, guard_act
from deftly_runtime.protocol import pack_message, unpack_message
from deftly_runtime.simulated import SimulatedLatencyExecutor
from deftly_runtime.specs import ActionDim, PolicySpec

STEP_COUNT = 28
HORIZON = 8
EXECUTED_COUNT = 4
SIZES = {"linear": 1, "switch": 1, "delta": 1, "velocity": 1, "radians": 1, "degrees": 1, "rotvec": 3, "quaternion": 4}
PERIODS = {"radians": 2 * np.pi, "degrees": 360.0}
SCRIPTED_PATHS = ("controller", "simulated_latency", "runtime", "predict", "load", "server", "client")
TRAINED_PATHS = ("steered", "constrained")
KEEP_OUT = np.array([0.0, 0.0, 0.25])


class SimulatedClock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


@dataclass
class ActionGroup:
    """One joint, or one rotation."""

    representation: str
    low: float
    high: float
    max_step: float
    is_measured: bool
    arc: tuple[float, float] | None = None

    @property
    def kind(self):
        return self.representation if self.representation in ("delta", "velocity") else "position"

    def sample_value(self, rng, is_valid):
        """Sample a value within the limits if `is_valid`, and otherwise possibly outside them."""
        if self.representation in ("rotvec", "quaternion"):
            direction = rng.normal(size=SIZES[self.representation])
            return (
                direction
                / np.linalg.norm(direction)
                * (rng.uniform(2.6, np.pi) if self.representation == "rotvec" else 1)
            )
        if self.arc and is_valid:
            return (rng.uniform(*self.arc, 1) - self.low) % PERIODS[self.representation] + self.low
        margin = 0 if is_valid else self.high - self.low
        return rng.uniform(self.low - margin, self.high + margin, 1)

    def compute_motion(self, previous_command, next_command):
        """Return the distance or angle that the robot moves between two commands."""
        if self.representation in PERIODS:
            period = PERIODS[self.representation]
            return abs((next_command[0] - previous_command[0] + period / 2) % period - period / 2)
        if self.representation in ("rotvec", "quaternion"):
            first, second = (convert_to_quaternion(values) for values in (previous_command, next_command))
            return 4 * np.arcsin(min(np.linalg.norm(first - second), np.linalg.norm(first + second)) / 2)
        return abs(next_command[0] - previous_command[0])

    def get_motion_limit(self, max_step):
        """Rotations are limited in each component, which bounds their angle."""
        rotation_limits = {"rotvec": np.sqrt(3) * max_step, "quaternion": 2 * np.arcsin(min(2 * max_step, 1))}
        return rotation_limits.get(self.representation, max_step)


def convert_to_quaternion(values):
    if len(values) == 4:
        return values / np.linalg.norm(values)
    angle = np.linalg.norm(values)
    return np.r_[values * np.sinc(angle / (2 * np.pi)) / 2, np.cos(angle / 2)]


def sample_group(rng):
    representation = str(rng.choice(list(SIZES)))
    is_measured = bool(rng.random() < 0.85)
    if representation in PERIODS:
        period = PERIODS[representation]
        low = rng.choice([0, -period / 2])
        arc = (low - period * rng.uniform(0.02, 0.4), low + period * rng.uniform(0.02, 0.4))
        return ActionGroup(
            representation,
            low,
            low + period,
            period * rng.uniform(0.002, 0.05),
            is_measured,
            [arc, None][rng.integers(2)],
        )
    if representation in ("rotvec", "quaternion"):
        bound = 2 * np.pi if representation == "rotvec" else 1
        return ActionGroup(representation, -bound, bound, rng.uniform(0.01, 0.2), is_measured)
    width = 10 ** rng.uniform(-1, 2.5)
    low = width * rng.uniform(-1.2, 0.2)
    fraction = rng.uniform(0.5, 1) if representation == "switch" else rng.uniform(0.01, 0.4)
    return ActionGroup(representation, low, low + width, fraction * width, is_measured and representation != "switch")


def build_erratic_policy(groups, rate, rng, failure_probability):
    """Build a policy that observes its own action as `state`, and outputs jumps, out-of-range values and NaN."""
    dim_groups = [group for group in groups for _ in range(SIZES[group.representation])]
    dims = np.split(np.arange(len(dim_groups)), np.cumsum([SIZES[group.representation] for group in groups])[:-1])
    low, high, max_step = (
        [float(getattr(group, field)) for group in dim_groups] for field in ("low", "high", "max_step")
    )
    statistics = DatasetStatistics(
        low,
        high,
        max_step,
        [value * rng.uniform(0.5, 4) for value in max_step],
        [("state", index) if group.is_measured else None for index, group in enumerate(dim_groups)],
        {"state": FeatureRange(low, high)},
        [
            (group.representation, indices.tolist())
            for group, indices in zip(groups, dims, strict=True)
            if group.representation in (*PERIODS, "rotvec", "quaternion")
        ],
        arcs=[(index, *map(float, group.arc)) for index, group in enumerate(dim_groups) if group.arc],
    )

    def engine(inputs):
        rows = [np.concatenate([group.sample_value(rng, False) for group in groups]) for _ in range(2)]
        chunk = np.repeat(rows, HORIZON // 2, 0)[None].astype(np.float32)
        return chunk * np.nan if engine.may_fail and rng.random() < failure_probability else chunk

    engine.may_fail = False
    actions = tuple(ActionDim(f"joint{index}", kind=group.kind) for index, group in enumerate(dim_groups))
    spec = PolicySpec({"state": (len(dim_groups),)}, actions, rate, 1, HORIZON, EXECUTED_COUNT)
    return Policy(spec, engine, dataset_statistics=lambda: statistics)


def execute_chunks(request_chunk):
    """Return a client that executes all of each reply. `request_chunk` takes the observation and the last command."""
    queue = []

    def step(observation, last_command):
        if not queue:
            queue.extend(request_chunk(observation, last_command))
        return queue.pop(0), False

    return step


def open_path(path, policy, limits, pose, delay, stack):
    """Return ``step(observation, last_command) -> (command, is_holding)``. An observation of None requests a hold."""
    if path in ("server", "client"):
        import deftly

        server = stack.enter_context(deftly.Server(policy, port=0, **limits))
    if path == "server":
        from websockets.sync.client import connect as connect_socket

        socket = stack.enter_context(connect_socket(server.address, proxy=None))
        socket.recv()

        def request_chunk(observation, last_command):
            socket.send(pack_message(observation | ({} if pose is None else {"previous_action": last_command})))
            if isinstance(reply := socket.recv(), str):
                raise InputError(reply)
            return unpack_message(reply)["actions"]

        return execute_chunks(request_chunk)
    if path == "predict":
        guarded = GuardedPolicy(policy, Guard(policy, **limits))
        return execute_chunks(
            lambda observation, last: guarded.predict(
                {"state": observation["state"][None, None], "previous_action": last[None]}
            )[0]
        )
    if path == "plugin":
        return open_plugin(policy, limits | {"pose": pose}, stack)
    if path in ("runtime", "load"):
        if path == "runtime":
            guarded = GuardedPolicy(policy, Guard(policy, **limits))
        else:
            guarded = guard_act(policy, True, limits, True)
        guarded.reset(pose=pose)
        return lambda observation, _: (guarded.act(observation), False) if observation else (guarded.hold(), True)
    if path == "client":
        policy = connect(server.address)
        limits = {}
        stack.callback(policy.engine.close)
    executor = None if path == "controller" else SimulatedLatencyExecutor(delay)
    controller = Controller(policy, blend=path in TRAINED_PATHS, executor=executor, **limits)
    controller.reset(seed=0, pose=pose)

    def step(observation, _):
        command = controller.step(observation)
        if executor:
            executor.tick()
        return command, controller.holding is not None

    return step


def open_plugin(policy, limits, stack):
    import torch

    from lerobot_policy_deftly import DeftlyConfig, modeling_deftly

    stack.enter_context(mock.patch.object(modeling_deftly, "load_unguarded_policy", lambda *_: policy))
    with redirect_stdout(StringIO()):
        plugin = modeling_deftly.DeftlyPolicy(DeftlyConfig(keys={"state": "observation.state"}, **limits))

    def step(observation, _):
        state = observation["state"] if observation else np.full(len(policy.spec.actions), np.nan)
        command = plugin.select_action({"observation.state": torch.tensor(state)[None]})[0].numpy()
        return command, plugin.controllers[0].holding is not None

    return step


def find_violations(groups, previous_command, command, is_holding, step_scale, speed_scale, rate_scale):
    """Yield the violations of one command that follows the command `previous_command`."""
    ends = np.cumsum([SIZES[group.representation] for group in groups])[:-1]
    for group, previous, current in zip(
        groups, np.split(previous_command, ends), np.split(command.astype(float), ends), strict=True
    ):
        tolerance = 1e-5 * (group.high - group.low)
        motion = group.compute_motion(previous, current)
        motion_limit = group.get_motion_limit(group.max_step * step_scale)
        if not np.isfinite(current).all():
            yield f"{group.representation} is not finite"
        elif is_holding:
            if motion > tolerance if group.kind == "position" else current[0] != 0:
                yield f"{group.representation} moves during a hold"
        elif motion > motion_limit + tolerance:
            yield f"{group.representation} steps by {motion:.4g}, against {motion_limit:.4g}"
        low = group.low
        high = group.high
        if group.kind != "position":
            scale = speed_scale * (rate_scale if group.kind == "delta" else 1)
            low = min(low, 0) * scale
            high = max(high, 0) * scale
        is_off_arc = (
            group.arc and (current[0] - group.arc[0] + tolerance) % (high - low) > np.ptp(group.arc) + 2 * tolerance
        )
        is_too_long = (
            np.linalg.norm(current) > {"rotvec": np.pi, "quaternion": 1}.get(group.representation, np.inf) + 1e-4
        )
        if is_off_arc or is_too_long or (current < low - tolerance).any() or (current > high + tolerance).any():
            yield f"{group.representation} is {current}, outside its range"


def run_case(seed, path, trained=None):
    """Return the outcome, `driven` or `refused`, and the violations. `trained` maps `TRAINED_PATHS` to policies."""
    rng = np.random.default_rng(seed)
    clock = SimulatedClock()
    has_controller = path in ("controller", "simulated_latency", "client", "plugin", *TRAINED_PATHS)
    if path in TRAINED_PATHS:
        policy = trained[path]
        statistics = policy.dataset_statistics()
        ranges = zip(statistics.low, statistics.high, statistics.max_step, strict=True)
        groups = [ActionGroup("linear", *values, True) for values in ranges]
        angle = rng.uniform(0, 2 * np.pi)
        command = 0.45 * np.array([np.cos(angle), np.sin(angle)])
        goal = -command + rng.normal(0, 0.1, 2)
    else:
        groups = [sample_group(rng) for _ in range(rng.integers(1, 5))]
        policy = build_erratic_policy(groups, float(rng.choice([10, 30, 50])), rng, 0.1 * has_controller)
        command = np.concatenate([group.sample_value(rng, True) * (group.kind == "position") for group in groups])
        goal = []
    loop_rate = policy.spec.rate * float(rng.choice([0.5, 1, 2, 3.3, 20]))
    limits = {"speed_scale": float(rng.choice([1, 1, 0.5, 0.1]))} | ({"rate": loop_rate} if rng.random() < 0.5 else {})
    rate = limits.get("rate", policy.spec.rate)
    rate_scale = min(policy.spec.rate / rate, 1)
    step_scale = rate_scale * limits["speed_scale"]
    is_unmeasured = any(
        group.kind == "position" and not group.is_measured and 2 * group.max_step * step_scale < group.high - group.low
        for group in groups
    )
    has_full_turn_step = any(
        abs(group.max_step / period - 1) <= 0.05 for group in groups for period in PERIODS.values()
    )
    pose = command if is_unmeasured and rng.random() < 0.7 else None
    delay = partial(rng.integers, 0, rng.choice([1, 3, 6, 12]))
    can_hold = path not in ("server", "predict")
    times = []
    violations = []
    with ExitStack() as stack:
        stack.enter_context(mock.patch("deftly_runtime.rate_limiter.time", clock))
        step = None
        for step_index in range(STEP_COUNT):
            clock.sleep(rng.uniform(0.8, 1.2) / loop_rate)
            is_lost = can_hold and step_index > 0 and rng.random() < 0.08
            try:
                step = step or open_path(path, policy, limits, pose, delay, stack)
                current, is_holding = step(None if is_lost else {"state": np.float32([*command, *goal])}, command)
            except InputError as error:
                is_expected = is_unmeasured and pose is None and "No observation measures" in str(error)
                is_expected |= has_full_turn_step and "jumps by a full turn" in str(error)
                return "refused", [] if step_index == 0 and is_expected else [f"step {step_index}: {error}"]
            messages = list(
                find_violations(groups, command, current, is_holding, step_scale, limits["speed_scale"], rate_scale)
            )
            if is_lost and not is_holding:
                messages.append("a lost observation does not cause a hold")
            if path == "constrained" and np.linalg.norm(current) < KEEP_OUT[2]:
                messages.append("the command is in the keep-out region")
            violations += [f"step {step_index}: {text}" for text in messages]
            command = current.astype(float)
            if path not in TRAINED_PATHS:  # a first chunk that fails is an error, and a later one a hold
                policy.engine.may_fail = True
            times += [clock.now] * (not is_holding)
    if path in ("controller", "runtime", "load", "plugin"):  # the others leave the clock to their caller
        lateness = np.array(times) * rate - np.arange(len(times))
        if (np.maximum.accumulate(lateness) - lateness).max() > 0.5 + 1e-6:
            violations.append(f"commands come faster than {rate:g} Hz")
    return "driven", violations


def load_trained_policies(run):
    """Wrap a run whose state is a position in the plane and its goal, and whose action is the next position."""
    import deftly

    return {
        "steered": deftly.steer(run, cost=lambda chunks: -30 * chunks.diff(dim=1).square().sum((1, 2))),
        "constrained": deftly.constrain(run, "state[0:2]", keep_out=[KEEP_OUT], data=create_reaching_episodes()),
    }


def create_reaching_episodes():
    starts, goals = np.random.default_rng(0).uniform(-1, 1, (2, 60, 1, 2))
    fractions = np.minimum(0.1 * np.arange(25)[:, None] / np.linalg.norm(goals - starts, axis=2, keepdims=True), 1)
    paths = np.float32(starts + fractions * (goals - starts))
    return [
        {"state": np.c_[path[:-1], goal.repeat(24, 0)], "action": path[1:]}
        for path, goal in zip(paths, goals, strict=True)
    ]


def train_reaching_run(output_directory):
    import deftly

    options = {"width": 64, "depth": 2, "batch_size": 128, "steps": 200, "horizon": HORIZON, "sampling_steps": 2}
    return deftly.train(create_reaching_episodes(), output_directory, **options, rate=20, action_kinds="position").run


def run_cases(paths, seeds, trained=None):
    """Return the counts by path and outcome, and every violation."""
    counts = Counter()
    violations = []
    for seed, path in zip(seeds, islice(cycle(paths), len(seeds)), strict=True):
        outcome, messages = run_case(seed, path, trained)
        counts[f"{path}: {outcome}"] += 1
        violations += [f"{path}, seed {seed}, {text}" for text in messages]
    return dict(sorted(counts.items())), violations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=9000)
    parser.add_argument("--first-seed", type=int, default=1_000_000, help="the tests use seeds below 1,000")
    parser.add_argument("--paths", nargs="+", default=[*SCRIPTED_PATHS, *TRAINED_PATHS])
    args = parser.parse_args()
    logging.getLogger("deftly").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as directory:
        needs_run = set(args.paths) & set(TRAINED_PATHS)
        trained = load_trained_policies(train_reaching_run(directory)) if needs_run else None
        counts, violations = run_cases(args.paths, range(args.first_seed, args.first_seed + args.cases), trained)
    print(json.dumps({"cases": counts, "violation_count": len(violations), "violations": violations[:20]}, indent=1))
    sys.exit(bool(violations))


if __name__ == "__main__":
    main()
