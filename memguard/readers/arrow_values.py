"""Copies a slice of an Arrow column of plain values to its place in a block."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from memguard.readers.parts import Array


def true_positions(flags: pa.BooleanArray) -> Array:
    return np.flatnonzero(_bits(flags.buffers()[1], flags))


def copy_values(array: pa.Array, rows: Array | None, target: Array) -> bool:
    """Copy the values in ``rows``, or all, and say if that was done. It isn't if types differ.

    This is several times faster than Arrow's filter, and than its way with nulls.
    """
    is_float = pa.types.is_floating(array.type)
    if not (is_float or (pa.types.is_integer(array.type) and not array.null_count)):
        return False
    if np.dtype(array.type.to_pandas_dtype()) != target.dtype or not len(array):
        return False
    validity, data = array.buffers()
    values = np.frombuffer(data, target.dtype, len(array), array.offset * target.itemsize)
    if rows is None:
        target[:] = values
    else:
        values.take(rows, out=target, mode="clip")  # The default mode makes a copy.
    if array.null_count:
        missing = ~_bits(validity, array)
        target[np.flatnonzero(missing if rows is None else missing.take(rows))] = np.nan
    return True


def _bits(buffer: pa.Buffer, array: pa.Array) -> Array:
    first, skipped = divmod(array.offset, 8)
    packed = np.frombuffer(buffer, np.uint8, offset=first)
    return np.unpackbits(packed, count=skipped + len(array), bitorder="little")[skipped:].view(bool)
