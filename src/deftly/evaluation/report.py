"""A run's HTML report, built from the files in its directory."""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

import msgspec

from deftly.console import log_message
from deftly.envs.rendering import NoRendererError
from deftly.envs.replay import render_videos
from deftly.envs.rollout import Rollout
from deftly.envs.task import Task
from deftly.evaluation.results import Comparison, DataEvaluation, Evaluation
from deftly.features.demonstrations import concatenate_features
from deftly.files import read_json, write_bytes
from deftly.inference.source import read_policy_config
from deftly.options import convert_value
from deftly.reports import plots
from deftly.reports.page import Media, Section, write_page
from deftly.runs.directory import RunDirectory
from deftly.specs import ActionDim, Array, describe_shapes


def _store_record(run: RunDirectory, path: Path, record: object) -> str | None:
    """Write `record` to `path` and rebuild the report. Return the report's path, or None if writing failed."""
    try:
        write_bytes(path, msgspec.json.encode(record))
        write_report(run)
    except OSError as error:  # the caller still returns its result if the disk is read-only or full
        log_message(f"The report was not updated: {error}")
        return None
    return str(run.report)


def add_comparison(run: RunDirectory, comparison: Comparison) -> str | None:
    """Replace the report's sampler comparison. Return the report's path, or None if writing failed."""
    return _store_record(run, run.comparison, comparison)


def add_evaluation(run: RunDirectory, result: Evaluation, task: Task, examples: Sequence[Rollout]) -> str | None:
    """Add `result` with videos of `examples`, replacing one with equal arguments. Return the report's path."""
    try:
        contents = render_videos(task, examples)
    except NoRendererError as error:
        log_message(f"The simulator cannot render ({error}), so the report plots trajectories instead of videos.")
        contents = [
            plots.plot_trajectory(concatenate_features(rollout.observations.values()), task.trajectory_dims)
            for rollout in examples
        ]
    labels = {True: "Success", False: "Failure", None: "Episode"}
    captions = [
        f"{labels[rollout.success]}: {len(rollout.actions)} steps, score {rollout.score:.3f}" for rollout in examples
    ]
    section = Section(
        f"Results on {result.env} (seed {result.seed})",
        table=result.format_rows(),
        media=list(map(Media, contents, captions)),
    )
    return _store_evaluation(
        run,
        [result.env, result.episodes, result.seed, result.options, *filter(None, [result.instruction, result.shifts])],
        result,
        [section],
    )


def add_data_evaluation(
    run: RunDirectory,
    result: DataEvaluation,
    recorded: Array,
    start_steps: Array,
    chunks: Array,
    saliency: Mapping[str, Sequence[Array]],
) -> str | None:
    """Add `result` to the report, and return the report's path.

    `recorded` ``(T, A)`` is one episode's actions. `chunks` ``(N, H, A)`` were sampled at its `start_steps` ``(N,)``.
    `saliency` has a few images for each camera.
    """
    names = [joint.name for joint in result.joints]
    errors = {
        "policy": [joint.error for joint in result.joints],
        "holding still": [joint.hold_still_error for joint in result.joints],
    }
    reliance = dict(sorted(result.reliance.items(), key=lambda item: -item[1])[:20])
    media = [
        Media(plots.plot_bars(names, errors, "mean absolute error"), "Each joint, in its own unit."),
        Media(
            plots.plot_bars(list(reliance), {"": list(reliance.values())}, "change in action (standard deviations)"),
            "Reliance on each input.",
        ),
        Media(
            plots.plot_predictions(recorded, start_steps, chunks, names),
            f"Episode {result.episode_indices[0]}. Blue: sampled. Orange: recorded.",
        ),
    ]
    assessment = result.assessment
    saliency_caption = "The same episode over time. Bright: covering this region changes the actions most."
    sections = [
        Section(f"Verdict on {Path(result.data).name}", table=assessment.format_rows()),
        Section("Error beside baselines", ["With 95% intervals over episodes."], assessment.format_error_table()),
        *(
            [
                Section(
                    "Cameras",
                    (),
                    assessment.format_camera_table(),
                    [Media(plots.plot_inputs(saliency), saliency_caption)],
                )
            ]
            if saliency
            else []
        ),
        Section(f"Results on {Path(result.data).name}", table=result.format_rows(), media=media),
        Section("Error per joint", table=result.format_joint_table()),
    ]
    return _store_evaluation(run, [result.data, result.episode_indices, result.ticks, result.options], result, sections)


def _store_evaluation(
    run: RunDirectory, arguments: list[object], result: object, sections: list[Section]
) -> str | None:
    """Store `result` for programs and `sections` for the report, in a file named by the hash of `arguments`."""
    name = hashlib.sha256(msgspec.json.encode(arguments, order="sorted")).hexdigest()[:12]
    return _store_record(run, run.evaluations / f"{name}.json", {"result": result, "sections": sections})


def write_report(run: RunDirectory) -> None:
    """Write the report of a finished run, from its manifest, metrics and stored evaluations."""
    config = read_policy_config(run)
    metrics = read_json(run.metrics)
    spec = config.policy.get_spec()
    manifest_config = run.read_manifest()["config"]
    history = metrics["history"]
    sections = [
        *_read_evaluation_sections(run),
        *_build_comparison_sections(run),
        Section(
            "Policy",
            config.notes,
            [
                ("Observations", f"{describe_shapes(spec.observations)}, over {spec.n_obs} steps"),
                ("Actions", ", ".join(f"{dim.name} ({dim.kind}; unit {dim.unit})" for dim in spec.actions)),
                ("Chunks", f"{spec.horizon} actions predicted, {spec.n_executed} executed"),
                ("Control rate", f"{spec.rate:g} Hz" if spec.rate else "unknown"),
                ("Parameters", f"{metrics['parameters']:,}"),
            ],
        ),
        *_build_image_sections(run),
        *([_build_finetuning_section(run)] if run.tuning.exists() else []),
        *([_build_samples_section(run, spec.actions)] if run.samples.exists() and not run.tuning.exists() else []),
        *([_build_training_section(history, metrics["seconds"])] if history else []),
        Section(
            "Settings",
            table=_format_settings(
                {name: group for name, group in manifest_config.items() if isinstance(group, dict)}
                | {"inference": config.policy.get_options()}
            ),
        ),
    ]
    write_page(run.report, f"deftly run {run.path.resolve().name}", sections)


def _read_evaluation_sections(run: RunDirectory) -> list[Section]:
    sections = []
    for path in sorted(run.evaluations.glob("*.json"), key=lambda path: -path.stat().st_mtime):
        sections += convert_value(read_json(path)["sections"], list[Section], str(path))
    return sections or [Section("Results", ["Not evaluated yet. Run: deftly eval RUN --env ENV, or --data DATA"])]


def _build_samples_section(run: RunDirectory, actions: Sequence[ActionDim]) -> Section:
    return Section(
        "Sampled action chunks",
        ["The steps, in a sample of the training data, at which the policy's samples are most clearly multimodal."],
        media=[Media(plots.plot_chunks(read_json(run.samples), actions), "Blue: sampled. Orange: demonstrated.")],
    )


def _build_training_section(history: list[dict], seconds: float) -> Section:
    curves = Media(plots.plot_curves(history), "The loss is on training batches.")
    return Section("Training", [f"{history[-1]['step']:,} steps in {seconds:.0f} s."], media=[curves])


def _build_finetuning_section(run: RunDirectory) -> Section:
    rounds = read_json(run.tuning)["practice"]
    columns = zip(accumulate(rounds["ticks"]), rounds["successes"], rounds["scores"], strict=True)
    history = [{"step": step, "successes": successes, "score": score} for step, successes, score in columns]
    caption = "Each round's episodes, with exploration noise, against the cumulative environment steps."
    return Section("Fine-tuning", media=[Media(plots.plot_curves(history), caption)])


def _build_image_sections(run: RunDirectory) -> list[Section]:
    plan_caption = "The data's last episode. Above: a sampled plan. Below: a chunk later, with the measured tracks."
    preview_caption = "Left: at inference. Right: with augmentation. A frozen model's tokens are shown as colors."
    images = {"Plans": (run.plans, plan_caption), "What the network sees": (run.preview, preview_caption)}
    return [
        Section(title, media=[Media(path.read_bytes(), caption)])
        for title, (path, caption) in images.items()
        if path.exists()
    ]


def _build_comparison_sections(run: RunDirectory) -> list[Section]:
    if not run.comparison.exists():
        return []
    comparison = convert_value(read_json(run.comparison), Comparison, str(run.comparison))
    first = comparison.results[0]
    points = [
        plots.TradeOffPoint(
            result.options["sampler"]
            + ("" if result.options["grid"] == first.options["grid"] else f", {result.options['grid']}"),
            result.options["sampling_steps"],
            result.latency_ms["p50"],
            *result.primary_metric,
        )
        for result in comparison.results
    ]
    plot = plots.plot_trade_off(points, comparison.recommended, "score" if first.success_rate is None else "success")
    caption = "Numbers are steps, bars are 95% intervals, and the ring marks the recommendation."
    return [
        Section(
            f"Samplers on {first.env}",
            [comparison.format_recommendation()],
            comparison.format_table(),
            [Media(plot, caption)],
        )
    ]


def _format_settings(groups: dict) -> list[tuple[str, str]]:
    return [
        (group, ", ".join(f"{name} = {value}" for name, value in values.items() if value not in (None, [])))
        for group, values in groups.items()
        if any(value not in (None, []) for value in values.values())
    ]
