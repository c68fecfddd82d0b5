"""Creates, resumes and completes the run directory of a policy. Every training command goes through it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from deftly.console import log_message
from deftly.devices import is_main_process
from deftly.evaluation.sample_modes import sample_modes
from deftly.features.demonstrations import Demonstrations
from deftly.files import write_json
from deftly.inference.graphs import store_graph
from deftly.inference.loading import load_for_data
from deftly.inference.source import (
    copy_external_sources,
    decode_policy_config,
    name_external_sources,
    open_policy,
    read_policy_config,
)
from deftly.policies.config import POLICY_KIND, ResolvedPolicyConfig
from deftly.policies.schema import POLICY_SCHEMA
from deftly.runs.directory import RunDirectory
from deftly.runs.manifest import to_json_value
from deftly.training.broadcast import broadcast_object
from deftly.training.config import CHECKPOINT_SECONDS, TrainingConfig
from deftly_runtime.dataset_statistics import DatasetStatistics

if TYPE_CHECKING:
    from deftly.training.callbacks import Callback
    from deftly.training.interfaces import Algorithm, BatchSource


@dataclass(frozen=True)
class RunWriter:
    """The output of a training command, and the options that do not affect its weights."""

    run: RunDirectory
    checkpoint_seconds: float = CHECKPOINT_SECONDS
    callbacks: Sequence["Callback"] = ()

    def fit_algorithm(self, algorithm: "Algorithm", source: "BatchSource", training: TrainingConfig) -> None:
        from deftly.training.trainer import Trainer

        arguments: dict[str, Any] = {"callbacks": self.callbacks, "checkpoint_seconds": self.checkpoint_seconds}
        Trainer(algorithm, source, self.run.path, training, **arguments).fit()

    def complete_run(
        self,
        config: dict[str, Any],
        model: ResolvedPolicyConfig,
        write_weights: Callable[[ResolvedPolicyConfig], None],
        compute_statistics: Callable[[ResolvedPolicyConfig], DatasetStatistics | None],
        *,
        demos: Demonstrations | None = None,
        notes: Sequence[str] = (),
        extra_options: dict[str, Any] | None = None,
    ) -> None:
        """Lock the run and add what it lacks: the weights, then what derives from them. A complete run is not written.

        Args:
            config: The command's inputs. A directory that holds a run with other inputs is refused.
            model: The policy. A run that is resumed keeps its stored one, which is what the two functions are given.
            demos: Where to sample chunks for the report.
            extra_options: For config.json, besides ``config["options"]``.
        """
        run = self.run
        if not is_main_process():
            if (stored := broadcast_object(None)) is not None:
                write_weights(decode_policy_config(stored, run))
            return
        run.validate_config(POLICY_KIND, config)
        if run.is_finished and run.dataset_statistics.exists() and (run.samples if demos else run.report).exists():
            broadcast_object(None)
            log_message(f"{run.path} is already trained.")
            return
        for note in notes:
            log_message(note)
        model = replace(model, policy=name_external_sources(model.policy))
        with run.lock(POLICY_KIND, config, POLICY_SCHEMA.encode(model)):
            copy_external_sources(model.policy, run)
            model = read_policy_config(run)
            write_json(run.config, to_json_value(config["options"] | (extra_options or {})))
            if (statistics := compute_statistics(model)) is not None:
                write_json(run.dataset_statistics, statistics.to_dict())
            if broadcast_object(None if run.is_finished else POLICY_SCHEMA.encode(model)) is not None:
                write_weights(model)
            source = open_policy(run.path)
            store_graph(source)
            if demos is not None:
                write_json(run.samples, sample_modes(*load_for_data(source, demos), demos, np.random.default_rng(0)))


def save_untrained_weights(run: RunDirectory, model: Any) -> None:
    """Finish a run whose weights were not trained in it, and so has no loss history."""
    from deftly.runs.checkpoint import save_weights

    parameter_count = sum(parameter.numel() for parameter in model.parameters())
    write_json(run.metrics, {"seconds": 0.0, "parameters": parameter_count, "history": []})
    save_weights(run.weights, model)
