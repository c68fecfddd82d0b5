"""Collects rounds of episodes, as the trainer's source of batches."""

import copy
import math
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path

import safetensors.torch
import torch

from deftly.algorithms.online_rl.base import ExplorationActor, OnlineAlgorithm, TransitionBatch
from deftly.algorithms.online_rl.config import ROUND_LOG_NAME
from deftly.console import log_message
from deftly.envs.rollout import SimulatorPool, get_episode_seeds
from deftly.evaluation.actor import ObservationAdapter
from deftly.files import read_json, write_bytes, write_json
from deftly.randomness import sample_integers
from deftly.training.callbacks import Callback
from deftly.training.trainer import Trainer

SOLVED_EPISODE_COUNT = 300
SOLVED_FRACTION = 0.99
"""Training ends once this fraction of the latest `SOLVED_EPISODE_COUNT` episodes has succeeded."""
MAX_REPLAY_BYTES = 2**30
LOG_INTERVAL_SECONDS = 20


@dataclass
class RoundLog:
    """One entry for each round. The field names are stored."""

    seconds: list[float] = field(default_factory=list)
    """Since training began, over all resumptions."""
    ticks: list[int] = field(default_factory=list)
    successes: list[int] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)


class RolloutCollector(Callback):
    """A `BatchSource`. An off-policy algorithm's rounds are stored in `directory`, so that it resumes with them."""

    def __init__(
        self, algorithm: OnlineAlgorithm, adapter: ObservationAdapter, simulators: SimulatorPool, directory: Path
    ) -> None:
        self.algorithm = algorithm
        self.adapter = adapter
        self.simulators = simulators
        self.directory = directory
        self.config = algorithm.config
        self.log_path = directory / ROUND_LOG_NAME
        self.log = RoundLog(**read_json(self.log_path)) if self.log_path.exists() else RoundLog()
        self.start_time = time.monotonic() - max(self.log.seconds, default=0)
        self.message_time = time.monotonic()
        self.rounds: list[TransitionBatch] = []
        self.replay_buffer: TransitionBatch = {}

    def _get_round_path(self, index: int) -> Path:
        return self.directory / f"round-{index}.safetensors"

    def _should_stop(self) -> bool:
        round_count = math.ceil(SOLVED_EPISODE_COUNT / self.config.episodes)
        is_solved = sum(self.log.successes[-round_count:]) >= SOLVED_FRACTION * round_count * self.config.episodes
        return is_solved or time.monotonic() - self.start_time > 60 * self.config.minutes

    def on_step_start(self, trainer: Trainer) -> None:
        """Collect a round, if one begins or a resumed run has no data."""
        index, step_in_round = divmod(trainer.step, self.config.method_spec.updates_per_round)
        if step_in_round and self.replay_buffer:
            return
        for column in vars(self.log).values():  # a kill may have left rounds that the checkpoint has not seen
            del column[index:]
        if index and not step_in_round and self._should_stop():
            trainer.should_stop = True
            return
        replay_rounds = self.algorithm.replay_rounds
        if not self.replay_buffer:
            earlier = range(max(index + 1 - replay_rounds, 0), index)
            self.rounds = [safetensors.torch.load_file(self._get_round_path(round_index)) for round_index in earlier]
        self.rounds.append(self._collect_round(index))
        round_bytes = sum(values.nbytes for values in self.rounds[-1].values())
        del self.rounds[: -min(replay_rounds, MAX_REPLAY_BYTES // round_bytes + 1)]
        self.replay_buffer = {key: torch.cat([batch[key] for batch in self.rounds]) for key in self.rounds[-1]}

    def _collect_round(self, index: int) -> TransitionBatch:
        config = self.config
        log = self.log
        seeds = get_episode_seeds(
            "collect", config.seed, config.episodes, config.check_episodes + index * config.episodes
        )
        snapshot = copy.deepcopy(self.algorithm).cpu().eval()
        snapshot.set_target_network(None)  # so that no second network is sent to the workers
        rollouts = self.simulators.collect_rollouts(
            ExplorationActor(self.adapter, snapshot), seeds, config.max_episode_steps or math.inf
        )
        transitions = snapshot.build_transitions(rollouts)
        for name, buffer in snapshot.named_buffers(recurse=False):
            self.algorithm.get_buffer(name).copy_(buffer)
        if snapshot.replay_rounds > 1:
            write_bytes(self._get_round_path(index), safetensors.torch.save(transitions))
        log.seconds.append(time.monotonic() - self.start_time)
        log.ticks.append(sum(len(rollout.actions) for rollout in rollouts))
        log.successes.append(sum(bool(rollout.success) for rollout in rollouts))
        log.scores.append(sum(rollout.score for rollout in rollouts) / len(rollouts))
        write_json(self.log_path, asdict(log))
        if not index or time.monotonic() - self.message_time > LOG_INTERVAL_SECONDS:
            self.message_time = time.monotonic()
            recent = log.successes[-5:]
            rate = f"{sum(recent) / len(recent) / config.episodes:.0%} recent success, " * (
                rollouts[0].success is not None
            )
            log_message(f"Round {index + 1}, while exploring: {rate}score {log.scores[-1]:.3f}.")
        return transitions

    def sample_batch(self, batch_size: int, generator: torch.Generator) -> TransitionBatch:
        indices = sample_integers(generator, len(self.replay_buffer["features"]), batch_size)
        return {key: values[indices] for key, values in self.replay_buffer.items()}
