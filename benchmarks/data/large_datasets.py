"""Time and peak memory of opening and inspecting large datasets, including start-up. Requires an idle machine."""

import os
import shutil
import sys

import numpy as np

import deftly
from benchmarks.common import DEFTLY_COMMAND, build_parser, run_timed, write_table

OPEN_PROGRAM = "import deftly, sys; deftly.open_dataset(sys.argv[1])[3]['action']"
args = build_parser(__doc__).parse_args()
os.environ["DEFTLY_CACHE"] = str(args.out / "cache")
rng = np.random.default_rng(0)


def write_dataset(path, episode_count, camera_count):
    """Write episodes of 360 steps and 26 joints. All episodes have copies of the same videos."""
    if path.exists():
        return path
    panorama = np.kron(rng.integers(0, 256, (30, 80, 3), np.uint8), np.ones((16, 16, 1), np.uint8))
    videos = {
        f"camera{index}": np.stack([panorama[:, step : step + 640] for step in range(360)])
        for index in range(camera_count)
    }
    with deftly.DatasetWriter(path, 30) as writer:
        for _ in range(episode_count):
            state = rng.normal(0, 0.01, (360, 26)).cumsum(0).astype("f4")
            action = state + rng.normal(0, 0.01, (360, 26)).astype("f4")
            placeholders = {key: np.zeros((360, 16, 16, 3), np.uint8) for key in videos}
            writer.add_episode({"state": state, "action": action} | placeholders)
    if camera_count:
        source = deftly.convert([{"action": state} | videos], path.with_name("one"), rate=30)
        for key in source.cameras:
            for video_path in path.glob(f"videos/{key}/*/*.mp4"):
                shutil.copy(source.feature(key).files(0)[0], video_path)
    return path


def measure_command(*command):
    _, seconds, memory = run_timed(command)
    return f"{seconds:.1f} s, {memory:.2f} GB"


rows = []
for label, path in {
    "100 episodes, 36,000 rows, two 640×480 cameras": write_dataset(args.out / "scale/cameras", 100, 2),
    "1,000 episodes, 360,000 rows, no camera": write_dataset(args.out / "scale/rows", 1000, 0),
}.items():
    open_usage = measure_command(sys.executable, "-c", OPEN_PROGRAM, path)
    rows.append((label, open_usage, measure_command(*DEFTLY_COMMAND, "inspect", path, "--no-video")))
write_table("large_datasets", ["Dataset", "Open", "`inspect --no-video`"], rows)
