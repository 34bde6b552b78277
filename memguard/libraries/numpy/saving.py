"""Saving arrays without copying them."""

from __future__ import annotations

import mmap
import operator
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from memguard.rescue import builders
from memguard.rescue.parts import PIECE_BYTES, Bytes, Call, Reduction


def reduce(value: Any, is_written: Callable[[object], bool]) -> Reduction | None:
    if type(value) not in (np.ndarray, np.memmap):
        return None
    if _shows_a_file(value):
        return _mapped(value)
    base = _base_of(value)
    # Windows over an array, or another shape of it, take no more space than the array does.
    if base is not None and (
        is_written(base) or _shows_a_file(base) or base.nbytes <= value.nbytes
    ):
        return _view(value, base)
    if not value.nbytes or (value.dtype.hasobject and value.dtype.kind != "O"):
        return Reduction(*np.asarray(value).__reduce__())
    axes = _axes_in_memory_order(value)
    in_order = np.asarray(value).transpose(axes)
    if value.dtype == object:
        filled = Reduction(builders.ObjectArray, (value.size,), None, iter(in_order.flat))
        whole = Call(np.ndarray.reshape, Call(getattr, filled, "array"), in_order.shape)
    else:
        data = Bytes(value.nbytes, _pieces(in_order), is_writable=value.flags.writeable)
        whole = Call(np.ndarray, in_order.shape, value.dtype, data)
    back = [axes.index(axis) for axis in range(value.ndim)]
    return whole if back == sorted(back) else Call(np.ndarray.transpose, whole, back)


def _axes_in_memory_order(array: Any) -> list[int]:
    return sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis]))


def _pieces(array: Any) -> Iterator[Any]:
    if array.flags.c_contiguous:
        yield array.reshape(-1).view(np.uint8)
        return
    step = max(PIECE_BYTES // array.itemsize, 1)
    flags: Any = ["external_loop", "buffered"]
    for run in np.nditer(array, flags, order="C", buffersize=step):
        for start in range(0, len(run), step):
            yield run[start : start + step].tobytes()  # type: ignore[attr-defined]


def _base_of(view: Any) -> Any:
    """The array that has all of a view's data in one block, if there is one."""
    base, owner = None, view.base
    # `as_strided` puts an object of its own between the two.
    while isinstance(owner, np.ndarray) or type(owner).__name__ == "DummyArray":
        base, owner = owner, owner.base
    if base is None or type(base) not in (np.ndarray, np.memmap):
        return None
    is_one_block = base.transpose(_axes_in_memory_order(base)).flags.c_contiguous
    return base if is_one_block and view.size and not base.dtype.hasobject else None


def _view(view: Any, base: Any) -> Reduction:
    offset = view.ctypes.data - base.ctypes.data
    arguments = view.shape, view.dtype, Call(np.ndarray.ravel, base, "K"), offset, view.strides
    is_writable = None if view.flags.writeable else False
    return Reduction(np.ndarray, arguments, is_writable, None, None, np.ndarray.setflags)


def _shows_a_file(array: Any) -> bool:
    is_whole = isinstance(array.base, mmap.mmap) and hasattr(array, "filename")
    return is_whole and array.mode != "c" and os.path.exists(array.filename or "")


def _mapped(array: Any) -> Call:
    """Its data is on disk already, and later writes must still reach that file."""
    order = "C" if array.flags.c_contiguous else "F"

    def opened(mode: str) -> Call:
        layout = array.offset, array.shape, order
        return Call(np.memmap, os.fspath(array.filename), array.dtype, mode, *layout)

    # Opened for reading, a file that is now too short fails. For writing it would get zeros.
    return Call(operator.getitem, (opened("r"), opened("r" if array.mode == "r" else "r+")), 1)
