"""Classifies features by their conventional keys."""

import re

from deftly.data.dataset import ACTION, Dataset

SOURCE_EPISODE_KEY = "source_episode_index"
"""In an augmented dataset, the index of the source episode."""
COPY_INDEX_KEY = "copy_index"
"""In an augmented dataset, the index of the copy, or 0 for the original."""
INTERVENTION_KEY = "intervention"
"""In a recording of a policy, true for the frames in which a person had taken over."""
TIME_NAME = (
    r"(?:(?:sim|wall|elapsed|unix|ros|system|epoch|relative)[._ ])?time|elapsed|(?:.*[._/ ])?(?:time[_ ]?)?stamps?"
)
"""A pattern for the names of timestamps, without their unit."""
SECONDS_PER_UNIT = (
    dict.fromkeys(("s", "sec", "secs", "seconds"), 1.0)
    | dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3)
    | dict.fromkeys(("us", "µs", "μs", "usec", "micros", "microseconds"), 1e-6)
    | dict.fromkeys(("ns", "nsec", "nanos", "nanoseconds"), 1e-9)
    | dict.fromkeys(("min", "minutes"), 60.0)
)
EPISODE_NAME = (
    r"(?:episode|ep|demo|demonstration|traj|trajectory|trial|rollout)(?:[._ ]?(?:index|idx|ids?|number|num|no|name))?"
)
STEP_NAME = r"(?:frame|step|time[_ ]?step|tick|sample)(?:[._ ]?(?:index|idx|id|number|num|no))?"
_AUXILIARY_KEY = re.compile(
    r"next[._/].*|infos?/.*|rewards?|success|dones?|termina(ls?|ted|tions)|truncat(ed|ions)|timeouts|discount"
    rf"|{INTERVENTION_KEY}"
    r"|robot\d+_demo_(start|end)_pose|language_embedding"
    r"|is_(success|first|last|terminal)|(.*_)?index|idx|id|row|(.*[._/])?seq"
    rf"|(obs[./])?({TIME_NAME})([_ ]({'|'.join(SECONDS_PER_UNIT)}))?|{EPISODE_NAME}|{STEP_NAME}"
    # Isaac Lab: copies of the action, and annotations that only its data generator has.
    r"|processed_actions|obs[./](actions|last_action|(datagen_info|subtask_terms?(_signals)?)([./].*)?)"
)
_OBJECT_POSE_KEY = re.compile(r"environment_state|^obs/object")
_PUSHT_SHAPES = {"state": (5,), "keypoint": (9, 2)}
"""Identify Diffusion Policy's Push-T dataset, whose `state` contains the block's pose."""
_OBSERVATION_PATTERNS = (
    r"state|environment_state|goal",
    r"observation\.(environment_)?state",
    r"observations/qpos",
    r"obs(ervations?)?([./].*)?",
    r"states",
    r"(.*\.)?joint_states?",
    r"(?!action).*",
)


def is_auxiliary_key(key: str) -> bool:
    """Return whether `key` is a reward, flag, index or timestamp, which a robot does not observe."""
    return _AUXILIARY_KEY.fullmatch(key) is not None


def is_vector(data: Dataset, key: str) -> bool:
    feature = data.feature(key)
    return len(feature.shape) <= 1 and feature.dtype.kind in "fiub"


def _find_omission_reason(data: Dataset, key: str) -> str | None:
    """Return why the sensor `key` is not observed by default, or None if it is."""
    pose_keys = [
        name for name in list_default_observations(data) if _OBJECT_POSE_KEY.search(data.aliases.get(name, name))
    ]
    if _PUSHT_SHAPES.items() <= data.shapes.items():
        pose_keys.append("state")
    if pose_keys:
        return f"objects' poses are recorded in {pose_keys[0]!r}"
    # A few missing videos indicate damage, and raise when read. A majority indicates a download without videos.
    missing_count = data.count_missing_videos(key)
    if 2 * missing_count > len(data):
        return f"its videos are missing for {missing_count} of {len(data)} episodes"
    return None


def _list_sensors(data: Dataset) -> list[str]:
    alias_by_key = data.alias_by_key
    return [
        alias_by_key.get(key, key)
        for key, feature in sorted(data.features.items())
        if feature.modality == "image" or (feature.modality == "point_cloud" and re.search("point|cloud", key))
        if not is_auxiliary_key(key) and not is_auxiliary_key(alias_by_key.get(key, key))
    ]


def list_default_sensors(data: Dataset) -> list[str]:
    """List the cameras and point clouds to observe by default: none if objects' poses are recorded."""
    return [key for key in _list_sensors(data) if _find_omission_reason(data, key) is None]


def describe_omitted_features(data: Dataset) -> list[str]:
    """Return a sentence for each sensor that is not observed by default, and each feature that was excluded."""
    reasons = {key: _find_omission_reason(data, key) for key in _list_sensors(data)}
    notes = [f"{key!r} is not observed, as {reason}." for key, reason in reasons.items() if reason]
    for problem in data.problems:
        if problem.key and problem.key not in data[0] and problem.kind != "task_change":
            notes.append(str(problem))
    return notes


def list_default_observations(data: Dataset) -> list[str]:
    """List the vector keys that the dataset's format uses as the observation, or otherwise all vector keys."""
    alias_by_key = data.alias_by_key
    names = [alias_by_key.get(key, key) for key in data.shapes if key != ACTION and is_vector(data, key)]
    for pattern in _OBSERVATION_PATTERNS:
        keys = [name for name in names if re.fullmatch(pattern, name) and not is_auxiliary_key(name)]
        if keys and ("state" in keys or pattern != _OBSERVATION_PATTERNS[0]):
            return sorted(keys, key=lambda key: not key.endswith(("state", "qpos")) or "environment" in key)
    return []
