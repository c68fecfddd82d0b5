"""Validates the inputs of a policy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deftly_runtime.errors import InputError, require
from deftly_runtime.specs import Array, Modality, ModalitySpec, PolicySpec

UNIT_MISMATCH_FACTOR = 30.0
"""Depths or points that differ from the training data by this factor are assumed to be in another unit."""


def get_observation(inputs: Any, key: str) -> Any:
    if not isinstance(inputs, Mapping) or key not in inputs:
        actual = f"the keys {list(inputs)}" if isinstance(inputs, Mapping) else f"a {type(inputs).__name__}"
        raise InputError(f"The observation {key!r} is missing: got {actual}. Pass a dict with that key.")
    return inputs[key]


def validate_array(
    inputs: Mapping[str, ArrayLike], key: str, shape: tuple[int | None, ...], modality: ModalitySpec | None = None
) -> Array:
    """Validate ``inputs[key]``.

    Args:
        shape: The expected shape. A leading None accepts any batch size.
        modality: None for a state vector. Only depth and point clouds may contain NaN, which marks missing values.

    Returns:
        A uint8 array for an image, and a float32 array otherwise.

    Raises:
        InputError: The value is missing, has the wrong shape, dtype or unit, or is not finite.
    """
    kind = modality.kind if modality else None
    raw = get_observation(inputs, key)
    try:
        value = np.asarray(raw, None if kind == "image" else np.float32)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{key!r} is not an array of numbers: {error}") from None
    if value.ndim == 0 and shape == (1,):
        value = value.reshape(1)
    if value.shape != shape and not (shape[0] is None and value.size and value.shape[1:] == shape[1:]):
        expected = str(shape).replace("None", "B")
        hint = _get_shape_hint(kind, value, shape)
        raise InputError(f"{key!r} has shape {value.shape}, but the policy expects {expected}.{hint}")
    if kind == "image":
        return _validate_image(key, value)
    if modality is not None and kind in ("depth", "point_cloud"):
        _validate_unit(key, modality, value)
    elif not np.isfinite(value).all():
        index = np.argwhere(~np.isfinite(value))[0]
        raise InputError(f"{key!r} is not finite: {value[tuple(index)]} at index {index.tolist()}.")
    return value


def _get_shape_hint(kind: Modality | None, value: Array, shape: tuple[int | None, ...]) -> str:
    if kind == "image" and value.ndim == len(shape):
        if value.shape[-3] == 3 != value.shape[-1]:
            return " It is channel-first: transpose it to (H, W, 3)."
        return " Pass RGB at the resolution of the training data; the policy downsamples it."
    return " Pad a smaller cloud with NaN, or subsample a larger one." if kind == "point_cloud" else ""


def _validate_image(key: str, value: Array) -> Array:
    """Floats are rejected: their range may be [0, 1], [0, 255] or standardized, and a dark image is ambiguous."""
    require(
        value.dtype == np.uint8 or (value.dtype.kind in "iu" and 0 <= value.min() <= value.max() <= 255),
        f"The image {key!r} is {value.dtype}, but the policy expects uint8, from 0 to 255. "
        "If its range is [0, 1], pass (255 * image).round().astype('uint8').",
    )
    return value.astype(np.uint8, copy=False)


def compute_magnitudes(kind: Modality, values: Array) -> list[float]:
    """Return the median magnitude of depths; or of a cloud's coordinates, then any colors. 0 if all are missing."""
    groups = [values] if kind == "depth" else [values[..., :3], values[..., 3:]][: values.shape[-1] // 3]
    magnitudes = []
    for group in groups:
        flat = group.reshape(-1)
        for sample in (flat[:: len(flat) // 4096 * 6 + 1], flat):  # a strided subsample first, for speed
            if len(valid := np.abs(sample[np.isfinite(sample) & (sample != 0)], dtype=np.float64)):
                break
        magnitudes.append(float(np.median(valid)) if len(valid) else 0.0)
    return magnitudes


def _validate_unit(key: str, modality: ModalitySpec, value: Array) -> None:
    components = ("depths",) if modality.kind == "depth" else ("coordinates", "colors")
    for component, magnitude, typical in zip(
        components, compute_magnitudes(modality.kind, value), modality.typical, strict=False
    ):
        require(
            magnitude or not typical or component == "colors", f"{key!r} is empty: all its {component} are 0 or NaN."
        )
        require(
            not (magnitude and typical) or 1 / UNIT_MISMATCH_FACTOR < magnitude / typical < UNIT_MISMATCH_FACTOR,
            f"The {component} of {key!r} are around {magnitude:.3g}, but were around {typical:.3g} in training. "
            "Pass them in the unit of the training data.",
        )


def validate_history(spec: PolicySpec, history: Mapping[str, ArrayLike]) -> dict[str, Array]:
    """Apply `validate_array` to each observation of `spec`, as ``(B, n_obs, ...)`` with a common batch size."""
    inputs: dict[str, Array] = {}
    batch_size = None
    for key, shape in spec.observations.items():
        inputs[key] = validate_array(history, key, (batch_size, spec.n_obs, *shape), spec.modalities.get(key))
        batch_size = len(inputs[key])
    return inputs
