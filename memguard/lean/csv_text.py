"""The bytes of a plain CSV file: where its pieces end, and a parser's view of some of them."""

from __future__ import annotations

from collections.abc import Iterator
from typing import BinaryIO

import numpy as np

# What pandas' parser asks for at a time. It reserves 32 bytes for each.
_BLOCK = 256 * 1024
_NEWLINE = ord("\n")


def piece_ends(file: BinaryIO, start: int, first: int, lines: int) -> Iterator[int]:
    """The offsets after ``first`` lines from ``start``, and then after every ``lines`` more."""
    block, found = np.empty(_BLOCK, np.uint8), np.empty(_BLOCK, bool)
    wanted = first
    file.seek(start)
    while size := file.readinto(block):  # type: ignore[attr-defined]
        newlines = np.equal(block[:size], _NEWLINE, out=found[:size])
        count = int(np.count_nonzero(newlines))
        if count >= wanted:
            for position in np.flatnonzero(newlines)[wanted - 1 :: lines]:
                yield start + int(position) + 1
                wanted += lines
        wanted -= count
        start += size


class Feed:
    """A file in which a parser sees only the ranges that it is sent to, one after another.

    A range's last byte is given by itself. So a parser that has asked for it, and for nothing
    more, has stopped exactly there.
    """

    mode = "r"  # or pandas would put a decoder, with a buffer of its own, in between

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.position = 0
        self._end: int | None = None
        self._by_line = True
        self.overrun = self._after_newline = self._stopped = False

    def __iter__(self) -> Iterator[bytes]:  # pandas knows a file by this method
        return iter(self.read, b"")

    def send(self, start: int, end: int | None) -> None:
        """Go on with these bytes. Until the first call, each line of the head is a range."""
        self._file.seek(start)
        self.position, self._end, self._by_line = start, end, False

    def stop(self) -> None:
        """End the file here, for a parser in another thread."""
        self._stopped = True

    @property
    def used_exactly(self) -> bool:
        return self.position == self._end and self._after_newline and not self.overrun

    def read(self, _size: int = -1) -> bytes:
        if self._by_line and self._end in (None, self.position):
            self._end = self.position + len(self._file.readline(_BLOCK))
            self._file.seek(self.position)
        if self._stopped or self.position == self._end:
            self.overrun = True
            return b""
        # Whole lines: the parser loses a line's leading spaces if it gets them in two parts.
        text = self._file.read(self._at_most())
        if self._end is None or self.position + len(text) < self._end - 1:
            text += self._file.readline(self._at_most(len(text)))
        if not text.isascii():
            text.decode()  # pandas refuses bad bytes in columns that it skips, too
        self.position += len(text)
        self._after_newline = text.endswith(b"\n")
        return text

    def _at_most(self, taken: int = 0) -> int:
        if self._end is None:
            return _BLOCK
        return min(max(self._end - 1 - self.position - taken, 1), _BLOCK)
