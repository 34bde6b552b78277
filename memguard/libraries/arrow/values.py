"""Arrow's tables and columns as tables, and the buffers behind them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.values.table_types import Buffer, TableType
from memguard.values.tables import Array

# A column in more chunks than this has only its first ones told apart.
_MOST_CHUNKS = 24


class ArrowColumn(TableType):
    def shape(self, value: Any) -> tuple[int, ...]:
        return (len(value),)

    def take_rows(self, value: Any, positions: Array) -> Any:
        chunked = isinstance(value, pa.ChunkedArray)
        return take_chunks(value, positions) if chunked else value.take(positions)

    def nbytes(self, value: Any) -> int:
        return int(value.nbytes)

    def for_pickling(self, value: Any) -> Any:
        # A slice would bring the whole of its buffers.
        is_slice = isinstance(value, pa.Array) and value.get_total_buffer_size() > 2 * value.nbytes
        return pa.concat_arrays([value]) if is_slice else value

    def hidden_buffers(self, value: Any) -> Iterator[Buffer]:
        return _buffers(value)


class ArrowTable(ArrowColumn):
    def shape(self, value: Any) -> tuple[int, ...]:
        return tuple(value.shape)

    def take_rows(self, value: Any, positions: Array) -> Any:
        if not isinstance(value, pa.Table):
            return value.take(positions)
        columns = [take_chunks(column, positions) for column in value.columns]
        return pa.Table.from_arrays(columns, schema=value.schema)

    def as_frame(self, value: Any) -> Any:
        return value.to_pandas()

    def part(self, value: Any, rows: slice, labels: Sequence[Any]) -> Any:
        return value[rows].select(list(labels))


class ArrowBuffer(ArrowColumn):
    can_be_sampled = False


def table_type(kind: type) -> TableType | None:
    if issubclass(kind, pa.Table | pa.RecordBatch):
        return ArrowTable()
    if issubclass(kind, pa.Array | pa.ChunkedArray):
        return ArrowColumn()
    return ArrowBuffer() if issubclass(kind, pa.Buffer) else None


def take_chunks(column: Any, positions: Array) -> Any:
    """Arrow's own ``take`` first joins all the chunks of a column into one."""
    if column.num_chunks <= 1 or np.any(np.diff(positions) < 0):
        return column.take(positions)
    parts, start = [], 0
    for chunk in column.chunks:
        first, last = np.searchsorted(positions, (start, start + len(chunk)))
        parts.append(chunk.take(positions[first:last] - start))
        start += len(chunk)
    return pa.chunked_array(parts, column.type).combine_chunks()


def _buffers(value: Any) -> Iterator[Buffer]:
    if isinstance(value, pa.Buffer):
        while value.parent is not None:
            value = value.parent
        if value.is_cpu:
            yield Buffer(value.address, value.size)
    elif isinstance(value, pa.Array):
        for buffer in value.buffers():
            if buffer is not None:
                yield from _buffers(buffer)
        if isinstance(value, pa.DictionaryArray):
            yield from _buffers(value.dictionary)
    elif isinstance(value, pa.ChunkedArray):
        yield from _buffers_of_chunks(value)
    else:
        for column in value.columns:
            yield from _buffers(column)


def _buffers_of_chunks(column: Any) -> Iterator[Buffer]:
    told = min(column.num_chunks, _MOST_CHUNKS)
    blocks = {block for index in range(told) for block in _buffers(column.chunk(index))}
    yield from blocks
    if told < column.num_chunks:
        last = max(_buffers(column.chunk(column.num_chunks - 1)), key=_size, default=None)
        # Chunks that are slices of one buffer have been counted with it.
        if last and last not in blocks:
            rest = column.get_total_buffer_size() - sum(map(_size, blocks))
            yield Buffer(last.address, max(rest, 0), lumped=True)


def _size(block: Buffer) -> int:
    return block.size
