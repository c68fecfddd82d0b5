"""Time to the first training step, and peak memory, on large synthetic LeRobot datasets. Needs 25 GB of disk."""

import json
import os
import shutil
import sys

import numpy as np

import deftly
from benchmarks.common import build_parser, run_timed, write_table
from deftly.data.lerobot_layout import write_rows

STEP_COUNT = 20
PROGRAM = f"""
import os, sys, time
start_time = time.monotonic()
import deftly

class Timer(deftly.Callback):
    def on_step_end(self, trainer, loss):
        if trainer.step in (1, {STEP_COUNT + 1}):
            print(time.monotonic() - start_time, flush=True)
        if trainer.step > {STEP_COUNT}:
            os._exit(0)

deftly.train(sys.argv[1], sys.argv[2], callbacks=[Timer()])
"""
rng = np.random.default_rng(0)


def write_dataset(path, episode_count, length, dim, video=None):
    """Write random walks in files of 1,000 episodes. Each episode of both cameras links to the file `video`."""
    if (path / "meta/info.json").exists():
        return path
    for first_episode in range(0, episode_count, 1000):
        states = rng.standard_normal((1000, length, dim), np.float32).cumsum(1).reshape(-1, dim)
        episodes, steps = np.divmod(np.arange(len(states)), length)
        columns = {"observation.state": states, "action": states + rng.standard_normal(states.shape, np.float32)}
        columns |= {"episode_index": first_episode + episodes, "frame_index": steps, "timestamp": steps / 30}
        write_rows(path / f"data/chunk-000/file-{first_episode // 1000:03d}.parquet", columns)
    cameras = ["observation.images.front", "observation.images.wrist"] if video else []
    for key in cameras:
        (path / "videos" / key).mkdir(parents=True, exist_ok=True)
        for episode in range(episode_count):
            os.link(video, path / "videos" / key / f"{episode}.mp4")
    features = {key: {"dtype": "video", "shape": [480, 640, 3]} for key in cameras}
    info = {"codebase_version": "v2.1", "fps": 30, "video_path": "videos/{video_key}/{episode_index}.mp4"}
    (path / "meta").mkdir()
    (path / "meta/info.json").write_text(json.dumps(info | {"features": features}))
    return path


def write_cameras(path):
    panorama = np.kron(rng.integers(0, 256, (30, 80, 3), np.uint8), np.ones((16, 16, 1), np.uint8))
    images = np.lib.stride_tricks.sliding_window_view(panorama, 640, 1)[:, :600].transpose(1, 0, 3, 2)
    source_path = path.with_name("video")
    if not source_path.exists():
        with deftly.DatasetWriter(source_path, 30) as writer:
            writer.add_episode({"camera": images})
    return write_dataset(path, 1000, 600, 6, next(source_path.rglob("*.mp4")))


DATASETS = {
    "vectors": ("5 million frames of 28 values", lambda path: write_dataset(path, 10_000, 500, 14)),
    "vectors-tenfold": ("50 million frames of 28 values", lambda path: write_dataset(path, 100_000, 500, 14)),
    "cameras": ("1,000 episodes of 600 frames, two 640×480 cameras", write_cameras),
}

parser = build_parser(__doc__)
parser.add_argument("--datasets", nargs="+", default=list(DATASETS))
args = parser.parse_args()
directory = args.out / "training-scale"
os.environ |= {"DEFTLY_CACHE": str(directory / "cache"), "DEFTLY_CACHE_GB": "10"}
rows = []
for name in args.datasets:
    label, write_data = DATASETS[name]
    data = write_data(directory / name)
    for subdirectory in ("run", "cache"):
        shutil.rmtree(directory / subdirectory, ignore_errors=True)
    output, _, memory = run_timed([sys.executable, "-c", PROGRAM, data, directory / "run"])
    first, last = map(float, output.split())
    rows.append((label, f"{first:.0f} s", f"{memory:.2f} GB", f"{1000 * (last - first) / STEP_COUNT:.0f} ms"))
write_table(
    "training_scale",
    ["Dataset", "To the first step", "Peak memory", "Each of the next steps"],
    rows,
    save=len(rows) == len(DATASETS),
)
