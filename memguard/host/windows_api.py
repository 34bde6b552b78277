"""Calls into Windows that Python doesn't wrap. Standard library only."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

_HANDLE, _NUMBER, _SIZE, _TEXT = ctypes.c_void_p, ctypes.c_uint32, ctypes.c_size_t, ctypes.c_wchar_p
_ADDRESS, _FLAG = ctypes.c_void_p, ctypes.c_int
# Each function's result, and then its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "CloseHandle": (_FLAG, _HANDLE),
    "CreateEventW": (_HANDLE, _ADDRESS, _FLAG, _FLAG, _TEXT),
    "CreateMutexW": (_HANDLE, _ADDRESS, _FLAG, _TEXT),
    "CreateToolhelp32Snapshot": (_HANDLE, _NUMBER, _NUMBER),
    "GetExitCodeProcess": (_FLAG, _HANDLE, _ADDRESS),
    "GetProcessTimes": (_FLAG, _HANDLE, _ADDRESS, _ADDRESS, _ADDRESS, _ADDRESS),
    "GetSystemTimeAsFileTime": (None, _ADDRESS),
    "GlobalMemoryStatusEx": (_FLAG, _ADDRESS),
    "K32GetProcessMemoryInfo": (_FLAG, _HANDLE, _ADDRESS, _NUMBER),
    "OpenProcess": (_HANDLE, _NUMBER, _FLAG, _NUMBER),
    "Process32FirstW": (_FLAG, _HANDLE, _ADDRESS),
    "Process32NextW": (_FLAG, _HANDLE, _ADDRESS),
    "ReleaseMutex": (_FLAG, _HANDLE),
    "SetEvent": (_FLAG, _HANDLE),
    "VirtualAlloc": (_ADDRESS, _ADDRESS, _SIZE, _NUMBER, _NUMBER),
    "VirtualFree": (_FLAG, _ADDRESS, _SIZE, _NUMBER),
    "WaitForMultipleObjects": (_NUMBER, _NUMBER, _ADDRESS, _FLAG, _NUMBER),
}
_QUERY_AND_WAIT = 0x1000 | 0x100000
_ABANDONED, _TIMED_OUT, _FAILED, _FOR_EVER = 0x80, 0x102, 0xFFFFFFFF, 0xFFFFFFFF


@functools.cache
def kernel32() -> Any:
    # An object of its own, since `ctypes.windll` shares these declarations with other libraries.
    library = vars(ctypes)["WinDLL"]("kernel32", use_last_error=True)
    for name, (result, *arguments) in _FUNCTIONS.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def last_error() -> OSError:
    error: OSError = vars(ctypes)["WinError"](vars(ctypes)["get_last_error"]())
    return error


class Handle:
    """Closes a handle when it goes, and so never while another thread waits for it.

    Raises ``OSError`` for what a call returns when it fails.
    """

    def __init__(self, value: int | None) -> None:
        self._close, self._as_parameter_ = kernel32().CloseHandle, _HANDLE()
        if value in (None, _HANDLE(-1).value):
            raise last_error()
        self._as_parameter_.value = value

    def __del__(self) -> None:
        if self._as_parameter_:
            self._close(self._as_parameter_)


def open_process(pid: int) -> Handle:
    return Handle(kernel32().OpenProcess(_QUERY_AND_WAIT, False, pid))


def first_ready(handles: list[Handle], seconds: float | None) -> Handle | None:
    """Wait for an event, a mutex or a process's end. None if the time is up first."""
    values = (_HANDLE * len(handles))(*(handle._as_parameter_ for handle in handles))
    milliseconds = _FOR_EVER if seconds is None else max(0, round(seconds * 1000))
    found = kernel32().WaitForMultipleObjects(len(handles), values, False, milliseconds)
    if found == _FAILED:
        raise last_error()
    # A mutex whose holder has died is the caller's all the same.
    return None if found == _TIMED_OUT else handles[int(found) % _ABANDONED]
