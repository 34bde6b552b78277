"""The memory behind arrays, by address, so that views and zero-copy conversions line up."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from memguard.holdings.kinds import per_type

_ARROW_TABLES = ("Table", "RecordBatch")
# An Arrow column in more chunks than this has only its first ones told apart.
_MOST_CHUNKS = 24


class Block(NamedTuple):
    address: int
    size: int
    # Many buffers as one: ``address`` is only one of theirs.
    lumped: bool = False


@per_type
def finder_for(kind: type) -> Callable[[Any], Iterator[Block]] | None:
    """What lists the blocks of this type's values, if it keeps them out of Python's sight."""
    for base in kind.__mro__:
        library, name = str(base.__module__).partition(".")[0], base.__name__
        if library == "pyarrow" and name in (*_ARROW_TABLES, "ChunkedArray", "Array", "Buffer"):
            return _arrow
        if (library, name) == ("torch", "Tensor"):
            return _tensor
        if library == "polars" and name in ("DataFrame", "Series"):
            return _polars
    return None


def numpy_array_type() -> type | None:
    return getattr(sys.modules.get("numpy"), "ndarray", None)


def numpy_block(array: Any) -> Block:
    """The addresses that a plain ndarray spans."""
    start = end = array.__array_interface__["data"][0]
    for length, stride in zip(array.shape, array.strides, strict=True):
        reach = (length - 1) * stride
        start, end = start + min(reach, 0), end + max(reach, 0)
    return Block(start, end + array.itemsize - start if array.size else 0)


@per_type
def measure_for(kind: type) -> Callable[[Any], int]:
    """The type's ``__sizeof__``, passing over any in Python: those count other objects too."""
    found: Iterator[Callable[[Any], int] | None] = (
        vars(base).get("__sizeof__") for base in kind.__mro__
    )
    return next(each for each in found if each and not isinstance(each, types.FunctionType))


def _arrow(value: Any) -> Iterator[Block]:
    arrow = sys.modules["pyarrow"]
    if isinstance(value, arrow.Buffer):
        while value.parent is not None:
            value = value.parent
        if value.is_cpu:
            yield Block(value.address, value.size)
    elif isinstance(value, arrow.Array):
        for buffer in value.buffers():
            if buffer is not None:
                yield from _arrow(buffer)
        if isinstance(value, arrow.DictionaryArray):
            yield from _arrow(value.dictionary)
    elif isinstance(value, arrow.ChunkedArray):
        yield from _arrow_chunks(value)
    else:
        for column in value.columns:
            yield from _arrow(column)


def _arrow_chunks(column: Any) -> Iterator[Block]:
    told = min(column.num_chunks, _MOST_CHUNKS)
    blocks = {block for index in range(told) for block in _arrow(column.chunk(index))}
    yield from blocks
    if told < column.num_chunks:
        last = max(_arrow(column.chunk(column.num_chunks - 1)), key=_size, default=None)
        # Chunks that are slices of one buffer have been counted with it.
        if last and last not in blocks:
            rest = column.get_total_buffer_size() - sum(map(_size, blocks))
            yield Block(last.address, max(rest, 0), lumped=True)


def _size(block: Block) -> int:
    return block.size


def _tensor(tensor: Any) -> Iterator[Block]:
    if tensor.device.type == "cpu":
        storage = tensor.untyped_storage()
        yield Block(storage.data_ptr(), storage.nbytes())
        if tensor.is_leaf and tensor.grad is not None:
            yield from _tensor(tensor.grad)


def _polars(value: Any) -> Iterator[Block]:
    for column in value.get_columns() if hasattr(value, "get_columns") else [value]:
        try:
            address = column._get_buffer_info()["pointer"]
        except Exception:  # Only a column of numbers in one piece tells.
            address = id(value) + hash(column.name) % 16
        yield Block(address, int(column.estimated_size()), lumped=True)
