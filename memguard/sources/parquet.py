"""Parquet, read through pandas or pyarrow."""

from __future__ import annotations

import inspect
import io
import os
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from memguard.sources import parquet_cost, parquet_layout
from memguard.sources.arrow_cost import TableRead
from memguard.sources.calls import bind, local_path, require_local
from memguard.sources.load import Load, Unsized
from memguard.sources.parquet_rows import ParquetRows
from memguard.sources.tables import TableLoad, changes_with_nulls, pandas_converter

_DATASET_OPTIONS = (
    "schema",
    "filters",
    "read_dictionary",
    "partitioning",
    "ignore_prefixes",
    "coerce_int96_timestamp_unit",
    "binary_type",
    "list_type",
)
_TEXT = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
# How far off a row count is when some files of a folder stand for the others.
_FOOTER_SAMPLE_ERROR = 0.05
# To pick rows, up to this many bytes are decoded, a batch at a time.
_PICKED_BYTES = 2**29


class ParquetLoad(TableLoad):
    """A read of some columns of Parquet files, after a filter."""

    basis = "Parquet metadata and a sample of rows"

    def __init__(
        self,
        layout: parquet_layout.ParquetLayout,
        columns: Sequence[str] | None,
        condition: Any,
        reading: parquet_cost.ReadMode,
        convert: Callable[[Any], Any] | None = None,
    ) -> None:
        names = layout.schema.names if columns is None else list(columns)
        present = set(layout.schema.names)
        if not all(isinstance(name, str) and name in present for name in names):
            raise Unsized("it asks for columns that are not at the top level of the file")
        self.schema = pa.schema(map(layout.schema.field, names), layout.schema.metadata)
        self.source = ParquetRows(layout, names, condition)
        self.reading, self.convert = reading, convert
        matches = self.source.matches
        self.rows = round(layout.rows * layout.scale * matches.share)
        self.rows_error = matches.error + _FOOTER_SAMPLE_ERROR * (layout.scale > 1)
        self.row_bytes = max(1, round(self.source.decoded_bytes(names)))
        in_full = condition is None and layout.scale == 1
        self.can_pick = in_full and self.rows * self.row_bytes <= _PICKED_BYTES
        plain = [field.name for field in self.schema if changes_with_nulls(field)]
        self.nullable = layout.with_nulls(plain) - set(self.source.tested)

    def stand_for(self, rows: int) -> None:
        self.source.layout.stretch = rows / max(self.rows, 1)
        super().stand_for(rows)

    def read_rows(self, count: int) -> Any:
        if not count or not self.schema.names:
            return self.schema.empty_table()
        columns = self.source.read(count)
        return pa.table([columns[name] for name in self.schema.names], schema=self.schema)

    def pick(self, positions: Any) -> Callable[[], Any]:
        self.prepare(1)
        columns = self.source.at(positions)
        table = pa.table([columns[name] for name in self.schema.names], schema=self.schema)
        return partial(self._result, table, np.arange(len(table)))

    def least_bytes(self, name: str) -> float:
        # Text is never much larger in its pages than decoded, whatever the encoding.
        is_text = self.source.layout.schema.field(name).type in _TEXT
        return (
            self.source.stored[name].pages - 4 if is_text and self.source.matches.share == 1 else 0
        )

    def table_read(self, arrow: dict[str, float]) -> TableRead:
        batched = self.chunk_rows is not None
        return parquet_cost.table_read(self.source, self.reading, arrow, self.result_rows, batched)

    def column(self, name: Any) -> Iterator[Any] | None:
        if name not in self.schema.names or self.source.layout.scale > 1:
            return None
        return self.source.column(name)


def _with_index(columns: Any, schema: Any) -> Any:
    """pandas' reads add the stored index to the chosen columns."""
    if columns is None:
        return None
    stored = (schema.pandas_metadata or {}).get("index_columns", [])
    return [*columns, *(name for name in stored if isinstance(name, str) and name not in columns)]


def _scan(
    dataset: Any, condition: Any, options: dict[str, Any], convert: Any = None
) -> ParquetLoad:
    if not isinstance(dataset, ds.FileSystemDataset):
        raise Unsized(f"a {type(dataset).__name__} has no files to size")
    if not isinstance(dataset.format, ds.ParquetFileFormat):
        raise Unsized("only datasets of Parquet files can be sized")
    require_local(dataset.filesystem if dataset.files != ["<Buffer>"] else None)
    columns = options.get("columns")
    if isinstance(columns, dict):
        raise Unsized("its columns are computed while reading")
    if options.get("use_pandas_metadata"):
        columns = _with_index(columns, dataset.schema)
    reading = parquet_cost.ReadMode(
        scans=True,
        threaded=bool(options.get("use_threads", True)),
        buffers_ahead=bool(options.get("pre_buffer", True)) and not options.get("memory_map"),
    )
    layout = parquet_layout.of_dataset(dataset, condition)
    return ParquetLoad(layout, columns, condition, reading, convert)


def read_source(source: Any, options: dict[str, Any], convert: Any = None) -> ParquetLoad:
    """A path, a list of paths or a buffer, with the options of ``pyarrow.parquet.read_table``."""
    require_local(options.get("filesystem"))
    if options.get("decryption_properties") is not None:
        raise Unsized("it is encrypted")
    given = {name: options[name] for name in _DATASET_OPTIONS if name in options}
    dataset = pq.ParquetDataset(parquet_layout.local_source(source), **given)
    return _scan(dataset._dataset, dataset._filter_expression, options, convert)


def pandas_read_parquet(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs) | {"use_pandas_metadata": True}
    require_local(options.get("filesystem"))
    if not isinstance(options["path"], list | io.BytesIO) and os.path.isfile(
        local_path(options["path"])
    ):
        # pandas opens a single file itself, so the folders above it give no partition columns.
        options["partitioning"] = None
    load = read_source(options["path"], options, pandas_converter(options))
    if options.get("engine") == "fastparquet":
        load.reading = parquet_cost.ReadMode(fills_frame=True)
    return load


def read_table(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    options.setdefault("use_pandas_metadata", function.__name__ == "read_pandas")
    return read_source(options["source"], options)


def parquet_dataset_read(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    options.setdefault("use_pandas_metadata", function.__name__ == "read_pandas")
    return _scan(options["self"]._dataset, options["self"]._filter_expression, options)


def dataset_read(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = dict(zip(("self", "columns", "filter", "batch_size"), args, strict=False)) | kwargs
    dataset, condition = options["self"], options.get("filter")
    # Dataset.filter() keeps its condition aside, and such a dataset won't list its files.
    earlier = getattr(dataset, "_scan_options", {}).get("filter")
    if earlier is not None:
        raise Unsized("the dataset has a filter of its own")
    load = _scan(dataset, condition, options)
    if function.__name__ == "to_batches":
        _in_batches(load, options.get("batch_size", 2**17), across_groups=False)
    return load


def file_read(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    file, columns = options["self"], options.get("columns")
    if options.get("use_pandas_metadata"):
        columns = _with_index(columns, file.schema_arrow)
    if columns is not None:
        present = set(file.schema_arrow.names)
        columns = [name for name in columns if name.partition(".")[0] in present or name in present]
    groups = [options["i"]] if "i" in options else options.get("row_groups")
    reading = parquet_cost.ReadMode(
        threaded=bool(options.get("use_threads", True)),
        # An open file doesn't tell its options, so they are taken to be the defaults.
        buffers_ahead=inspect.signature(pq.ParquetFile).parameters["pre_buffer"].default,
    )
    load = ParquetLoad(parquet_layout.of_file(file, groups), columns, None, reading)
    if function.__name__ == "iter_batches":
        _in_batches(load, options.get("batch_size", 2**16), across_groups=True)
    return load


def _in_batches(load: ParquetLoad, size: int, *, across_groups: bool) -> None:
    largest = max((group.rows for group in load.source.layout.groups), default=1)
    load.chunk_rows = size if across_groups else min(size, largest)
    load.convert = _as_batch


def _as_batch(table: Any) -> Any:
    arrays = [column.combine_chunks() for column in table.columns]
    return pa.RecordBatch.from_arrays(arrays, schema=table.schema)
