"""What this process's allocators have handed out. Unlike resident memory, it is exact."""

from __future__ import annotations

import ctypes
import functools
import os
import re
import sys
from typing import Any

_STDERR = 2
_SMALL_BLOCKS = re.compile(rb"# bytes in allocated blocks *= *([\d,]+)")


class _MallocInfo(ctypes.Structure):
    _fields_ = (
        ("_counts", ctypes.c_size_t * 4),
        ("mapped", ctypes.c_size_t),
        ("_unused", ctypes.c_size_t * 2),
        ("in_heap", ctypes.c_size_t),
        ("_free", ctypes.c_size_t * 2),
    )


@functools.cache
def _malloc_info() -> Any:
    library = ctypes.CDLL(None) if sys.platform == "linux" else None
    report = getattr(library, "mallinfo2", None)
    if report is not None:
        report.restype = _MallocInfo
    return report


def in_use() -> int | None:
    """The bytes of all live blocks, Python's and native; None where malloc doesn't tell."""
    if _malloc_info() is None:
        return None
    info = _malloc_info()()
    return int(info.mapped + info.in_heap) + small_objects()


def small_objects() -> int:
    """The bytes of Python's small objects. Only for a process with no other use for stderr."""
    reading, writing = os.pipe()
    saved = os.dup(_STDERR)
    try:
        # Python only prints this figure.
        os.dup2(writing, _STDERR)
        sys._debugmallocstats()
        found = _SMALL_BLOCKS.search(os.read(reading, 1 << 16))
    finally:
        os.dup2(saved, _STDERR)
        for descriptor in (reading, writing, saved):
            os.close(descriptor)
    return int(found[1].replace(b",", b"")) if found else 0
