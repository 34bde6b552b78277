"""Finds the arrays of a frame that are slices of larger buffers, and copies them out."""

from __future__ import annotations

from collections import Counter

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.readers.parts import Array
from memguard.values import pandas_compat

# A copy isn't worth making for less than this share of a buffer.
_LEAST_UNUSED = 0.1


class Slices:
    """The buffers that a frame keeps alive, but uses only a part of."""

    def __init__(self, frame: pd.DataFrame) -> None:
        arrays = [block.values for block in pandas_compat.blocks_of(frame) if block.own]
        arrays += _index_arrays(frame.index)
        unused: Counter[int] = Counter()
        sizes = {}
        for values in arrays:
            for key, size, used in _buffers_of(values):
                sizes[key] = size
                unused[key] -= used
        unused.update(sizes)
        self._unused = {key: n for key, n in unused.items() if n > sizes[key] * _LEAST_UNUSED}

    @property
    def unused_bytes(self) -> int:
        return sum(self._unused.values())

    def includes(self, values: Array) -> bool:
        return any(key in self._unused for key, _, _ in _buffers_of(values))

    def own_index(self, index: pd.Index) -> pd.Index:
        """An equal index that is no slice."""
        if not any(map(self.includes, _index_arrays(index))):
            return index.copy()
        if isinstance(index.array, pd.arrays.ArrowExtensionArray):
            return pd.Index(copied_out(index.array), name=index.name, copy=False)
        return index.copy(deep=True)


def copied_out(values: Array) -> Array:
    """A copy with buffers of its own. It keeps the order of the axes in memory."""
    if isinstance(values, pd.arrays.ArrowExtensionArray):
        column = values.__arrow_array__()
        chunks = [pa.concat_arrays([chunk]) for chunk in column.chunks]
        return values.dtype.__from_arrow__(pa.chunked_array(chunks, column.type))
    return values.copy(order="K") if isinstance(values, np.ndarray) else values.copy()


def _index_arrays(index: pd.Index) -> list[Array]:
    if isinstance(index, pd.MultiIndex):
        return []
    return [] if isinstance(index, pd.RangeIndex) else [index.array]


def _buffers_of(values: Array) -> list[tuple[int, int, int]]:
    """For each buffer: a key, its size, and the bytes of it that ``values`` uses."""
    if isinstance(values, pd.arrays.ArrowExtensionArray):
        column = values.__arrow_array__()
        # Not every type can tell the size of a slice.
        try:
            used = column.nbytes
        except pa.ArrowException:
            return []
        buffers = (buffer for chunk in column.chunks for buffer in chunk.buffers() if buffer)
        first = next(buffers, None)
        return [(first.address, column.get_total_buffer_size(), used)] if first else []
    array = pandas_compat.numpy_inside(values)
    owner = array
    while owner is not None and isinstance(owner.base, np.ndarray):
        owner = owner.base
    # Memory that NumPy doesn't own may be a mapped file, which a copy would bring into RAM.
    owned = owner is not None and owner.flags.owndata
    return [(id(owner), owner.nbytes, array.nbytes)] if owned else []
