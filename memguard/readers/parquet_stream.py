"""``pd.read_parquet`` in pieces."""

from __future__ import annotations

from collections.abc import Generator, Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from memguard.readers.narrow_types import narrow_to
from memguard.readers.parquet_plan import ParquetPlan
from memguard.readers.parquet_shards import BATCH_ROWS, ParquetShard, ShardReader
from memguard.readers.parts import Dtype, array_of
from memguard.readers.streams import Number, Seen, SettledTypes, Stream


class ParquetStream(Stream):
    """Its dtypes come from metadata, and from a scan of only the columns that leave a doubt."""

    def __init__(self, path: Any, options: Mapping[str, Any], max_rows: int | None = None):
        self.plan = ParquetPlan(path, options)
        self.name = self.plan.name
        self.indexed = bool(self.plan.index_fields)
        self._max_rows = max_rows or BATCH_ROWS

    def frames(self) -> Generator[pd.DataFrame, None, None]:
        self.plan.apply_filters()
        if self.plan.schema.names:
            for table in self.tables(self.plan.schema.names):
                yield self._narrowed(self.plan.to_pandas(table))
        else:  # A table without columns has no length.
            for start in range(0, self.plan.rows, self._max_rows):
                rows = min(self._max_rows, self.plan.rows - start)
                yield self.plan.template.reindex(pd.RangeIndex(rows))
        if not self.plan.rows:
            yield self._narrowed(self.plan.template.copy())

    def numbers(self, labels: list[Hashable]) -> Generator[tuple[Number, ...], None, None]:
        names = [self.plan.fields[self.plan.template.columns.get_loc(label)] for label in labels]
        for table in self.tables(names):
            for row in zip(*(column.to_pylist() for column in table.columns), strict=True):
                yield tuple(number if number == number else None for number in row)

    def is_typed(self, label: Hashable) -> bool:
        return not self.plan.may_round(label)

    def settle(self, survey: list[Seen]) -> list[Dtype] | None:
        return [column.whole_dtype() for column in survey]

    def known_layout(self) -> SettledTypes | None:
        plan = self.plan
        plan.apply_filters()
        seen = self.unseen(plan.template)
        stored = [*self._levels(), *plan.fields]
        for column, name, values in zip(seen, stored, self.arrays(plan.template), strict=True):
            if plan.rows and self._depends_on_values(name, values.dtype):
                telling = plan.to_pandas(self._telling_rows(name))
                values = array_of(telling.index if column.in_index else telling.iloc[:, 0])
            column.blank.append(values[:0])
            if plan.may_round(column.label):
                limits = np.iinfo(plan.schema.field(name).type.to_pandas_dtype())
                column.widen(*(plan.stated_bounds(name, nulls=True) or (limits.min, limits.max)))
        for position, dtype in plan.narrowed.items():
            seen[len(self._levels()) + position].blank = [array_of(pd.Series([], dtype=dtype))]
        dtypes = [column.blank[0].dtype for column in seen]
        counted = pd.RangeIndex(plan.rows) if self.indexed else plan.index()
        names = [column.label for column in seen if column.in_index]
        return SettledTypes(
            plan.template.columns, names, dtypes, counted, seen, plan.template.attrs
        )

    def tables(self, names: Sequence[str]) -> Iterator[pa.Table]:
        """These columns of the result, a few rows at a time."""
        plan = self.plan
        schema = pa.schema([plan.schema.field(name) for name in names], plan.schema.metadata)
        for shard in plan.shards:
            keys = ds.get_partition_keys(shard.fragment.partition_expression)
            constants = [name for name in names if name in keys]
            row = plan.scanner(shard, constants).head(1) if constants else None
            fields = [field for field in schema if field.name not in keys]
            # With only partition columns to read, a column of nulls counts the rows.
            for arrays in self._batches(shard, fields or [pa.field("", pa.null())]):
                columns = dict(zip((field.name for field in fields), arrays, strict=False))
                if row is not None:
                    repeated = row.take(np.zeros(len(arrays[0]), np.int8))
                    columns |= {name: repeated[name] for name in constants}
                if len(arrays[0]):
                    yield pa.table([columns[name] for name in names], schema=schema)

    def _narrowed(self, frame: pd.DataFrame) -> pd.DataFrame:
        for position, dtype in self.plan.narrowed.items():
            values = array_of(frame.iloc[:, position])
            frame.isetitem(position, narrow_to(values, dtype, frame.columns[position]))
        return frame

    def _batches(self, shard: ParquetShard, fields: list[pa.Field]) -> Iterator[list[pa.Array]]:
        rows = min(max(4 * BATCH_ROWS // len(fields), 1024), self._max_rows, BATCH_ROWS)
        with ShardReader(shard) as reader:
            yield from reader.batches(fields, rows)

    def _levels(self) -> list[str]:
        described = (self.plan.schema.pandas_metadata or {}).get("index_columns", [])
        return [name for name in described if name in self.plan.index_fields]

    def _depends_on_values(self, name: str, dtype: Dtype) -> bool:
        if isinstance(dtype, pd.CategoricalDtype):
            return True
        can_widen = isinstance(dtype, np.dtype) and dtype.kind in "biu"
        return can_widen and self.plan.stated_nulls(name) is not False

    def _telling_rows(self, name: str) -> pa.Table:
        """A null if the column has one, and a row for each of its dictionaries."""
        rows: list[pa.Table] = []
        dictionary = None
        for table in self.tables([name]):
            values = table.column(0).chunk(0)
            if pa.types.is_dictionary(values.type):
                if dictionary is None or not values.dictionary.equals(dictionary):
                    rows.append(table.take([0]))
                dictionary = values.dictionary
            elif values.null_count:
                return table.take([0, pc.index(values.is_null(), True).as_py()])
            elif not rows:
                rows.append(table.take([0]))
        return pa.concat_tables(rows)
