"""A block on Windows that is charged only as far as it has been committed."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

from memguard.host.windows_api import kernel32, last_error

_COMMIT, _RESERVE, _RELEASE, _READ_WRITE = 0x1000, 0x2000, 0x8000, 0x4


def reserve(size: int) -> Any:
    """A buffer that is freed when it goes. No part may be touched before it is committed."""
    address = _allocate(None, size, _RESERVE)
    pages = (ctypes.c_char * size).from_address(address)
    # At exit, arrays that lie in it may still be in use.
    weakref.finalize(pages, kernel32().VirtualFree, address, 0, _RELEASE).atexit = False
    return pages


def commit(pages: Any, size: int, start: int = 0) -> Any:
    """Make ``size`` bytes of a reserved buffer usable, and return the buffer."""
    if size:
        _allocate(ctypes.addressof(pages) + start, size, _COMMIT)
    return pages


def _allocate(address: int | None, size: int, how: int) -> int:
    if not (found := kernel32().VirtualAlloc(address, size, how, _READ_WRITE)):
        raise MemoryError(f"Unable to allocate {size:,} bytes: {last_error().strerror}")
    return int(found)
