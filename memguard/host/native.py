"""The C library's allocator and pages, where this platform has them."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_C_LIBRARY = ctypes.CDLL(None) if sys.platform == "linux" else None
_SET_THP_DISABLE, _GET_THP_DISABLE = 41, 42
_MOST_PROBES = 32


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_counts", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_used", ctypes.c_size_t * 3),
        ("free", ctypes.c_size_t),
        ("_top", ctypes.c_size_t),
    )


@functools.cache
def function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the C library, or None if there is no such."""
    found = getattr(_C_LIBRARY, name, None)
    if found is not None:
        found.restype, found.argtypes = result, arguments
    return found


def release_unused(*, malloc: bool = True) -> None:
    """Hand memory that Arrow and malloc hold for reuse back to the system."""
    for pool in arrow_pools():
        pool.release_unused()
    if malloc and (trim := function("malloc_trim", ctypes.c_int, ctypes.c_size_t)):
        trim(0)


def arrow_pools() -> list[Any]:
    """Arrow's own allocators that have been used, if pyarrow is loaded."""
    arrow = sys.modules.get("pyarrow")
    if not hasattr(arrow, "supported_memory_backends") or arrow is None:
        return []
    names = [name for name in arrow.supported_memory_backends() if name != "system"]
    pools = [getattr(arrow, f"{name}_memory_pool")() for name in names]
    return [pool for pool in pools if pool.max_memory()]


@functools.cache
def new_handler_setter() -> Any:
    """C++'s ``std::set_new_handler``, or None if its library isn't loaded."""
    try:
        setter = ctypes.CDLL("libstdc++.so.6", os.RTLD_NOLOAD)["_ZSt15set_new_handlerPFvvE"]
    except (OSError, AttributeError):
        return None
    setter.restype, setter.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    return setter


def malloc_spare() -> int:
    """Address space that malloc has mapped and could hand out again."""
    info = function("mallinfo2", _MallocInfo)
    return int(info().free) if info else 0


def maps_blocks_of(size: int) -> bool:
    """Whether malloc gives such a block its own mapping, as it does until it has freed one."""
    info = function("mallinfo2", _MallocInfo)
    if info is None or (count := info().free // size + 2) > _MOST_PROBES:
        return False
    allocate = function("malloc", ctypes.c_void_p, ctypes.c_size_t)
    shrink = function("realloc", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
    before = info().mapped
    blocks = [allocate(size) for _ in range(count)]
    are_mapped = bool(info().mapped >= before + size)
    for block in filter(None, blocks):
        # Freed at its full size, it would be the one that ends the mapping of such blocks.
        function("free", None, ctypes.c_void_p)(shrink(block, 1))
    return are_mapped


def spare_at_most() -> int:
    """A bound on what ``release_unused`` would return. Some of it may not be resident."""
    return malloc_spare() + sum(p.max_memory() - p.bytes_allocated() for p in arrow_pools())


class Reservation:
    """An untouched block from malloc, freed with this object."""

    def __init__(self, size: int) -> None:
        self._free = function("free", None, ctypes.c_void_p)
        self.address = function("malloc", ctypes.c_void_p, ctypes.c_size_t)(size)
        if not self.address:
            raise MemoryError

    def __del__(self) -> None:
        self._free(self.address)


def discard(address: int, size: int) -> None:
    """Drop the whole pages of a block whose contents don't matter."""
    advise = function("madvise", ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    start = address + -address % mmap.PAGESIZE
    advise(start, (address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE, mmap.MADV_DONTNEED)


@contextmanager
def small_pages() -> Iterator[None]:
    """Meanwhile, touching a byte doesn't make the system clear a huge page."""
    control = function("prctl", ctypes.c_int, ctypes.c_int, *[ctypes.c_ulong] * 4)
    changed = control and not control(_GET_THP_DISABLE, 0, 0, 0, 0)
    if changed:
        control(_SET_THP_DISABLE, 1, 0, 0, 0)
    try:
        yield
    finally:
        if changed:
            control(_SET_THP_DISABLE, 0, 0, 0, 0)


def untouched(address: int, size: int) -> int:
    """How much of a range of this process's memory has no page behind it yet."""
    mincore = function("mincore", ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)
    start = address - address % mmap.PAGESIZE
    pages = ctypes.create_string_buffer(size // mmap.PAGESIZE)
    if mincore is None or mincore(start, len(pages) * mmap.PAGESIZE, pages) != 0:
        return 0
    return pages.raw.count(0) * mmap.PAGESIZE
