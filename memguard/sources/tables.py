"""What formats that are read as an Arrow table have in common."""

from __future__ import annotations

import json
from abc import abstractmethod
from collections.abc import Callable, Set
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from memguard.sources import arrow_cost
from memguard.sources.arrow_rows import size_of, take
from memguard.sources.calls import quietly
from memguard.sources.footprint import Footprint, footprints, total_bytes
from memguard.sources.load import Cost, Load, Unsized
from memguard.sources.runs import Positions, stretched
from memguard.values import pandas_compat

# Enough rows to tell a column of many values from one of unique values.
_PROFILE_ROWS = 8_192
_PROFILE_BYTES = 2**20


def rows_to_keep(count: int, rows: int, row_bytes: float) -> int:
    """How many rows a load reads and keeps for a sample of ``count``."""
    return min(rows, max(count, 1, min(_PROFILE_ROWS, int(_PROFILE_BYTES / max(row_bytes, 1)))))


def pandas_converter(options: dict[str, Any]) -> Callable[[Any], Any]:
    """How pandas' Parquet and Feather readers turn a table into a frame, given their options."""
    backend = options.get("dtype_backend")
    if options.get("use_nullable_dtypes") is True:
        backend = "numpy_nullable"
    backend = backend if isinstance(backend, str) else None
    convert = pandas_compat.arrow_converter(backend, options.get("to_pandas_kwargs"))
    if convert is None:
        raise Unsized("memguard doesn't know this version of pandas")
    return convert


def _with_range_index_of(table: Any, rows: int) -> Any:
    """Shorten a stored RangeIndex, which pyarrow ignores, name and all, if its length is off."""
    metadata = table.schema.metadata or {}
    if b'"range"' not in metadata.get(b"pandas", b""):
        return table
    stored = json.loads(metadata[b"pandas"])
    for index in stored["index_columns"]:
        if (
            isinstance(index, dict)
            and len(range(index["start"], index["stop"], index["step"])) == rows
        ):
            index["stop"] = index["start"] + len(table) * index["step"]
    return table.replace_schema_metadata({**metadata, b"pandas": json.dumps(stored)})


def with_nulls(table: Any, names: set[str]) -> Any:
    """One null anywhere turns a column of integers into floats, and one of flags into objects.

    So each such column among ``names`` is given a null, if it has none.
    """
    last = pa.array(np.arange(len(table)) == len(table) - 1)
    for at, field in enumerate(table.schema):
        if field.name in names and changes_with_nulls(field) and not table.column(at).null_count:
            table = table.set_column(at, field, pc.if_else(last, None, table.column(at)))
    return table


def changes_with_nulls(field: Any) -> bool:
    return bool(pa.types.is_integer(field.type) or pa.types.is_boolean(field.type))


class TableLoad(Load):
    """A read that gives an Arrow table, which ``convert`` may turn into a frame."""

    convert: Callable[[Any], Any] | None = None
    # Columns that are known to have a null somewhere.
    nullable: Set[str] = frozenset()
    _kept: Any = None
    _columns: list[Footprint] | None = None

    @abstractmethod
    def read_rows(self, count: int) -> Any:
        """A table of ``count`` rows from all over the source."""

    @abstractmethod
    def table_read(self, arrow: dict[str, float]) -> arrow_cost.TableRead:
        """What the reader holds, given the bytes of each column of its table."""

    def _adjust(self, table: Any) -> Any:
        """Give a sample whatever the types of the whole read depend on."""
        nulls = {
            name
            for name, column in zip(table.schema.names, self._kept.columns, strict=True)
            if column.null_count
        }
        return with_nulls(table, nulls | self.nullable) if len(table) < self.rows else table

    def prepare(self, count: int) -> None:
        wanted = rows_to_keep(count, self.rows, self.row_bytes)
        if self._kept is None or len(self._kept) < wanted:
            with quietly():
                self._kept, self._columns = self.read_rows(wanted), None

    def sample(self, count: int) -> Any:
        self.prepare(count)
        places = stretched(len(self._kept), min(count, self.rows))
        return self._result(self._kept, places)

    def _result(self, rows: Any, places: Positions) -> Any:
        """The call's result for those rows of a table."""
        with quietly():
            table = self._adjust(take(rows, places))
            if self.convert is None:
                return table
            return self.convert(_with_range_index_of(table, self.rows))

    def arrow_bytes(self) -> dict[str, float]:
        """Each column of the whole result, or of one chunk, as Arrow."""
        self.prepare(1)
        sizes = arrow_bytes(self._kept, self.result_rows)
        return {name: size + self._missed(name, size) for name, size in sizes.items()}

    def least_bytes(self, name: str) -> float:
        """A floor on a column's bytes for each row, where metadata gives one."""
        return 0.0

    def _missed(self, name: str, sampled: float) -> float:
        return max(0.0, self.least_bytes(name) * self.result_rows - sampled)

    def _corrected(self, column: Footprint, sampled: dict[str, float]) -> Footprint:
        """Add the text that lies in long values which the sample didn't meet."""
        name = str(column.name)
        missed = self._missed(name, sampled[name]) if name in sampled else 0
        if column.is_arrow:
            return replace(column, array=column.array + missed)
        return replace(column, objects=column.objects + missed) if column.objects else column

    def frame_columns(self) -> list[Footprint]:
        """Each column of the result as pandas holds it, or nothing where it is not a frame."""
        self.prepare(1)
        if self._columns is None:
            frame = self.sample(len(self._kept)) if self.convert else None
            is_frame = isinstance(frame, pd.DataFrame)
            columns = footprints(frame, self.rows, all_categories=True) if is_frame else []
            sampled = arrow_bytes(self._kept, self.rows)
            self._columns = [self._corrected(column, sampled) for column in columns]
        return self._columns

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        arrow = self.arrow_bytes()
        read, columns = self.table_read(arrow), self.frame_columns()
        return arrow_cost.cost(read, columns, arrow, self.result_rows, result_bytes)

    def result_bytes(self, sample: Any) -> int | None:
        return total_bytes(self.frame_columns()) or int(sum(self.arrow_bytes().values()))


def to_pandas(table: Any, frame: Any, rows: int) -> tuple[int, Cost]:
    """The new bytes and the cost of ``Table.to_pandas()`` at ``rows`` rows.

    ``frame`` is what the call gave for ``table``, a sample. The table itself counts in neither.
    """
    columns, arrow = footprints(frame, rows, all_categories=True), arrow_bytes(table, rows)
    result = total_bytes(columns) - int(arrow_cost.shared_bytes(columns, arrow, rows))
    working = arrow_cost.conversion_bytes(columns, arrow, rows)
    cause = arrow_cost.dimensions(rows, len(arrow)) + ", copied from Arrow to pandas"
    return result, arrow_cost.ranged(result, working, working / 2, cause)


def arrow_bytes(sample: Any, rows: int) -> dict[str, float]:
    """Each column of a table at ``rows`` rows. A dictionary's values don't grow with them."""
    sizes = {}
    for name, column in zip(sample.schema.names, sample.columns, strict=True):
        fixed = 0
        if pa.types.is_dictionary(column.type):
            fixed = sum(chunk.dictionary.nbytes for chunk in getattr(column, "chunks", [column]))
        sizes[name] = fixed + (size_of(column) - fixed) * rows / max(len(sample), 1)
    return sizes
