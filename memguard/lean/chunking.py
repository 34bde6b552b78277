"""``chunks``: a table too large for memory, as frames that all have the dtypes of the whole."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd

from memguard import host
from memguard.lean.calls import quiet
from memguard.lean.concat import convert, same_dtype
from memguard.lean.discovery import find_streams, naming
from memguard.lean.parquet_stream import ParquetStream
from memguard.lean.parts import (
    Array,
    Dtype,
    NotLean,
    Part,
    Store,
    array_of,
    index_over,
    join_pieces,
    missing_values,
    put_together,
)
from memguard.lean.readers import pandas_reader, stream_for
from memguard.lean.sql_stream import SqlStream
from memguard.lean.streams import Layout, Seen, Stream, settled_parts, survey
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
    reader; a CSV's separator, decimal mark, encoding and title rows are worked out unless given.

    With ``reader`` (``pd.read_csv``, ``pd.read_parquet``, ...) nothing is worked out, and the
    chunks add up to exactly ``reader(source, **options)``, or to ``pd.concat`` of it over a list.

    Text files are read twice, first to learn the dtypes, unless ``dtype`` covers every column.
    """
    if rows is not None and not (pd.api.types.is_integer(rows) and rows > 0):
        raise ValueError(f"rows= takes a positive whole number, not {rows!r}.")
    if isinstance(columns, str):
        raise TypeError(f"columns= takes a list, such as [{columns!r}].")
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
    if reader is pd.read_parquet and columns is not None:
        options = {**options, "columns": columns}
    streams: list[Stream] = []
    for one in source if isinstance(source, list | tuple) else [source]:
        if reader is pd.read_parquet:
            streams.append(ParquetStream(one, options, rows))
        else:
            streams.append(stream_for(reader, one, options, rows))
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
        columns = _without_padding(layouts)
    labels, dtypes = _as_concat(layouts) if exact else _agreed(streams, layouts, columns)
    if columns is not None:
        if absent := [name for name in columns if name not in labels]:
            raise ValueError(f"{streams[0].name} has no column {absent[0]!r}.")
        chosen = labels.get_indexer_for(columns)
        labels, dtypes = labels[chosen], [dtypes[k] for k in chosen]
    done = 0
    for stream, layout in zip(streams, layouts, strict=True):
        with _explained(stream.name), naming(stream.name):
            parts = (_aligned(part, labels, dtypes) for part in settled_parts(stream, layout))
            for chunk in _recut(parts, rows, size):
                if not exact and not stream.indexed:
                    chunk.index = pd.RangeIndex(done, done + len(chunk))
                done += len(chunk)
                chunk.attrs = layout.attrs
                yield chunk
                del chunk
    if not done:  # A loop that joins its results needs one to start from.
        empty = [[missing_values(0, dtype)] for dtype in dtypes]
        yield put_together(Part(labels, pd.RangeIndex(0), empty))


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except NotLean as reason:
        raise ValueError(f"{name} can't be read in chunks: {reason}.") from None


def _without_padding(layouts: list[Layout]) -> list[Hashable] | None:
    """The real columns, where separators at the end of every line make nameless, empty ones."""
    real = []
    for layout in layouts:
        seen = [column for column in layout.seen if not column.in_index]
        while (
            len(seen) > 1 and seen[-1].label == f"Unnamed: {len(seen) - 1}" and not seen[-1].valid
        ):
            seen.pop()
        real.append([column.label for column in seen])
    padded = any(len(some) < len(one.labels) for some, one in zip(real, layouts, strict=True))
    return real[0] if padded and all(set(some) == set(real[0]) for some in real) else None


def _as_concat(layouts: list[Layout]) -> tuple[pd.Index, list[Dtype]]:
    """The columns and dtypes that ``pd.concat`` of the whole files would have."""
    if len(layouts) == 1:
        return layouts[0].labels, layouts[0].dtypes[len(layouts[0].index_names) :]
    models = []
    for layout in layouts:
        rows = min(len(layout.counted), 1)
        pairs = zip(layout.seen, layout.dtypes, strict=True)
        row = [[_example(seen, dtype)[:rows]] for seen, dtype in pairs if not seen.in_index]
        models.append(put_together(Part(layout.labels, pd.RangeIndex(rows), row)))
    with quiet():
        model = pd.concat(models)
    return model.columns, list(model.dtypes)


def _example(seen: Seen, dtype: Dtype) -> Array:
    """One value of a column: null only if the column is known to have nothing else."""
    if seen.valid or len(seen.blank[0]):
        return convert((seen.valid or seen.blank)[0], dtype)
    return np.zeros(1, dtype) if isinstance(dtype, np.dtype) else missing_values(1, dtype)


def _agreed(
    streams: list[Stream], layouts: list[Layout], columns: list[Hashable] | None
) -> tuple[pd.Index, list[Dtype]]:
    """One dtype for each column of shards that must make one table."""
    labels, first = layouts[0].labels, streams[0].name
    if len(layouts) == 1:
        return _as_concat(layouts)
    if all(stream.has_optional_columns for stream in streams):
        labels = labels.append([layout.labels for layout in layouts[1:]]).unique()
    else:
        wanted = labels if columns is None else pd.Index(columns)
        for stream, layout in zip(streams, layouts, strict=True):
            if len(absent := wanted.difference(layout.labels, sort=False)):
                beside = f", which {first} has" if absent[0] in labels else ""
                raise ValueError(f"{stream.name} has no column {absent[0]!r}{beside}.")
            if columns is None and len(extra := layout.labels.difference(labels, sort=False)):
                raise ValueError(
                    f"{stream.name} has a column {extra[0]!r}, which {first} lacks."
                    " Pass columns= to choose those that they share."
                )
    if columns is not None:
        labels = labels[labels.isin(columns)]
    return labels, [_agreed_dtype(label, streams, layouts) for label in labels]


def _agreed_dtype(label: Hashable, streams: list[Stream], layouts: list[Layout]) -> Dtype:
    whole, origin = Seen(label, in_index=False), ""
    for stream, layout in zip(streams, layouts, strict=True):
        if not len(layout.counted):
            continue
        if label not in layout.labels:
            whole.note(np.full(1, np.nan))
            continue
        position = len(layout.index_names) + layout.labels.get_loc(label)
        seen, dtype = layout.seen[position], layout.dtypes[position]
        example = _example(seen, dtype)
        if seen.valid or not len(seen.blank[0]):
            whole.note(example, valid=True)
            origin = origin or f"{dtype} in {stream.name}"
        else:
            whole.note(example)
        try:
            whole.whole_dtype()
        except NotLean:
            raise ValueError(
                f"Column {label!r} is {dtype} in {stream.name} but {origin}."
                " Pass dtype= to choose one, or columns= to leave it out."
            ) from None
    return whole.whole_dtype() if whole.valid or whole.blank else np.dtype(object)


def _aligned(part: Part, labels: pd.Index, dtypes: list[Dtype]) -> Part:
    places = range(len(labels)) if part.labels.equals(labels) else part.labels.get_indexer(labels)
    columns = []
    for place, dtype in zip(places, dtypes, strict=True):
        values = missing_values(len(part.index), dtype) if place < 0 else part.columns[place][0]
        columns.append([values if same_dtype(values.dtype, dtype) else convert(values, dtype)])
    return Part(labels, part.index, columns)


def _recut(parts: Iterable[Part], rows: int | None, size: int) -> Iterator[pd.DataFrame]:
    """Pieces of any length as frames of ``rows`` rows, or of about ``size`` bytes."""
    store = Store()
    columns: list[list[Array]] = []
    indexes: list[pd.Index] = []
    filled = 0.0  # the share of a chunk that is waiting

    def take(labels: pd.Index) -> pd.DataFrame:
        store.close()
        index = _end_to_end(indexes)
        indexes.clear()
        return put_together(Part(labels, index, columns))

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


def _row_bytes(part: Part) -> int:
    rows, size = max(len(part.index), 1), 1.0
    for (values,) in part.columns:
        if values.dtype == np.dtype(object):
            some = pd.Series(values[:: max(rows // 100, 1)], dtype=object)
            size += some.memory_usage(index=False, deep=True) / max(len(some), 1)
        else:
            size += values.nbytes / rows
    return int(size)
