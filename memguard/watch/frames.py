"""Whose code a frame runs."""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType

from memguard.watch import classes

_STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep
_MEMGUARD = os.path.dirname(os.path.dirname(__file__)) + os.sep
_GUARD = tuple(_MEMGUARD + part + os.sep for part in ("watch", "run"))
# The guard's functions that only pass a call on. A stop may unwind through them.
_PASSING = ("call", "call_async")


def stack(frame: FrameType | None) -> list[FrameType]:
    """Innermost first."""
    found = []
    while frame is not None:
        found.append(frame)
        frame = frame.f_back
    return found


def module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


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
