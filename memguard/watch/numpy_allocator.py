"""Hooking NumPy's allocator, so that a large array can be refused whoever asks.

The two functions are swapped in NumPy's default handler (NEP 49), which all threads share. Arrays
still come from NumPy's own allocator, and nothing of memguard's runs when they are freed.
"""

from __future__ import annotations

import ctypes
import functools
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any, Protocol

# Not ctypes: when its callback raises, as on Ctrl-C, the caller gets a stray pointer.
from _cffi_backend import FFI

from memguard.watch import classes

_MODULES = ("numpy._core._multiarray_umath", "numpy.core._multiarray_umath")
# PyDataMem_DefaultHandler's place in the C API, and that of the functions in the handler.
_DEFAULT_HANDLER, _FUNCTIONS = 306, 128
_MALLOC, _CALLOC = 1, 2

# A call through Python takes a few microseconds, more than a small array's whole life. So it sees
# only this many at a stretch and in a second, which keeps its cost near 1%.
_MOST_CALLS, _LEAST_CALLS, _CALLS_A_SECOND = 600, 300, 2000
_CALLS_BETWEEN_DEPTH_CHECKS = 32


class Allocation:
    """One request of NumPy's. It has the block from the moment that there is one."""

    def __init__(self, function: Callable[..., int], *arguments: int) -> None:
        self._function, self._arguments = function, arguments
        self.made: list[int] = []

    def make(self) -> int:
        # In one step, so that no interrupt comes between the call and the record of it.
        self.made.extend(itertools.starmap(self._function, [self._arguments]))
        return self.made[-1]


class AllocationPolicy(Protocol):
    """Decides which of NumPy's allocations to check, and whether to refuse them."""

    def should_check(self, size: int) -> bool: ...

    def allocate(self, size: int, allocation: Allocation, *, zeroed: bool) -> int:
        """The address of the allocation's block, or 0 to refuse."""


class NumpyAllocator:
    """Passes NumPy's allocations to a policy, and unhooks itself while they come too fast."""

    def __init__(self, functions: Any) -> None:
        """``functions`` are the handler's five pointers: its context, and then its functions."""
        number = ctypes.c_size_t
        self._functions, self._own = functions, functions[_MALLOC : _CALLOC + 1]
        self._malloc = ctypes.PYFUNCTYPE(number, number, number)(self._own[0])
        self._calloc = ctypes.PYFUNCTYPE(number, number, number, number)(self._own[1])
        self._free = ctypes.PYFUNCTYPE(None, number, number, number)(functions[4])
        ffi = FFI()
        self._callbacks = [
            ffi.callback(f"size_t({arguments})", function, onerror=self._on_error)
            for function, arguments in (
                (self._on_malloc, "size_t, size_t"),
                (self._on_calloc, "size_t, size_t, size_t"),
            )
        ]
        self._ours = [int(ffi.cast("size_t", callback)) for callback in self._callbacks]
        self._policy: AllocationPolicy | None = None
        self._calls, self._credited = 0.0, 0.0

    def install(self, policy: AllocationPolicy) -> None:
        """Hook the allocator. Call it again for each statement, to renew the allowance of calls."""
        if self._policy is None:
            self._calls = _MOST_CALLS
        self._policy, self._calls = policy, max(self._calls, _LEAST_CALLS)
        self._credited = time.monotonic()
        self._hook()

    def remove(self) -> None:
        self._policy = None
        self._unhook()

    def credit(self) -> None:
        """Add to the allowance of calls for the time since.

        Call it every few hundredths of a second.
        """
        now = time.monotonic()
        earned, self._credited = (now - self._credited) * _CALLS_A_SECOND, now
        if self._policy is not None:
            self._calls = int(min(_MOST_CALLS, max(self._calls, 0) + earned))
            self._hook()

    def take_back(self, allocation: Allocation, size: int) -> None:
        address, allocation.made = allocation.made[-1], []
        self._free(self._functions[0], address, size)

    def _hook(self) -> None:
        if self._functions[_MALLOC : _CALLOC + 1] == self._own:
            self._functions[_MALLOC : _CALLOC + 1] = self._ours

    def _unhook(self) -> None:
        if self._functions[_MALLOC : _CALLOC + 1] == self._ours:
            self._functions[_MALLOC : _CALLOC + 1] = self._own

    def _on_malloc(self, context: int, size: int) -> Any:
        if policy := self._count(size):
            allocation = Allocation(self._malloc, context, size)
            return policy.allocate(size, allocation, zeroed=False)
        return self._malloc(context, size)

    def _on_calloc(self, context: int, count: int, size: int) -> Any:
        if policy := self._count(count * size):
            allocation = Allocation(self._calloc, context, count, size)
            return policy.allocate(count * size, allocation, zeroed=True)
        return self._calloc(context, count, size)

    def _count(self, size: int) -> AllocationPolicy | None:
        """Count a call, and give the policy if it wants to see it."""
        self._calls = calls = self._calls - 1
        if calls <= 0 or (not calls % _CALLS_BETWEEN_DEPTH_CHECKS and _is_deep()):
            self._unhook()
        policy = self._policy
        return policy if policy and policy.should_check(size) else None

    def _on_error(self, kind: Any, error: BaseException, trace: TracebackType | None) -> Any:
        """Finish an allocation in which a signal handler raised, and raise that once it is over."""
        self._unhook()
        if trace is None or isinstance(error, MemoryError):
            return 0
        given = trace.tb_frame.f_locals
        if "allocation" in given and any(given["allocation"].made):
            address = given["allocation"].made[-1]
        elif "count" in given:
            address = self._calloc(given["context"], given["count"], given["size"])
        else:
            address = self._malloc(given["context"], given["size"])
        if not isinstance(error, RecursionError):
            [_] = raising_later(error)
        return address


def raising_later(error: BaseException) -> Iterator[object]:
    """Unpack this just before a callback returns to C, to have ``error`` raised after that call.

    After an ordinary call Python would raise it at once. After unpacking it doesn't.
    """
    error.__traceback__, kind = None, type(error)
    again = ctypes.py_object(type(kind.__name__, (kind,), {"__new__": lambda *_: error}))
    thread = ctypes.c_ulong(threading.get_ident())
    return map(ctypes.pythonapi.PyThreadState_SetAsyncExc, [thread], [again])


def find() -> NumpyAllocator | None:
    """The process's one allocator, once NumPy is loaded."""
    tables = (classes.members(sys.modules.get(name)).get("_ARRAY_API") for name in _MODULES)
    table = next(filter(None, tables), None)
    return _allocator(table) if table else None


@functools.cache
def _allocator(table: object) -> NumpyAllocator | None:
    api = (ctypes.c_size_t * (_DEFAULT_HANDLER + 1)).from_address(_contents(table, None))
    handler = ctypes.py_object.from_address(api[_DEFAULT_HANDLER]).value
    address = _contents(handler, b"mem_handler") + _FUNCTIONS
    try:
        return NumpyAllocator((ctypes.c_size_t * 5).from_address(address))
    except MemoryError:  # cffi's word for a system that forbids callbacks, as SELinux may.
        return None


def _contents(capsule: object, name: bytes | None) -> int:
    kind = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)
    return int(kind(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name))


def _is_deep() -> bool:
    """Whether the stack has reached a third of the recursion limit.

    Near that limit a callback can't run, and the array would be refused instead.
    """
    try:
        return bool(sys._getframe(sys.getrecursionlimit() // 3))
    except ValueError:
        return False
