"""What one ``pd.read_parquet`` call will return and where it lies, worked out from metadata."""

from __future__ import annotations

import os
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from memguard.readers.narrow_types import narrowed_positions
from memguard.readers.parquet_shards import ParquetShard
from memguard.readers.parts import UNKNOWN_PANDAS, Dtype, NotLean, arrays_of, is_flat
from memguard.values import pandas_compat

# Arguments for pandas and for the scan; and those that shape the dataset.
_CALL_OPTIONS = {"engine", "columns", "filters", "dtype_backend", "use_threads", "pre_buffer"}
_DATASET_OPTIONS = {"partitioning", "ignore_prefixes", "schema", "read_dictionary", "memory_map"}


class ParquetPlan:
    """The files, columns and dtypes of one read.

    Raises ``NotLean`` for a read that is left to pandas, and what pandas would for a bad one.
    """

    def __init__(self, path: Any, options: Mapping[str, Any]) -> None:
        options = {name: value for name, value in options.items() if value is not None}
        asked = options.pop("dtype", {})
        path = _checked(path, options)
        self.backend = options.get("dtype_backend")
        self.threads = bool(options.get("use_threads", True))
        self.filtered = "filters" in options
        # No row passes this filter, so pandas checks the call and gives the columns for nothing.
        self.template = pd.read_parquet(path, **{**options, "filters": pc.scalar(False)})
        shaping = {name: options[name] for name in _DATASET_OPTIONS & options.keys()}
        if isinstance(path, str) and os.path.isfile(path):
            shaping["partitioning"] = None  # pandas opens the file, so its folders say nothing.
        filters = options.get("filters")
        self.filter = None if filters is None else pq.filters_to_expression(filters)
        self.dataset = pq.ParquetDataset(path, filters=self.filter, pre_buffer=False, **shaping)
        nothing = pq.ParquetDataset(path, filters=pc.scalar(False), **shaping)
        self.schema = nothing.read(options.get("columns"), use_pandas_metadata=True).schema
        described = (self.schema.pandas_metadata or {}).get("index_columns", [])
        self.index_fields = [name for name in self.schema.names if name in described]
        # The stored name of each column of the result.
        self.fields = [name for name in self.schema.names if name not in self.index_fields]
        known = set(self.dataset.schema.names)
        if len(set(self.fields) & known) != len(self.fields) or len(known) != len(
            self.dataset.schema
        ):
            raise NotLean("columns are repeated, or picked from inside a struct")
        if len(self.fields) != self.template.shape[1]:
            raise NotLean("its pandas metadata doesn't match its columns")
        # The narrower dtypes that the caller has asked for, by position.
        self.narrowed = narrowed_positions(self.template, asked)
        self.shards = [shard for f in self.dataset.fragments if (shard := self._shard(f))]
        # Whether a read of no columns has any rows depends on the writer and on pyarrow's version.
        self.bare = None if self.schema.names else pd.read_parquet(path, **options)
        self.empty_columns = arrays_of(self.template)
        keys = (ds.get_partition_keys(shard.fragment.partition_expression) for shard in self.shards)
        self.partitions = {name for names in keys for name in names}
        self.name = os.path.basename(os.path.normpath(path)) if isinstance(path, str) else "Parquet"

    @property
    def rows(self) -> int:
        if self.bare is not None:
            return len(self.bare)
        return sum(shard.rows for shard in self.shards)

    def apply_filters(self) -> None:
        """Find the rows that pass, at a bit for each."""
        if self.filter is None or all(shard.mask is not None for shard in self.shards):
            return
        for shard in self.shards:
            passes = {"keep": pc.coalesce(self.filter, pc.scalar(False))}
            table = self.scanner(shard, passes).to_table()
            shard.keep_only(table["keep"])
        self.shards = [shard for shard in self.shards if shard.rows]

    def scanner(self, shard: ParquetShard, columns: Any) -> ds.Scanner:
        return ds.Scanner.from_fragment(
            shard.fragment,
            schema=self.dataset.schema,
            columns=columns,
            batch_readahead=0,
            use_threads=False,
            memory_pool=pa.system_memory_pool(),
        )

    def flat_fields(self) -> dict[int, Dtype]:
        """By position, the columns that can be copied straight to a block; as if without nulls."""
        return {
            position: values.dtype
            for position, (name, values) in enumerate(
                zip(self.fields, self.empty_columns, strict=True)
            )
            if name not in self.partitions
            and _copies_as(self.schema.field(name).type, values.dtype)
        }

    def stated_nulls(self, name: str) -> bool | None:
        """Whether a column of the result has nulls, if the statistics tell."""
        certain = True
        for shard in self.shards:
            if name not in shard.leaves:
                return True
            for chunk in shard.chunks(name):
                statistics = chunk.statistics
                if statistics is None or not statistics.has_null_count:
                    certain = False
                elif statistics.null_count:
                    if not self.filtered:
                        return True
                    certain = False
        return False if certain else None

    def stated_bounds(self, name: str, *, nulls: bool = False) -> tuple[int, int] | None:
        """Bounds on a column of integers from the statistics; with nulls, only if ``nulls``."""
        if not nulls and self.stated_nulls(name) is not False:
            return None
        bounds = [0]
        for statistics in (chunk.statistics for s in self.shards for chunk in s.chunks(name)):
            if (
                statistics is None
                or not statistics.has_min_max
                or not isinstance(statistics.min, int)
            ):
                return None
            bounds += [statistics.min, statistics.max]
        return min(bounds), max(bounds)

    def may_round(self, label: Hashable) -> bool:
        """Whether this column or index is stored as 64-bit integers, and given no other dtype."""
        return label in self._long_labels

    @cached_property
    def _long_labels(self) -> set[Hashable]:
        columns = enumerate(zip(self.template.columns, self.fields, strict=True))
        stored = {label: name for k, (label, name) in columns if k not in self.narrowed}
        stored |= dict(zip(self.template.index.names, self.index_fields, strict=False))
        long = (pa.int64(), pa.uint64())
        return {label for label, name in stored.items() if self.schema.field(name).type in long}

    def stored_bytes(self, name: str) -> int:
        """Roughly the size of a column in Arrow."""
        sizes = (chunk.total_uncompressed_size for s in self.shards for chunk in s.chunks(name))
        return int(sum(sizes)) + 8 * self.rows

    def read(self, names: Sequence[str], *, threads: bool = False) -> pa.Table:
        table = self.dataset.read(list(names), use_threads=threads and self.threads)
        return table.replace_schema_metadata(self.schema.metadata) if names else table

    def index(self) -> pd.Index:
        if self.bare is not None:
            return self.bare.index
        if self.index_fields:
            return self.to_pandas(self.read(self.index_fields)).index.copy(deep=True)
        for stored in (self.schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(stored, dict):
                bounds = stored["start"], stored["stop"], stored["step"]
                if len(range(*bounds)) == self.rows:
                    return pd.RangeIndex(*bounds, name=stored["name"])
        return pd.RangeIndex(self.rows)

    def to_pandas(self, table: pa.Table) -> pd.DataFrame:
        """pandas' own conversion."""
        if (convert := pandas_compat.arrow_converter(self.backend)) is None:
            raise NotLean(UNKNOWN_PANDAS)
        return convert(table)

    def _shard(self, fragment: Any) -> ParquetShard | None:
        metadata = fragment.metadata
        groups = list(range(metadata.num_row_groups))
        if self.filter is not None:
            fragment = fragment.subset(self.filter, schema=self.dataset.schema)
            groups = [group.id for group in fragment.row_groups]
        rows = sum(metadata.row_group(group).num_rows for group in groups)
        return ParquetShard(fragment, metadata, groups, rows, rows) if rows else None


def _checked(path: Any, options: Mapping[str, Any]) -> str | list[str]:
    if unknown := options.keys() - _CALL_OPTIONS - _DATASET_OPTIONS:
        raise NotLean(f"{min(unknown)}= is not supported")
    engine = options.get("engine", "auto")
    if (pd.get_option("io.parquet.engine") if engine == "auto" else engine) not in (
        "auto",
        "pyarrow",
    ):
        raise NotLean("only the pyarrow engine is supported")
    paths = path if isinstance(path, list) else [path]
    if not paths or not all(isinstance(one, str | os.PathLike) for one in paths):
        raise NotLean("it is not a local file or folder")
    names = [os.path.expanduser(os.fspath(one)) for one in paths]
    if not all(os.path.isfile(name) or os.path.isdir(name) for name in names):
        raise NotLean("it is not a local file or folder")
    return names if isinstance(path, list) else names[0]


def _copies_as(stored: pa.DataType, dtype: Dtype) -> bool:
    if pa.types.is_timestamp(stored):
        zoned = isinstance(dtype, pd.DatetimeTZDtype)
        return bool(dtype.unit == stored.unit if zoned else dtype == np.dtype(f"M8[{stored.unit}]"))
    plain = (pa.types.is_integer, pa.types.is_floating, pa.types.is_boolean, pa.types.is_duration)
    if not any(test(stored) for test in plain) or pa.types.is_float16(stored):
        return False
    return is_flat(dtype) and bool(dtype == stored.to_pandas_dtype())
