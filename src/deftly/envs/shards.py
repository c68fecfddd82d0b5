"""Generates training data on all cores, in shards that are kept across interruptions."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.numpy

from deftly.console import track_progress
from deftly.devices import get_usable_core_count
from deftly.envs.workers import map_in_order, open_worker_pool
from deftly.files import write_bytes
from deftly.specs import Array


def generate_shards(
    generate_shard: Callable[[range], dict[str, Array]], count: int, shard_size: int, directory: Path, label: str
) -> dict[str, Array]:
    """Call `generate_shard` on ``range(count)`` in slices of `shard_size`, and concatenate the results by key.

    Each shard is written to `directory`, and existing shards are reused. `label` names the progress bar.
    """
    shard_ranges = {
        directory / f"{start}.safetensors": range(start, min(start + shard_size, count))
        for start in range(0, count, shard_size)
    }
    if missing_paths := [path for path in shard_ranges if not path.exists()]:
        worker_count = min(get_usable_core_count(), len(missing_paths))
        completed = len(shard_ranges) - len(missing_paths)
        with (
            open_worker_pool(worker_count) as pool,
            track_progress(label, len(shard_ranges), completed) as update_progress,
        ):
            results = map_in_order(pool, generate_shard, map(shard_ranges.get, missing_paths), 2 * worker_count)
            for path, shard in zip(missing_paths, results, strict=True):
                arrays = {key: np.ascontiguousarray(array) for key, array in shard.items()}
                write_bytes(path, safetensors.numpy.save(arrays))
                update_progress(completed := completed + 1)
    shards = list(map(safetensors.numpy.load_file, shard_ranges))
    return {key: np.concatenate([shard.pop(key) for shard in shards]) for key in list(shards[0])}
