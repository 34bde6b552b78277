"""The part of the shared state that says which cell is running. Standard library only."""

from __future__ import annotations

import ctypes

MOST_CODE_BYTES = 16_000
MOST_HEADER_BYTES = 16_000


class RunningCellState(ctypes.Structure):
    """The running cell's number, code and line. The kernel writes it and the watcher reads it."""

    # Changes with each cell, and is 0 between cells.
    cell: int
    # The cell's execution count, the line of its running statement, and `time.monotonic_ns()`.
    number: int
    line: int
    began: int
    # The kernel has been asked to shut down.
    shutting_down: int

    # JSON: the record's `path`, the `fields` that never change, and the `declared` limits.
    header: bytes
    code: bytes


RunningCellState._fields_ = [
    *((name, ctypes.c_int64) for name in ("cell", "number", "line", "began", "shutting_down")),
    ("header", ctypes.c_char * MOST_HEADER_BYTES),
    ("code", ctypes.c_char * MOST_CODE_BYTES),
]
