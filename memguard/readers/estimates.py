"""What the lean readers need beyond their result, for the forecaster.

The constants are fitted to the last column of ``benchmarks/readers.py``.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from memguard.readers import parquet_fill, whole_tables
from memguard.readers.calls import quiet, split_call
from memguard.readers.chunking import chunks, streams_of
from memguard.readers.csv_stream import CsvStream
from memguard.readers.json_stream import JsonStream
from memguard.readers.parquet_plan import ParquetPlan
from memguard.readers.parquet_stream import ParquetStream
from memguard.readers.parts import NotLean
from memguard.readers.sql_stream import SqlStream
from memguard.readers.streams import Stream
from memguard.sizes import MB

_PATHS_EXAMINED = 8
_ARROW_START = 6 * MB
# What the allocators keep as chunks come and go: a fixed part, and copies of a chunk's text.
_BETWEEN_CHUNKS = 10 * MB
_TEXT_LEFT_BEHIND = 2.5
_FILTER_SCAN = 20 * MB
# A column in pandas' own conversion is held as Arrow, with room to grow, beside its result.
_CONVERSION = 1.5
_PAGES_A_COLUMN = 2 * MB
_PYTHON_ROWS = 30 * MB
_PARSED_JSON_A_BYTE = 20


def working_memory(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> int | None:
    """The resident bytes that a call of a lean reader needs at its peak beyond its result.

    None if the call will be handed to pandas. Reads only metadata and the heads of files.
    For ``chunks`` it leaves out the chunk being made and the one that the loop still holds, and
    None means that the call will fail.
    """
    try:
        with quiet():
            if function is chunks:
                return _for_chunks(*split_call(function, args, kwargs))
            reader, paths, options = whole_tables.reads_in(function, args, kwargs)
            if function is whole_tables.read_many and reads_part_by_part(reader, options):
                return 0
            return _for_reads(reader, list(paths), options)
    except whole_tables.PARQUET_FAILURES:
        return None


def reads_part_by_part(reader: Callable[..., Any], options: Mapping[str, Any]) -> bool:
    """Whether ``read_many`` calls this reader on each path, instead of a lean one of its own."""
    reader = whole_tables.pandas_reader(reader)
    try:
        if reader is not pd.read_parquet:
            whole_tables.check_streams(reader, options)
    except NotLean:
        return True
    return False


def _for_reads(reader: Callable[..., Any], paths: list[Any], options: Mapping[str, Any]) -> int:
    some = paths[:: max(math.ceil(len(paths) / _PATHS_EXAMINED), 1)]
    if reader is not pd.read_parquet:
        streams = [whole_tables.stream_for(reader, path, options) for path in some]
        for stream in streams:
            stream.is_kept = True
        return max(map(_for_stream, streams))
    plans = [ParquetPlan(path, options) for path in some]
    scale = len(paths) / len(some)
    flat_bytes = [
        plan.rows * sum(dtype.itemsize for dtype in plan.flat_fields().values()) for plan in plans
    ]
    workers = parquet_fill.workers_for(int(sum(flat_bytes) * scale))
    stored = sum(plan.stored_bytes(name) for plan in plans[:1] for name in plan.fields[:50])
    working = _ARROW_START + min(workers * parquet_fill.WORKER_BYTES, stored)
    if plans[0].filtered:
        working += _FILTER_SCAN + int(sum(plan.rows for plan in plans) * scale) // 8
    # Conversions come first, so they can use the room that the blocks take later.
    converted = max(_largest_conversion(plan) for plan in plans) - sum(flat_bytes) * scale
    if len(plans) > 1 and not parquet_fill.are_alike(plans):
        return working + max(flat_bytes)
    return working + max(int(converted), 0)


def _largest_conversion(plan: ParquetPlan) -> float:
    groups = parquet_fill.converted_groups(plan, plan.flat_fields())
    index = sum(map(plan.stored_bytes, plan.index_fields))
    return _CONVERSION * max([index, *(size for _, size in groups)])


def _for_stream(stream: Stream) -> int:
    if isinstance(stream, CsvStream):
        return stream.working_memory()
    if isinstance(stream, JsonStream):
        return min(_PARSED_JSON_A_BYTE * (stream.size or _PYTHON_ROWS), _PYTHON_ROWS)
    if isinstance(stream, ParquetStream):
        plan = stream.plan
        pages = (
            min(plan.stored_bytes(name) // max(len(plan.shards), 1), _PAGES_A_COLUMN)
            for name in plan.fields
        )
        return _ARROW_START + 2 * parquet_fill.WORKER_BYTES + sum(pages)
    assert isinstance(stream, SqlStream)
    return _PYTHON_ROWS


def _for_chunks(source: Any, options: dict[str, Any]) -> int:
    rows, columns, reader = (options.pop(name, None) for name in ("rows", "columns", "reader"))
    if isinstance(source, list | tuple):
        source = source[:_PATHS_EXAMINED]
    streams = streams_of(source, columns, reader, options, rows)[:_PATHS_EXAMINED]
    texts = [stream.piece_size()[1] for stream in streams if isinstance(stream, CsvStream)]
    left_behind = _BETWEEN_CHUNKS + round(_TEXT_LEFT_BEHIND * max(texts, default=0))
    return max(map(_for_stream, streams)) + left_behind
