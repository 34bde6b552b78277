"""Counts the pages that writes reach in memory that is only reserved, as `np.zeros`' is.

The low end counts only what is sure to be written, so that a guess never refuses a cell.
"""

from __future__ import annotations

import math
import weakref
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.sampling.wrappers import indexer_of
from memguard.values.tables import Array, is_table, owner_of, tables_in

_PAGE = 4096
# NumPy asks for these for its large arrays, and gets them on most Linux systems.
_HUGE_PAGE = 2 << 20
_ALL = ByteRange(1, 1, 1)
_ANY_PART = ByteRange(1, 0, 1)


def note_written(tables: Any, context: RunContext, share: ByteRange = _ALL) -> None:
    for table in tables_in(tables):
        if context.ledger.has_untouched(table):
            _touch(table, share, context)


def _touch(table: Any, share: ByteRange, context: RunContext) -> None:
    part = 1.0
    if isinstance(table, np.ndarray):
        part = min(1, context.full_bytes(table) / max(context.full_bytes(owner_of(table)), 1))
    # A view with gaps may lie in all of its array's pages, and a loop's views may cover them.
    spread = part < 1 and (context.loop_lengths or not table.flags.forc)
    most = _ALL if spread else share.times(part)
    context.ledger.touch(table, ByteRange(most.best, share.low * part, most.high))


def _in_place(call: Call, context: RunContext) -> Any:
    note_written(next(call.operands(), None), context)
    return PASS


def _at_places(call: Call, context: RunContext) -> Any:
    """Count `np.add.at`, `put` and others, which may write to any part of an array."""
    note_written(next(filter(is_table, call.operands()), None), context, _ANY_PART)
    return PASS


def _store(call: Call, context: RunContext) -> Any:
    container, key = call.args[:2]
    _, table = indexer_of(container)
    if not is_table(table) or not context.ledger.has_untouched(table):
        return PASS
    scaled_shape = context.scaled_shapes.of(table)
    if not isinstance(table, np.ndarray) or scaled_shape is None or not table.ndim:
        _touch(table, _ALL if _is_whole(key) else _ANY_PART, context)
        return PASS
    keys, shape = _by_axis(key, table.ndim), scaled_shape.full
    if abs(table.strides[0]) < abs(table.strides[-1]):
        keys, shape = keys[::-1], shape[::-1]
    row_bytes = max(math.prod(shape[1:]) * table.itemsize, 1)
    rows = _share_of_rows(keys[0], shape[0], row_bytes, context)
    picked = list(map(_rows, keys, shape))
    written = math.prod(len(part) if part else 1 for part in picked[1:]) * table.itemsize
    # Without huge pages, a write to a part of each row reaches only the small pages that it is in.
    share = ByteRange(rows.best, rows.low * min(max(written, _PAGE) / row_bytes, 1), rows.high)
    if context.loop_lengths:
        _touch_in_loop(call.site, table, picked, share, context)
    else:
        _touch(table, share, context)
    return PASS


def _touch_in_loop(
    site: int, table: Array, picked: list[range | None], share: ByteRange, context: RunContext
) -> None:
    """Count all rounds' writes at the first. They are sure once the second goes on from it."""
    owner = owner_of(table)
    place = site, id(owner)
    if place not in context.first_writes:
        context.first_writes[place] = picked
        weakref.finalize(owner, context.first_writes.pop, place, None)
        rounds, size = math.prod(context.loop_lengths), max(context.full_bytes(table), 1)
        best = 1 if context.open_ended_loops or picked[0] is None else min(share.best * rounds, 1)
        _touch(
            table,
            ByteRange(best, share.low, min(max(best, rounds * _HUGE_PAGE / size), 1)),
            context,
        )
    elif first := context.first_writes[place]:
        context.first_writes[place] = []
        moved = [(a, b) for a, b in zip(first, picked, strict=True) if a != b]
        if len(moved) == 1 and _follows(*moved[0]) and not context.open_ended_loops:
            items = math.prod(len(part) if part else 1 for part in first)
            context.ledger.confirm(table, items * table.itemsize * context.loop_lengths[-1])


def _follows(first: range | None, second: range | None) -> bool:
    return first is not None and second is not None and second.start == first.stop


def _by_axis(key: Any, axes: int) -> list[Any]:
    keys = [part for part in (key if type(key) is tuple else (key,)) if part is not None]
    if not any(part is Ellipsis for part in keys):
        keys.append(Ellipsis)
    rest = [slice(None)] * (axes - len(keys) + 1)
    return [one for part in keys for one in (rest if part is Ellipsis else [part])][:axes]


def _is_whole(key: Any) -> bool:
    parts = key if type(key) is tuple else (key,)
    return all(part is Ellipsis or (type(part) is slice and part == slice(None)) for part in parts)


def _rows(key: Any, length: float) -> range | None:
    """The real positions that a number or a slice picks."""
    if isinstance(key, int | np.integer):
        return range(at_full_size(key), at_full_size(key) + 1)
    if type(key) is not slice:
        return None
    return range(round(length))[slice(*map(at_full_size, (key.start, key.stop, key.step)))]


def _share_of_rows(key: Any, length: float, row_bytes: float, context: RunContext) -> ByteRange:
    length = max(length, 1)
    if (rows := _rows(key, length)) is not None:
        return ByteRange.within(min(len(rows) / length, 1))
    places, scaled_shape = np.asarray(key), context.scaled_shapes.of(key)
    ratio = scaled_shape.ratio if scaled_shape else 1
    if not places.size:
        return ByteRange()
    if places.dtype == bool:
        return ByteRange(1, float(places.mean()), 1)
    if places.dtype.kind not in "iu":
        return _ANY_PART
    distinct, count = np.unique(places), places.size * ratio
    if np.ptp(distinct) + 1 == len(distinct) == places.size:
        return ByteRange.within(min(count / length, 1))
    # The rest may repeat the sample's positions, or each lie in a page of its own.
    most = min(count * max(_HUGE_PAGE / row_bytes, 1) / length, 1)
    return ByteRange(most, min(len(distinct) / length, 1), most)


RULES: Rules = [
    ("*", "__setitem__", _store),
    (
        "numpy pandas",
        "fill copyto shuffle __iadd__ __isub__ __imul__ __itruediv__ __ior__",
        _in_place,
    ),
    ("numpy pandas", "at fill_diagonal place put putmask", _at_places),
]
