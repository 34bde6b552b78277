"""Setting a signal's Python handler without losing a native one.

``signal.getsignal`` doesn't know of a handler that native code set after Python started, and
``signal.signal`` overwrites it.
"""

from __future__ import annotations

import ctypes
import signal
import threading
from collections.abc import Callable
from typing import Any

from memguard.host import native

# Room for any system's `struct sigaction`. The handler's address comes first.
Action = ctypes.c_size_t * 64


def on_main_thread() -> bool:
    """Whether this is the main thread, the only one that can set a handler."""
    return threading.current_thread() is threading.main_thread()


def action(number: int) -> Any:
    """What the system does on this signal. It is all zeros where that can't be told."""
    found = Action()
    _sigaction(number, None, found)
    return found


def set_action(number: int, new: Any) -> None:
    _sigaction(number, new, None)


def replace(number: int, handler: Any, native_action: Any = None) -> Callable[[], None]:
    """Set a Python handler, behind ``native_action`` if given. Returns what undoes that."""
    previous, previous_action = signal.getsignal(number), action(number)
    signal.signal(number, handler)
    if native_action is not None:
        set_action(number, native_action)
    installed = action(number)[0]

    def undo() -> None:
        if signal.getsignal(number) == handler:
            # A library that was loaded meanwhile may have set its own.
            kept = previous_action if (now := action(number))[0] == installed else now
            signal.signal(number, previous)
            set_action(number, kept)

    return undo


def _sigaction(number: int, new: Any, old: Any) -> None:
    call = native.function("sigaction", ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * 2)
    if call:
        call(number, new, old)
