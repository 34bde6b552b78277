"""``chunks``: a table too large for memory, as frames that all have the dtypes of the whole."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from memguard import host
from memguard.readers.calls import naming
from memguard.readers.concat import convert, same_dtype
from memguard.readers.csv_columns import check_columns
from memguard.readers.csv_stream import CsvStream
from memguard.readers.discovery import find_streams
from memguard.readers.exact_integers import integer_dtypes, with_exact_integers
from memguard.readers.long_integers import warn_of_rounding
from memguard.readers.parquet_stream import ParquetStream
from memguard.readers.parts import (
    Array,
    ColumnPieces,
    Dtype,
    NotLean,
    Store,
    array_of,
    index_over,
    join_pieces,
    missing_values,
    put_together,
)
from memguard.readers.shard_types import agreed, as_concat, without_padding
from memguard.readers.sql_stream import SqlStream
from memguard.readers.streams import Stream, settled_parts, survey
from memguard.readers.whole_tables import pandas_reader, stream_for
from memguard.sizes import MB

# The loop holds the last chunk while the next is read, and makes temporaries from it.
SHARE_OF_FREE = 1 / 8
MAX_CHUNK_BYTES = 256 * MB
_PIECE_ROWS_WHEN_SHORT_OF_MEMORY = 8192
_SHORT_OF_MEMORY = 200 * MB


def chunks(
    source: Any,
    *,
    rows: int | None = None,
    columns: Sequence[Hashable] | None = None,
    reader: Callable[..., Any] | None = None,
    **options: Any,
) -> Iterator[pd.DataFrame]:
    """Frames from CSV, Parquet or JSON-lines files, with the same dtypes in every one.

    ``source`` is a file, a glob, a folder or a list of them. A chunk has at most ``rows`` rows,
    and by default takes an eighth of the free memory, up to 256 MB. ``options`` go to pandas'
    reader; a CSV's separator, decimal mark and title rows are worked out unless given, and text
    that isn't Unicode needs ``encoding``. Integers that a float would round stay integers.

    With ``reader`` (``pd.read_csv``, ``pd.read_parquet``, ...) nothing is worked out, and the
    chunks add up to exactly ``reader(source, **options)``, or to ``pd.concat`` of it over a list.

    Text files are read twice, first to learn the dtypes, unless ``dtype`` covers every column.
    """
    if rows is not None and not (pd.api.types.is_integer(rows) and rows > 0):
        raise ValueError(f"rows= takes a positive whole number, not {rows!r}.")
    check_columns(columns)
    for name in {"chunksize", "iterator"} & options.keys():
        raise TypeError(f"chunks takes rows= instead of {name}=.")
    columns = None if columns is None else list(columns)
    free = 0 if rows else host.budget().free
    piece_rows = rows or (_PIECE_ROWS_WHEN_SHORT_OF_MEMORY if free < _SHORT_OF_MEMORY else None)
    with _explained(str(source)[:200]):
        streams = streams_of(source, columns, reader, options, piece_rows)
    size = min(int(free * SHARE_OF_FREE), MAX_CHUNK_BYTES)
    return _chunks(streams, columns, rows, size, exact=reader is not None)


def streams_of(
    source: Any,
    columns: Sequence[Hashable] | None,
    reader: Callable[..., Any] | None,
    options: Mapping[str, Any],
    rows: int | None,
) -> list[Stream]:
    """The streams behind a call of ``chunks``. Reads only metadata and the heads of files."""
    if reader is None:
        return find_streams(source, columns, options, rows)
    reader = pandas_reader(reader)
    if reader in (pd.read_parquet, pd.read_csv, pd.read_table) and columns is not None:
        options = {**options, "columns": columns}
    streams: list[Stream] = []
    for one in source if isinstance(source, list | tuple) else [source]:
        if reader is pd.read_parquet:
            streams.append(ParquetStream(one, options, rows))
        else:
            streams.append(stream_for(reader, one, options, rows))
        if isinstance(streams[-1], CsvStream):
            streams[-1].types.can_leave_to_pandas = False
        if isinstance(streams[-1], SqlStream) and (steps := streams[-1].last_steps):
            raise NotLean(f"{min(steps)}= needs the whole result")
    if not streams:
        raise ValueError("chunks was given an empty list of files.")
    return streams


def _chunks(
    streams: list[Stream], columns: list[Hashable] | None, rows: int | None, size: int, exact: bool
) -> Iterator[pd.DataFrame]:
    layouts = []
    for stream in streams:
        with _explained(stream.name), naming(stream.name):
            layouts.append(stream.known_layout() or survey(stream))
    if not exact and columns is None:
        columns = without_padding(layouts)
    with _explained(streams[0].name):
        labels, dtypes = as_concat(layouts) if exact else agreed(streams, layouts, columns)
    if columns is not None:
        if absent := [name for name in columns if name not in labels]:
            raise ValueError(f"{streams[0].name} has no column {absent[0]!r}.")
        chosen = pd.DataFrame([range(len(labels))], columns=labels)[columns]
        labels, dtypes = chosen.columns, [dtypes[k] for k in chosen.iloc[0]]
    by_label = dict(zip(labels, dtypes, strict=True))
    integers = {} if exact else integer_dtypes(streams, layouts, by_label)
    dtypes = [integers.get(label, dtype) for label, dtype in zip(labels, dtypes, strict=True)]
    unchecked = {label for label in by_label if all(s.is_typed(label) for s in streams)}
    done = 0
    for stream, layout in zip(streams, layouts, strict=True):
        with _explained(stream.name), naming(stream.name):
            parts = with_exact_integers(settled_parts(stream, layout), stream, layout, integers)
            for chunk in _recut((_aligned(part, labels, dtypes) for part in parts), rows, size):
                if exact:
                    unchecked.update(warn_of_rounding(chunk, unchecked.__contains__))
                elif not stream.indexed:
                    chunk.index = pd.RangeIndex(done, done + len(chunk))
                done += len(chunk)
                chunk.attrs = layout.attrs
                yield chunk
                del chunk
    if not done:  # A loop that joins its results needs one to start from.
        empty = [[missing_values(0, dtype)] for dtype in dtypes]
        yield put_together(ColumnPieces(labels, pd.RangeIndex(0), empty))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except NotLean as reason:
        raise ValueError(f"{name} can't be read in chunks: {reason}.") from None


def _aligned(part: ColumnPieces, labels: pd.Index, dtypes: list[Dtype]) -> ColumnPieces:
    places = range(len(labels)) if part.labels.equals(labels) else part.labels.get_indexer(labels)
    columns = []
    for place, dtype in zip(places, dtypes, strict=True):
        values = missing_values(len(part.index), dtype) if place < 0 else part.columns[place][0]
        columns.append([values if same_dtype(values.dtype, dtype) else convert(values, dtype)])
    return ColumnPieces(labels, part.index, columns)


def _recut(parts: Iterable[ColumnPieces], rows: int | None, size: int) -> Iterator[pd.DataFrame]:
    """Pieces of any length as frames of ``rows`` rows, or of about ``size`` bytes."""
    store = Store()
    columns: list[list[Array]] = []
    indexes: list[pd.Index] = []
    filled = 0.0  # the share of a chunk that is waiting

    def take(labels: pd.Index) -> pd.DataFrame:
        store.close()
        index = _end_to_end(indexes)
        indexes.clear()
        return put_together(ColumnPieces(labels, index, columns))

    for part in parts:
        start, count, labels = 0, len(part.index), part.labels
        capacity = rows or max(size // _row_bytes(part), 1)
        while start < count:
            if not indexes:
                columns, filled = [[] for _ in part.columns], 0.0
            stop = min(count, start + max(round((1 - filled) * capacity), 1))
            for position, (values,) in enumerate(part.columns):
                columns[position].append(store.keep(position, values[start:stop]))
            indexes.append(part.index[start:stop])
            filled += (stop - start) / capacity
            start = stop
            if round((1 - filled) * capacity) < 1:
                yield take(labels)
    if indexes:
        yield take(labels)


def _end_to_end(indexes: list[pd.Index]) -> pd.Index:
    first = indexes[0]
    if first.nlevels > 1:  # `append` would infer the levels' dtypes anew.
        levels = [[index.get_level_values(k) for index in indexes] for k in range(first.nlevels)]
        return index_over([_end_to_end(level) for level in levels])
    if len(indexes) == 1 or isinstance(first, pd.RangeIndex):
        return first.append(indexes[1:])
    values = join_pieces([array_of(index) for index in indexes])
    return pd.Index(values, dtype=values.dtype, name=first.name, copy=False)


def _row_bytes(part: ColumnPieces) -> int:
    rows, size = max(len(part.index), 1), 1.0
    for (values,) in part.columns:
        if values.dtype == np.dtype(object):
            some = pd.Series(values[:: max(rows // 100, 1)], dtype=object)
            size += some.memory_usage(index=False, deep=True) / max(len(some), 1)
        else:
            size += values.nbytes / rows
    return int(size)
