"""Calls into the C library that Python doesn't wrap."""

from __future__ import annotations

import ctypes
import functools
import os


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)


def call(name: str, *arguments: object, returns_address: bool = False) -> int:
    """Call a function with whole machine words, and raise ``OSError`` where it returns -1."""
    function = _library()[name]
    function.restype = ctypes.c_long if returns_address else ctypes.c_int
    result: int = function(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments))
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, f"{name}: {os.strerror(code)}")
    return result


def prctl(option: int, first: object, second: object = 0) -> None:
    call("prctl", option, first, second, 0, 0)


def opaque_struct() -> ctypes.Array[ctypes.c_long]:
    """Aligned room for a sigaction, a semaphore or thread attributes on any platform."""
    return (ctypes.c_long * 32)()
