"""Saving frames from their buffers.

polars' own pickling copies a frame twice, and raises while a query that was interrupted still runs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import polars as pl

from memguard.rescue import arrow_columns
from memguard.rescue.parts import PIECE_BYTES, Call, Items, Reduction

_ROWS = PIECE_BYTES // 4


def reduce(value: Any, is_written: Callable[[object], bool]) -> Reduction | None:
    if type(value) is pl.DataFrame and value.width:
        return Call(pl.DataFrame, value.to_dict())
    if type(value) is not pl.Series:
        return None
    try:
        kind = arrow_columns.type_of(value)
    except arrow_columns.UnknownLayout:
        return None
    table = Call(arrow_columns.table, kind, Items(_chunks(value, kind)))
    frame = Call(pl.from_arrow, table, rechunk=False)
    return Call(pl.Series.alias, Call(pl.DataFrame.to_series, frame), value.name)


def _chunks(column: Any, kind: arrow_columns.Layout) -> Iterator[arrow_columns.Layout]:
    # Categories are numbered afresh for an export, which copies them.
    is_copied = kind[5] is not None
    pieces = (column.slice(start, _ROWS) for start in range(0, len(column), _ROWS))
    for piece in pieces if is_copied else [column]:
        yield from arrow_columns.chunks_of(piece, kind, copy=is_copied)
