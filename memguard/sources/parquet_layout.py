"""The row groups that a Parquet read touches, and what their metadata says."""

from __future__ import annotations

import gc
import glob
import io
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from memguard.sources.calls import local_path
from memguard.sources.load import Unsized
from memguard.sources.runs import spread

# A footer describes each column of each row group, and these bound how many descriptions are read.
_FOOTER_CHUNKS = 20_000
_MOST_FOOTERS = 256
_SIZED_CHUNKS = 3_000
_BATCH_BYTES = 2**19


@dataclass(eq=False)
class ParquetPart:
    """One file."""

    metadata: Any
    open: Callable[[], Any]
    partition: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def leaves(self) -> dict[str, list[int]]:
        """The stored columns under each top-level name: a struct has several."""
        schema = self.metadata.schema
        names = set(schema.to_arrow_schema().names)
        found: dict[str, list[int]] = {}
        for index in range(self.metadata.num_columns):
            path = schema.column(index).path
            while path not in names and "." in path:
                path = path.rpartition(".")[0]
            found.setdefault(path, []).append(index)
        return found


@dataclass(frozen=True, eq=False)
class Group:
    """One row group."""

    part: ParquetPart
    index: int
    rows: int

    def chunks(self, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        metadata = self.part.metadata.row_group(self.index)
        for name in names:
            for leaf in self.part.leaves.get(name, ()):
                yield name, metadata.column(leaf)


@dataclass
class Stored:
    """The bytes of a column for each row, on disk and as decompressed pages."""

    compressed: float = 0.0
    pages: float = 0.0


class ParquetLayout:
    """Row groups in the order of reading, under one schema."""

    def __init__(
        self,
        schema: Any,
        groups: list[Group],
        *,
        scale: float = 1.0,
        dictionaries: dict[str, Any] | None = None,
    ) -> None:
        self.schema = schema
        self.groups = [group for group in groups if group.rows]
        # Above 1 where only some footers of a large folder were read, and stand for the rest.
        self.scale = scale
        # Above 1 where the file is a sample of a longer one, which has Arrow's usual row groups.
        self.stretch = 1.0
        self.dictionaries = dictionaries or {}
        self.rows = sum(group.rows for group in self.groups)

    def stored(self, names: Sequence[str]) -> dict[str, Stored]:
        groups = spread(self.groups, _SIZED_CHUNKS // max(len(names), 1))
        rows = sum(group.rows for group in groups)
        sizes = {name: Stored() for name in names}
        for group in groups:
            for name, chunk in group.chunks(names):
                sizes[name].compressed += chunk.total_compressed_size / rows
                sizes[name].pages += chunk.total_uncompressed_size / rows
        return sizes

    def with_nulls(self, names: Sequence[str]) -> set[str]:
        """The columns that have a null by their statistics, or that some file lacks."""
        found: set[str] = set()
        for group in spread(self.groups, _FOOTER_CHUNKS // max(len(names), 1)):
            names = [name for name in names if name not in found]
            if not names:
                break
            present = group.part.leaves.keys() | group.part.partition.keys()
            found.update(name for name in names if name not in present)
            for name, chunk in group.chunks(names):
                statistics = chunk.statistics
                if statistics is not None and statistics.null_count:
                    found.add(name)
        return found

    def batches(
        self, group: Group, names: Sequence[str], rows: int, size: int, file: Any = None
    ) -> Iterator[Any]:
        """The first ``rows`` rows of a group, as tables of ``size`` rows in the layout's types.

        ``file`` is the group's file, if it is open and no other batches are being read from it.
        """
        stored = [name for name in names if name in group.part.leaves]
        size = max(1, min(size, rows))
        reader = iter(())
        if stored:
            file = file or group.part.open()
            reader = file.iter_batches(size, [group.index], stored, use_threads=False)
        done = 0
        while done < rows:
            batch: Any = next(reader) if stored else None
            length = min(len(batch) if stored else size, rows - done)
            arrays = [
                batch.column(name) if name in stored else self._fill(group, name, length)
                for name in names
            ]
            arrays = [self._cast(n, array)[:length] for n, array in zip(names, arrays, strict=True)]
            yield pa.table(arrays, names=list(names))
            done += length

    def _cast(self, name: str, array: Any) -> Any:
        kind = self.schema.field(name).type
        return array if array.type == kind else array.cast(kind)

    def _fill(self, group: Group, name: str, length: int) -> Any:
        """A column that the file lacks: a partition key, or nulls."""
        kind, value = self.schema.field(name).type, group.part.partition.get(name)
        if not pa.types.is_dictionary(kind):
            return pa.repeat(pa.scalar(value, kind), length)
        dictionary = self.dictionaries.get(name, pa.array([], kind.value_type))
        code = None if value is None else dictionary.index(value).as_py()
        codes = pa.repeat(pa.scalar(code, kind.index_type), length)
        return pa.DictionaryArray.from_arrays(codes, dictionary)


def batch_rows(row_bytes: float) -> int:
    return int(np.clip(_BATCH_BYTES / max(row_bytes, 1), 16, 65_536))


def of_dataset(dataset: Any, condition: Any) -> ParquetLayout:
    """The row groups that partition keys and statistics don't rule out."""
    fragments = list(dataset.get_fragments(condition))
    chosen = fragments
    if len(fragments) > 1:
        first = fragments[0].metadata
        chunks = max(1, first.num_columns * first.num_row_groups)
        chosen = spread(fragments, int(np.clip(_FOOTER_CHUNKS // chunks, 8, _MOST_FOOTERS)))
    scale = 1.0
    if len(chosen) < len(fragments):
        scale = _disk_bytes(fragments) / _disk_bytes(chosen)
    groups = []
    for fragment in chosen:
        metadata = fragment.metadata
        keys = ds.get_partition_keys(fragment.partition_expression)
        part = ParquetPart(
            metadata, partial(_open, fragment.buffer or fragment.path, metadata), keys
        )
        kept: Sequence[int] = range(metadata.num_row_groups)
        if condition is not None:
            kept = [info.id for info in fragment.subset(condition, dataset.schema).row_groups]
        groups += [Group(part, index, metadata.row_group(index).num_rows) for index in kept]
    return ParquetLayout(
        dataset.schema, groups, scale=scale, dictionaries=_partition_values(dataset)
    )


def of_file(file: Any, indices: Sequence[int] | None) -> ParquetLayout:
    """Row groups of an open ``ParquetFile``."""
    metadata = file.metadata
    # It doesn't tell its source, but holds it. A reader of our own leaves the user's as it is.
    (source,) = (item for item in gc.get_referents(file.reader) if hasattr(item, "seek"))
    if isinstance(source, pa.MemoryMappedFile | pa.BufferReader):
        opened = partial(pq.ParquetFile, source, metadata=metadata, pre_buffer=False)
    elif isinstance(source, pa.NativeFile):
        opened = partial(_open, _find_open_file(source.size(), metadata), metadata)
    else:
        opened = partial(_open, local_source(source), metadata)
    part = ParquetPart(metadata, opened)
    indices = range(metadata.num_row_groups) if indices is None else indices
    groups = [Group(part, index, metadata.row_group(index).num_rows) for index in indices]
    return ParquetLayout(file.schema_arrow, groups)


def _find_open_file(size: int, metadata: Any) -> Any:
    """Arrow's files have no name, nor a sign of being local. A local one has a descriptor."""
    for path in glob.glob("/dev/fd/*"):
        with suppress(OSError, pa.ArrowException):
            if os.path.getsize(path) == size and _open(path, None).metadata.equals(metadata):
                # Mapped, it outlives the user's file.
                return pa.memory_map(path).read_buffer()
    raise Unsized("the open file may be remote, and a forecast never downloads")


def local_source(source: Any) -> Any:
    """Paths or a buffer, which can be read without moving the position of the user's file."""
    if isinstance(source, list):
        return [local_path(item) for item in source]
    if isinstance(source, io.BytesIO):
        return pa.py_buffer(source.getvalue())
    return source if isinstance(source, pa.Buffer) else local_path(source)


def _open(source: Any, metadata: Any) -> Any:
    # A reader fetches a whole column chunk for its first row, which is free from a mapped file.
    # `buffer_size` would serve too, but corrupts the heap in pyarrow 18.
    return pq.ParquetFile(source, metadata=metadata, memory_map=True, pre_buffer=False)


def _disk_bytes(fragments: list[Any]) -> float:
    sized = spread(fragments, 5_000)
    return sum(os.path.getsize(fragment.path) for fragment in sized) * len(fragments) / len(sized)


def _partition_values(dataset: Any) -> dict[str, Any]:
    partitioning = dataset.partitioning
    if partitioning is None:
        return {}
    values = zip(partitioning.schema.names, getattr(partitioning, "dictionaries", ()), strict=False)
    return {name: dictionary for name, dictionary in values if dictionary is not None}
