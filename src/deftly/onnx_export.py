"""Writes a policy as one ONNX file, after checking it against the eager policy."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import numpy as np
import onnx

from deftly.errors import DeftlyError, require, require_choice
from deftly.files import StrPath, write_bytes
from deftly.inference.engine import PolicyEngine
from deftly.inference.export_metadata import DATA_KEY, encode_data_metadata
from deftly.inference.graphs import read_stored_graph
from deftly.inference.loading import Precision, build_eager_policy
from deftly.inference.source import open_policy
from deftly.option_types import InferenceOptions
from deftly.specs import ActionKind, Array, PolicySpec
from deftly_runtime import metadata
from deftly_runtime.dataset_statistics import DatasetStatistics
from deftly_runtime.graph import Graph
from deftly_runtime.guard import Guard
from deftly_runtime.limits import DimensionLimits
from deftly_runtime.policy import NOISE, PREFIX, PREFIX_MASK
from deftly_runtime.rotations import unwrap_rotations

VALIDATION_BATCH_SIZE = 8
TOLERANCES = {"float32": 1e-3, "int8": 0.02}
"""On the mean error, as a fraction of each dimension's range."""
MAX_BYTES = 2**31 - 2**24
"""The size limit of one ONNX file."""


@dataclass(frozen=True)
class Export:
    """The result of `export`.

    Errors are against the eager policy, in the actions' units, on observations across the training range.
    """

    path: str
    bytes: int
    precision: str
    inputs: dict[str, tuple[int, ...]]
    """The shape of each input, for a batch size of one."""
    mean_error: float
    max_error: float
    limits: tuple[DimensionLimits, ...] = ()
    """The limits that a guard enforces by default."""


def export(
    run: StrPath,
    out: StrPath,
    *,
    prefix: bool = False,
    precision: Precision = "float32",
    instructions: Sequence[str] = (),
    action_kinds: Sequence[ActionKind] = (),
    rate: float | None = None,
    speed_scale: float | None = None,
    **options: Unpack[InferenceOptions],
) -> Export:
    """Write a policy as one ONNX file, which `deftly_runtime` runs without torch.

    Args:
        run: Any policy that `load` takes.
        out: The .onnx file to write.
        prefix: Add the inputs `prefix` and `prefix_mask`, with which the controller blends chunks.
        precision: int8 quantizes the backbone.
        instructions: Texts to embed besides those of training, since the file holds no text encoder.
        action_kinds: As `kinds` of `Guard`. The file records this and the next two, and the limits that they imply.
        rate: As for `Guard`, in Hz.
        speed_scale: As for `Guard`.
        options: As for `load`.

    Returns:
        The file's size and inputs, and its error against the eager policy.

    Raises:
        InputError: If an option is invalid, or the weights exceed the size limit of an ONNX file.
        DeftlyError: If the graph differs from the eager policy. Nothing is written then.
    """
    path = Path(out).expanduser()
    require_choice("precision", precision, TOLERANCES)
    require(path.suffix == ".onnx" and not path.is_dir(), f"--out must name an .onnx file, not {path}.")
    source = open_policy(run, options=options)
    model = source.load_model()
    policy = build_eager_policy(source, model)
    statistics = policy.dataset_statistics()
    embed_text = policy.instructions if policy.instructions.read else None
    kinds = np.atleast_1d(action_kinds).tolist() or None
    is_guarded = statistics or kinds or rate is not None or speed_scale is not None
    guard = Guard(policy, kinds=kinds, rate=rate, speed_scale=speed_scale, require_kinds=False) if is_guarded else None
    if guard and speed_scale is not None:  # which limits it scales depends on the kinds
        guard.require_kinds()
    spec, guard_statistics = guard.get_limits() if guard else (policy.spec, None)
    weight_bytes = sum(weight.nbytes for weight in (*model.parameters(), *model.buffers()))
    require(weight_bytes < MAX_BYTES, f"The weights take {weight_bytes / 1e9:.1f} GB, and one ONNX file holds 2.1 GB.")
    require(embed_text or not instructions, "This policy takes no instruction, or has no text encoder with it.")
    texts = [
        *(statistics.instructions if statistics else ()),
        *([instructions] if isinstance(instructions, str) else instructions),
    ]
    embeddings = {text: embed_text(text) for text in texts} if embed_text else policy.instructions.known

    engine = PolicyEngine(model, has_prefix=prefix)
    stored = read_stored_graph(source) if precision == "float32" and not prefix else None
    graph = onnx.load_from_string(stored) if stored else None
    if graph is None or graph.graph.output[0].type.tensor_type.shape.dim[1].dim_value != model.spec.n_executed:
        graph = engine.trace_graph(precision)
    policy_metadata = metadata.encode_metadata(spec, guard_statistics) | {
        "instructions": {text: embedding.tolist() for text, embedding in embeddings.items()}
    }
    onnx.helper.set_model_props(
        graph, {metadata.KEY: json.dumps(policy_metadata), DATA_KEY: encode_data_metadata(source.config)}
    )
    content = graph.SerializeToString()
    del graph
    inputs = _sample_inputs(spec, statistics, list(embeddings.values()))
    expected = engine.predict_chunk(inputs)
    if prefix:
        inputs[PREFIX] = expected[::-1].copy()
        inputs[PREFIX_MASK] = inputs[PREFIX_MASK] + np.linspace(2, -2, spec.horizon).clip(0, 1).astype(np.float32)
        expected = engine.predict_chunk(inputs)
    actual = Graph(content)({name: inputs[name] for name in engine.input_names})
    errors = np.abs(unwrap_rotations(actual, expected, statistics.rotation_dims if statistics else ()) - expected)
    ranges = np.subtract(statistics.high, statistics.low) if statistics else np.ptp(expected, (0, 1))
    relative_error = np.max(errors.mean((0, 1)) / np.maximum(ranges, 1e-3 * np.abs(expected).max() + 1e-12))
    if not relative_error <= TOLERANCES[precision]:
        raise DeftlyError(
            f"In {precision}, the graph differs from the policy by {relative_error:.2%} of an action's range on "
            f"average, which is over {TOLERANCES[precision]:.1%}. Nothing was written."
        )
    write_bytes(path, content)
    shapes = {
        name: spec.noise_shape(1) if name == NOISE else (1, *inputs[name].shape[1:]) for name in engine.input_names
    }
    limits = guard.list_limits() if guard else ()
    return Export(str(path), len(content), precision, shapes, float(errors.mean()), float(errors.max()), limits)


def _sample_inputs(
    spec: PolicySpec, statistics: DatasetStatistics | None, embeddings: Sequence[Array]
) -> dict[str, Array]:
    """Return a batch of graph inputs across the training range, with a prefix that its mask disables."""
    rng = np.random.default_rng(0)
    batch_size = VALIDATION_BATCH_SIZE
    inputs = {}
    for name, shape in spec.observations.items():
        modality = spec.modalities.get(name)
        if modality is not None and modality.kind == "text":
            frames = rng.choice(embeddings, batch_size)
        elif modality is not None:
            frames = np.stack([modality.example(shape, rng) for _ in range(batch_size)])
        else:
            feature_range = statistics.vectors.get(name) if statistics else None
            low, high = (feature_range.low, feature_range.high) if feature_range else (-1, 1)
            frames = rng.uniform(low, high, (batch_size, int(np.prod(shape)))).reshape(batch_size, *shape)
            frames = frames.astype(np.float32)
        inputs[name] = np.repeat(frames[:, None], spec.n_obs, 1)
    zeros = np.zeros(spec.chunk_shape(batch_size), np.float32)
    return inputs | {
        NOISE: rng.standard_normal(spec.noise_shape(batch_size), np.float32),
        PREFIX: zeros + 1,
        PREFIX_MASK: zeros[..., 0],
    }
