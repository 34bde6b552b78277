"""Switches tracemalloc off for the forecaster's own work, without losing what it has traced.

Tracing makes Python several times slower, and would count the forecaster's records as the cell's.
``tracemalloc.stop`` forgets every trace, so Python's own ``malloc`` is put back for a while
instead. The hook on ``free`` stays, and so do NumPy's reports of its buffers.
"""

from __future__ import annotations

import ctypes
import sys
import sysconfig
import tracemalloc
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_NUMPY_DOMAIN = 389047
_DOMAINS = (1, 2)  # PYMEM_DOMAIN_MEM and PYMEM_DOMAIN_OBJ


class _Allocator(ctypes.Structure):
    """CPython's ``PyMemAllocatorEx``."""

    _fields_ = [(name, ctypes.c_void_p) for name in ("ctx", "malloc", "calloc", "realloc", "free")]


def _allocators() -> list[_Allocator]:
    found = [_Allocator() for _ in _DOMAINS]
    for domain, allocator in zip(_DOMAINS, found, strict=True):
        ctypes.pythonapi["PyMem_GetAllocator"](domain, ctypes.byref(allocator))
    return found


class AllocationTracing:
    """Starts and stops tracemalloc, and pauses its tracing of Python's objects."""

    def __init__(self) -> None:
        self.on = True
        self._peak = 0
        self._settings: dict[bool, list[object]] = {}

    def start(self) -> None:
        switchable = sys.implementation.name == "cpython" and not sysconfig.get_config_var(
            "Py_GIL_DISABLED"
        )
        plain = _allocators() if switchable else []
        tracemalloc.start()
        # An allocator with a context of its own, such as Python's debugging one, can't be mixed.
        if plain and not any(allocator.ctx for allocator in plain):
            traced, mixed = _allocators(), _allocators()
            for original, allocator in zip(plain, mixed, strict=True):
                allocator.malloc, allocator.calloc = original.malloc, original.calloc
            self._set = ctypes.pythonapi["PyMem_SetAllocator"]
            self._set.restype = None
            self._settings = {
                True: [*map(ctypes.byref, traced)],
                False: [*map(ctypes.byref, mixed)],
            }

    def stop(self) -> None:
        self.switch(True)
        self._settings = {}
        tracemalloc.stop()

    def reset_peak(self) -> None:
        self._peak = 0
        tracemalloc.reset_peak()

    def peak(self) -> int:
        return max(self._peak, tracemalloc.get_traced_memory()[1])

    def run_unseen(self, work: Callable[..., T], *args: object) -> T:
        """Do something in the middle of a measurement, without its peak counting."""
        self._peak = self.peak()
        try:
            return self.run(False, work, *args)
        finally:
            tracemalloc.reset_peak()

    def forget_refused_array(self) -> None:
        """NumPy reports an allocation that failed as one at address 0."""
        ctypes.pythonapi["PyTraceMalloc_Untrack"](_NUMPY_DOMAIN, ctypes.c_size_t(0))

    def switch(self, on: bool) -> bool:
        """Turn tracing on or off, and return whether it was on."""
        was = self.on
        if on != was and self._settings:
            first, second = self._settings[on]
            self._set(_DOMAINS[0], first)
            self._set(_DOMAINS[1], second)
        self.on = on
        return was

    def run(self, on: bool, work: Callable[..., T], *args: object) -> T:
        was = self.switch(on)
        try:
            return work(*args)
        finally:
            self.switch(was)
