"""Converts a dataset's rewards and termination flags to the outcome of each action chunk. Needs no torch."""

import hashlib
import re
from dataclasses import dataclass

import numpy as np

from deftly.algorithms.config import DEFAULT_DISCOUNT, RewardConfig
from deftly.data.dataset import Dataset
from deftly.data.windows import get_last_frame_indices
from deftly.errors import require, require_choice
from deftly.specs import VALUE_RANGE, Array, describe_shapes

_TERMINAL_NAMES = ("terminals", "terminated", "terminations", "is_terminal")
_TIMEOUT_NAMES = ("timeouts", "truncated", "truncations")
_SUCCESS_NAMES = ("success", "is_success")
_DONE_NAMES = ("done", "dones")


@dataclass(frozen=True)
class Outcomes:
    """`rewards`, `discounts` and `returns` are ``(N,)``: one value per step, for the chunk that starts there."""

    rewards: Array
    """The discounted sum over the chunk."""
    discounts: Array
    """The weight of the value after the chunk: 0 if the chunk contains a terminal."""
    returns: Array
    """The discounted sum to the end of the episode. After a timeout, the last reward is assumed to repeat."""
    valid_frames: Array
    """The indices of the steps to sample: all but those whose chunk crosses a timeout that has no new reward."""
    note: str
    """For the training log: the keys that were read, and how many episodes end in a terminal."""

    def compute_digest(self) -> str:
        return hashlib.sha256(self.rewards.tobytes() + self.discounts.tobytes()).hexdigest()[:16]


def _read_scalar_column(data: Dataset, key: str) -> Array:
    require_choice("feature", key, [*data.shapes, *data.aliases])
    values = data.read(key)
    require(values.size == data.frames, f"{key!r} must hold one number for each frame, not {values.shape[1:]}.")
    values = values.reshape(-1).astype(np.float64)
    if not np.isfinite(values).all():
        episode, frame = data.locate(int(np.isfinite(values).argmin()))
        require(False, f"{key!r} is not finite in {data.label(episode)}, frame {frame}. Repair it, or use --episodes.")
    return values


def _find_reward_key(data: Dataset) -> str:
    keys = [key for key in data.shapes if re.fullmatch(r"(.*[._/])?rewards?", key)]
    require(
        keys,
        f"Reinforcement learning needs rewards, and {data.source} has only {describe_shapes(data.shapes)}. "
        "Select their key with --reward, or use a behavior-cloning recipe.",
    )
    require(len(keys) == 1, f"There are several rewards: {', '.join(keys)}. Select one with --reward.")
    return keys[0]


def _find_flag_key(data: Dataset, reward_key: str, names: tuple[str, ...]) -> str | None:
    """Return the key of one of `names`, preferring the prefix of `reward_key`: ``next.success`` for ``next.reward``."""
    prefixes = (re.sub(r"[^._/]*$", "", reward_key), "", "infos/")
    keys = (prefix + name for prefix in prefixes for name in names)
    return next((key for key in keys if key in data.shapes), None)


def _find_sparse_terminals(data: Dataset, rewards: Array) -> Array:
    """Flag ``(N,)`` the last steps whose reward differs from that of all other steps, if that one is constant."""
    is_last = np.isin(np.arange(data.frames), data.ends - 1)
    inner_rewards = rewards[~is_last]
    if not len(inner_rewards) or np.ptp(inner_rewards):
        return np.zeros(data.frames, bool)
    return is_last & ~np.isclose(rewards, inner_rewards[0], atol=0)


def _find_new_final_rewards(data: Dataset, rewards: Array, is_terminal: Array) -> Array:
    """Flag ``(N,)`` the steps whose reward differs from the previous one. Only last steps are meaningful.

    A timeout has no next observation, so its last chunks are normally dropped. If its last reward is new, only
    they contain it: they are kept, with the last observation and reward repeating. A step after a terminal, or
    a zero after dense rewards, is padding for the final observation.
    """
    is_padding = np.roll(is_terminal, 1) | ((rewards == 0) & ~_find_sparse_terminals(data, rewards))
    return ~np.isclose(rewards, np.roll(rewards, 1), atol=0) & ~is_padding


def _find_terminals(
    data: Dataset, reward_key: str, rewards: Array, terminal_key: str | None
) -> tuple[Array, Array, str]:
    """Return the flags ``(N,)`` of terminals and of successful terminals, and a description of their source."""

    def read_flags(key: str | None) -> Array:
        return np.zeros(data.frames, bool) if key in (None, "none") else _read_scalar_column(data, key or "") != 0

    success_key = _find_flag_key(data, reward_key, _SUCCESS_NAMES)
    timeout_key = _find_flag_key(data, reward_key, _TIMEOUT_NAMES)
    if terminal_key is not None:
        return read_flags(terminal_key), read_flags(terminal_key) & read_flags(success_key), terminal_key
    # `done` is set on every last step, so it identifies a terminal only together with a timeout flag.
    done_key = _find_flag_key(data, reward_key, _DONE_NAMES) if timeout_key else None
    terminal_key = _find_flag_key(data, reward_key, _TERMINAL_NAMES) or done_key
    is_terminal = read_flags(terminal_key) & ~read_flags(timeout_key if "done" in (terminal_key or "") else None)
    is_success = read_flags(success_key)
    sources = [terminal_key, success_key]
    if terminal_key is None:
        sparse_terminals = _find_sparse_terminals(data, rewards) & ~read_flags(timeout_key) & ~is_success
        is_terminal |= sparse_terminals
        sources.append("rewards on the last step" if sparse_terminals.any() else None)
    return is_terminal | is_success, is_success, " and ".join(filter(None, sources)) or "none"


def find_outcomes(data: Dataset, config: RewardConfig, n_executed: int) -> Outcomes:
    """Compute the outcome of the chunk that starts at each step of `data`.

    Args:
        data: The episodes, with N steps in total.
        config: The reward key, the terminal key and the discount factor, or None for their defaults.
        n_executed: The number of actions in a chunk.

    Returns:
        The outcomes, with rewards and returns scaled so that the largest absolute return is `VALUE_RANGE`.

    Raises:
        InputError: If the rewards are missing, ambiguous, not finite, or constant without a terminal; or if every
            chunk crosses a timeout.
    """
    key = config.reward or _find_reward_key(data)
    discount = DEFAULT_DISCOUNT if config.discount is None else config.discount
    rewards = _read_scalar_column(data, key)
    is_terminal, is_success, source = _find_terminals(data, key, rewards, config.terminal)
    require(
        np.ptp(rewards) or is_terminal.any(), f"{key!r} is always {rewards[0]:g}, so no action is better than another."
    )
    # A success is an absorbing state with the maximum reward. Otherwise delaying it would increase the return.
    max_reward = max(rewards.max(), 0)
    step_rewards = rewards + is_success * max_reward * discount / (1 - discount)

    last_steps = get_last_frame_indices(data.ends)
    steps = np.arange(data.frames)
    repeats_last_step = _find_new_final_rewards(data, rewards, is_terminal)[last_steps]
    chunk_rewards = np.zeros(data.frames)
    chunk_discounts = np.ones(data.frames)
    for offset in range(n_executed):
        indices = np.minimum(steps + offset, last_steps)
        is_in_episode = (steps + offset <= last_steps) | repeats_last_step
        chunk_rewards += chunk_discounts * is_in_episode * step_rewards[indices]
        chunk_discounts *= discount * ~(is_in_episode & is_terminal[indices])
    valid_steps = np.flatnonzero((chunk_discounts == 0) | (steps + n_executed <= last_steps) | repeats_last_step)
    require(
        len(valid_steps),
        f"No episode ends in a terminal or is longer than a chunk of {n_executed}. Lower --n-executed.",
    )

    returns = np.zeros(data.frames)
    next_returns = rewards[data.ends - 1] / (1 - discount)
    for offset_from_end in range(int(data.lengths.max())):
        episodes = np.flatnonzero(data.lengths > offset_from_end)
        indices = data.ends[episodes] - 1 - offset_from_end
        returns[indices] = step_rewards[indices] + discount * ~is_terminal[indices] * next_returns[episodes]
        next_returns[episodes] = returns[indices]
    scale = VALUE_RANGE / (np.abs(returns).max() or 1)
    terminal_count = int(is_terminal[data.ends - 1].sum())
    note = (
        f"Rewards are {key}; terminals: {source}. "
        f"{terminal_count} episodes end in one, and {len(data) - terminal_count} time out."
    )
    columns = np.array([scale * chunk_rewards, chunk_discounts, scale * returns], np.float32)
    return Outcomes(columns[0], columns[1], columns[2], valid_steps, note)
