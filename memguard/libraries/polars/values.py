"""polars' frames and Series as tables."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from memguard.libraries.polars import compat
from memguard.values.table_types import Buffer, TableType, Unsendable, table_type_of
from memguard.values.tables import Array

# polars would pickle the function in such an expression itself, with all that it refers to.
_CALLS_PYTHON = re.compile(r"(udf|map\w*|anonymous\w*|fold\w*|reduce\w*)\(", re.IGNORECASE)


class PolarsTable(TableType):
    """A polars frame or Series."""

    def shape(self, value: Any) -> tuple[int, ...]:
        return tuple(value.shape)

    def take_rows(self, value: Any, positions: Array) -> Any:
        if len(positions) * 2 > len(value) or not len(positions):
            return value[positions]
        # polars' own gather first joins all the chunks of a nested column into one.
        runs = np.split(positions, np.flatnonzero(np.diff(positions) != 1) + 1)
        slices = [value.slice(int(run[0]), len(run)) for run in runs]
        return sys.modules["polars"].concat(slices).rechunk()[np.arange(len(positions))]

    def nbytes(self, value: Any) -> int:
        return int(value.estimated_size())

    def as_frame(self, value: Any) -> Any:
        return value.to_pandas() if len(value.shape) == 2 else None

    def part(self, value: Any, rows: slice, labels: Sequence[Any]) -> Any:
        return value[rows].select(list(labels))

    def for_pickling(self, value: Any) -> Any:
        if any(column.dtype == sys.modules["polars"].Object for column in columns_of(value)):
            raise Unsendable("a column of Python objects")
        # Pickling may rearrange a frame's chunks.
        return value.clone()

    def hidden_buffers(self, value: Any) -> Iterator[Buffer]:
        for place, column in enumerate(columns_of(value)):
            # Where polars doesn't tell, a number that is no other buffer's address.
            address = compat.address_of(column) or -(id(value) << 24 | place)
            yield Buffer(address, int(column.estimated_size()), lumped=True)


def table_type(kind: type) -> TableType | None:
    polars = sys.modules["polars"]
    return PolarsTable() if issubclass(kind, polars.DataFrame | polars.Series) else None


def check_sendable(value: Any) -> None:
    """Raise ``Unsendable`` for a query whose pickle would bring whole frames or functions."""
    polars = sys.modules["polars"]
    if isinstance(value, polars.LazyFrame):
        raise Unsendable("a `LazyFrame`")
    if isinstance(value, polars.Expr) and _CALLS_PYTHON.search(str(value)):
        raise Unsendable("an expression that calls a Python function")


def is_polars(value: object) -> bool:
    return isinstance(table_type_of(type(value)), PolarsTable)


def columns_of(table: Any) -> list[Any]:
    return list(table.get_columns()) if len(table.shape) == 2 else [table]
