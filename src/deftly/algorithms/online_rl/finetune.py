"""Fine-tunes any policy in a simulator, and keeps the result only if it is better."""

import shutil
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from deftly.algorithms.online_rl.config import ROUND_LOG_NAME, OnlineConfig
from deftly.algorithms.run_writer import RunWriter
from deftly.console import log_message
from deftly.devices import get_world_size
from deftly.envs.rollout import SimulatorPool, get_episode_seeds
from deftly.envs.task import Task
from deftly.errors import require
from deftly.evaluation.actor import PolicyActor, build_actor
from deftly.files import read_json, require_outside, write_bytes, write_json
from deftly.inference.loading import load_unguarded
from deftly.inference.provenance import describe_source, get_data_entries
from deftly.inference.source import PolicySource, name_external_sources
from deftly.policies.config import POLICY_KIND, DiffusionPolicyConfig, PolicyConfig, ResolvedPolicyConfig
from deftly.policies.schema import POLICY_SCHEMA
from deftly.policies.wrapper_configs import NoiseSteeringConfig
from deftly.runs.directory import RunDirectory


@dataclass(frozen=True)
class EvaluationResult:
    """How a policy performed in each episode. The field names are stored."""

    scores: list[float]
    successes: list[bool] | None
    """None if the simulator does not report success."""
    lengths: list[int]
    """Of the successes, in steps."""

    @property
    def failure_rate(self) -> float | None:
        return None if self.successes is None else 1 - float(np.mean(self.successes))

    def is_significantly_better(self, other: "EvaluationResult") -> bool:
        """Whether it leads by more than a standard error: in successes, or in score if neither has any."""
        has_success = any([*(self.successes or ()), *(other.successes or ())])
        outcomes = (np.array(result.successes if has_success else result.scores, float) for result in (self, other))
        differences = np.subtract(*outcomes)
        return bool(differences.mean() > differences.std() / len(differences) ** 0.5)


def finetune_in_simulator(
    source: PolicySource, task: Task, config: OnlineConfig, workers: int | None, writer: RunWriter
) -> None:
    """Start, resume or complete the new run. The source is only read."""
    run = writer.run
    require(get_world_size() == 1, "finetune uses every core by itself. Start it without a launcher.")
    require_outside(run.path, [source.path], "the policy that it starts from")
    _configure_tuned_policy(source.policy, config)  # to refuse an invalid method at once
    manifest_config = {"command": "finetune-env", "options": asdict(config), "env": task.name}
    manifest_config |= describe_source(source.compute_digest(), source.policy, source.policy.get_options())
    manifest_config |= get_data_entries(source.run) if source.run else {}
    run.validate_config(POLICY_KIND, manifest_config)
    actor = None if run.is_finished else _build_eager_actor(source, task, config.instruction)
    data_paths = tuple(run.format_path(source.path / path) for path in source.config.data_paths)
    # Not the stored policy, which a kill may have left already replaced by the tuned one.
    policy = name_external_sources(source.policy.with_actions(source.get_declared_actions()))
    initial = replace(source.config, policy=policy, data_paths=data_paths)

    def write_weights(stored: ResolvedPolicyConfig) -> None:
        assert actor is not None
        inner_run = RunDirectory(run.online_training)
        with SimulatorPool(task, actor.adapter.render_config, workers) as simulators:
            if not (before_path := inner_run.path / "before.json").exists():
                log_message(f"Evaluating the initial policy, on {config.check_episodes} episodes.")
                write_json(before_path, asdict(_evaluate_actor(actor, simulators, config)))
            before = EvaluationResult(**read_json(before_path))
            resolved = config.resolve_defaults(before.failure_rate, before.lengths, _supports_rwr(initial.policy))
            log_message(f"Fine-tuning with {resolved.method}.")
            tuned = replace(initial, policy=_configure_tuned_policy(initial.policy, resolved))
            if not inner_run.is_finished:  # in a directory of its own, so that the run is unfinished until checked
                _train_online(source, tuned.policy, actor, simulators, resolved, replace(writer, run=inner_run))
            log_message("Evaluating the result, on the same episodes.")
            tuned_actor = _build_eager_actor(PolicySource(inner_run.path, tuned, inner_run), task, config.instruction)
            after = _evaluate_actor(tuned_actor, simulators, resolved)
        is_improved = _write_summary(run, inner_run, before, after)
        step_count = sum(read_json(inner_run.path / ROUND_LOG_NAME)["ticks"])
        note = f"Fine-tuned by {resolved.method} on {task.name}, for {step_count:,} steps."
        note += "" if is_improved else " That was not clearly better, so this is the policy that it started from."
        kept = replace(tuned if is_improved else initial, notes=(*source.config.notes, note))
        run.write_manifest(POLICY_KIND, run.read_manifest()["config"], POLICY_SCHEMA.encode(kept))
        _copy_weights(
            inner_run if is_improved else source.run, source, run
        )  # last, since they mark the run as finished

    writer.complete_run(manifest_config, initial, write_weights, lambda _: source.load_statistics())
    shutil.rmtree(run.online_training, ignore_errors=True)


def _supports_rwr(policy: PolicyConfig) -> bool:
    """Whether its samples are still those of its denoising loss."""
    if not isinstance(policy, DiffusionPolicyConfig):
        return False
    return not (policy.diffusion.distilled or policy.algorithm or policy.features.uses_so3)


def _configure_tuned_policy(policy: PolicyConfig, config: OnlineConfig) -> PolicyConfig:
    """Return the policy as it is tuned: with Euler steps, each of which depends only on the one before."""
    require(
        config.method != "rwr" or _supports_rwr(policy),
        "rwr continues the denoising loss, which does not determine this policy's actions. Use dsrl.",
    )
    base = policy.base if isinstance(policy, NoiseSteeringConfig) else policy
    is_gaussian_chain = (
        isinstance(base, DiffusionPolicyConfig)
        and not base.features.uses_so3
        and base.diffusion.distilled != "consistency"
    )
    require(
        config.method != "dppo" or is_gaussian_chain,
        "dppo needs the Gaussian likelihood of every step from noise to action, which this policy lacks. Use dsrl.",
    )

    def use_euler_steps(leaf: Any) -> Any:
        if not isinstance(leaf, DiffusionPolicyConfig) or leaf.diffusion.distilled == "consistency":
            return leaf
        noise_scale = min(leaf.sampling_plan.noise_scale, config.method_spec.max_noise_scale)
        return leaf.with_options(
            {"sampler": "euler", "sampling_steps": leaf.sampling_plan.steps, "eta": 0, "noise_scale": noise_scale}
        )

    tuned = policy.map_leaves(use_euler_steps)
    needs_actor = config.method in ("auto", "dsrl") and not isinstance(tuned, NoiseSteeringConfig)
    return NoiseSteeringConfig(tuned) if needs_actor else tuned


def _build_eager_actor(source: PolicySource, task: Task, instruction: str | None) -> PolicyActor:
    return build_actor(load_unguarded(source, compiled=False), source.policy.get_features(), task, instruction)


def _train_online(
    source: PolicySource,
    policy: PolicyConfig,
    actor: PolicyActor,
    simulators: SimulatorPool,
    config: OnlineConfig,
    writer: RunWriter,
) -> None:
    import torch

    from deftly.algorithms.online_rl.collector import RolloutCollector
    from deftly.algorithms.online_rl.dppo import DPPO
    from deftly.algorithms.online_rl.dsrl import DSRL
    from deftly.algorithms.online_rl.rwr import RWR
    from deftly.models.initialization import seed_initialization

    with seed_initialization(config.seed):
        model: Any = policy.build_module()
        initial = model if type(policy) is type(source.policy) else model.base
        initial.load_state_dict(source.load_model(raw_inputs=False).state_dict())
        model.load_preprocessors()
        model.requires_grad_(False)
        is_cloned = isinstance(source.policy, DiffusionPolicyConfig) and not source.policy.algorithm
        if is_cloned and policy.get_features().observations:  # the simulator may start outside the demonstrations
            rollouts = simulators.collect_rollouts(
                actor, get_episode_seeds("collect", config.seed, 48, config.check_episodes), limit=1
            )
            views = [actor.adapter.select_vectors(rollout.observations) for rollout in rollouts]
            initial.expand_normalization(
                {name: torch.tensor(np.stack([view[name][:1] for view in views])).float() for name in views[0]}
            )
        algorithm = {"dsrl": DSRL, "rwr": RWR, "dppo": DPPO}[config.method](model, config)
    collector = RolloutCollector(algorithm, actor.adapter, simulators, writer.run.path)
    replace(writer, callbacks=(collector, *writer.callbacks)).fit_algorithm(
        algorithm, collector, config.build_training_config()
    )


def _evaluate_actor(actor: PolicyActor, simulators: SimulatorPool, config: OnlineConfig) -> EvaluationResult:
    """Evaluate on initial states that training never sees, and that are the same for every policy."""
    rollouts = simulators.collect_rollouts(actor, get_episode_seeds("collect", config.seed, config.check_episodes))
    reports_success = any(rollout.success is not None for rollout in rollouts)
    return EvaluationResult(
        [rollout.score for rollout in rollouts],
        [bool(rollout.success) for rollout in rollouts] if reports_success else None,
        [len(rollout.actions) for rollout in rollouts if rollout.success],
    )


def _write_summary(
    run: RunDirectory, inner_run: RunDirectory, before: EvaluationResult, after: EvaluationResult
) -> bool:
    """Write tuning.json and the training logs, and return whether the tuned policy is better."""
    is_improved = after.is_significantly_better(before)
    summary: dict[str, Any] = {"improved": is_improved, "episodes": len(before.scores)}
    summary["practice"] = read_json(inner_run.path / ROUND_LOG_NAME)
    for name, result in (("before", before), ("after", after)):
        summary[f"successes_{name}"] = result.successes and sum(result.successes)
        summary[f"score_{name}"] = float(np.mean(result.scores))
    write_json(run.tuning, summary)
    write_bytes(run.metrics, inner_run.metrics.read_bytes())
    write_bytes(run.events, inner_run.events.read_bytes())
    return is_improved


def _copy_weights(kept_run: RunDirectory | None, source: PolicySource, run: RunDirectory) -> None:
    if kept_run is not None:
        write_bytes(run.weights, kept_run.weights.read_bytes())
    else:
        from deftly.runs.checkpoint import save_weights

        save_weights(run.weights, source.load_model())
