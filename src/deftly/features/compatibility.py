"""Checks that a policy is compatible with a dataset, or with another policy. Needs no torch."""

from collections.abc import Sequence

from deftly.data.dataset import Dataset
from deftly.errors import require
from deftly.specs import ActionDim, describe_shapes, is_same_rate
from deftly.transforms.feature_spec import FeatureSpec


def _format_dims(dims: Sequence[ActionDim]) -> str:
    return ", ".join(f"{dim.name} ({dim.kind}, {dim.unit})" for dim in dims)


def validate_same_actions(
    features: FeatureSpec, dims: Sequence[ActionDim], rate: float | None, labels: Sequence[object]
) -> None:
    """Raise `InputError` unless the actions and the rate of `features` match `dims` and `rate`, in Hz.

    An unknown kind, unit or rate matches any. Names conflict only if they are a permutation of each other.
    `labels` name the two sides in the message.
    """
    expected_names = [dim.name for dim in features.actions]
    names = [dim.name for dim in dims]
    is_permuted = set(names) == set(expected_names) and names != expected_names
    is_match = len(names) == len(expected_names) and not is_permuted
    for pair in zip(features.actions, dims, strict=False):
        is_match &= all(len({getattr(dim, field) for dim in pair} - {"unknown"}) < 2 for field in ("kind", "unit"))
    require(
        is_match,
        f"The actions differ{' in their order' * is_permuted}.\n"
        f"  {labels[0]}: {_format_dims(features.actions)}\n  {labels[1]}: {_format_dims(dims)}",
    )
    require(
        is_same_rate(features.rate, rate),
        f"The control rates differ: {labels[0]} has {features.rate or 0:g} Hz, and {labels[1]} has {rate or 0:g} Hz.",
    )


def validate_dataset_schema(features: FeatureSpec, data: Dataset, *, same_declarations: bool = False) -> None:
    """Raise `InputError` unless `data` has every feature of `features`, with the same shape and rate.

    `same_declarations` also compares the actions' kinds and units, which training options may have overridden.
    """
    shapes = {selector.key: selector.source_shape for selector in (*features.observations, features.action)}
    shapes |= {sensor.key: sensor.shape for sensor in features.sensors if sensor.modality.kind != "text"}
    has_text = any(sensor.modality.kind == "text" for sensor in features.sensors)
    require(
        not has_text or (data.tasks and all(data.list_tasks())),
        f"The policy takes an instruction, which {data.source} lacks.",
    )
    require(
        all(key in data[0] and data.feature(key).frame_shape == shape for key, shape in shapes.items()),
        f"The policy and {data.source} do not fit.\n"
        f"  policy: {describe_shapes(shapes)}\n  data:   {describe_shapes(data.shapes)}",
    )
    dims = [dim if same_declarations else ActionDim(dim.name) for dim in data.action_dims(features.action.key)]
    selected_dims = [dims[index] for index in features.action.indices]
    validate_same_actions(features, selected_dims, data.rate, ("the policy", data.source))
