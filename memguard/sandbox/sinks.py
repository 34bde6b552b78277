"""File objects that take writes and keep nothing."""

from __future__ import annotations

import io
import os
from collections.abc import Callable
from typing import Any

from memguard.sandbox.refusals import refuse

READS_OWN_WRITE = "it reads a file that the cell writes"


class Sink(io.FileIO):
    """Keeps a position and a size, which archive writers rely on.

    The descriptor is /dev/null or, for an update in place, the real file opened for reading.
    """

    def __init__(
        self, descriptor: int, on_change: Callable[[int], None], *, closefd: bool = True
    ) -> None:
        super().__init__(descriptor, "r+", closefd=closefd)
        self._position = 0
        self._size = os.fstat(descriptor).st_size
        self._on_change = on_change
        self._changed = False

    def _change(self) -> None:
        if not self._changed:
            self._changed = True
            self._on_change(self.fileno())

    def write(self, data: Any, /) -> int:
        size = memoryview(data).nbytes
        self._position += size
        self._size = max(self._size, self._position)
        self._change()
        return size

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        super().seek(self._position)
        return self._position

    def truncate(self, size: int | None = None, /) -> int:
        self._size = self._position if size is None else size
        self._change()
        return self._size

    def read(self, size: int | None = -1, /) -> bytes:
        if self._changed:
            refuse(READS_OWN_WRITE)
        size = max(self._size - self._position, 0) if size is None or size < 0 else size
        data = os.read(self.fileno(), size)
        self.seek(len(data), os.SEEK_CUR)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any, /) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


def as_opened(sink: Sink, mode: str, buffering: int, *text_options: Any) -> Any:
    """Wrap a sink as ``open`` would."""
    if buffering == 0:
        return sink
    # Never a BufferedWriter: pandas would hand its name to Arrow, which opens the file itself.
    buffered = io.BufferedRandom(sink)
    if "b" in mode:
        return buffered
    text: Any = io.TextIOWrapper(buffered, *text_options)
    text.mode = mode
    return text
