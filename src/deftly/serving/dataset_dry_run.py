"""The dry run, on a recording in place of a live robot."""

from dataclasses import replace
from typing import Any

from deftly.data.formats import DataSource, open_dataset
from deftly.errors import require
from deftly.files import StrPath
from deftly.inference.loading import load
from deftly.specs import describe_shapes, is_same_rate
from deftly_runtime.dry_run_check import DryRun, dry_run


def dry_run_on_dataset(run: StrPath, data: DataSource, **limits: Any) -> DryRun:
    """Run `dry_run` on the first frame of the last episode of `data`, and also compare rates, kinds and units."""
    policy = load(run)
    spec = policy.spec
    dataset = open_dataset(data)
    episode_index = len(dataset) - 1
    episode = dataset[episode_index]
    frame: dict[str, Any] = {key: episode.task for key, modality in spec.modalities.items() if modality.kind == "text"}
    keys = [key for key in spec.observations if key not in frame]
    missing = [key for key in keys if key not in episode]
    require(not missing, f"The recording lacks {', '.join(missing)}. It has {describe_shapes(dataset.shapes)}.")
    frame |= {key: next(iter(dataset.stream(key, episode_index))) for key in keys}
    names = {key: labels for key in (*keys, "action") if key in episode and (labels := dataset.feature(key).names)}
    result = dry_run(policy, lambda: frame, frames=1, names=names, **limits)
    problems = []
    if not is_same_rate(rate := limits.get("rate", spec.rate), dataset.rate):
        problems.append(f"The recording's rate is {dataset.rate:g} Hz, but the policy's is {rate:g} Hz.")
    recorded_dims = {dim.name: dim for dim in dataset.action_dims()} if "action" in episode else {}
    for dim in result.limits:
        for field in ("kind", "unit") if dim.name in recorded_dims else ():
            expected = getattr(dim, field)
            actual = getattr(recorded_dims[dim.name], field)
            if expected != actual and "unknown" not in (expected, actual):
                problems.append(
                    f"The {field} of {dim.name} is {actual} in the recording, but {expected} for the policy."
                )
    return replace(result, problems=(*result.problems, *problems))
