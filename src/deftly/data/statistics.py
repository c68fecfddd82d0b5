"""The per-feature statistics that LeRobot uses for normalization."""

from collections.abc import Sequence

import numpy as np

from deftly.specs import Array

QUANTILES = {"q01": 0.01, "q10": 0.1, "q50": 0.5, "q90": 0.9, "q99": 0.99}
Statistics = dict[str, Array]


def compute_statistics(values: Array, count: int) -> Statistics:
    """Compute statistics over the first axis. Non-finite values count as zero, since JSON cannot represent them."""
    values = np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)
    values = values[:, None] if values.ndim == 1 else values
    statistics = {"min": values.min(0), "max": values.max(0), "mean": values.mean(0), "std": values.std(0)}
    quantiles = np.quantile(values, list(QUANTILES.values()), axis=0)
    return statistics | {"count": np.array([count])} | dict(zip(QUANTILES, quantiles, strict=True))


def merge_statistics(parts: Sequence[Statistics]) -> Statistics:
    """Merge the statistics of disjoint `parts`, exactly except for quantiles, which are averaged as in LeRobot."""
    counts = [int(part["count"][0]) for part in parts]
    stacks = {name: np.stack([part[name] for part in parts]) for name in parts[0]}
    result = {name: np.average(stack, 0, counts) for name, stack in stacks.items()}
    variance = np.average(stacks["std"] ** 2 + (stacks["mean"] - result["mean"]) ** 2, 0, counts)
    return result | {
        "min": stacks["min"].min(0),
        "max": stacks["max"].max(0),
        "std": np.sqrt(variance),
        "count": np.array([sum(counts)]),
    }
