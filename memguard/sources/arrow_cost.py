"""The memory of a read that builds an Arrow table, and of turning that table into a frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import pyarrow as pa

from memguard.sizes import MB
from memguard.sources.footprint import Footprint, total_bytes
from memguard.sources.load import Cost

# Thread stacks, heaps and lookup tables of the first read. They are kept for later ones.
_START = 8 * MB
# mimalloc and jemalloc round buffers up to size classes, and commit memory in huge pages.
_POOL_START = 40 * MB
_POOL_ROUNDING = 0.06
# An entry of the table that `to_pandas` finds equal strings with: a slot, an offset and a pointer.
_MEMO_ENTRY = 28
# The share of a reader's freed buffers that such a pool keeps, and the error of a read with it.
_POOL_KEEPS, _POOL_ERROR = 0.65, 0.1
# The share of freed buffers that glibc keeps, for those below each size.
_MALLOC_KEEPS = ((6 * MB, 0.95), (2**25, 0.6))
_LEAST_ERROR = 0.05


@dataclass(frozen=True)
class TableRead:
    """What a reader holds on the way to an Arrow table."""

    table: float
    # Beyond the table, at the reader's peak.
    buffers: float
    # The part of `buffers` that malloc keeps once they are freed.
    left: float
    # The part of `table` that malloc would keep, were it freed.
    table_left: float
    # Bytes that may or may not be held, as threads happen to run.
    uncertainty: float = 0.0


def uses_malloc() -> bool:
    return bool(pa.default_memory_pool().backend_name == "system")


def kept_by_malloc(buffer: float) -> float:
    """The share of freed buffers of this size that glibc keeps in the heaps of other threads.

    It maps a buffer on its own, and gives it back, if none so large was freed before; always so
    from 32 MiB. Smaller ones are pinned by whatever was allocated after them.
    """
    return next((share for below, share in _MALLOC_KEEPS if buffer < below), 0.0)


def ranged(result: float, working: float, uncertainty: float, cause: str, **rest: Any) -> Cost:
    """A cost whose range is ``uncertainty`` either way, and never claims better than 5%."""
    working = max(working, 0)
    margin = uncertainty + _LEAST_ERROR * (result + working)
    rest["retained"] = int(min(max(rest.get("retained", 0), 0), working))
    low, high = max(0, working - margin), working + margin
    return Cost(int(working), int(low), int(high), cause=cause, **rest)


def dimensions(rows: int, columns: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)} x {columns:,} column{'s' * (columns != 1)}"


def shared_bytes(columns: Sequence[Footprint], arrow: Mapping[str, float], rows: int) -> float:
    """What a frame takes over from its table without a copy."""
    shared = 0.0
    for column in columns:
        if column.is_arrow:
            # pandas' `str` widens the offsets, and keeps only the characters.
            offsets = 0 if isinstance(column.dtype, pd.ArrowDtype) else 8 * rows
            shared += min(column.array - offsets, arrow.get(str(column.name), column.array))
    return shared


def conversion_bytes(columns: Sequence[Footprint], arrow: Mapping[str, float], rows: int) -> float:
    """What ``to_pandas`` holds at its peak beyond the table and the finished frame.

    To share equal strings it keeps a copy of each distinct one, for one column at a time.
    """
    peak, unmade = 0.0, sum(column.objects for column in columns)
    for column in columns:
        unmade -= column.objects
        if column.objects and column.holds_text:
            each = arrow.get(str(column.name), 0) / max(rows, 1) + _MEMO_ENTRY
            peak = max(peak, column.distinct * each - unmade)
    return peak


def cost(
    read: TableRead,
    columns: Sequence[Footprint],
    arrow: Mapping[str, float],
    rows: int,
    result: int,
) -> Cost:
    """The cost of a read whose result is its table or, given ``columns``, a frame made from it."""
    start = min(_START, read.table + read.buffers)
    if not uses_malloc():
        # These allocators give memory back only after a delay, and only while they are in use.
        start += min(_POOL_START, read.table + read.buffers) + _POOL_ROUNDING * read.table
        left = max(read.left, _POOL_KEEPS * read.buffers)
        uncertainty = read.uncertainty + _POOL_ERROR * (read.table + read.buffers)
        read = replace(read, left=left, table_left=read.table, uncertainty=uncertainty)
    uncertainty = read.uncertainty + start / 2
    cause = dimensions(rows, len(arrow))
    if not columns:
        retained = start + read.left
        return ranged(
            result, start + read.buffers, uncertainty, cause, retained=retained, reusable=False
        )
    freed = max(0.0, read.table - shared_bytes(columns, arrow, rows))
    # The conversion runs partly in the threads whose heaps hold what the reader left.
    smaller, larger = sorted([read.left, conversion_bytes(columns, arrow, rows)])
    converting = freed + larger + smaller / 2
    reading = read.table + read.buffers - total_bytes(columns)
    if converting > reading and freed > result / 4:
        cause += ", held as Arrow and as pandas at once"
    retained = start + read.left + freed * read.table_left / max(read.table, 1)
    working = start + max(converting, reading)
    return ranged(result, working, uncertainty, cause, retained=retained, reusable=False)
