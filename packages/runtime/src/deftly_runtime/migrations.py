"""Converts stored JSON from format version 1 to version 2. Version 1 keys appear only in this module."""

from typing import Any

from deftly_runtime.kinds import discard_inferred_kinds
from deftly_runtime.specs import ActionDim

_STATISTICS_KEYS = {
    "step": "max_step",
    "lead": "max_tracking_error",
    "measured": "measured_by",
    "turns": "rotation_dims",
    "pictures": "thumbnails",
}
_RANGE_KEYS = {"least_norm": "min_norm"}
_METADATA_KEYS = {
    "noise_draws": "noise_sample_count",
    "noise_size": "noise_dim",
    "senses": "modalities",
    "past": "past_action_count",
    "experience": "dataset_statistics",
}
_MODALITY_KEYS = {"typical": "typical_magnitudes", "frames": "frame_count"}
_MODALITY_KINDS = {"picture": "image", "cloud": "point_cloud"}


def _rename_keys(record: dict[str, Any], new_keys: dict[str, str]) -> dict[str, Any]:
    """Other keys pass through, so that the decoder rejects unknown ones."""
    return {new_keys.get(key, key): value for key, value in record.items()}


def migrate_statistics_v1(record: dict[str, Any]) -> dict[str, Any]:
    """Convert dataset statistics. Version 1 has no `version` key, and release 0.1.0 wrote no `arcs`."""
    vectors = {key: _rename_keys(feature, _RANGE_KEYS) for key, feature in record["vectors"].items()}
    return {"arcs": []} | _rename_keys(record, _STATISTICS_KEYS) | {"version": 2, "vectors": vectors}


def migrate_metadata_v1(record: dict[str, Any]) -> dict[str, Any]:
    """Convert policy metadata.

    Version 2 holds only declared action kinds. Version 1 does so if `kinds_declared` is true; release 0.1.0 lacks
    that key, and inferred kinds from values, so those are discarded.
    """
    record = _rename_keys(record, _METADATA_KEYS) | {"version": 2}
    record["modalities"] = {
        key: _rename_keys(modality, _MODALITY_KEYS) | {"kind": _MODALITY_KINDS.get(modality["kind"], modality["kind"])}
        for key, modality in record["modalities"].items()
    }
    are_kinds_declared = record.pop("kinds_declared", False)
    if record["dataset_statistics"] is not None:
        record["dataset_statistics"] = migrate_statistics_v1(record["dataset_statistics"])
        if not are_kinds_declared:
            is_measured = [source is not None for source in record["dataset_statistics"]["measured_by"]]
            dims = [ActionDim(action["name"], kind=action["kind"]) for action in record["actions"]]
            pairs = zip(record["actions"], discard_inferred_kinds(dims, is_measured), strict=True)
            record["actions"] = [action | {"kind": dim.kind} for action, dim in pairs]
    return record
