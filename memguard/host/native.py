"""The C library's allocator and pages, where this platform has them."""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_C_LIBRARY = ctypes.CDLL(None) if sys.platform in ("linux", "darwin") else None
# Its other functions of the same names as Linux's take other structures or flags.
_ON_MACOS = ("mincore", "sigaction")
# mincore's flags for a page that is in RAM, and on macOS for one that is compressed or swapped out.
_HAS_PAGE = bytes(flags & 0x21 for flags in range(256))
_SET_THP_DISABLE, _GET_THP_DISABLE = 41, 42
_MOST_PROBES = 32


class _MallocInfo(ctypes.Structure):
    """glibc's ``struct mallinfo2``."""

    _fields_ = (
        ("_counts", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_unused", ctypes.c_size_t * 2),
        ("in_heap", ctypes.c_size_t),
        ("free", ctypes.c_size_t),
        ("_top", ctypes.c_size_t),
    )


@functools.cache
def function(name: str, result: Any, *arguments: Any) -> Any:
    """A function of the C library, or None if there is no such."""
    if _C_LIBRARY is None or not hasattr(_C_LIBRARY, name):
        return None
    if sys.platform == "darwin" and name not in _ON_MACOS:
        return None
    # An item is a new object, so that two callers can declare different types.
    found = _C_LIBRARY[name]
    found.restype, found.argtypes = result, arguments
    return found


def clear_errno() -> None:
    """Forget this thread's last error, so that a later crash isn't put down to it."""
    if location := function("__errno_location", ctypes.POINTER(ctypes.c_int)):
        location()[0] = 0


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


def malloc_in_use() -> int | None:
    """The bytes of malloc's live blocks, or None where it doesn't tell."""
    info = function("mallinfo2", _MallocInfo)
    if info is None:
        return None
    found = info()
    return int(found.mapped + found.in_heap)


def maps_blocks_of(size: int) -> bool:
    """Whether malloc gives such a block its own mapping, as it does until it has freed one."""
    info = function("mallinfo2", _MallocInfo)
    if info is None or (count := info().free // size + 2) > _MOST_PROBES:
        return False
    before = info().mapped
    with trial_blocks(size) as take:
        for _ in range(count):
            take()
        return bool(info().mapped >= before + size)


@contextmanager
def trial_blocks(size: int) -> Iterator[Callable[[], int | None]]:
    """A function that takes a block from malloc. All are freed without changing how it behaves."""
    blocks: list[int | None] = []

    def take() -> int | None:
        blocks.append(function("malloc", ctypes.c_void_p, ctypes.c_size_t)(size))
        return blocks[-1]

    try:
        yield take
    finally:
        for block in filter(None, blocks):
            # Freed at its full size, it would be the one that ends the mapping of such blocks.
            shrink = function("realloc", ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)
            function("free", None, ctypes.c_void_p)(shrink(block, 1))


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


def whole_pages(address: int, size: int) -> tuple[int, int]:
    """The start and size of the whole pages within a range."""
    start = address + -address % mmap.PAGESIZE
    return start, max(0, address + size - start) // mmap.PAGESIZE * mmap.PAGESIZE


def discard(address: int, size: int) -> None:
    """Drop the whole pages of a block whose contents don't matter."""
    advise = function("madvise", ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    advise(*whole_pages(address, size), mmap.MADV_DONTNEED)


def protect(address: int, size: int, access: int) -> None:
    """Set what may be done with whole pages."""
    change = function("mprotect", ctypes.c_int, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_int)
    if change(address, size, access):
        raise OSError("The protection of memory could not be changed.")


@contextmanager
def small_pages() -> Iterator[None]:
    """Turn huge pages off for a block, so that touching a byte doesn't clear a whole one."""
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
    return pages.raw.translate(_HAS_PAGE).count(0) * mmap.PAGESIZE
