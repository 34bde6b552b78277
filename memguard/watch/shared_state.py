"""The memory that the kernel and its watcher share. Standard library only."""

from __future__ import annotations

import ctypes
import enum
import mmap
import os
import struct
import sys

from memguard.watch.rescue_state import RescueState
from memguard.watch.running_cell_state import RunningCellState

MOST_EXEMPT = 2000
MOST_WORKERS = 256

# A reading on its way to the kernel: time.monotonic() and used bytes.
SAMPLE = struct.Struct("dq")


class Refusable(enum.IntEnum):
    """At which limit the running code may be refused memory."""

    # Not until the system is about to kill the kernel.
    NO = 0
    AT_REAL_LIMIT = 1
    AT_ANY_LIMIT = 2


class SharedState(ctypes.Structure):
    """The limits that the kernel sets, and the watcher's readings.

    Whoever changes the limits, or the address-space limit, holds the shared ``FileLock``.
    """

    # The limits that the kernel sets. `epoch` changes with them, and is 0 between runs.
    epoch: int
    # The epoch in which the outermost of the present runs began.
    outermost: int
    enforce: int
    # The tightest limit of any kind, and the tightest that isn't only the user's own.
    limit: int
    real_limit: int
    baseline: int
    signal: int
    exempt_count: int
    # When the kernel's run began, by `portable.clock`.
    began: int

    # The address-space limit. `own_soft` and `own_hard` are the RLIMIT_DATA to go back to.
    may_set_rlimit: int
    refusable: int
    own_soft: int
    own_hard: int
    lifted: int
    has_rlimit: int
    soft: int
    mapped: int
    # Address space that was mapped and unused before the running statement.
    older_reservations: int
    # Room for the stacks of a library's threads, and for the buffers that BLAS reserves.
    stacks: int
    slack: int
    # A level that the limit must not go below.
    granted: int
    # NumPy has been refused an array in this run.
    has_refused: int

    # The watcher's findings. `ceiling` is what RAM and the cgroups allow at present.
    ceiling: int
    # Whether passing it would make the system swap, and not kill.
    has_swap: int
    used: int
    children: int
    unsent_peak: int
    most_file: int
    breached: int
    killed: int
    worker_count: int


# `resource` gives no limit as -1 before Python 3.15, and as 2**64 - 1 since.
_UNSIGNED = ("own_soft", "own_hard") if sys.version_info >= (3, 15) else ()

SharedState._fields_ = [
    *(
        (n, ctypes.c_uint64 if n in _UNSIGNED else ctypes.c_int64)
        for n in SharedState.__annotations__
    ),
    ("exempt", ctypes.c_int32 * MOST_EXEMPT),
    # The largest descendants, with what each holds beyond the pages that it shares with its parent.
    ("worker_pids", ctypes.c_int32 * MOST_WORKERS),
    ("worker_sizes", ctypes.c_int64 * MOST_WORKERS),
    ("running_cell", RunningCellState),
    ("rescue", RescueState),
]
SIZE = ctypes.sizeof(SharedState)


def attach(descriptor: int) -> SharedState:
    return SharedState.from_buffer(mmap.mmap(descriptor, SIZE))


class FileLock:
    """A lock between the kernel and its watcher. The system releases it if its holder dies."""

    def __init__(self, descriptor: int | None) -> None:
        """With no descriptor there is no other process, and nothing to do."""
        self._descriptor = descriptor

    def acquire(self, blocking: bool = True) -> bool:
        while self._descriptor is not None:
            try:
                os.lockf(self._descriptor, os.F_LOCK if blocking else os.F_TLOCK, 0)
            except InterruptedError:  # Unlike most of `os`, it doesn't try again after a signal.
                continue
            except (BlockingIOError, PermissionError):
                return False
            break
        return True

    def release(self) -> None:
        if self._descriptor is not None:
            os.lockf(self._descriptor, os.F_ULOCK, 0)
