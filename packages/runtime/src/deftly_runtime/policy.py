"""The runtime interface of a receding-horizon policy: NumPy observations in, validated actions out."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deftly_runtime.dataset_statistics import DatasetStatistics
from deftly_runtime.errors import NonFiniteError, require
from deftly_runtime.history import ObservationHistory, stack_history
from deftly_runtime.instructions import Instructions
from deftly_runtime.specs import Array, PolicySpec
from deftly_runtime.validation import validate_array, validate_history

NOISE = "noise"
PREFIX = "prefix"
PREFIX_MASK = "prefix_mask"

Engine = Callable[[Mapping[str, Array]], Array]
"""Maps each observation's history and the noise to the full chunk, ``(B, horizon, A)``."""
Projection = Callable[[Mapping[str, Array], Array, Array, Array, Array], Array]
"""Maps a plan to the nearest one that satisfies a policy's hard constraints, or raises `InputError`.

It takes the history ``{key: (n_obs, ...)}``, the plan ``(N, A)``, the actions' lower and upper bounds ``(2, A)``,
the previous action ``(A,)`` with NaN where it is unknown, and the `max_step` of each action ``(horizon, A)``.
"""


def bind_empty_prefix(engine: Engine, spec: PolicySpec) -> Engine:
    """Wrap a blending `engine` so that it needs no prefix: the wrapper passes an all-zero mask."""

    def run_without_prefix(inputs: Mapping[str, Array]) -> Array:
        zeros = np.zeros(spec.chunk_shape(inputs[NOISE].shape[-3]), np.float32)
        return engine({**inputs, PREFIX: zeros, PREFIX_MASK: zeros[..., 0]})

    return run_without_prefix


def _get_no_statistics() -> None:
    """The default of `dataset_statistics`. Unlike a lambda, it can be pickled."""


class Policy:
    """The result of `load`. One instance drives one robot; `predict` keeps no state except its random generator.

    Args:
        spec: Shapes, action dimensions and the control rate.
        engine: Computes a chunk.
        seed: Seeds the sampling noise.
        instructions: Embeds text observations.
        blending: Builds an engine that also takes a prefix. It is called on first use.
        dataset_statistics: Returns the statistics of the training data. It is called when a guard needs them.
        projection: Enforces the policy's hard constraints.
    """

    def __init__(
        self,
        spec: PolicySpec,
        engine: Engine,
        seed: int | None = None,
        *,
        instructions: Instructions | None = None,
        blending: Callable[[], Engine] | None = None,
        dataset_statistics: Callable[[], DatasetStatistics | None] = _get_no_statistics,
        projection: Projection | None = None,
    ) -> None:
        self.spec = spec
        self.engine = engine
        self.instructions = instructions or Instructions()
        self.dataset_statistics = dataset_statistics
        self.projection = projection
        self.guard_options: dict[str, Any] = {}
        """The options of the policy's own guard, which any further guard inherits."""
        self._build_blending_engine = blending
        self._blending_engine: Engine | None = None
        self._rng = np.random.default_rng(seed)
        self._history = ObservationHistory(spec.n_obs)
        self._queue: deque[Array] = deque()

    def reset(self, seed: int | None = None) -> None:
        """Clear the history and the queued actions, and reseed the noise if `seed` is given. Call it per episode."""
        if seed is not None:
            self._rng = np.random.default_rng(seed)
        self._history.clear()
        self.drop_queued_actions()

    def drop_queued_actions(self) -> None:
        """Make the next `act` sample a new chunk, such as after the instruction has changed. The history is kept."""
        self._queue.clear()

    def validate_observation(self, observation: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Validate one control step's observation.

        Returns:
            An array for each key of ``spec.observations``: uint8 for images, else float32. Text is embedded.

        Raises:
            InputError: A key is missing, or has the wrong shape, dtype or unit, or is not finite.
        """
        observation = self.instructions.resolve(self.spec, observation, batched=False)
        return {
            key: validate_array(observation, key, shape, self.spec.modalities.get(key))
            for key, shape in self.spec.observations.items()
        }

    def act(self, observation: Mapping[str, ArrayLike]) -> Array:
        """Run one control step. A call that raises changes neither the history nor the queued actions.

        Args:
            observation: ``{key: frame}``, with the shapes of ``spec.observations``.

        Returns:
            The action ``(A,)``, in the dataset's units.

        Raises:
            InputError: The observation is invalid.
            NonFiniteError: The sampled chunk is not finite.
        """
        return self._act_on_frame(self.validate_observation(observation))

    def _act_on_frame(self, frame: dict[str, Array]) -> Array:
        if not self._queue:
            history = stack_history([*self._history, frame], self.spec.n_obs)
            chunk = self.sample({key: frames[None] for key, frames in history.items()}, self._sample_noise(1))
            self._queue.extend(chunk[0, : self.spec.n_executed].copy())
        self._history.append(frame)  # after sampling, which may raise
        return self._queue.popleft()

    def predict(self, history: Mapping[str, ArrayLike], noise: ArrayLike | None = None) -> Array:
        """Predict the actions to execute for a batch of histories.

        Args:
            history: ``{key: (B, n_obs, ...)}``, oldest frame first.
            noise: Standard normal, of shape ``spec.noise_shape(B)``. The same noise gives the same actions.

        Returns:
            ``(B, n_executed, A)``, in the dataset's units.

        Raises:
            InputError: An argument is invalid.
            NonFiniteError: The sampled chunk is not finite.
        """
        return self.predict_horizon(history, noise)[:, : self.spec.n_executed]

    def predict_horizon(
        self,
        history: Mapping[str, ArrayLike],
        noise: ArrayLike | None = None,
        *,
        prefix: ArrayLike | None = None,
        prefix_mask: ArrayLike | None = None,
    ) -> Array:
        """Predict every action of the horizon. `history`, `noise` and the errors are as for `predict`.

        Args:
            prefix: Actions ``(B, horizon, A)`` for the same control steps, to continue from.
            prefix_mask: ``(B, horizon)``: 1 keeps an action of the prefix, 0 ignores it, and values between blend.

        Returns:
            ``(B, horizon, A)``, in the dataset's units.
        """
        inputs = self.validate_history(history)
        return self.predict_validated(inputs, noise, prefix=prefix, prefix_mask=prefix_mask)

    def predict_validated(
        self,
        inputs: dict[str, Array],
        noise: ArrayLike | None = None,
        *,
        prefix: ArrayLike | None = None,
        prefix_mask: ArrayLike | None = None,
    ) -> Array:
        """Run `predict_horizon` on `inputs` from `validate_history`. The result is never guarded."""
        batch_size = len(next(iter(inputs.values())))
        if noise is None:
            noise = self._sample_noise(batch_size)
        else:
            noise = validate_array({NOISE: noise}, NOISE, self.spec.noise_shape(batch_size))
        if prefix is None and prefix_mask is None:
            return self.sample(inputs, noise)
        require(prefix is not None and prefix_mask is not None, f"Pass {PREFIX} and {PREFIX_MASK} together.")
        assert prefix is not None
        assert prefix_mask is not None
        shape = self.spec.chunk_shape(batch_size)
        mask = validate_array({PREFIX_MASK: prefix_mask}, PREFIX_MASK, shape[:2])
        require(0 <= mask.min() <= mask.max() <= 1, f"{PREFIX_MASK} must be between 0 and 1.")
        return self.sample(inputs, noise, prefix=validate_array({PREFIX: prefix}, PREFIX, shape), prefix_mask=mask)

    def validate_history(self, history: Mapping[str, ArrayLike]) -> dict[str, Array]:
        """Validate a batch ``{key: (B, n_obs, ...)}``, as `validate_observation` does one frame."""
        return validate_history(self.spec, self.instructions.resolve(self.spec, history, batched=True))

    def prepare_blending(self) -> bool:
        """Return whether the policy accepts a prefix. The first call may compile a graph."""
        if self._blending_engine is None and self._build_blending_engine is not None:
            self._blending_engine = self._build_blending_engine()
        return self._blending_engine is not None

    def _sample_noise(self, batch_size: int) -> Array:
        return self._rng.standard_normal(self.spec.noise_shape(batch_size), np.float32)

    def sample(
        self,
        inputs: dict[str, Array],
        noise: Array,
        prefix: Array | None = None,
        prefix_mask: Array | None = None,
    ) -> Array:
        """Run `predict_horizon` on arguments that are all validated. The result is never guarded."""
        if prefix is not None and prefix_mask is not None:
            require(self.prepare_blending(), "This policy takes no prefix. Export it with --prefix.")
            assert self._blending_engine is not None
            chunk = self._blending_engine({**inputs, NOISE: noise, PREFIX: prefix, PREFIX_MASK: prefix_mask})
        else:
            chunk = self.engine({**inputs, NOISE: noise})
        if not np.isfinite(chunk).all():
            raise NonFiniteError(
                "The policy computed a non-finite action, and returns none. Its weights may be corrupt, "
                "or the observation may be far outside its training data."
            )
        return chunk
