"""Finds the memory behind arrays by address, so that views and zero-copy conversions line up."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from memguard.values.table_types import Buffer, table_type_of
from memguard.values.type_cache import per_type


def hidden_buffers(value: Any) -> Iterator[Buffer] | None:
    """A value's memory, if its library keeps that out of Python's sight."""
    table = table_type_of(type(value))
    return table.hidden_buffers(value) if table else None


def numpy_array_type() -> type | None:
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def numpy_block(array: Any) -> Buffer:
    """The addresses that a plain ndarray spans."""
    start = end = array.__array_interface__["data"][0]
    for length, stride in zip(array.shape, array.strides, strict=True):
        reach = (length - 1) * stride
        start, end = start + min(reach, 0), end + max(reach, 0)
    return Buffer(start, end + array.itemsize - start if array.size else 0)


@per_type
def measure_for(kind: type) -> Callable[[Any], int]:
    """The type's ``__sizeof__``, passing over any in Python: those count other objects too."""
    found: Iterator[Callable[[Any], int] | None] = (
        vars(base).get("__sizeof__") for base in kind.__mro__
    )
    return next(each for each in found if each and not isinstance(each, types.FunctionType))
