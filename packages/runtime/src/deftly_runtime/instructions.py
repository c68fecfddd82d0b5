"""Language instructions, which callers pass as text and a policy observes as an embedding."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from deftly_runtime.errors import require
from deftly_runtime.specs import Array, PolicySpec
from deftly_runtime.validation import get_observation

MAX_CHARACTERS = 2000
MAX_INSTRUCTIONS = 1024


class Instructions:
    """Embeds instructions, with a cache.

    Args:
        read: The text encoder. Without it, only the instructions in `known` are accepted.
        known: Precomputed embeddings by text.
    """

    def __init__(self, read: Callable[[str], Array] | None = None, known: Mapping[str, Array] | None = None) -> None:
        self.read = read
        self.known = dict(known or {})

    def __call__(self, text: str) -> Array:
        if (embedding := self.known.get(text)) is None:
            require(text.strip(), "The instruction is empty.")
            require(len(text) <= MAX_CHARACTERS, f"The instruction is longer than {MAX_CHARACTERS:,} characters.")
            require(
                self.read,
                f"This policy has no text encoder, and knows only these instructions: {list(self.known)[:20]}.",
            )
            assert self.read is not None
            embedding = self.read(text)
            if len(self.known) >= MAX_INSTRUCTIONS:
                self.known = {}
            self.known[text] = embedding
        return embedding

    def resolve(self, spec: PolicySpec, inputs: Mapping[str, Any], batched: bool) -> Mapping[str, Any]:
        """Return `inputs` with its instruction embedded. A batch may have one shared instruction, or one per row."""
        key = next((key for key, modality in spec.modalities.items() if modality.kind == "text"), None)
        if key is None or (texts := np.asarray(get_observation(inputs, key))).dtype.kind not in "UO":
            return inputs
        require(all(isinstance(text, str) for text in texts.flat) and texts.size, f"{key!r} must be text.")
        embeddings = np.array([self(str(text)) for text in texts.flat]).reshape(*texts.shape, -1)
        if batched and texts.ndim < 2:
            other_sizes = [np.shape(get_observation(inputs, name))[:1] for name in spec.observations if name != key]
            batch_shape = texts.shape or (other_sizes[0] if other_sizes and other_sizes[0] else (1,))
            embeddings = np.broadcast_to(embeddings[..., None, :], (*batch_shape, spec.n_obs, embeddings.shape[-1]))
        return {**inputs, key: embeddings}
