"""The stored format of policy metadata and dataset statistics, and its migration from version 1."""

import json
from copy import deepcopy
from dataclasses import replace

import pytest

from deftly_runtime import InputError
from deftly_runtime.dataset_statistics import DatasetStatistics, FeatureRange
from deftly_runtime.metadata import decode_metadata, encode_metadata
from deftly_runtime.protocol import pack_message, unpack_message
from deftly_runtime.specs import ActionDim, ModalitySpec, PolicySpec

THUMBNAIL = [7.0] * 192
SPEC = PolicySpec(
    {"state": (1,), "top": (8, 8, 3), "points": (16, 3)},
    (ActionDim("yaw", "rad", "position"),),
    rate=20,
    n_obs=2,
    horizon=8,
    n_executed=4,
    noise_draws=5,
    noise_size=3,
    modalities={"top": ModalitySpec("image", frames=1), "points": ModalitySpec("point_cloud", (0.5,))},
    past_action_count=1,
)
STATISTICS = DatasetStatistics(
    low=[-3],
    high=[3],
    max_step=[0.1],
    max_tracking_error=[0.2],
    measured_by=[("state", 0)],
    vectors={"state": FeatureRange([-2], [2], 0.5, ["yaw"], [-1], [1])},
    rotation_dims=[("radians", [0])],
    thumbnails={"top": [THUMBNAIL]},
    instructions=["turn"],
    arcs=[(0, 2.5, 3.5)],
)
COMMON_KEYS = {
    "observations": {"state": [1], "top": [8, 8, 3], "points": [16, 3]},
    "actions": [{"name": "yaw", "unit": "rad", "kind": "position"}],
    "rate": 20,
    "n_obs": 2,
    "horizon": 8,
    "n_executed": 4,
}
COMMON_RANGE_KEYS = {"low": [-2], "high": [2], "names": ["yaw"], "start_low": [-1], "start_high": [1]}
METADATA_V1 = COMMON_KEYS | {
    "version": 1,
    "noise_draws": 5,
    "noise_size": 3,
    "senses": {
        "top": {"kind": "picture", "typical": [], "frames": 1},
        "points": {"kind": "cloud", "typical": [0.5], "frames": None},
    },
    "past": 1,
    "experience": {
        "low": [-3],
        "high": [3],
        "step": [0.1],
        "lead": [0.2],
        "measured": [["state", 0]],
        "vectors": {"state": COMMON_RANGE_KEYS | {"least_norm": 0.5}},
        "turns": [["radians", [0]]],
        "pictures": {"top": [THUMBNAIL]},
        "instructions": ["turn"],
    },
}
STATISTICS_V2 = {
    "version": 2,
    "low": [-3],
    "high": [3],
    "max_step": [0.1],
    "max_tracking_error": [0.2],
    "measured_by": [["state", 0]],
    "vectors": {"state": COMMON_RANGE_KEYS | {"min_norm": 0.5}},
    "rotation_dims": [["radians", [0]]],
    "thumbnails": {"top": [THUMBNAIL]},
    "instructions": ["turn"],
    "arcs": [[0, 2.5, 3.5]],
}
METADATA_V2 = COMMON_KEYS | {
    "version": 2,
    "noise_sample_count": 5,
    "noise_dim": 3,
    "modalities": {
        "top": {"kind": "image", "typical_magnitudes": [], "frame_count": 1},
        "points": {"kind": "point_cloud", "typical_magnitudes": [0.5], "frame_count": None},
    },
    "past_action_count": 1,
    "dataset_statistics": STATISTICS_V2,
}


def iterate_containers(node):
    if isinstance(node, dict | list) and node != THUMBNAIL:
        yield node
        for child in node.values() if isinstance(node, dict) else node:
            yield from iterate_containers(child)


def test_version_2_round_trips_through_json_and_msgpack():
    record = encode_metadata(SPEC, STATISTICS)
    assert record == METADATA_V2
    for stored in (record, json.loads(json.dumps(record)), unpack_message(pack_message(record))):
        assert decode_metadata(stored) == (SPEC, STATISTICS)
    assert decode_metadata(encode_metadata(SPEC, None)) == (SPEC, None)


def test_version_1_migrates_and_discards_inferred_kinds():
    record = deepcopy(METADATA_V1)
    expected = replace(STATISTICS, arcs=[])
    assert decode_metadata(record) == (replace(SPEC, actions=(ActionDim("yaw", "rad"),)), expected)
    assert DatasetStatistics.from_dict(record["experience"]) == expected
    assert record == METADATA_V1


def test_version_1_keeps_declared_kinds_and_arcs():
    statistics = METADATA_V1["experience"] | {"arcs": [[0, 2.5, 3.5]]}
    assert decode_metadata(METADATA_V1 | {"kinds_declared": True, "experience": statistics}) == (SPEC, STATISTICS)


def test_later_version_is_rejected():
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        decode_metadata(METADATA_V2 | {"version": 3})
    with pytest.raises(InputError, match=r"format version 3.*Upgrade"):
        DatasetStatistics.from_dict(STATISTICS_V2 | {"version": 3})


@pytest.mark.parametrize("original", [METADATA_V1, METADATA_V2], ids=["v1", "v2"])
def test_unknown_key_is_rejected_in_every_record(original):
    record = deepcopy(original)
    for node in list(iterate_containers(record)):
        if isinstance(node, dict) and not {"state", "top"} & node.keys():
            node["max_torque"] = 1
            with pytest.raises(InputError, match="unknown key 'max_torque'"):
                decode_metadata(record)
            del node["max_torque"]


@pytest.mark.parametrize(
    "change",
    [
        {"max_step": []},
        {"high": ["3"]},
        {"measured_by": [["state", 1]]},
        {"measured_by": [["state", -1]]},
        {"rotation_dims": [["quaternion", [0]]]},
        {"rotation_dims": [["gradians", [0]]]},
        {"arcs": [[1, 0, 1]]},
        {"thumbnails": {"top": [[0]]}},
    ],
)
def test_inconsistent_statistics_are_rejected(change):
    with pytest.raises(InputError, match="Invalid dataset statistics"):
        DatasetStatistics.from_dict(STATISTICS_V2 | change)


@pytest.mark.parametrize("original", [METADATA_V1, METADATA_V2], ids=["v1", "v2"])
def test_corrupt_values_raise_only_input_error(original):
    wrapper = [deepcopy(original)]
    error_count = 0
    for node in list(iterate_containers(wrapper)):
        for key, value in list(node.items() if isinstance(node, dict) else enumerate(node)):
            for replacement in (None, True, -1, 10**400, "x", [], [[]], {}, {"x": 1}):
                node[key] = replacement
                try:
                    decode_metadata(wrapper[0])
                except InputError:
                    error_count += 1
            node[key] = value
    assert error_count > 500
