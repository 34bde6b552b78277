"""Interrupting a polars query, as Ctrl-C does in a script.

A query gives way only to the SIGINT handler that polars sets as it loads, and ipykernel overwrites
that after every cell. So the guard remembers it, and puts it back for the length of a run.
"""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from memguard.host import native_stack, proc
from memguard.watch import frames, signals

# Run in a fresh interpreter, this prints the handler's file, where it lies there, how it begins,
# and the action that holds it.
_LOCATE = """
import ctypes, sys
sys.path[:] = sys.argv[1:]
import polars
libc, action, found = ctypes.CDLL(None), (ctypes.c_size_t * 64)(), (ctypes.c_size_t * 4)()
libc.sigaction(2, None, action)
libc.dladdr(ctypes.c_size_t(action[0]), found)
code, path = ctypes.string_at(action[0], 64), ctypes.string_at(found[0])
print(path.hex(), action[0] - found[1], code.hex(), bytes(action).hex())
"""

_action: Any = None
_searched = False


def remember_handler() -> None:
    """Note polars' handler, if it is the one that is set now."""
    global _action
    if _action is None and "polars" in sys.modules:
        found = signals.action(signal.SIGINT)
        _action = found if _is_polars(found) else None


class Interrupt:
    """Interrupts a running query by sending SIGINT to polars' own handler."""

    def __init__(self) -> None:
        self._undo: Callable[[], None] | None = None
        self._owed = False

    def prepare(self, *, is_loading: bool = False) -> None:
        """Put polars' handler back. Call it before code runs, and after a native module loads."""
        if self._undo or "polars" not in sys.modules or not signals.on_main_thread():
            return
        if not is_loading:
            remember_handler()
            _recover_handler()
        previous = signal.getsignal(signal.SIGINT)
        if not callable(previous):
            return

        def on_sigint(number: int, frame: FrameType | None) -> None:
            # polars passes the signal on to Python, where it must not look like the user's.
            owed, self._owed = self._owed, False
            if not owed:
                previous(number, frame)

        self._undo = signals.replace(signal.SIGINT, on_sigint, _action)

    def is_running(self) -> bool:
        """Whether the main thread is in polars, and can be interrupted there."""
        frame = self._undo and sys._current_frames().get(threading.main_thread().ident or 0)
        in_polars = frame is not None and frames.module(frame).startswith("polars.")
        return in_polars and _is_polars(signals.action(signal.SIGINT))

    def send(self) -> None:
        self._owed = True
        signal.raise_signal(signal.SIGINT)

    def close(self) -> None:
        if self._undo and signals.on_main_thread():
            self._undo()
            self._undo, self._owed = None, False


def _is_polars(action: Any) -> bool:
    return "polars" in os.path.basename(native_stack.place(action[0]).path)


def _recover_handler() -> None:
    """Find a handler that was overwritten before memguard was loaded. polars sets it only once."""
    global _action, _searched
    if _action is not None or _searched or sys.platform != "linux":
        return
    _searched = True
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        command = [sys.executable, "-I", "-S", "-c", _LOCATE, *sys.path]
        said = subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
        path, offset, code, action = said.split()
        address = native_stack.load_address(bytes.fromhex(path)) + int(offset)
        # The file may have been upgraded since this process loaded it.
        if b"polars" in bytes.fromhex(path) and proc.own_bytes(address, 64).hex() == code:
            _action = signals.Action.from_buffer_copy(bytes.fromhex(action))
            _action[0] = address
