"""Throughput of random training windows from video, against LeRobot's loader. Requires an idle machine.

A window is 2 steps of one camera and of the state, and 16 actions. Both loaders read the same files. The large
dataset's frames are real recordings, re-encoded with LeRobot's default encoder settings.
"""

import os
import shutil
import tempfile
import time

import av
import numpy as np

import deftly
from benchmarks.common import build_parser, run_lerobot_script, write_table

args = build_parser(__doc__, "small", "large", lerobot=True).parse_args()


def reencode_dataset(source, output_directory):
    """Write the episodes that have video as v3.0, the only version that LeRobot opens, in AV1 with a GOP size of 2."""
    dataset = deftly.open_dataset(source)
    (camera,) = dataset.cameras
    indices = [index for index in range(len(dataset)) if dataset.feature(camera).files(index)[0].exists()]
    dataset = dataset.select(indices * 2)
    if not output_directory.exists():
        converted = deftly.convert(dataset, output_directory)
        for index in range(len(dataset)):
            with av.open(str(converted.feature(camera).files(index)[0]), "w") as container:
                stream = container.add_stream("libsvtav1", round(dataset.rate), {"g": "2", "crf": "30", "preset": "12"})
                stream.height, stream.width = dataset.shapes[camera][:2]
                for image in dataset.iterate_images(camera, index):
                    container.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
                container.mux(stream.encode())
    return output_directory


def measure_throughput(path, image_size):
    """Return windows per second in the first epoch, which includes opening the dataset, and with a full cache."""
    rng = np.random.default_rng(0)
    start_time = time.perf_counter()
    dataset = deftly.open_dataset(path)
    loader = deftly.WindowLoader(dataset, [*dataset.cameras, "observation.state"], size=image_size)
    for indices in np.array_split(rng.permutation(len(loader)), len(loader) // 16):
        loader.take(indices)
    first_epoch_rate = len(loader) / (time.perf_counter() - start_time)
    window_count = 0
    start_time = time.perf_counter()
    while time.perf_counter() - start_time < 2:
        window_count += len(loader.sample(16, rng)["action"])
    return first_epoch_rate, window_count / (time.perf_counter() - start_time)


os.environ["DEFTLY_CACHE"] = tempfile.mkdtemp()
large_path = reencode_dataset(args.large, args.out / "large")
rows = []
for path, image_sizes in ((args.small, [None]), (large_path, [None, (120, 160)])):
    dataset = deftly.open_dataset(path)
    camera = dataset.cameras[0]
    lerobot_rate = run_lerobot_script(args.lerobot, "loader_timer.py", path, camera, dataset.rate, 8)["rate"]
    for size in image_sizes:
        label = "{1}×{0}".format(*dataset.shapes[camera]) + (", cached at {1}×{0}".format(*size) if size else "")
        cells = [f"{rate:,.0f} ({rate / lerobot_rate:,.1f}×)" for rate in measure_throughput(path, size)]
        rows.append((label, f"{lerobot_rate:,.0f}", *cells))
shutil.rmtree(os.environ["DEFTLY_CACHE"])
write_table(
    "loader_throughput", ["Video", "LeRobot", "deftly, first epoch", "deftly, cached"], rows, lerobot=args.lerobot
)
