"""Blocks from glibc's malloc that have a mapping to themselves, which ``free`` unmaps.

A file can be mapped over such a block without its owner knowing, and goes when the block does.
"""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Callable
from typing import Any

from memguard.host import native

# malloc maps every block from this size on, unless its heap has as large a gap.
_ALWAYS_MAPPED = 33 * 2**20
# Linux refuses a request for more than its RAM, but not several that add up to more.
_LARGEST_STEP = 2**29
_MOST_TRIES = 8
_WORD = ctypes.sizeof(ctypes.c_size_t)
# In the word before a block: its size, and this flag.
_IS_MAPPED, _FLAGS = 2, 7

_size = ctypes.c_size_t
_GLIBC = ctypes.CDLL("libc.so.6")


def function(name: str, result: Any, *arguments: Any) -> Any:
    """glibc's function itself. The program's symbol of that name may lead through its imports."""
    return ctypes.CFUNCTYPE(result, *arguments)((name, _GLIBC))


malloc: Callable[[int], int] = function("malloc", _size, _size)
calloc: Callable[[int, int], int] = function("calloc", _size, _size, _size)
realloc: Callable[[int, int], int] = function("realloc", _size, _size, _size)
memalign: Callable[[int, int], int] = function("memalign", _size, _size, _size)
free: Callable[[int], None] = function("free", None, _size)
usable_size: Callable[[int], int] = function("malloc_usable_size", _size, _size)


def is_in_use() -> bool:
    """Whether the process uses glibc's malloc, and not one that was preloaded in its place."""
    # No program takes this one's address, which would give it another.
    ours, theirs = function("posix_memalign", None), native.function("posix_memalign", None)
    return len({ctypes.cast(each, ctypes.c_void_p).value for each in (ours, theirs)}) == 1


def has_own_mapping(address: int, size: int) -> bool:
    """Whether such a block starts at ``address``. The memory may be any allocator's."""
    if address % mmap.PAGESIZE < 2 * _WORD:
        return False
    header = address - 2 * _WORD
    offset, length = (_size * 2).from_address(header)
    is_mapped, length = length & _FLAGS == _IS_MAPPED, length & ~_FLAGS
    is_whole_pages = not (header - offset) % mmap.PAGESIZE and not (header + length) % mmap.PAGESIZE
    return bool(is_mapped and is_whole_pages and offset < mmap.PAGESIZE and length > size)


def allocate(size: int, alignment: int) -> int:
    """A new block with its own mapping, which reads as zeros. 0 if there is none to be had."""
    from_heap: list[int] = []
    try:
        for tries in range(_MOST_TRIES):
            length = max(min(size, _LARGEST_STEP), _ALWAYS_MAPPED) << tries
            if not (address := memalign(alignment, length)):
                break
            if has_own_mapping(address, length):
                return _resized(address, length, size)
            from_heap.append(address)
        return 0
    finally:
        for address in from_heap:
            free(address)


def _resized(address: int, length: int, size: int) -> int:
    """The block at another size. It keeps its mapping, and its place within a page."""
    while length != size:
        length = min(size, length + _LARGEST_STEP)
        if not (moved := realloc(address, length)):
            free(address)
            return 0
        address = moved
    return address
