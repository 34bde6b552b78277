"""Columns of text, read a slice at a time so that they are never held twice."""

from __future__ import annotations

from collections.abc import Iterator
from threading import Event
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.readers.parquet_plan import ParquetPlan
from memguard.readers.parquet_shards import BATCH_ROWS, ShardReader
from memguard.readers.parts import Array, arrays_of

_BATCH_BYTES = 2 * 1024**2
_PROBE_SIZE = 64 * 1024
_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def is_text(plan: ParquetPlan, position: int) -> bool:
    name, values = plan.fields[position], plan.empty_columns[position]
    held = values.dtype == object or isinstance(values, pd.arrays.ArrowExtensionArray)
    return held and plan.schema.field(name).type in _TYPES and name not in plan.partitions


def read_text(plan: ParquetPlan, position: int, stop: Event) -> Array:
    field, empty = plan.schema.field(plan.fields[position]), plan.empty_columns[position]
    if empty.dtype == object:
        strings, shared, done = np.empty(plan.rows, object), _SharedStrings(), 0
        for array in _slices(plan, field, stop):
            strings[done : done + len(array)] = shared.objects(array)
            done += len(array)
        return strings
    # Arrow's builders leave spare room, and its own allocator keeps whatever lies between.
    held, pool = empty.__arrow_array__().type, pa.system_memory_pool()
    exact = [pa.concat_arrays([array.cast(held)], pool) for array in _slices(plan, field, stop)]
    schema = pa.schema([field.with_type(held)], plan.schema.metadata)
    return arrays_of(plan.to_pandas(pa.table([pa.chunked_array(exact, held)], schema=schema)))[0]


def _slices(plan: ParquetPlan, field: pa.Field, stop: Event) -> Iterator[pa.Array]:
    width = plan.stored_bytes(field.name) // plan.rows
    rows = max(min(_BATCH_BYTES // width, BATCH_ROWS // 2), 16)
    for shard in plan.shards:
        with ShardReader(shard) as reader:
            for (array,) in reader.batches([field], rows):
                if stop.is_set():
                    return
                yield array


class _SharedStrings:
    """Makes one Python object of each distinct string, as Arrow does for a whole column."""

    def __init__(self) -> None:
        self._known: dict[Any, Any] = {}

    def objects(self, array: pa.Array) -> Array:
        coded = array.dictionary_encode(null_encoding="encode")
        distinct = coded.dictionary.to_numpy(zero_copy_only=False)
        # While values don't come back, remembering more of them would only cost memory.
        if len(self._known) < _PROBE_SIZE or any(map(self._has, distinct[::16])):
            distinct = np.array(list(map(self._known.setdefault, distinct, distinct)), object)
        return distinct.take(coded.indices.to_numpy())

    def _has(self, value: Any) -> bool:
        return bool(value) and value in self._known
