"""Writes `0.1.0.tar.xz`: one tiny artifact of every stored kind, with its actions for fixed inputs and noise.

Run it from an empty directory, in an installation of commit 45072e0, with
that commit's `tests` and `examples` on PYTHONPATH.
"""

import json
import shutil
import tarfile
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import load_file, save_file
from test_hierarchy import flips, gliding

import deftly
import scenes
from deftly.arranging.training import train_arranger
from deftly.grasping.completer_training import train_completer
from deftly.grasping.training import train_grasper
from deftly.planning import load_robot, train_planner
from deftly.training import trainer
from panda import write_urdf
from stand_ins import arm
from toys import BANDIT, bandit, reaching

SMALL = {"width": 8, "depth": 1, "batch_size": 16, "steps": 12, "horizon": 4, "n_executed": 2, "holdout": 0}
SMALL |= {"sampling_steps": 2, "rate": 20}
ONE_STEP = SMALL | {"horizon": 1, "n_executed": 1, "n_obs": 1}
POSES = {"obs": ["state"], "poses": ["state[0:7]:xyzw", "action[0:7]:xyzw"]}
SKILLS = {"propose": "skills", "obs": ["state", "goal=state"], "subgoal": ["state[2:5]"]}
KEYPOSES = {"propose": "keyposes", "obs": ["state", "goal"], "subgoal": ["state[0]"], "keyposes": ["action[1]"]}
SENSORS = {"eye": scenes.picture, "depth": scenes.depth, "points": scenes.cloud}
REACHING = {
    "guessed-kinds": {},
    "declared-kinds": {"action_kinds": "position", "action_units": "m"},
    "ddpm": {"process": "ddpm", "sampler": "ddpm"},
    "edm-guidance": {"process": "edm", "condition_dropout": 0.1, "guidance": 1.5},
    "bridge": {"process": "bridge"},
    "shortcut": {"process": "shortcut"},
    "regression": {"process": "regression", "sampling_steps": 1},
    "unet": {"backbone": "unet"},
    "transformer": {"backbone": "transformer", "width": 32},
    "dit": {"backbone": "dit", "width": 32},
    "splines": {"primitives": 4, "horizon": 8},
    "waypoints": {"waypoints": 0.1, "action_kinds": "position"},
    "warm-start": {"warm_start": 0.5},
    "replan": {"replan": 0.5},
    "optimised-grid": {"grid": "optimised"},
    "adaptive": {"sampler": "adaptive"},
}


def create_wrapping_episodes():
    angles = [(350 + 20 * np.sin(np.arange(41) / 9 + phase))[:, None].astype("f4") % 360 for phase in range(6)]
    return [{"state": angle[:-1], "action": angle[1:]} for angle in angles]


def write_policies():
    for name, options in REACHING.items():
        deftly.train(reaching(12), f"runs/{name}", **SMALL | options)
    deftly.train(create_wrapping_episodes(), "runs/wrapping", **SMALL, action_kinds="position")
    deftly.train(arm(count=6), "runs/poses-6d", **SMALL | POSES)
    deftly.train(arm(count=6), "runs/poses-so3", **SMALL | POSES, rotations="so3")
    deftly.train(scenes.episodes(SENSORS, 12), "runs/sensors", **SMALL, obs=list(SENSORS))
    deftly.train("dataset", "runs/camera", **SMALL)
    spoken = [episode | {"task": ("go left", "go right")[index % 2]} for index, episode in enumerate(reaching(12))]
    deftly.train(spoken, "runs/language", **SMALL, obs=["state", "task"])
    for name in ("diffuser", "adapt-diffuser", "decision-diffuser", "dql", "idql", "fql"):
        sampling = {"sampling_steps": 1 if name == "fql" else 2}
        deftly.train(bandit(40), f"runs/{name}", recipe=name, relative="none", **ONE_STEP | sampling)
    deftly.train(flips(60), "runs/skills", **SMALL | SKILLS)
    deftly.train(flips(60), "runs/keyposes", **SMALL | KEYPOSES)
    videos = [gliding(seed, 2 * (seed % 2)) for seed in range(4)]
    deftly.train(videos, "runs/tracks", recipe="video-plans", obs="camera", **SMALL)
    brief = {"steps": 8, "batch_size": 16}
    for name in ("guessed-kinds", "declared-kinds"):
        deftly.distill(f"runs/{name}", f"runs/distilled-{name}", data=reaching(12), **brief)
    deftly.compose(["runs/guessed-kinds", "runs/unet"], "runs/composed")
    deftly.teach("runs/guessed-kinds", reaching(6, seed=1), "runs/taught", **brief)
    lesson = {"instruction": "run away", "known": "go to it", "rank": 2}
    deftly.teach("runs/guessed-kinds", reaching(6, seed=1), "runs/adapter", **lesson, **brief)
    deftly.train(bandit(40), "runs/bandit", relative="none", **ONE_STEP)
    for name in ("dsrl", "rwr", "dppo"):
        options = {"method": name, "rounds": 2, "episodes": 8, "check_episodes": 8, "workers": 1, "batch_size": 16}
        deftly.finetune("runs/bandit", BANDIT, f"runs/{name}", **options)


def write_unfinished_run():
    save_checkpoint = trainer.save_checkpoint

    def interrupt(path, model, average, optimisers, progress):
        save_checkpoint(path, model, average, optimisers, progress)
        if progress["step"] == 6:
            raise KeyboardInterrupt

    with mock.patch.object(trainer, "save_checkpoint", interrupt):
        try:
            deftly.train(reaching(12), "unfinished", **SMALL, checkpoint_seconds=0)
        except KeyboardInterrupt:
            return


def write_dataset():
    actions = [deftly.ActionDim(name, "m", "position") for name in "xy"]
    with deftly.DatasetWriter("dataset", rate=20, task="go to it", actions=actions) as writer:
        for episode in reaching(3):
            for state, action in zip(episode["state"], episode["action"], strict=True):
                writer.add_frame({"state": state, "top": scenes.picture(state[:2]), "action": action})
            writer.end_episode()


def write_other_models():
    for method in ("flow", "energy", "latent"):
        train_grasper(f"models/grasper-{method}", method=method, objects=8, steps=2)
    train_completer("models/completer", objects=4, steps=2)
    train_arranger("models/arranger", examples=4, steps=2)
    train_planner(load_robot(write_urdf(Path("models"))), "models/planner", paths=8, steps=2)


def make_compressible(path, least_size):
    """Repeat the first values of each large weight matrix. Their sizes are fixed, and would take megabytes."""
    tensors = load_file(path)
    for name, tensor in tensors.items():
        if tensor.size > least_size and tensor.ndim > 1:
            tensors[name] = np.resize(tensor.ravel()[:61], tensor.shape)
    save_file(tensors, path)


def write_expected_actions(source, name):
    policy, rng, history = deftly.load(source), np.random.default_rng(0), {}
    spec = policy.spec
    for key, shape in spec.observations.items():
        if key in spec.senses:
            frames = [spec.senses[key].example(shape, rng) for _ in range(2 * spec.n_obs)]
        else:
            span = policy.experience().vectors[key]
            frames = rng.uniform(span.low, span.high, (2 * spec.n_obs, len(span.low))).astype("f4")
        history[key] = np.reshape(frames, (2, spec.n_obs, *shape))
    noise = rng.standard_normal(spec.noise_shape(2), "f4")
    np.savez(f"expected/{name}.npz", **history, noise=noise, actions=policy.predict_horizon(history, noise))


def main():
    archive = Path(__file__).resolve().with_name("0.1.0.tar.xz")
    Path("expected").mkdir(exist_ok=True)
    if not Path("dataset").exists():
        write_dataset()
    write_policies()
    write_unfinished_run()
    write_other_models()
    for weights in Path().glob("*/*/weights.safetensors"):
        make_compressible(weights, 1024)
    for run in Path("runs").iterdir():
        write_expected_actions(run, run.name)
    exports = {
        "plain": "declared-kinds",
        "prefix": "declared-kinds",
        "guessed": "guessed-kinds",
        "wrapping": "wrapping",
    }
    for name, run in exports.items():
        path = deftly.export(f"runs/{run}", f"exports/{name}.onnx", prefix=name == "prefix").path
        write_expected_actions(path, f"{name}.onnx")
    manifest = json.loads(Path("runs/camera/run.json").read_text())
    manifest["model"]["data"] = ["../../dataset"]  # in place of this machine's absolute path
    Path("runs/camera/run.json").write_text(json.dumps(manifest, indent=1))
    for success in (True, False, True):
        deftly.Trials("trials.jsonl").add(success, policy="arm")
    for path in (*Path().glob("*/*/*"), *Path().glob("unfinished/*")):
        is_derived = path.name in ("report.html", "tensorboard", "inputs.png", "plans.png", ".lock", "practice")
        if is_derived or (path.name == "compiled" and not path.parent.name.endswith("-kinds")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    with tarfile.open(archive, "w:xz") as file:
        for path in sorted(Path().iterdir()):
            file.add(path)


if __name__ == "__main__":
    main()
