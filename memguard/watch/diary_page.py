"""The part of the board on which the kernel says which cell it runs. Standard library only."""

from __future__ import annotations

import ctypes

MOST_CODE_BYTES = 16_000
MOST_HEADING_BYTES = 16_000


class DiaryPage(ctypes.Structure):
    # Changes with each cell, and is 0 between cells.
    cell: int
    # The cell's execution count, the line of its running statement, and `time.monotonic_ns()`.
    number: int
    line: int
    began: int
    # The kernel has been asked to shut down.
    leaving: int

    # JSON: the record's `path`, the `fields` that never change, and the `declared` limits.
    heading: bytes
    code: bytes


DiaryPage._fields_ = [
    *((name, ctypes.c_int64) for name in ("cell", "number", "line", "began", "leaving")),
    ("heading", ctypes.c_char * MOST_HEADING_BYTES),
    ("code", ctypes.c_char * MOST_CODE_BYTES),
]
