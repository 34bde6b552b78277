"""Inspecting stack frames: whose code they run, and their local variables."""

from __future__ import annotations

import ctypes
import functools
import inspect
import os
import sys
import threading
from collections.abc import MutableMapping
from types import FrameType
from typing import Any

from memguard.watch import classes

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_MEMGUARD = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GUARD = tuple(_MEMGUARD + part + os.sep for part in ("watch", "run", "spilling"))
# The guard's functions that only pass a call on. A stop may unwind through them.
_PASSING = ("call", "call_async")
# The packages whose threads are in every kernel, and allocate next to nothing.
_KERNEL = {
    *("IPython", "ipykernel", "jupyter_client", "memguard", "tornado", "tqdm", "zmq"),
    *("_pydev_bundle", "_pydevd_bundle", "debugpy", "pydevd"),
}
_TASK = ("concurrent.futures.thread", "run")


def stack(frame: FrameType | None) -> list[FrameType]:
    """The frame and all its callers, innermost first."""
    found = []
    while frame is not None:
        found.append(frame)
        frame = frame.f_back
    return found


def module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def local_variables(frame: FrameType, *, while_traced: bool = False) -> MutableMapping[str, Any]:
    """A frame's local variables, read without keeping their values alive.

    Before Python 3.13 a function's ``f_locals`` is a copy that the frame keeps, and that would
    outlive a ``del``. So it is emptied, where nothing would write it back to the real variables.
    ``while_traced`` is for the guard's trace function, which can prevent that from Python 3.11 on.
    """
    kept, code = frame.f_locals, frame.f_code
    if type(kept) is not dict or not code.co_flags & inspect.CO_OPTIMIZED:
        return kept
    found = dict(kept)
    is_safe = sys.version_info >= (3, 11) if while_traced else sys.gettrace() is None
    # The same dict is what an earlier `locals()` gave to the user.
    if is_safe and "locals" not in code.co_names:
        kept.clear()
        if while_traced:
            # Without this, a trace function's return would empty the real variables too.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
    return found


def is_users(frame: FrameType) -> bool:
    return is_users_file(frame.f_code.co_filename)


@functools.lru_cache(maxsize=1024)
def is_users_file(path: str) -> bool:
    installed = (
        "site-packages" in path or "dist-packages" in path or path.endswith((".pyx", ".pxi"))
    )
    return not installed and not path.startswith((_STANDARD_LIBRARY, _MEMGUARD, "<frozen"))


def is_users_module(name: object) -> bool:
    module = sys.modules.get(name) if type(name) is str else None
    path = classes.members(module).get("__file__") if module else None
    return name == "__main__" or (type(path) is str and path[-3:] == ".py" and is_users_file(path))


def runs_alone() -> bool:
    """Whether no other thread is in the user's code, a library's or a pool's task."""
    others = sys._current_frames()
    # Kept here, this frame would be a cycle, and hold its callers' variables.
    del others[threading.get_ident()]
    for frames in map(stack, others.values()):
        packages = [module(frame).partition(".")[0] for frame in frames]
        is_task = (module(frames[0]), frames[0].f_code.co_name) == _TASK
        is_working = is_task or packages[0] not in sys.stdlib_module_names
        if any(map(is_users, frames)) or (is_working and _KERNEL.isdisjoint(packages)):
            return False
    return True


def hide_from(error: BaseException) -> None:
    """Drop the calling wrapper from a traceback. A bare ``raise`` doesn't put it back."""
    if error.__traceback__ is not None:
        error.__traceback__ = error.__traceback__.tb_next


def in_the_guard(innermost: FrameType) -> bool:
    """Whether an exception here would break the guard's own bookkeeping."""
    for frame in stack(innermost):
        if frame.f_code.co_filename.startswith(_GUARD):
            if frame is innermost or frame.f_code.co_name not in _PASSING:
                return True
        elif frame is innermost and module(frame) == "contextlib":
            return True
    return False
