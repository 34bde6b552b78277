"""The calling thread's C stack, where the C library can give it."""

from __future__ import annotations

import ctypes
import functools
import os
from typing import NamedTuple

from memguard.host import native

_MOST_FRAMES = 4096


class Place(NamedTuple):
    """The file that holds some machine code, and the exported function that it is in, if any."""

    path: str
    function: str


class _DlInfo(ctypes.Structure):
    """The C library's ``Dl_info``."""

    _fields_ = (
        ("path", ctypes.c_char_p),
        ("_base", ctypes.c_void_p),
        ("function", ctypes.c_char_p),
        ("_start", ctypes.c_void_p),
    )


def addresses() -> list[int] | None:
    """Where each native call returns to, innermost first."""
    backtrace = native.function("backtrace", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    found = (ctypes.c_size_t * _MOST_FRAMES)()
    return (backtrace and found[: backtrace(found, _MOST_FRAMES)]) or None


@functools.lru_cache(maxsize=1024)
def place(address: int) -> Place:
    dladdr = native.function("dladdr", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
    info = _DlInfo()
    if dladdr:
        dladdr(address, ctypes.byref(info))
    return Place(os.fsdecode(info.path or b""), os.fsdecode(info.function or b""))


def interpreter() -> str:
    """The file that holds Python's own machine code."""
    return place(ctypes.cast(ctypes.pythonapi.Py_Initialize, ctypes.c_void_p).value or 0).path


def load_address(path: bytes) -> int:
    """Where a library lies in this process. Raises ``OSError`` if it isn't loaded."""
    handle = ctypes.CDLL(os.fsdecode(path), os.RTLD_NOLOAD)._handle
    # The handle points to the library's `link_map`, which begins with this address.
    return ctypes.c_size_t.from_address(handle).value
