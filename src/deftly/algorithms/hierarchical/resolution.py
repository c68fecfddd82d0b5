"""Resolves the options of a hierarchy against the demonstrations. Mistakes are reported before torch is imported."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from deftly.algorithms.config import PAUSES
from deftly.algorithms.hierarchical.segmentation import find_pauses, find_skills
from deftly.algorithms.training_plan import TrainingPlan
from deftly.data.events import find_crossings
from deftly.data.formats import open_dataset
from deftly.errors import require
from deftly.features.declarations import ColumnIndex
from deftly.features.sensors import GOAL
from deftly.files import require_outside
from deftly.policies.wrapper_configs import HighLevelSpec
from deftly.runs.directory import RunDirectory
from deftly.specs import describe_shapes, is_same_rate
from deftly.transforms.discrete import is_discrete

DEFAULT_SKILL_HORIZON = 3


class Subgoals(NamedTuple):
    spec: HighLevelSpec
    labels: Any
    """What the dataset of this kind of high level is built with."""
    note: str
    video_fingerprints: tuple[str, ...] = ()


def resolve_high_level(plan: TrainingPlan, run: RunDirectory | None) -> Subgoals:
    kind = plan.config.high_level.hierarchy
    if kind == "tracks":
        return _resolve_tracks(plan, run)
    return _resolve_skills(plan) if kind == "skills" else _resolve_keyposes(plan)


def _resolve_columns(plan: TrainingPlan, columns: ColumnIndex) -> HighLevelSpec:
    config = plan.config.high_level
    vectors = {
        selector.name: columns.resolve_state_columns([selector.name], "obs") for selector in plan.demos.observations
    }
    goal = vectors.pop(GOAL, ())
    ignored = plan.policy.features.ignored or ()
    require(vectors, f"--hierarchy {config.hierarchy} needs an observed vector, such as the hand's position.")
    source = next((vector for vector in vectors.values() if len(vector) == len(goal)), ())
    visible = (column for vector in vectors.values() for column in vector if column not in ignored)
    subgoal = columns.resolve_state_columns(config.subgoal, "subgoal") or tuple(visible)
    require(subgoal and not set(subgoal) & set(goal), f"--subgoal takes parts of the present state, not of {GOAL}.")
    return HighLevelSpec(config.hierarchy or "keyposes", len(subgoal), subgoal, goal, source)


def _resolve_keyposes(plan: TrainingPlan) -> Subgoals:
    config = plan.config.high_level
    demos = plan.demos
    columns = ColumnIndex(demos)
    spec = _resolve_columns(plan, columns)
    signals = [values[:, None] for values in demos.actions.T if is_discrete(values) and not config.keyposes]
    for is_action, indices in (columns.resolve_selector(text) for text in config.keyposes if text != PAUSES):
        signals.append((demos.actions if is_action else demos.states)[:, indices])
    is_keypose = find_crossings(np.hstack(signals), demos.ends) if signals else np.zeros(len(demos.actions), bool)
    if PAUSES in config.keyposes or not config.keyposes:
        is_keypose |= find_pauses(demos.states[:, spec.subgoal], demos.ends)
    points = tuple(columns.resolve_state_columns([text], "offsets") for text in plan.config.features.offsets)
    if points and set(points[0]) <= set(spec.subgoal):
        spec = replace(spec, landmarks=points, size=spec.size + len(points) + len(points[0]))
    return Subgoals(
        spec, is_keypose, f"An episode has {is_keypose.sum() / len(demos.ends):.1f} keyposes besides its end."
    )


def _resolve_skills(plan: TrainingPlan) -> Subgoals:
    config = plan.config.high_level
    demos = plan.demos
    columns = ColumnIndex(demos)
    spec = _resolve_columns(plan, columns)
    require(
        config.subgoal, "--hierarchy skills needs --subgoal: the observed parts that skills change, such as objects."
    )
    require(
        set(spec.subgoal) <= set(spec.source),
        f"Skills lead to an observation {GOAL}, shaped like the one that --subgoal is part of. "
        f"If the data has none, add {GOAL}=KEY to --obs.",
    )
    skills = find_skills(demos.states[:, spec.subgoal], demos.ends, config.skills)
    counts = np.bincount(skills.labels[skills.start_frames], minlength=skills.skill_count)
    effects = [
        ", ".join(columns.labels[column] for column in np.array(spec.subgoal)[mask]) for mask in skills.effect_mask
    ]
    summary = "; ".join(f"{effect} ({count} times)" for effect, count in zip(effects, counts, strict=True))
    spec = replace(spec, skill_count=skills.skill_count, skill_horizon=config.skill_horizon or DEFAULT_SKILL_HORIZON)
    return Subgoals(spec, skills, f"Found {skills.skill_count} skills, which change: {summary}.")


def _resolve_tracks(plan: TrainingPlan, run: RunDirectory | None) -> Subgoals:
    features = plan.policy.features
    cameras = [sensor for sensor in features.sensors if not sensor.is_instruction]
    require(
        cameras and all(sensor.input_kind == "image" and sensor.frames == 1 for sensor in cameras),
        "--hierarchy tracks needs cameras in --obs, one frame of each, and no depth, cloud or frozen encoder.",
    )
    require(len(plan.demos.ends) == len(plan.selected.ends), "--hierarchy tracks takes no --symmetries.")
    videos = []
    for data in map(open_dataset, plan.config.high_level.videos):
        if run is not None:
            require_outside(run.path, data.paths, "the videos")
        require(
            is_same_rate(features.rate, data.rate),
            f"{data.source} is at {data.rate} Hz, but the actions at {features.rate}.",
        )
        only_camera = data.cameras[0] if len(data.cameras) == len(cameras) == 1 else ""
        shapes = data.shapes_with_aliases
        keys = [
            sensor.key if sensor.key in shapes or sensor.input_kind == "text" else only_camera
            for sensor in features.sensors
        ]
        for sensor, key in zip(features.sensors, keys, strict=True):
            is_present = all(data.tasks or [""]) if sensor.input_kind == "text" else shapes.get(key) == sensor.shape
            require(
                is_present, f"{data.source} lacks {sensor.key} {sensor.shape}. It has: {describe_shapes(data.shapes)}."
            )
        videos.append((data, keys))
    from deftly.policies.high_level.tracks import CODE_DIM

    note = f"Plans are learned from those episodes, and from {sum(len(data) for data, _ in videos)} videos."
    fingerprints = tuple(
        data.compute_fingerprint([key for key in keys if key in data.shapes_with_aliases]) for data, keys in videos
    )
    return Subgoals(HighLevelSpec("tracks", CODE_DIM * len(cameras)), videos, note, fingerprints)
