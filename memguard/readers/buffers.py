"""Memory that goes back to the system as soon as it is dropped, and reserves little it won't use.

``malloc`` keeps what is freed between live blocks, and the guard counts address space as well as
pages, so values waiting to be joined live in mappings of their own.
"""

from __future__ import annotations

import contextlib
import mmap
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memguard.host import windows_pages

_MIN_SEGMENT = 16 * 1024
_MAX_SEGMENT = 8 * 1024**2
_HUGE_PAGE = 2 * 1024**2
# Smaller blocks are allocated at once.
GROW_ABOVE = 8 * 1024**2


class Shelf:
    """Holds copies of one column's pieces. A segment is unmapped when its last piece goes."""

    def __init__(self) -> None:
        self._spare: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._held = 0

    def put(self, values: NDArray[Any], to_come: float = 0) -> NDArray[Any]:
        """A copy of ``values``. About ``to_come`` times what is then held will follow."""
        size = values.nbytes
        self._held += size
        if self._held < _MIN_SEGMENT or not size:
            return values.copy()
        padded = -(-size // 16) * 16
        if padded > len(self._spare):
            self._spare = np.frombuffer(self._segment(padded, self._held * to_come), np.uint8)
        copy: NDArray[Any] = self._spare[:size].view(values.dtype)
        self._spare = self._spare[padded:]
        copy[:] = values
        return copy

    def _segment(self, piece: int, expected: float) -> Any:
        """Pages are cheaper in bulk than by a fault each, so take them early if they'll be used."""
        roomy = min(max(self._held // 16, _MIN_SEGMENT), _MAX_SEGMENT)
        huge = piece >= _HUGE_PAGE or expected >= 2 * max(roomy, _HUGE_PAGE)
        if huge:
            roomy = max(roomy // _HUGE_PAGE, 1) * _HUGE_PAGE
        size = max(roomy // piece, 1) * piece
        if sys.platform == "win32":
            # An unnamed mapping would be charged to the machine, and not to this process.
            return windows_pages.commit(windows_pages.reserve(size), size)
        return _map(size, huge=huge, populate=not huge and (size == piece or expected >= 2 * size))


def join_block(
    pieces: Iterator[NDArray[Any]], shape: tuple[int, int], dtype: np.dtype[Any]
) -> NDArray[Any]:
    """Copy ``pieces`` end to end into a block, which grows as fast as they are let go."""
    count = shape[0] * shape[1]
    size, filled = count * dtype.itemsize, 0
    if size > GROW_ABOVE and sys.platform == "win32":
        # There an empty block is charged in full, on top of the pieces.
        pages = windows_pages.reserve(size)
        block = np.frombuffer(pages, dtype, count)
        for piece in pieces:
            windows_pages.commit(pages, len(piece) * dtype.itemsize, filled * dtype.itemsize)
            block[filled : filled + len(piece)] = piece
            filled += len(piece)
        return block.reshape(shape)
    # Only Linux can grow a mapping without a copy, and only there is address space limited.
    if size <= GROW_ABOVE or sys.platform != "linux":
        block = np.empty(count, dtype)
        for piece in pieces:
            block[filled : filled + len(piece)] = piece
            filled += len(piece)
        return block.reshape(shape)
    mapping = _map(2 * _HUGE_PAGE, huge=True)
    for piece in pieces:
        needed = (filled + len(piece)) * dtype.itemsize
        if needed > len(mapping):
            with _as_memory_error(size):
                mapping.resize(-(-needed // _HUGE_PAGE) * _HUGE_PAGE)
        np.frombuffer(mapping, dtype, len(piece), filled * dtype.itemsize)[:] = piece
        filled += len(piece)
    return np.frombuffer(mapping, dtype, count).reshape(shape)


def _map(size: int, *, huge: bool, populate: bool = False) -> mmap.mmap:
    with _as_memory_error(size):
        flags = mmap.MAP_PRIVATE | (getattr(mmap, "MAP_POPULATE", 0) if populate else 0)
        mapping = mmap.mmap(-1, size, flags=flags)
    if huge and sys.platform == "linux":
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    return mapping


@contextlib.contextmanager
def _as_memory_error(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise MemoryError(f"Unable to allocate {size:,} bytes: {error.strerror}") from None
