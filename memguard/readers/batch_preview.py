"""What a call of ``batches`` would come to, from the heads of its files, for the forecaster."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from memguard.readers import batching
from memguard.readers.batch_forms import Frames, Pairs, row_bytes
from memguard.readers.chunking import chunks, streams_of
from memguard.readers.csv_stream import line_bytes
from memguard.readers.discovery import paths_in
from memguard.readers.estimates import working_memory
from memguard.readers.parquet_stream import ParquetStream
from memguard.readers.spool import Rows, taken
from memguard.readers.streams import Stream
from memguard.values import pandas_compat

_FILES_TRIED = 2
# Usual for a table's text.
_COMPRESSION = 3


@dataclass(frozen=True)
class Preview:
    """The first rows of a call of ``batches``, and its sizes."""

    form: Frames | Pairs
    head: Rows
    # Roughly, for text files.
    rows: float
    row_bytes: float
    buffer: int
    # What reading the files takes.
    parsing: float

    def batch(self, positions: Any) -> Any:
        return self.form.unpack(taken(self.head, positions))


def preview_of(source: Any, options: dict[str, Any], **given: Any) -> Preview:
    target, columns, reader = given["target"], given["columns"], given["reader"]
    batching.check_arguments(target, columns, given["batch_size"], given["seed"], options)
    features = None if columns is None else list(columns)
    wanted = batching.columns_to_read(target, features)
    source, ratio = _largest_files(source, reader)
    streams = streams_of(source, wanted, reader, options, batching.HEAD_ROWS)
    head = batching.head_of(streams)
    if head is None:
        raise ValueError(f"{str(source)[:200]} has no rows.")
    buffer, parsed = batching.buffer_bytes(given["buffer"]), row_bytes(head)
    piece = batching.piece_rows(buffer, parsed)
    reading = {**options, "rows": piece, "columns": wanted, "reader": reader}
    paths = source if isinstance(source, list | tuple) else [source]
    # Empty shards of JSON lines have no stream.
    counted = (_rows_in(*pair, options) for pair in zip(streams, paths, strict=False))
    rows = max(ratio * sum(counted), len(head))
    parsing = (working_memory(chunks, (source,), reading) or 0) + min(piece, rows) * parsed
    form = batching.form_for(head, target, features, str(source)[:200])
    packed, packed_bytes = form.pack(head if wanted is None else head[wanted])
    return Preview(form, packed, rows, packed_bytes, buffer, parsing)


def _largest_files(source: Any, reader: Any) -> tuple[Any, float]:
    """The files to open, and how many times more there is in all of them."""
    paths = paths_in(source) if reader is None else batching.with_glob_expanded(source)
    if not isinstance(paths, list | tuple) or not all(map(os.path.isfile, paths)):
        return paths, 1
    sizes = {path: os.path.getsize(path) for path in paths}
    tried = sorted(sizes, key=sizes.__getitem__)[-_FILES_TRIED:]
    return tried, sum(map(sizes.__getitem__, paths)) / max(sum(map(sizes.__getitem__, tried)), 1)


def _rows_in(stream: Stream, path: Any, options: dict[str, Any]) -> float:
    if isinstance(stream, ParquetStream):
        return stream.plan.rows
    line = line_bytes(path, options)
    packed = _COMPRESSION if pandas_compat.may_be_compressed(path) else 1
    return (stream.size or 0) * packed / line if line else 0
