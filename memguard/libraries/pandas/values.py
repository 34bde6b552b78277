"""pandas' frames, Series, indexes and extension arrays as tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.libraries.arrow.values import take_chunks
from memguard.libraries.pandas import compat
from memguard.values.table_types import TableType
from memguard.values.tables import Array

# For ``rehearsal.sampling.wrappers``.
cached_columns = compat.cached_columns
indexer_of = compat.indexer_of
selection_of = compat.selection_of


class PandasArray(TableType):
    """An index or an extension array."""

    def shape(self, value: Any) -> tuple[int, ...]:
        return tuple(value.shape)

    def take_rows(self, value: Any, positions: Array) -> Any:
        return value.take(positions)

    def arrays(self, value: Any) -> Iterator[Array]:
        return (part for part in _storage(value) if isinstance(part, np.ndarray))

    def nbytes(self, value: Any) -> int:
        return sum(int(part.nbytes) for part in _storage(value))

    def replaceable_column(self, value: Any) -> Any:
        is_array = isinstance(value, pd.api.extensions.ExtensionArray)
        return compat.arrow_column_of(value) if is_array else None

    def replace_column(self, value: Any, column: Any) -> None:
        compat.set_arrow_column(value, column)


class PandasTable(PandasArray):
    """A frame or a Series."""

    def take_rows(self, value: Any, positions: Array) -> Any:
        if len(positions) == len(value):
            # pandas answers a request for every row in order with a view.
            taken = value.take(positions[::-1]).take(np.arange(len(value))[::-1])
        elif any(map(_is_chunked, compat.blocks_of(value))):
            taken = compat.take_by_block(value, positions, _take)
        else:
            taken = value.take(positions)
        compat.forget_parent(taken)
        if isinstance(value.index, pd.RangeIndex) and len(positions) <= len(value):
            taken.index = value.index[: len(positions)]
        return taken

    def as_frame(self, value: Any) -> Any:
        return value if isinstance(value, pd.DataFrame) else None

    def part(self, value: Any, rows: slice, labels: Sequence[Any]) -> Any:
        if isinstance(value, pd.Series):
            return value.iloc[rows]
        return value.iloc[rows].iloc[:, [label in labels for label in value.columns]]


def table_type(kind: type) -> TableType | None:
    if issubclass(kind, pd.DataFrame | pd.Series):
        return PandasTable()
    return PandasArray() if issubclass(kind, pd.Index | pd.api.extensions.ExtensionArray) else None


def _storage(value: Any) -> Iterator[Any]:
    """The NumPy arrays and Arrow columns that hold a value's rows."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, pd.DataFrame | pd.Series):
        for part in (*compat.blocks_of(value), value.index):
            yield from _storage(part)
    elif isinstance(value, pd.MultiIndex):
        yield from value.codes
    elif isinstance(value, pd.Index):
        if not isinstance(value, pd.RangeIndex):
            yield from _storage(compat.values_of(value))
    elif (column := compat.arrow_column_of(value)) is not None:
        yield column
    else:
        yield from (part for part in compat.parts_of(value) if isinstance(part, np.ndarray))


def _is_chunked(block: Any) -> bool:
    return getattr(compat.arrow_column_of(block), "num_chunks", 1) > 1


def _chunks_of(column: Any) -> list[Any]:
    return list(getattr(column, "chunks", [column]))


def _take(block: Any, positions: Array) -> Any:
    if _is_chunked(block):
        taken, half = take_chunks(compat.arrow_column_of(block), positions), len(positions) // 2
        # In chunks like the whole, since picking any rows from those first joins them.
        chunks = [*_chunks_of(taken[:half]), *_chunks_of(taken[half:])]
        return pd.array(pa.chunked_array(chunks, taken.type), dtype=block.dtype)
    return block.take(positions, axis=1) if block.ndim == 2 else block.take(positions)
