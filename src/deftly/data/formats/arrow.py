"""Converts Arrow columns to NumPy arrays."""

import numpy as np
import pyarrow as pa

from deftly.specs import Array


def convert_to_numpy(column: pa.ChunkedArray | pa.Array) -> Array:
    """Convert `column` to ``(N, ...)``. Nested lists become additional axes, and null numbers become NaN.

    Raises:
        ValueError: If the lists at one depth differ in length.
    """
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    shape = [len(values)]
    while True:
        values = values.storage if isinstance(values, pa.ExtensionArray) else values
        if not pa.types.is_nested(values.type):
            return values.to_numpy(zero_copy_only=False).reshape(shape)
        lengths = values.value_lengths().fill_null(-1).to_numpy()
        if len(ragged_rows := np.flatnonzero(lengths != lengths[:1])):
            raise ValueError(
                f"row {ragged_rows[0]} has {max(lengths[ragged_rows[0]], 0)} values, but the first row has {lengths[0]}"
            )
        shape.append(int(lengths[0]) if len(lengths) else 0)
        values = values.flatten()
