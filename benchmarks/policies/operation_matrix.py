"""Every operation on every kind of policy, with tiny models. Each result is checked, and each refusal is recorded."""

import tempfile
import threading
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np

import deftly
from benchmarks.common import build_parser, write_table
from benchmarks.policies.point_task import STATE, build_task, record_episodes
from benchmarks.policies.random_checkpoint import write_checkpoint
from deftly.policies.config import DiffusionPolicyConfig
from deftly.policies.external_configs import LeRobotPolicyConfig

HORIZON = 4
BRIEF = {"steps": 4, "batch_size": 16}
OPTIONS = BRIEF | {"width": 8, "depth": 1, "horizon": HORIZON, "n_executed": 2, "sampling_steps": 2, "holdout": 0}
OPTIONS |= {"obs": [STATE, "goal"], "rate": 10, "action_kinds": "position"}
ONLINE = {"rounds": 1, "episodes": 2, "check_episodes": 2, "batch_size": 8, "workers": 1}
TRAINED_KINDS = {
    "Behavior cloning": {},
    "Camera, transformer": {"obs": [STATE, "camera", "task"], "base_action": "goal", "backbone": "transformer"},
    "SO(3) actions": {"poses": ["action[0:7]:xyzw"], "rotations": "so3"},
    "`dql`": {"recipe": "dql"},
    "`fql`": {"recipe": "fql", "sampling_steps": 1},
    "`idql`": {"recipe": "idql", "candidates": 4},
    "`diffuser`": {"recipe": "diffuser", "candidates": 4},
    "`decision-diffuser`": {"recipe": "decision-diffuser"},
    "Keyposes": {"hierarchy": "keyposes"},
    "Skills": {"hierarchy": "skills", "subgoal": [STATE], "skill_horizon": 1},
    "Point tracks": {"hierarchy": "tracks", "obs": [STATE, "camera"]},
}
KINDS = (*TRAINED_KINDS, "Distilled", "Composed", "With adapters", "Noise steering", "Exported file", "LeRobot")


@cache
def create_policy(kind, directory):
    """Return the path of a policy of `kind`, which is created under `directory` once."""
    path = directory / f"policy-{KINDS.index(kind)}"
    if kind in TRAINED_KINDS:
        deftly.train(get_episodes(kind), path, **OPTIONS | TRAINED_KINDS[kind])
        return path
    if kind == "LeRobot":
        return write_checkpoint(path, HORIZON)
    base = create_policy(KINDS[0], directory)
    if kind == "Distilled":
        deftly.distill(base, path, data=get_episodes(kind), **BRIEF)
    elif kind == "Composed":
        deftly.compose([base, create_policy("`dql`", directory)], path)
    elif kind == "With adapters":
        deftly.finetune(base, data=record_episodes(4, 1, instruction="go there"), out=path, **BRIEF)
    elif kind == "Noise steering":  # so brief a training is never significantly better, and would be discarded
        with mock.patch(
            "deftly.algorithms.online_rl.finetune.EvaluationResult.is_significantly_better", lambda *_: True
        ):
            deftly.finetune(base, build_task(), path, method="dsrl", **ONLINE)
    else:
        return Path(deftly.export(base, path.with_suffix(".onnx")).path)
    return path


@cache
def get_episodes(kind):
    return record_episodes(12, has_pose=kind == "SO(3) actions")


class Case:
    """One kind of policy, and the operations on it. Each raises `InputError` if it is refused."""

    def __init__(self, kind, directory):
        self.kind = kind
        self.path = create_policy(kind, directory)
        self.episodes = get_episodes(kind)
        self.task = build_task(has_pose=kind == "SO(3) actions")
        self.out = Path(tempfile.mkdtemp(dir=directory)) / "out"
        self.policy = deftly.load(self.path, seed=0)
        self.history = {
            key: np.stack([episode[key][[2] * self.policy.spec.n_obs] for episode in self.episodes])
            for key in self.policy.spec.observations
            if key != "task"
        } | {"task": "go there" if kind == "With adapters" else "reach the goal"}

    def predict(self, policy, seed=0):
        spec = policy.spec
        history = {
            key: frames if key == "task" else frames[:, [-1] * spec.n_obs] for key, frames in self.history.items()
        }
        history = {"goal": np.zeros((len(self.episodes), spec.n_obs, 3))} | history
        noise = np.random.default_rng(seed).standard_normal(spec.noise_shape(len(self.episodes)))
        actions = policy.predict_horizon(history, noise)
        assert actions.shape == (len(self.episodes), HORIZON, len(self.policy.spec.actions))
        return actions

    def check_load(self):
        self.predict(self.policy)

    def check_eval_env(self):
        result = deftly.evaluate(self.path, self.task, episodes=2, workers=1, report=False)
        assert result.mean_length > 0

    def check_eval_data(self):
        assert 0 < deftly.evaluate_on_data(self.path, self.episodes, ticks=2, report=False).error < 2

    def check_export(self):
        path = deftly.export(self.path, self.out.with_suffix(".onnx"), prefix=True).path
        np.testing.assert_allclose(self.predict(deftly.load(path)), self.predict(self.policy), atol=1e-4)

    def check_serve(self):
        server = deftly.Server(self.policy, port=0, guard=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            remote = deftly.connect(f"127.0.0.1:{server.port}", guard=False)
            np.testing.assert_allclose(self.predict(remote), self.predict(self.policy), atol=1e-4)
        finally:
            server.close()

    def check_distill(self):
        deftly.distill(self.path, self.out, data=self.episodes, **BRIEF)
        assert deftly.configure(self.out)["sampling_steps"] == 1
        self.predict(deftly.load(self.out))

    def check_finetune_env(self):
        assert deftly.finetune(self.path, self.task, self.out, method="dsrl", **ONLINE).ticks > 0
        self.predict(deftly.load(self.out))

    def check_finetune_data(self):
        has_adapters = self.kind == "With adapters"  # which take only new tasks
        options = {"instruction": "stay"} if has_adapters else {"method": "full"}
        deftly.finetune(self.path, data=self.episodes, out=self.out, **BRIEF, **options)
        before = self.predict(self.policy)
        self.history["task"] = options.get("instruction", self.history["task"])
        assert np.abs(self.predict(deftly.load(self.out)) - before).max() > 1e-6

    def check_compose(self):
        other = self.path if self.kind == "SO(3) actions" else create_policy(KINDS[0], self.path.parent)
        deftly.compose([self.path, other], self.out)
        self.predict(deftly.load(self.out))

    def check_steer_cost(self):
        is_multistep = self.kind not in ("`fql`", "Distilled", "Exported file")
        options = {"sampling_steps": 8} if is_multistep else {}

        def compute_mean(weight):
            policy = deftly.steer(self.path, cost=lambda chunks: weight * chunks[..., 0].mean(1), **options)
            return self.predict(policy)[..., 0].mean()

        assert compute_mean(10) < compute_mean(-10)

    def check_fixed_actions(self):
        action = self.episodes[0]["action"][8]
        actions = self.predict(deftly.steer(self.path, fixed_actions={1: action}))
        np.testing.assert_allclose(actions[:, 1], np.tile(action, (len(actions), 1)), atol=1e-4)

    def check_constrain(self):
        actions = self.predict(deftly.constrain(self.path, STATE, max_step=0.02, data=self.episodes))
        assert np.abs(actions[:, 0] - self.history[STATE][:, -1]).max() <= 0.02

    def check_log_likelihood(self):
        assert np.isfinite(deftly.log_likelihood(self.path, self.history, self.predict(self.policy), steps=2)).all()


OPERATIONS = [name for name in vars(Case) if name.startswith("check_")]


def run_operation(kind, operation, directory):
    """Return None if `operation` works on a policy of `kind`, or else the message of its refusal."""
    case = Case(kind, directory)
    try:
        getattr(case, operation)()
    except deftly.InputError as error:
        return str(error)
    return None


if __name__ == "__main__":
    build_parser(__doc__).parse_args()
    # Only the export column traces a graph. Compiling every intermediate run would take ten times as long.
    DiffusionPolicyConfig.is_compilable = LeRobotPolicyConfig.is_compilable = False
    reasons = {}
    rows = []
    with tempfile.TemporaryDirectory() as root:
        for kind in KINDS:
            refusals = [run_operation(kind, operation, Path(root)) for operation in OPERATIONS]
            rows.append(
                [kind, *(f"no ({reasons.setdefault(text, len(reasons) + 1)})" if text else "yes" for text in refusals)]
            )
    write_table(
        "operation_matrix",
        [
            "Policy",
            "`load`",
            "`eval --env`",
            "`eval --data`",
            "`export`",
            "`serve`",
            "`distill`",
            "`finetune --env`",
            "`finetune --data`",
            "`compose`",
            "`steer` by cost",
            "`fixed_actions`",
            "`constrain`",
            "`log_likelihood`",
        ],
        rows,
    )
    write_table("operation_refusals", ["Note", "Reason"], [(number, text) for text, number in reasons.items()])
