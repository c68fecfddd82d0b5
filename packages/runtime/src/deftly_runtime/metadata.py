"""The policy metadata: JSON that an exported ONNX file stores and that a server sends to each new connection."""

from typing import Any, get_args

from deftly_runtime import schema
from deftly_runtime.dataset_statistics import DatasetStatistics
from deftly_runtime.migrations import migrate_metadata_v1
from deftly_runtime.schema import decode_choice, decode_float, decode_integer, decode_list, decode_string
from deftly_runtime.specs import ActionDim, ActionKind, Modality, ModalitySpec, PolicySpec

KEY = "deftly"
INSTRUCTIONS_KEY = "instructions"
"""An exported file adds this key, which maps each instruction to its embedding."""
_MODALITIES: tuple[Modality, ...] = ("image", "depth", "point_cloud", "text")
"""By stored name."""


def encode_metadata(spec: PolicySpec, dataset_statistics: DatasetStatistics | None) -> dict[str, Any]:
    """Return JSON in format version 2. `spec` must hold only declared action kinds, never inferred ones."""
    return {
        "version": schema.VERSION,
        "observations": {key: list(shape) for key, shape in spec.observations.items()},
        "actions": [_encode_action(dim) for dim in spec.actions],
        "rate": spec.rate,
        "n_obs": spec.n_obs,
        "horizon": spec.horizon,
        "n_executed": spec.n_executed,
        "noise_sample_count": spec.noise_draws,
        "noise_dim": spec.noise_size,
        "modalities": {key: _encode_modality(modality) for key, modality in spec.modalities.items()},
        "past_action_count": spec.past_action_count,
        "dataset_statistics": dataset_statistics and dataset_statistics.to_dict(),
    }


def decode_metadata(record: Any) -> tuple[PolicySpec, DatasetStatistics | None]:
    """Decode JSON in format version 1 or 2.

    Raises:
        InputError: `record` is malformed, has an unknown key, or has a later version.
    """
    with schema.report_format_errors("policy metadata"):
        schema.require_version("policy metadata", record["version"])
        if record["version"] == 1:
            record = migrate_metadata_v1(record)
        spec = PolicySpec(
            observations={
                key: tuple(decode_list(shape, decode_integer)) for key, shape in record["observations"].items()
            },
            actions=tuple(decode_list(record["actions"], _decode_action)),
            rate=None if record["rate"] is None else decode_float(record["rate"]),
            n_obs=decode_integer(record["n_obs"], 1),
            horizon=decode_integer(record["horizon"], 1),
            n_executed=decode_integer(record["n_executed"], 1),
            noise_draws=_decode_optional_count(record["noise_sample_count"]),
            noise_size=_decode_optional_count(record["noise_dim"]),
            modalities={key: _decode_modality(modality) for key, modality in record["modalities"].items()},
            past_action_count=decode_integer(record["past_action_count"]),
        )
        schema.reject_unknown_keys(record, [*encode_metadata(spec, None), INSTRUCTIONS_KEY])
        statistics = record["dataset_statistics"]
        return spec, None if statistics is None else DatasetStatistics.from_dict(statistics)


def _decode_optional_count(value: Any) -> int | None:
    return None if value is None else decode_integer(value)


def _encode_action(dim: ActionDim) -> dict[str, Any]:
    return {"name": dim.name, "unit": dim.unit, "kind": dim.kind}


def _decode_action(record: Any) -> ActionDim:
    dim = ActionDim(
        name=decode_string(record["name"]),
        unit=decode_string(record["unit"]),
        kind=decode_choice(record["kind"], get_args(ActionKind)),
    )
    schema.reject_unknown_keys(record, _encode_action(dim))
    return dim


def _encode_modality(modality: ModalitySpec) -> dict[str, Any]:
    return {
        "kind": modality.kind,
        "typical_magnitudes": list(modality.typical),
        "frame_count": modality.frames,
    }


def _decode_modality(record: Any) -> ModalitySpec:
    modality = ModalitySpec(
        kind=decode_choice(record["kind"], _MODALITIES),
        typical=tuple(decode_list(record["typical_magnitudes"], decode_float)),
        frames=_decode_optional_count(record["frame_count"]),
    )
    schema.reject_unknown_keys(record, _encode_modality(modality))
    return modality
