"""The arguments of every command, for a small input or for one of ten times the typical size."""

import subprocess
import sys

REACH_ENV = "metaworld/reach-v3"
INPUT_SIZES = {
    "rows": ("10 episodes of 360 steps and 14 joints", "1,000 episodes"),
    "videos": ("10 videos of 250 frames at 64×64", "1,000 videos"),
    "episodes": ("10 Meta-World episodes", "1,000 episodes"),
    "network": ("the default network", "ten times its weights"),
    "cloud": ("3,000 points", "3 million points"),
    "scene": ("3 obstacles or objects", "200 obstacles, or 60 objects"),
}


def prepare_inputs(directory, large):
    """Write the inputs in a subprocess, because a command's peak memory includes what its parent process holds."""
    if not (directory / "done").exists():
        size = "large" if large else "small"
        subprocess.run([sys.executable, "-m", "benchmarks.cli.synthetic_inputs", directory, size], check=True)


def build_workloads(input_directory, output_directory, large, step_count=200):
    """Map each workload's name to its key in `INPUT_SIZES`, or "" if its size is fixed, and its command's arguments."""
    rows = input_directory / "rows"
    cloud = input_directory / "cloud.npy"
    arm_run = input_directory / "arm"
    reach_run = input_directory / "reach"
    count = 1000 if large else 10
    out = ["--out", output_directory / "result"]
    env = ["--env", REACH_ENV]
    steps = ["--steps", step_count]
    robot = ["--robot", input_directory / "panda.urdf"]
    problem = ["--scene", input_directory / "scene.yaml", "--request", input_directory / "request.yaml"]
    one_round = ["--rounds", 1, "--episodes", count // 2, "--check-episodes", count // 5 + 2]
    return {
        "collect": ("episodes", ["collect", REACH_ENV, "--episodes", count, *out]),
        "inspect": ("rows", ["inspect", rows, "--out", output_directory / "result.html"]),
        "convert": ("rows", ["convert", rows, *out]),
        "augment": ("rows", ["augment", rows, "--recipe", "hindsight", "--copies", 1, *out]),
        "cache": ("videos", ["cache", input_directory / "videos"]),
        "train": ("rows", ["train", rows, *steps, *out]),
        "eval --data": ("rows", ["eval", arm_run, "--data", rows]),
        "eval --env": ("episodes", ["eval", reach_run, *env, "--episodes", count]),
        "compare": ("episodes", ["compare", reach_run, *env, "--episodes", count // 2, "--samplers", "euler"]),
        "suite": ("episodes", ["suite", REACH_ENV, "--demonstrations", count // 2, "--episodes", 10, *steps, *out]),
        "distill": ("rows", ["distill", arm_run, *steps, *out]),
        "finetune --data": ("rows", ["finetune", arm_run, "--data", rows, *steps, *out]),
        "finetune --env": ("episodes", ["finetune", reach_run, *env, *one_round, *out]),
        "compose": ("network", ["compose", reach_run, reach_run, *out]),
        "configure": ("network", ["configure", reach_run, "--sampling-steps", 2]),
        "export": ("network", ["export", reach_run, "--out", output_directory / "result.onnx"]),
        "dry-run": ("network", ["dry-run", reach_run, "--data", input_directory / "demos"]),
        "trials": ("", ["trials", input_directory / "trials.jsonl"]),
        "grasp": ("cloud", ["grasp", cloud, *out]),
        "reconstruct": ("cloud", ["reconstruct", cloud, "--out", output_directory / "result.npz"]),
        "arrange": ("scene", ["arrange", input_directory / "table.json", "--prompt", "put the cups in a row", *out]),
        "plan": ("scene", ["plan", *robot, *problem, *out]),
        "train-grasper": ("", ["train-grasper", "--objects", 8, "--steps", step_count // 20, *out]),
        "train-planner": ("", ["train-planner", *robot, "--paths", 40, *steps, *out]),
    }
