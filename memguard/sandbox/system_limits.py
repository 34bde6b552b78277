"""What macOS and Windows let a process give up: writing, starting programs, and memory.

Each is tried and none is relied on: the child is contained in Python as well.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from typing import Any

_MACOS_PROFILE = b"""(version 1) (allow default)
(deny file-write*) (allow file-write-data (literal "/dev/null"))
(deny network*) (deny process-fork) (deny process-exec*)"""

_THIS_PROCESS = ctypes.c_void_p(-1)
_EXTENDED_LIMITS, _LIMIT_PROCESSES, _LIMIT_MEMORY = 9, 0x8, 0x100
_ADJUST_DEFAULT, _INTEGRITY_LEVEL, _IS_INTEGRITY = 0x80, 25, 0x20
_LOW_INTEGRITY = "S-1-16-4096"


class _JobLimits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (
        ("_times", ctypes.c_int64 * 2),
        ("flags", ctypes.c_uint32),
        ("_working_set", ctypes.c_size_t * 2),
        ("processes", ctypes.c_uint32),
        ("_affinity", ctypes.c_size_t),
        ("_scheduling", ctypes.c_uint32 * 2),
        ("_io", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t),
        ("_job_memory", ctypes.c_size_t * 3),
    )


class _Label(ctypes.Structure):
    """TOKEN_MANDATORY_LABEL."""

    _fields_ = (("sid", ctypes.c_void_p), ("attributes", ctypes.c_uint32))


def restrict() -> None:
    """Give up, for good, what this system lets a process give up without seccomp."""
    with contextlib.suppress(OSError, AttributeError):
        if sys.platform == "darwin":
            error = ctypes.c_char_p()
            ctypes.CDLL(None).sandbox_init(_MACOS_PROFILE, ctypes.c_uint64(0), ctypes.byref(error))
        elif sys.platform == "win32":
            limit_commit(None)
            _lower_integrity()


def limit_commit(size: int | None) -> None:
    """On Windows: refuse memory beyond ``size`` in all, and any other process."""
    flags = _LIMIT_PROCESSES | (_LIMIT_MEMORY if size else 0)
    limits = _JobLimits(flags=flags, processes=1, memory=size or 0)
    _windows("kernel32").SetInformationJobObject(
        _job(), _EXTENDED_LIMITS, ctypes.byref(limits), ctypes.sizeof(limits)
    )


@functools.cache
def _windows(name: str) -> Any:
    return vars(ctypes)["WinDLL"](name)


@functools.cache
def _job() -> ctypes.c_void_p:
    kernel = _windows("kernel32")
    kernel.CreateJobObjectW.restype = ctypes.c_void_p
    job = ctypes.c_void_p(kernel.CreateJobObjectW(None, None))
    kernel.AssignProcessToJobObject(job, _THIS_PROCESS)
    return job


def _lower_integrity() -> None:
    """A process of low integrity can read the user's files and registry, and change neither."""
    security, token, sid = _windows("advapi32"), ctypes.c_void_p(), ctypes.c_void_p()
    if security.OpenProcessToken(
        _THIS_PROCESS, _ADJUST_DEFAULT, ctypes.byref(token)
    ) and security.ConvertStringSidToSidW(_LOW_INTEGRITY, ctypes.byref(sid)):
        label = _Label(sid, _IS_INTEGRITY)
        size = ctypes.sizeof(label) + security.GetLengthSid(sid)
        security.SetTokenInformation(token, _INTEGRITY_LEVEL, ctypes.byref(label), size)
