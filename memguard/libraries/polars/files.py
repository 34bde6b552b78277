"""Describes polars' eager reads of files. Their samples are Arrow tables."""

from __future__ import annotations

import glob
import os
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv
import pyarrow.dataset as ds

from memguard.sizes import MB
from memguard.sources import feather, parquet
from memguard.sources.arrow_cost import dimensions, ranged
from memguard.sources.calls import bind, is_path, local_path
from memguard.sources.csv_arrow import ArrowCsvLoad
from memguard.sources.load import Cost, Load, Unsized
from memguard.sources.tables import TableLoad, arrow_bytes

# The functions here that describe a call of polars' function of the same name.
READERS = ("read_csv", "read_parquet", "read_ipc")
# polars holds text as views of 16 bytes, in which up to 12 bytes of text fit.
_VIEW_BYTES, _INLINE_BYTES = 16, 12
# Its thread pools and its allocator's arenas.
_START = 30 * MB
# What a read holds of two Parquet row groups for each thread, by their compressed size.
_PAGES_SHARE = 0.6
# The room to spare in the buffers that the pieces of any other file are parsed into.
_SPARE_SHARE = 0.25
_TYPES = {
    **{f"Int{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"UInt{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"Float{bits}": f"float{bits}" for bits in (32, 64)},
    "String": "string",
    "Boolean": "bool",
}


class PolarsLoad(Load):
    """A read by polars.

    ``sample`` gives a ``pyarrow.Table``, and ``result_bytes`` the size of polars' frame.
    """

    def __init__(self, inner: TableLoad, most: int | None, files: float = 1) -> None:
        self.inner = inner
        rows = round(inner.rows * files)
        self.rows = rows if most is None else min(most, rows)
        self.rows_error = inner.rows_error + 0.05 * (files != 1) if self.rows == rows else 0.0
        self.row_bytes, self.basis = inner.row_bytes, inner.basis
        self.from_metadata = inner.from_metadata
        self._is_whole = self.rows == inner.rows

    def prepare(self, count: int) -> None:
        self.inner.prepare(count)

    def sample(self, count: int) -> Any:
        return self.inner.sample(min(count, self.rows))

    def result_bytes(self, sample: Any) -> int:
        sizes = arrow_bytes(sample, self.rows)
        for field, column in zip(sample.schema, sample.columns, strict=True):
            if field.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
                lengths = pc.binary_length(column)
                long = pc.sum(lengths.filter(pc.greater(lengths, _INLINE_BYTES))).as_py() or 0
                apart = long / max(len(sample), 1)
                if isinstance(self.inner, parquet.ParquetLoad):
                    # Views point into a dictionary, so text takes no more than its pages do.
                    apart = min(apart, self.inner.source.stored[field.name].pages)
                sizes[field.name] = self.rows * (_VIEW_BYTES + apart)
        return int(sum(sizes.values()))

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        cause = dimensions(self.rows, sample.num_columns)
        start = min(_START, result_bytes)
        if isinstance(self.inner, parquet.ParquetLoad):
            # Each thread holds the compressed and the decompressed pages of a row group.
            source = self.inner.source
            group = max((group.rows for group in source.layout.groups), default=0)
            compressed = sum(stored.compressed for stored in source.stored.values())
            buffers = min(self.rows, 2 * group * pa.cpu_count()) * compressed * _PAGES_SHARE
        else:
            buffers = _SPARE_SHARE * result_bytes
        working, error = start + buffers, start + buffers / 2
        return ranged(result_bytes, working, error, cause, retained=working, reusable=False)

    def column(self, name: Any) -> Iterator[Any] | None:
        return self.inner.column(name) if self._is_whole else None


def _expand(source: Any, options: dict[str, Any]) -> Any:
    """The files that a source names. polars reads all the files that a pattern matches."""
    if is_path(source) and options.get("glob", True) and glob.has_magic(str(source)):
        return sorted(glob.glob(os.path.expanduser(source), recursive=True)) or source
    return source


def _named(columns: Any, load: TableLoad) -> Any:
    names = load.sample(1).schema.names
    return [names[column] if isinstance(column, int) else column for column in columns]


def read_parquet(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    source, columns = _expand(options["source"], options), options.get("columns")
    # Only a folder is taken for a hive dataset, unless the call says otherwise.
    hive = options.get("hive_partitioning")
    hive = is_path(source) and os.path.isdir(source) if hive is None else hive
    reading = {"partitioning": ds.HivePartitioning.discover() if hive else None}
    if columns and not all(isinstance(column, str) for column in columns):
        columns = _named(columns, parquet.read_source(source, reading))
    inner = parquet.read_source(source, reading | {"columns": columns})
    return PolarsLoad(inner, options.get("n_rows"))


def read_ipc(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    inner = feather.of_source(options["source"], options.get("columns"))
    return PolarsLoad(inner, options.get("n_rows"))


def _column_types(options: dict[str, Any]) -> dict[str, Any]:
    given = options.get("schema") or options.get("schema_overrides") or options.get("dtypes") or {}
    if not hasattr(given, "items"):
        raise Unsized("its types are given by position")
    types = {}
    for name, dtype in given.items():
        kind = (dtype if isinstance(dtype, type) else type(dtype)).__name__
        if kind in ("Categorical", "Enum"):
            types[name] = pa.dictionary(pa.int32(), pa.string())
        elif kind in _TYPES:
            types[name] = pa.type_for_alias(_TYPES[kind])
    return types


def read_csv(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    source, files = _expand(options["source"], options), 1.0
    if isinstance(source, list):
        sizes = [os.path.getsize(local_path(path)) for path in source]
        source, files = source[0], sum(sizes) / max(sizes[0], 1)
    encoding = options.get("encoding", "utf8").removesuffix("-lossy")
    reading = pacsv.ReadOptions(
        skip_rows=options.get("skip_rows", 0),
        skip_rows_after_names=options.get("skip_rows_after_header", 0),
        autogenerate_column_names=not options.get("has_header", True),
        encoding=encoding,
    )
    parsing = pacsv.ParseOptions(
        delimiter=options.get("separator", ","),
        quote_char=options.get("quote_char", '"') or False,
        newlines_in_values=True,
    )
    converting = pacsv.ConvertOptions(column_types=_column_types(options))
    call = {"read_options": reading, "parse_options": parsing, "convert_options": converting}
    inner = ArrowCsvLoad({"input_file": source, **call})
    inferred = inner.read_rows(min(inner.rows, 256)).schema
    # Unlike Arrow, polars leaves dates as text unless asked.
    as_text = [
        field.name
        for field in inferred
        if options.get("infer_schema") is False
        or options.get("infer_schema_length") == 0
        or (pa.types.is_temporal(field.type) and not options.get("try_parse_dates"))
    ]
    converting.column_types = dict.fromkeys(as_text, pa.string()) | converting.column_types
    columns = options.get("columns") or []
    converting.include_columns = [inferred.names[c] if isinstance(c, int) else c for c in columns]
    return PolarsLoad(inner, options.get("n_rows"), files)
