"""One Parquet file of a read, and its columns a slice at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from memguard.readers.arrow_values import true_positions
from memguard.readers.parts import Array

BATCH_ROWS = 128 * 1024
_LARGE_BYTES = 2 * 1024**2
_BUFFER_BYTES = 256 * 1024
# Older versions can overrun the buffer and crash (apache/arrow#43949, #48311). They map the file
# instead, whose pages the system can reclaim.
_CAN_BUFFER = int(pa.__version__.partition(".")[0]) >= 24


@dataclass
class ParquetShard:
    """The row groups of one file that a read takes rows from."""

    fragment: Any
    metadata: pq.FileMetaData
    groups: list[int]
    stored_rows: int
    # The rows that pass the filters, and which they are; all of them until filters are applied.
    rows: int
    mask: pa.BooleanArray | None = None

    def keep_only(self, mask: pa.ChunkedArray) -> None:
        self.mask = pa.concat_arrays(mask.chunks, pa.system_memory_pool())
        self.rows = pc.sum(mask).as_py() or 0

    @cached_property
    def leaves(self) -> dict[str, list[int]]:
        """The stored columns under each top-level name."""
        leaves: dict[str, list[int]] = {}
        with ShardReader(self) as reader:
            for position, path in enumerate(reader.file(large=False).column_paths):
                leaves.setdefault(path[0], []).append(position)
        return leaves

    def chunks(self, name: str) -> Iterator[pq.ColumnChunkMetaData]:
        for group in self.groups:
            for leaf in self.leaves.get(name, ()):
                yield self.metadata.row_group(group).column(leaf)


def rows_of(array: pa.Array, rows: Array | None) -> pa.Array:
    return array if rows is None else array.take(rows)


class ShardReader:
    """An open shard, for one thread."""

    def __init__(self, shard: ParquetShard) -> None:
        self._shard = shard
        self._files: dict[bool, pq.ParquetReader] = {}

    def __enter__(self) -> ShardReader:
        return self

    def __exit__(self, *_: object) -> None:
        for file in self._files.values():
            file.close()

    def file(self, *, large: bool) -> pq.ParquetReader:
        """The file, opened so that a large column isn't read whole before any of it is decoded."""
        if large not in self._files:
            # `ParquetFile` would index the column names anew each time it opens.
            file = pq.ParquetReader()
            file.open(
                self._shard.fragment.path,
                metadata=self._shard.metadata,
                pre_buffer=False,
                buffer_size=_BUFFER_BYTES if large and _CAN_BUFFER else 0,
                use_memory_map=large and not _CAN_BUFFER,
            )
            self._files[large] = file
        return self._files[large]

    def batches(self, fields: Sequence[pa.Field], rows: int) -> Iterator[list[pa.Array]]:
        """Columns as the dataset has them: cast, filtered, and null where the file lacks them."""
        for arrays, passing in self.unfiltered(fields, rows):
            yield [rows_of(array, passing) for array in arrays]

    def unfiltered(
        self, fields: Sequence[pa.Field], rows: int
    ) -> Iterator[tuple[list[pa.Array], Array | None]]:
        """The same before the filter, with the positions that pass it if there is one."""
        shard, done = self._shard, 0
        present = [field.name for field in fields if field.name in shard.leaves]
        for count, batch in self._stored(present, rows):
            arrays = []
            for field in fields:
                stored = field.name in shard.leaves
                array = batch[field.name] if stored else pa.nulls(count, field.type)
                arrays.append(array if array.type == field.type else array.cast(field.type))
            mask = shard.mask
            yield arrays, None if mask is None else true_positions(mask.slice(done, count))
            done += count

    def _stored(self, names: list[str], rows: int) -> Iterator[tuple[int, pa.RecordBatch]]:
        shard = self._shard
        if not names:
            for start in range(0, shard.stored_rows, rows):
                yield min(rows, shard.stored_rows - start), None
            return
        leaves = [leaf for name in names for leaf in shard.leaves[name]]
        stored = sum(chunk.total_compressed_size for name in names for chunk in shard.chunks(name))
        file = self.file(large=stored > _LARGE_BYTES)
        for batch in file.iter_batches(rows, shard.groups, leaves, use_threads=False):
            yield len(batch), batch
