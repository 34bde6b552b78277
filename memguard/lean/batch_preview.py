"""What a call of ``batches`` would come to, from the heads of its files, for the forecaster."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from memguard.lean import batching
from memguard.lean.batch_forms import Frames, Pairs, row_bytes
from memguard.lean.chunking import chunks, streams_of
from memguard.lean.estimates import working_memory
from memguard.lean.parquet_stream import ParquetStream
from memguard.lean.spool import Rows
from memguard.lean.streams import Stream


@dataclass(frozen=True)
class Preview:
    form: Frames | Pairs
    head: Rows
    # Roughly, for text files.
    rows: float
    row_bytes: float
    buffer: int
    # What reading the files takes.
    parsing: float


def preview_of(source: Any, options: dict[str, Any], **given: Any) -> Preview:
    target, columns, reader = given["target"], given["columns"], given["reader"]
    batching.check_arguments(target, columns, given["batch_size"], given["seed"], options)
    features = None if columns is None else list(columns)
    wanted = batching.columns_to_read(target, features)
    streams = streams_of(source, wanted, reader, options, batching.HEAD_ROWS)
    head = batching.head_of(streams)
    if head is None:
        raise ValueError(f"{str(source)[:200]} has no rows.")
    buffer, parsed = batching.buffer_bytes(given["buffer"]), row_bytes(head)
    piece = batching.piece_rows(buffer, parsed)
    reading = {**options, "rows": piece, "columns": wanted, "reader": reader}
    line = len(head.iloc[:20].to_csv(header=False, index=False)) / min(len(head), 20)
    rows = max(sum(_rows_in(stream, line) for stream in streams), len(head))
    parsing = (working_memory(chunks, (source,), reading) or 0) + min(piece, rows) * parsed
    form = batching.form_for(head, target, features, str(source)[:200])
    packed, packed_bytes = form.pack(head if wanted is None else head[wanted])
    return Preview(form, packed, rows, packed_bytes, buffer, parsing)


def _rows_in(stream: Stream, line_bytes: float) -> float:
    return (
        stream.plan.rows if isinstance(stream, ParquetStream) else (stream.size or 0) / line_bytes
    )
