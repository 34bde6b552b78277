"""Feather and Arrow IPC files."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.sources.arrow_cost import TableRead, kept_by_malloc, shared_bytes
from memguard.sources.arrow_rows import take
from memguard.sources.calls import bind, local_path
from memguard.sources.footprint import total_bytes
from memguard.sources.load import Load, Unsized
from memguard.sources.runs import RUNS, positions, spread, stretched
from memguard.sources.tables import TableLoad, changes_with_nulls, pandas_converter

_DECODED_BYTES = 32 * 2**20
_BATCHES_COUNTED = 48
_MAGIC = b"ARROW1\0\0"

# Opens the file so that its batches have only the fields at these positions, where it can.
Opener = Callable[[list[int]], Any]


class FeatherLoad(TableLoad):
    """A read of some columns of an Arrow IPC file."""

    basis = "Arrow metadata and a sample of rows"

    def __init__(
        self, open_fields: Opener, columns: Sequence[Any] | None, in_place: bool, disk: int = 0
    ) -> None:
        self._open, self._disk = open_fields, disk
        reader = open_fields([])
        self._all = reader.schema
        fields = self._all if columns is None else map(self._all.field, columns)
        self.schema = pa.schema(fields, self._all.metadata)
        self._batches = reader.num_record_batches
        # Whether batches point into the source, and whether the real call's source is mapped.
        self.in_place, self.mapped = in_place, False
        self._lengths = self._count_rows()
        self.rows = round(sum(self._lengths))
        if self.in_place:
            self.nullable = self._find_nulls()
        widths = [
            f.type.bit_width / 8 if pa.types.is_primitive(f.type) else 32 for f in self.schema
        ]
        self.row_bytes = max(1, round(sum(widths)))

    def _reader_of(self, name: str) -> Any:
        return self._open([self._all.get_field_index(name)])

    def _count_rows(self) -> list[float]:
        """The length of each batch. Writers make all but the last alike, so some are enough."""
        if not self._batches or not self.schema.names:
            return []
        plain = [field for field in self.schema if pa.types.is_primitive(field.type)]
        name = (plain or self.schema)[0].name
        reader, last = self._reader_of(name), self._batches - 1
        most = _DECODED_BYTES // 8 // max(len(reader.get_batch(0)), 1)
        looked_at = spread(range(last), min(most, _BATCHES_COUNTED))
        known = {index: len(reader.get_batch(index)) for index in looked_at}
        usual = float(np.mean(list(known.values()))) if known else 0.0
        if len(known) < last and usual:
            self.rows_error = float(2 * np.std(list(known.values())) / usual / np.sqrt(len(known)))
        return [*(known.get(index, usual) for index in range(last)), len(reader.get_batch(last))]

    def read_rows(self, count: int) -> Any:
        if not count:
            return self.schema.empty_table()
        chosen = [index for index, length in enumerate(self._lengths) if length]
        length = self.rows / len(chosen)
        most = max(int(_DECODED_BYTES / (length * self.row_bytes)), int(np.ceil(count / length)))
        if not self.in_place and most < RUNS:
            chosen = spread(chosen, most)
        lengths = [int(self._lengths[index]) for index in chosen]
        ends = np.cumsum(lengths)
        wanted = positions(int(ends[-1]), count)
        picks = np.split(wanted, np.searchsorted(wanted, ends[:-1]))
        plan = [
            (index, rows - start)
            for index, rows, start in zip(chosen, picks, ends - lengths, strict=True)
            if len(rows)
        ]
        # A compressed batch is unpacked whole, so take its columns a few at a time.
        step = max(1, int(len(self.schema) * 2**22 / (length * self.row_bytes)))
        columns = []
        for first in range(0, len(self.schema), step):
            names = self.schema.names[first : first + step]
            reader = self._open(sorted({self._all.get_field_index(name) for name in names}))
            pieces = []
            for index, rows in plan:
                batch = reader.get_batch(index).select(names)
                pieces.append(take(batch, rows[rows < len(batch)]))
            columns += pa.Table.from_batches(pieces).combine_chunks().columns
        table = pa.table(columns, schema=self.schema)
        return _detached(take(table, stretched(len(table), count)))

    def _find_nulls(self) -> set[str]:
        """A batch that lies in place tells its nulls for free."""
        names = [field.name for field in self.schema if changes_with_nulls(field)]
        reader, found = self._open([]), set[str]()
        for index in spread(range(self._batches), 10_000 // len(self._all)):
            batch = reader.get_batch(index)
            found.update(name for name in names if batch.column(name).null_count)
        return found

    def table_read(self, arrow: dict[str, float]) -> TableRead:
        table = sum(arrow.values())
        if self.in_place and self.mapped:
            return TableRead(0, 0, 0, 0)
        batch = table / max(self._batches, 1)
        # A compressed batch is read, and then unpacked column by column in other threads.
        packed = 0 if self.in_place else min(batch, self._disk / max(self._batches, 1) or batch)
        buffer = batch if self.in_place else batch / max(len(arrow), 1)
        # Its buffers lie among the table's in the heap, and leave holes.
        uncertainty = packed + table / 8 * (not self.in_place)
        return TableRead(table, 2 * packed, packed, table * kept_by_malloc(buffer), uncertainty)

    def result_bytes(self, sample: Any) -> int | None:
        if not (self.in_place and self.mapped):
            return super().result_bytes(sample)
        columns, arrow = self.frame_columns(), self.arrow_bytes()
        return total_bytes(columns) - int(shared_bytes(columns, arrow, self.rows))

    def column(self, name: Any) -> Iterator[Any] | None:
        if name not in self.schema.names:
            return None
        reader = self._reader_of(name)
        arrays = (reader.get_batch(index).column(name) for index in range(self._batches))
        return (array[at : at + 2**16] for array in arrays for at in range(0, len(array), 2**16))


def _detached(table: Any) -> Any:
    """A table that points into no mapping, as the dictionaries of rows that were taken still do."""
    if all(pa.types.is_primitive(field.type) for field in table.schema):
        return table
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return pa.ipc.open_stream(sink.getvalue()).read_all()


def _reads_in_place(reader: Any) -> bool:
    """A batch that is neither copied nor unpacked has the same address each time it is read."""
    if not reader.num_record_batches or not reader.schema.names:
        return False
    batches = [reader.get_batch(reader.num_record_batches - 1) for _ in range(2)]
    one, again = ([buffer.address for buffer in b.column(0).buffers() if buffer] for b in batches)
    return one == again


def _is_compressed(data: Any) -> bool:
    """pyarrow doesn't tell. It is the fourth field of a batch's header, which is a flatbuffer."""
    messages = pa.ipc.MessageReader.open_stream(data[len(_MAGIC) :])
    batch = next((message for message in messages if message.type == "record batch"), None)
    if batch is None:
        return False
    raw = batch.metadata.to_pybytes()

    def number(at: int, size: int = 4) -> int:
        return int.from_bytes(raw[at : at + size], "little", signed=True)

    def field(table: int, index: int) -> int:
        slots, slot = table - number(table), 4 + 2 * index
        return number(slots + slot, 2) if slot < number(slots, 2) else 0

    header = number(0) + field(number(0), 2)
    return bool(field(header + number(header), 3))


def of_source(source: Any, columns: Sequence[Any] | None) -> FeatherLoad:
    held = pa.py_buffer(source.getvalue()) if isinstance(source, io.BytesIO) else None
    path = local_path(source) if held is None else None

    def contents() -> Any:
        """Mapped anew for each use, since Windows can't overwrite a file while it is mapped."""
        if held is not None:
            return held
        with pa.memory_map(path) as file:
            return file.read_buffer()

    data = contents()
    if data[:4].to_pybytes() == b"FEA1":
        raise Unsized("it is in version 1 of the Feather format")

    pa.ipc.open_file(data)
    try:
        in_place = not _is_compressed(data)
    except (pa.ArrowException, OSError):
        # polars doesn't frame its schema as a stream's message.
        in_place = _reads_in_place(pa.ipc.open_file(data))

    def open_fields(fields: list[int]) -> Any:
        # Choosing fields makes pyarrow copy them.
        fields = [] if in_place else fields
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        return pa.ipc.open_file(contents(), options=options)

    return FeatherLoad(open_fields, columns, in_place, data.size)


def read_feather(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    load = of_source(options.get("path", options.get("source")), options.get("columns"))
    load.mapped = bool(options.get("memory_map"))
    if function.__module__.startswith("pandas"):
        load.convert = pandas_converter(options)
    elif function.__name__ == "read_feather":
        own = ("source", "columns", "memory_map")
        rest = {name: value for name, value in options.items() if name not in own}
        load.convert = lambda table: table.to_pandas(**rest)
    return load


def read_all(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    reader = args[0]
    if not isinstance(reader, pa.ipc.RecordBatchFileReader):
        raise Unsized("a stream of batches can't be looked at without consuming it")
    load = FeatherLoad(lambda fields: reader, None, _reads_in_place(reader))
    load.mapped = load.in_place
    if function.__name__ == "read_pandas":
        load.convert = lambda table: table.to_pandas(**kwargs)
    return load
