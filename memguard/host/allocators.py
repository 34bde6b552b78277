"""What this process's allocators have handed out. Unlike resident memory, it is exact."""

from __future__ import annotations

import os
import re
import sys

from memguard.host import native

_STDERR = 2
_SMALL_BLOCKS = re.compile(rb"# bytes in allocated blocks *= *([\d,]+)")


def in_use() -> int | None:
    """The bytes of all live blocks, Python's and native; None where malloc doesn't tell."""
    from_malloc = native.malloc_in_use()
    return None if from_malloc is None else from_malloc + small_objects()


def small_objects() -> int:
    """The bytes of Python's small objects. Only for a process with no other use for stderr."""
    if sys.platform == "win32":
        return 0  # Its pipes are too small for the report.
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
