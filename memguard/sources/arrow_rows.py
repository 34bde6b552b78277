"""Rows out of an Arrow table."""

from __future__ import annotations

from typing import Any

import pyarrow as pa

from memguard.sources.runs import Positions

_VIEWS = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}


def take(table: Any, places: Positions) -> Any:
    """``table.take``, which pyarrow lacks for the views that polars writes its text as."""
    try:
        return table.take(places)
    except pa.ArrowNotImplementedError:
        plain = [
            field.with_type(
                next((to for view, to in _VIEWS.items() if field.type == view), field.type)
            )
            for field in table.schema
        ]
        first, last = (int(places[0]), int(places[-1])) if len(places) else (0, -1)
        return (
            table[first : last + 1].cast(pa.schema(plain)).take(places - first).cast(table.schema)
        )


def size_of(column: Any) -> int:
    try:
        return int(column.nbytes)
    except pa.ArrowTypeError:
        # pyarrow 18 can't tell which bytes a column of views refers to.
        return int(column.get_total_buffer_size())
