"""Unpickles a large file in little memory: arrays are mapped, and long lists are read in part.

This runs the file's code, so it is only for the sandbox.
"""

from __future__ import annotations

import math
import mmap
import pickle
import time
from typing import Any, ClassVar

import numpy as np

from memguard.sources.documents import WHOLE_BYTES, Document, Effort
from memguard.sources.load import Unsized
from memguard.sources.pickle_batches import (
    BATCH_ITEMS,
    LENGTH_BYTES,
    OPCODES,
    Batch,
    find_batches,
    starts_batch,
)
from memguard.sources.runs import spread

_LEAST_MAPPED = 2**12
# The functions that make an array of a payload without copying it.
_TAKE_BUFFERS = ("_frombuffer", "py_buffer")
_PAYLOADS = ("BINBYTES", "BINBYTES8", "BYTEARRAY8", "BINSTRING", "BINUNICODE", "BINUNICODE8")
_GETS = {pickle.BINGET[0]: 1, pickle.LONG_BINGET[0]: 4}
# Time and memory are checked after this many opcodes. A payload counts as one for each page.
_CHECK_EVERY = 2_000
# The outermost list or dict needs no end. If it is longer than this, only its start is counted.
_MOST_COUNTED, _COUNTED_START, _START_ERROR = 16 * 2**20, 2 * 2**20, 0.15
# After this long, a container's sample makes do with the batches that it has.
_READING_SECONDS = 0.4


def unpickle(path: str, start: int, end: int, effort: Effort, **options: Any) -> Document:
    """The pickle that lies between those offsets. ``options`` are those of ``pickle.load``."""
    with open(path, "rb") as file:
        data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    data.seek(start)
    return _Unpickler(data, end, effort, options).document()


class _Unpickler(pickle._Unpickler):
    """Python's own unpickler, which reads straight from a map and can jump about in it."""

    stack: list[Any]
    metastack: list[list[Any]]
    memo: dict[int, Any]
    dispatch: ClassVar[dict[int, Any]]

    def __init__(self, data: mmap.mmap, end: int, effort: Effort, options: dict[str, Any]) -> None:
        super().__init__(data, **options)
        self._data, self._end, self._effort = data, end, effort
        self.read, self.readline = data.read, data.readline
        self.stack, self.metastack, self.proto = [], [], 0
        self.append = self.stack.append
        self._document = Document()
        self._memoized = self._unchecked = 0
        # The containers whose batches have been found, and each one's batches that were read.
        self._batches: dict[int, tuple[Any, list[int]]] = {}
        own: dict[bytes, Any] = {
            pickle.FRAME: lambda self: self.read(8),
            pickle.MEMOIZE: _Unpickler._memoize,
            pickle.BUILD: _Unpickler._build,
            **dict.fromkeys([pickle.BINGET, pickle.LONG_BINGET], _Unpickler._get),
            **dict.fromkeys([pickle.APPENDS, pickle.SETITEMS], _Unpickler._add_batch),
        }
        self._steps: dict[int, Any] = {
            **self.dispatch,
            **{code: _Unpickler._payload for code, op in OPCODES.items() if op.name in _PAYLOADS},
            **{code[0]: step for code, step in own.items()},
        }

    def document(self) -> Document:
        self._run(math.inf)
        self._document.value, self._document.end = self.stack.pop(), self._data.tell()
        return self._document

    def _run(self, until: float) -> None:
        data, steps, stop = self._data, self._steps, pickle.STOP[0]
        while data.tell() < until and (code := data.read_byte()) != stop:
            steps[code](self)
            self._unchecked += 1
            if self._unchecked > _CHECK_EVERY:
                self._unchecked = 0
                self._effort.check()

    def _opcode(self) -> int:
        return self._data[self._data.tell() - 1]

    def _memoize(self) -> None:
        self.memo[self._memoized] = self.stack[-1]
        self._memoized += 1

    def _get(self) -> None:
        index = int.from_bytes(self.read(_GETS[self._opcode()]), "little")
        if index not in self.memo:
            # It is in a batch that wasn't read. What items share is nearly always a string.
            self.memo[index] = self.stack[-1] if self.stack and type(self.stack[-1]) is str else ""
        self.append(self.memo[index])

    def _payload(self) -> None:
        code, at = self._opcode(), self._data.tell()
        width = LENGTH_BYTES[OPCODES[code].arg.n]  # type: ignore[union-attr]
        size = int.from_bytes(self.read(width), "little")
        if size >= _LEAST_MAPPED and self._is_for_array():
            self.append(self._mapped(size))
            return
        self._afford(size)
        self._data.seek(at)
        if OPCODES[code].name == "BYTEARRAY8":
            self.append(bytearray(self._mapped(width + size)[width:]))
        else:
            self.dispatch[code](self)

    def _is_for_array(self) -> bool:
        if len(self.stack) == 4 and isinstance(self.stack[2], np.dtype):
            return True
        taker = (self.stack or (self.metastack and self.metastack[-1]) or [None])[-1]
        return callable(taker) and getattr(taker, "__name__", "") in _TAKE_BUFFERS

    def _mapped(self, size: int) -> memoryview:
        at = self._data.tell()
        self._data.seek(at + size)
        self._unchecked += size // mmap.PAGESIZE
        return memoryview(self._data)[at : at + size]

    def _afford(self, size: int) -> None:
        self._unchecked += size // mmap.PAGESIZE
        if size > self._effort.memory:
            raise Unsized("one part of it is too large to try")

    def _build(self) -> None:
        made, state = self.stack[-2:]
        values: Any = state[-1] if type(made) is np.ndarray else None
        if type(values) is memoryview:
            _, shape, dtype, fortran, _ = self.stack.pop()
            self._replace(np.ndarray(shape, dtype, values, order="F" if fortran else "C"))
        elif id(values) in self._document.cut:
            self._replace(self._filled_out(values, self.stack.pop()[1]))
        else:
            self.dispatch[pickle.BUILD[0]](self)
            if type(made).__name__ == "NumpyArrayWrapper":
                self._replace(self._joblib_array(made))

    def _replace(self, array: Any) -> None:
        """Put an array in the place of the empty one that was to be filled, in the memo too."""
        empty, self.stack[-1] = self.stack[-1], array
        index = next((key for key in reversed(self.memo) if self.memo[key] is empty), None)
        self.memo[-1 if index is None else index] = array

    def _joblib_array(self, wrapper: Any) -> Any:
        """joblib writes an array after the record of it: raw, or as a pickle of its own."""
        if wrapper.dtype.hasobject:
            inner = _Unpickler(self._data, self._end, self._effort, {}).document()
            self._document.cut |= inner.cut
            self._document.has_real_columns &= inner.has_real_columns
            return inner.value
        if getattr(wrapper, "numpy_array_alignment_bytes", None):
            self.read(self._data.read_byte())
        values = self._mapped(math.prod(wrapper.shape) * wrapper.dtype.itemsize)
        buffer = values if len(values) >= _LEAST_MAPPED else bytearray(values)
        return np.ndarray(wrapper.shape, wrapper.dtype, buffer, order=wrapper.order)

    def _add_batch(self) -> None:
        closer, at = self._opcode(), self._data.tell()
        is_full = len(self.stack) == BATCH_ITEMS * (1 + (closer == pickle.SETITEMS[0]))
        self.dispatch[closer](self)
        items = self.stack[-1]
        if is_full and id(items) not in self._batches and starts_batch(self._data, at):
            self._batches[id(items)] = items, [0]
            self._read_some(items, closer, at)

    def _read_some(self, items: Any, closer: int, at: int) -> None:
        """Read batches from all over the rest of a container, and step over the others."""
        is_outermost = not self.metastack and len(self.stack) == 1
        is_outermost &= self._data[self._end - 2 : self._end] == bytes([closer]) + pickle.STOP
        is_huge = is_outermost and self._end - at > _MOST_COUNTED
        if at not in self._effort.surveys:
            self._effort.surveys[at] = find_batches(
                self._data,
                at,
                closer,
                lambda offset: (is_huge and offset > at + _COUNTED_START) or self._effort.is_late(),
            )
        batches, ended = self._effort.surveys[at]
        count, span = len(batches) - 1, batches[-1].offset - at
        if ended and (span <= WHOLE_BYTES or count < 2):
            return
        if not ended and not (is_outermost and count):
            raise Unsized("it has too many Python objects to step over in the time")
        read = self._read_batches(batches)
        self._batches[id(items)][1].extend(number + 1 for number in read)
        if not ended:
            count = count * (self._end - at) / span
            self._data.seek(self._end - 1)
        if missing := round((count - len(read)) * BATCH_ITEMS):
            self._document.cut[id(items)] = items, missing, 0 if ended else _START_ERROR

    def _read_batches(self, batches: list[Batch]) -> list[int]:
        count, memoized, read = len(batches) - 1, self._memoized, []
        wanted, needed = -(-self._effort.items // BATCH_ITEMS), {count - 1}
        if len(self.stack) == 5 and isinstance(self.stack[2], np.dtype):
            shape = self.stack[1]
            if shape[-1] >= BATCH_ITEMS:
                # A frame's columns of objects follow each other. Each must be seen from its start.
                starts = range(0, math.prod(shape), shape[-1])
                needed |= {start // BATCH_ITEMS - k for start in starts for k in (0, 1)}
                wanted *= len(starts)
        deadline = time.thread_time() + _READING_SECONDS
        for number in sorted({*spread(range(count), wanted), *needed} & {*range(count)}):
            if number in needed or time.thread_time() < deadline:
                self._data.seek(batches[number].offset)
                self._memoized = memoized + batches[number].memoized
                self._run(batches[number + 1].offset)
                read.append(number)
        return read

    def _filled_out(self, items: list[Any], shape: tuple[int, ...]) -> Any:
        """An array of objects at its real shape, in which each batch repeats up to the next."""
        del self._document.cut[id(items)]
        self._document.has_real_columns = False
        self._afford(8 * math.prod(shape))
        read, array = np.fromiter(items, object, len(items)), np.empty(math.prod(shape), object)
        starts = [number * BATCH_ITEMS for number in self._batches[id(items)][1]]
        # Short rows are repeated whole.
        period = BATCH_ITEMS - BATCH_ITEMS % shape[-1] or BATCH_ITEMS
        for place, (start, end) in enumerate(zip(starts, [*starts[1:], len(array)], strict=True)):
            batch = read[place * BATCH_ITEMS :][: min(BATCH_ITEMS, end - start)]
            array[start:end] = np.resize(batch[:period], end - start)
            array[start : start + len(batch)] = batch
        return array.reshape(shape)
