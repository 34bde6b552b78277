"""Saving columns that are slices, without the rest of their buffers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from memguard.rescue.parts import PIECE_BYTES, Call, Items, Reduction


def reduce(value: Any, is_written: Callable[[object], bool]) -> Reduction | None:
    if type(value) is not pa.ChunkedArray:
        return None
    return Call(pa.chunked_array, Items(_chunks(value)), value.type)


def _chunks(column: Any) -> Iterator[Any]:
    for chunk in column.iterchunks():
        if chunk.get_total_buffer_size() <= 1.25 * chunk.nbytes:
            yield chunk
            continue
        step = max(len(chunk) * PIECE_BYTES // max(chunk.nbytes, 1), 1)
        for start in range(0, len(chunk), step):
            # Arrow's own allocator would reserve a gigabyte for a new thread.
            yield pa.concat_arrays([chunk.slice(start, step)], pa.system_memory_pool())
