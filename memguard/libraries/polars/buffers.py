"""Counts polars' buffers in the ledger, since its allocator can't be traced."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np

from memguard.libraries.polars import compat
from memguard.libraries.polars.values import columns_of, is_polars
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.findings import ByteRange

# The share of a freed buffer that jemalloc still holds, since it gives memory back only after some
# seconds, and the ends of that share's range.
LINGERS = 0.7
_LINGERS_LOW, _LINGERS_HIGH = 0.7, 1.2


class _NativeBuffer:
    """Stands for one buffer, for as long as some frame of the rehearsal uses it."""


class _InUse:
    """polars' buffers by their address, and those that each live frame uses, by its id."""

    def __init__(self) -> None:
        self.buffers: weakref.WeakValueDictionary[int, _NativeBuffer] = (
            weakref.WeakValueDictionary()
        )
        self.frames: dict[int, list[_NativeBuffer]] = {}


def follow(table: Any, context: RunContext, *, counted: bool, total: float | None = None) -> float:
    """Keep a frame's buffers in the ledger for as long as it lives. Returns the new bytes.

    ``total`` is the frame's size where a file gives it. The buffers share it by their sizes.
    """
    scaled_shape = context.scaled_shapes.of(table) if is_polars(table) else None
    in_use = context.state_of(_InUse)
    if scaled_shape is None or id(table) in in_use.frames:
        return 0
    held, new = [], []
    for column in columns_of(table):
        for address, size in compat.buffers_of(column):
            buffer = in_use.buffers.get(address)
            if buffer is None:
                buffer = in_use.buffers[address] = _NativeBuffer()
                new.append((buffer, size))
            held.append(buffer)
    in_use.frames[id(table)] = held
    weakref.finalize(table, in_use.frames.pop, id(table), None).atexit = False
    if not counted:
        return 0
    sample_bytes, error = sum(size for _, size in new), scaled_shape.error_factor
    ratio = scaled_shape.ratio if total is None else total / max(sample_bytes, 1)
    lingering = ByteRange(1, _LINGERS_LOW / error, _LINGERS_HIGH * error)
    for buffer, size in new:
        context.ledger.add_unseen(ByteRange.within(size * ratio * (1 - LINGERS), error), buffer)
        context.ledger.add_unseen(lingering.times(size * ratio * LINGERS))
    return sample_bytes * ratio


def exported_bytes(table: Any, result: Any) -> tuple[float, float]:
    """What polars allocates to give a sample to Arrow, NumPy or pandas: kept, and for a moment."""
    own = [buffer for column in columns_of(table) for buffer in compat.buffers_of(column)]

    def is_new(address: int) -> bool:
        return not any(start <= address < start + size for start, size in own)

    def new_bytes(column: Any) -> int:
        chunks = getattr(column, "chunks", [column])
        parts = (part for chunk in chunks for part in chunk.buffers() if part)
        return sum(part.size for part in parts if is_new(part.address))

    if isinstance(result, np.ndarray):
        root = result
        while isinstance(root.base, np.ndarray):
            root = root.base
        return result.nbytes * (not root.flags.owndata and is_new(result.ctypes.data)), 0
    if not hasattr(result, "iloc"):
        return sum(map(new_bytes, getattr(result, "columns", [result]))), 0
    # pandas gets its columns through Arrow, and keeps those that it doesn't convert.
    sizes = [new_bytes(column.to_arrow()) for column in columns_of(table)]
    dtypes = result.dtypes if result.ndim == 2 else [result.dtype]
    in_arrow = [getattr(dtype, "storage", "") == "pyarrow" for dtype in dtypes]
    kept = sum(size for size, stays in zip(sizes, in_arrow, strict=False) if stays)
    return kept, sum(sizes) - kept
