"""The part of the shared state that is for saving a dying kernel's variables.

The watcher imports this: standard library only.
"""

from __future__ import annotations

import ctypes
import enum

MOST_PATH_BYTES = 4096


class Interruption(enum.IntEnum):
    """Why the watcher has made the saving thread give up a step."""

    NONE = 0
    TIME = 1
    MEMORY = 2
    CRASH = 3


class RescueState(ctypes.Structure):
    """What the kernel, its crash handlers, its saving thread and the watcher tell each other."""

    # From the kernel. `saver` is the id of the thread that will save, or 0 for no rescue.
    saver: int
    halt_signal: int
    resume_signal: int
    # How long a step may wait, may work without writing, and may take in all; and all the steps.
    waiting_seconds: int
    silent_seconds: int
    step_seconds: int
    total_seconds: int
    # The level at which a limit that no cgroup shows would end the kernel, or 0.
    declared_limit: int

    # From a crash handler, which writes the signal last.
    crash_errno: int
    crash_thread: int
    crash_signal: int

    # From the watcher. `fatal_signal` is that of the crash, or SIGKILL if memory is running out.
    fatal_signal: int
    fatal_errno: int
    # When the rescue began, by `time.monotonic_ns()`, and what the kernel held then.
    began: int
    used: int
    interruption: int
    room: int

    # From the saving thread: counts of the steps begun and of the writes made.
    steps: int
    writes: int
    is_writing: int
    is_finished: int
    folder: bytes


RescueState._fields_ = [
    *((name, ctypes.c_int64) for name in RescueState.__annotations__ if name != "folder"),
    ("folder", ctypes.c_char * MOST_PATH_BYTES),
]
