"""Gives the shape, buffers and rows of any table, and of Python's containers.

A table is a value whose adapter has a ``TableType`` for it: an array, a frame or a matrix.
"""

from __future__ import annotations

import array
import collections
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from memguard.values.table_types import TableType, sampled_type_of

Array = np.ndarray[Any, Any]

CONTAINERS = (list, tuple, dict, set, frozenset, collections.deque, array.array)
TEXT = (str, bytes, bytearray)
_FEW_ROWS = 1000
# A longer container is searched for tables only if it begins with one.
_MOST_MIXED_ITEMS = 64


def table_type(value: object) -> TableType | None:
    """How to measure and sample a table; None for any other value."""
    return sampled_type_of(type(value))


def library_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def is_table(value: object) -> bool:
    """Whether a value is an array, frame or matrix, as opposed to a Python container."""
    return sampled_type_of(type(value)) is not None


def is_sparse(value: object) -> bool:
    table = table_type(value)
    return table is not None and table.is_sparse


def long_axis(value: Any) -> int:
    """The axis to sample: the rows, unless an array has few of them and another axis is long."""
    shape = shape_of(value) or (0,)
    wide = isinstance(value, np.ndarray) and shape[0] <= _FEW_ROWS < max(shape) > 8 * shape[0]
    return shape.index(max(shape)) if wide else 0


def shape_of(value: Any) -> tuple[int, ...] | None:
    """None for a value without a length."""
    if table := table_type(value):
        return table.shape(value) or None
    if type(value) is range:
        return (len(value[: sys.maxsize]),)
    return (len(value),) if isinstance(value, (*CONTAINERS, *TEXT)) else None


def arrays_in(value: Any) -> Iterator[Array]:
    """The NumPy arrays behind a table's rows."""
    table = table_type(value)
    return table.arrays(value) if table else iter(())


def owner_of(view: Array) -> Array:
    while isinstance(view.base, np.ndarray):
        view = view.base
    return view


def is_mapped(value: object) -> bool:
    return isinstance(value, np.ndarray) and type(owner_of(value).base).__name__ == "mmap"


def shallow_bytes(value: Any) -> int:
    """The bytes of a value's buffers, without the Python objects that they point to."""
    table = table_type(value)
    return table.nbytes(value) if table else sys.getsizeof(value)


def shares_items(items: Any, other: Any) -> bool:
    """Whether a container or column holds all the very objects of a list, as a copy does."""
    if type(items) is not list or len(items) <= 8 or shape_of(other) != (len(items),):
        return False
    of_objects = isinstance(other, CONTAINERS) or str(getattr(other, "dtype", "")) == "object"
    return of_objects and any(item is items[0] for item in other)


def tables_in(value: Any, depth: int = 0) -> Iterator[Any]:
    """The value if it is a table, or the tables in a list, tuple or dict of them."""
    if is_table(value):
        yield value
    elif depth < 2 and isinstance(value, list | tuple | dict) and value:
        items = value.values() if isinstance(value, dict) else value
        if len(value) <= _MOST_MIXED_ITEMS or is_table(next(iter(items))):
            for item in items:
                if type(item) not in (str, int, float):
                    yield from tables_in(item, depth + 1)


def all_rows(value: Any) -> Array:
    return np.arange((shape_of(value) or (0,))[0])


def take_along(array: Array, positions: dict[int, Array]) -> Array:
    """A copy of an array with only those positions along some axes, in the same memory order."""
    lengths = enumerate(array.shape[: max(positions) + 1])
    grid = np.ix_(*(positions[axis] if axis in positions else np.arange(n) for axis, n in lengths))
    taken = np.asarray(array)[grid]
    return np.asfortranarray(taken) if array.flags.fnc else np.ascontiguousarray(taken)


def take_rows(value: Any, positions: Array) -> Any:
    """A copy of some rows of a table, list or tuple, which shares no buffer with it."""
    if table := table_type(value):
        return table.take_rows(value, positions)
    return type(value)(value[position] for position in positions.tolist())
