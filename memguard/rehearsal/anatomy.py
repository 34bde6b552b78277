"""The shape of a value and the buffers that hold its data, for the libraries that are modelled."""

from __future__ import annotations

import array
import collections
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.rehearsal import pandas_on_demand as pd

Array = np.ndarray[Any, Any]

PANDAS = (pd.DataFrame, pd.Series, pd.Index, pd.ExtensionArray)
ARROW = (pa.Table, pa.RecordBatch, pa.Array, pa.ChunkedArray)
CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque, array.array)
TEXT = (str, bytes, bytearray)
# Where pandas' extension arrays and scipy's sparse matrices keep their NumPy arrays.
_PARTS = ("_ndarray", "_data", "_mask", "_sparse_values", "_left", "_right")
_SPARSE_PARTS = ("data", "indices", "indptr", "row", "col")


def library_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def is_sparse(value: object) -> bool:
    return type(value).__module__.startswith("scipy.sparse") and hasattr(value, "nnz")


def is_polars(value: object) -> bool:
    return type(value).__name__ in ("DataFrame", "Series") and library_of(value) == "polars"


def is_table(value: object) -> bool:
    """Whether a value is an array, frame or matrix, as opposed to a Python container."""
    return isinstance(value, (np.ndarray, *PANDAS, *ARROW)) or is_sparse(value) or is_polars(value)


def is_numeric(table: Any) -> bool:
    frame = isinstance(table, pd.DataFrame)
    dtypes = [b.dtype for b in table._mgr.blocks] if frame else [getattr(table, "dtype", None)]
    return all(isinstance(dtype, np.dtype) and dtype.kind in "iufb" for dtype in dtypes)


def mixes_flags_and_numbers(table: Any) -> bool:
    blocks = table._mgr.blocks if isinstance(table, pd.DataFrame) else ()
    return len({block.dtype.kind == "b" for block in blocks}) > 1


def long_axis(value: Any) -> int:
    """The axis to sample: the rows, unless an array has few of them and another axis is long."""
    shape = shape_of(value) or (0,)
    wide = isinstance(value, np.ndarray) and shape[0] <= 1000 < max(shape) > 8 * shape[0]
    return shape.index(max(shape)) if wide else 0


def shape_of(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, np.ndarray):
        return value.shape or None
    if type(value) is range:
        return (len(value[: sys.maxsize]),)
    if isinstance(value, (*CONTAINERS, *TEXT, pa.Array, pa.ChunkedArray)):
        return (len(value),)
    return tuple(value.shape) if is_table(value) else None


def arrays_in(value: Any) -> Iterator[Array]:
    """The NumPy arrays behind a table's rows. None of this makes pandas compute or cache."""
    if isinstance(value, np.ndarray):
        yield value
    elif isinstance(value, pd.DataFrame | pd.Series):
        for block in value._mgr.blocks:
            yield from arrays_in(block.values)
        yield from arrays_in(value.index)
    elif isinstance(value, pd.MultiIndex):
        yield from value.codes
    elif isinstance(value, pd.Index):
        if not isinstance(value, pd.RangeIndex):
            yield from arrays_in(value._data)
    elif isinstance(value, pd.ExtensionArray):
        for part in _PARTS:
            if isinstance(held := getattr(value, part, None), np.ndarray):
                yield held


def owner_of(view: Array) -> Array:
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view


def is_mapped(value: object) -> bool:
    return isinstance(value, np.ndarray) and type(owner_of(value).base).__name__ == "mmap"


def arrow_bytes(value: Any) -> int:
    if isinstance(value, ARROW):
        return int(value.nbytes)
    if isinstance(value, pd.DataFrame | pd.Series):
        held = [block.values for block in value._mgr.blocks] + [value.index]
        return sum(arrow_bytes(part) for part in held)
    if isinstance(value, pd.Index) and not isinstance(value, pd.RangeIndex | pd.MultiIndex):
        return arrow_bytes(value._data)
    chunks = getattr(value, "_pa_array", None) if isinstance(value, PANDAS) else None
    return 0 if chunks is None else int(chunks.nbytes)


def shallow_bytes(value: Any) -> int:
    """The bytes of a value's buffers, without the Python objects that they point to."""
    if is_sparse(value):
        held = (getattr(value, part, None) for part in _SPARSE_PARTS)
        return sum(part.nbytes for part in held if isinstance(part, np.ndarray))
    if is_polars(value):
        return int(value.estimated_size())
    if is_table(value):
        return sum(part.nbytes for part in arrays_in(value)) + arrow_bytes(value)
    return sys.getsizeof(value)


def object_bytes(value: Any) -> int:
    """The bytes of the distinct Python objects in a sample's object columns or in a container."""
    seen: set[int] = set()
    if is_table(value):
        columns = (part for part in arrays_in(value) if part.dtype == object)
        return sum(_deep_bytes(item, seen, 0) for part in columns for item in part.flat)
    return _deep_bytes(value, seen, 0) - sys.getsizeof(value)


def _deep_bytes(item: Any, seen: set[int], depth: int) -> int:
    if id(item) in seen:
        return 0
    seen.add(id(item))
    if is_table(item):
        return shallow_bytes(item) + 128
    size = 16 * math.ceil(sys.getsizeof(item) / 16)
    if depth < 6 and isinstance(item, list | tuple | set | dict):
        inner = (*item, *item.values()) if isinstance(item, dict) else item
        size += sum(_deep_bytes(part, seen, depth + 1) for part in inner)
    return size


def shares_items(items: Any, other: Any) -> bool:
    """Whether a container or column holds all the very objects of a list, as a copy does."""
    if type(items) is not list or len(items) <= 8 or shape_of(other) != (len(items),):
        return False
    if isinstance(other, pd.Series | np.ndarray) and other.dtype != object:
        return False
    return isinstance(other, (*CONTAINERS, pd.Series, np.ndarray)) and any(
        item is items[0] for item in other
    )


def tables_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """The value if it is a table, or the tables in a list, tuple or dict of them."""
    if is_table(value):
        yield value
    elif depth < 2 and isinstance(value, list | tuple | dict) and value:
        items = value.values() if isinstance(value, dict) else value
        if len(value) <= 64 or is_table(next(iter(items))):
            for item in items:
                if type(item) not in (str, int, float):
                    yield from tables_in(item, depth + 1)


def all_rows(value: Any) -> Array:
    return np.arange((shape_of(value) or (0,))[0])


def take_rows(value: Any, positions: Array, axis: int = 0) -> Any:
    """A copy of some rows that shares no buffer with the value."""
    if isinstance(value, np.ndarray):
        taken = np.asarray(value)[(slice(None),) * axis + (positions,)]
        return np.asfortranarray(taken) if np.isfortran(value) else np.ascontiguousarray(taken)
    if isinstance(value, list | tuple):
        return type(value)(value[position] for position in positions.tolist())
    if is_sparse(value):
        return value.tocsr()[positions].asformat(value.format)
    if is_polars(value):
        return value[positions]
    if isinstance(value, pa.Table):
        columns = [_take_chunks(column, positions) for column in value.columns]
        return pa.Table.from_arrays(columns, schema=value.schema)
    if isinstance(value, pa.ChunkedArray):
        return _take_chunks(value, positions)
    if isinstance(value, pd.DataFrame | pd.Series):
        return _take_pandas(value, positions)
    return value.take(positions)


def _take_pandas(value: Any, positions: Array) -> Any:
    if len(positions) == len(value):
        # pandas answers a request for every row in order with a view.
        taken = value.take(positions[::-1]).take(np.arange(len(value))[::-1])
    elif any(_is_chunked(block.values) for block in value._mgr.blocks):
        taken = _take_by_block(value, positions)
    else:
        taken = value.take(positions)
    taken._is_copy = None
    if isinstance(value.index, pd.RangeIndex):
        index = value.index
        taken.index = index[: len(positions)] if len(positions) <= len(index) else taken.index
    return taken


def _is_chunked(values: Any) -> bool:
    return getattr(getattr(values, "_pa_array", None), "num_chunks", 1) > 1


def _take_by_block(value: Any, positions: Array) -> Any:
    def take(values: Any) -> Any:
        if _is_chunked(values):
            return pd.array(_take_chunks(values._pa_array, positions), dtype=values.dtype)
        return values.take(positions, axis=1) if values.ndim == 2 else values.take(positions)

    manager = value._mgr
    blocks = [block.make_block_same_class(take(block.values)) for block in manager.blocks]
    axes = [*manager.axes[:-1], value.index.take(positions)]
    manager = type(manager).from_blocks(blocks, axes)
    taken = value._constructor_from_mgr(manager, axes=axes)
    if isinstance(value, pd.Series):
        taken._name = value.name
    return taken


def _take_chunks(column: Any, positions: Array) -> Any:
    """Arrow's own ``take`` first joins all the chunks of a column into one."""
    if column.num_chunks <= 1 or np.any(np.diff(positions) < 0):
        return column.take(positions)
    parts, start = [], 0
    for chunk in column.chunks:
        first, last = np.searchsorted(positions, (start, start + len(chunk)))
        parts.append(chunk.take(positions[first:last] - start))
        start += len(chunk)
    return pa.chunked_array(parts, column.type).combine_chunks()
