"""Stands in for malloc in the array libraries, and gives a large block a file if a run asks to."""

from __future__ import annotations

import _imp
import ctypes
import errno
import fnmatch
import functools
import itertools
import mmap
import os
import sys
import threading
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any

# Not ctypes: when its callback raises, as on Ctrl-C, the caller gets a stray pointer.
from _cffi_backend import FFI

from memguard import adapters, watch
from memguard.sandbox.forking import signals_deferred
from memguard.spilling import own_mappings, pickles, placements, stubs
from memguard.spilling.imports import Redirections
from memguard.spilling.placement import Placement
from memguard.watch import frames
from memguard.watch.numpy_allocator import raising_later
from memguard.watch.patches import Patches

_ALIGNMENT = 16
# Of the interpreter's blocks. memguard's own code asks for none as large while it spills one.
_SMALLEST_BYTES = 2**23
# A block that grows gets this much more than it asks for, so that it isn't copied at every step.
_GROWTH = 1.25


_lock = threading.RLock()
_patches = Patches()
_arrow_pool: Any = None


def add(placement: Placement) -> None:
    """Let ``placement`` decide from now on, in all threads."""
    with _lock:
        if not placements:
            _patches.wrap(_imp, "exec_dynamic", _loading)
            pickles.follow(_patches, _interpreter())
        placements.append(placement)
        try:
            _follow_libraries()
        except BaseException:
            remove(placement)
            raise


def remove(placement: Placement) -> None:
    with _lock:
        placements[:] = [other for other in placements if other is not placement]
        if not placements:
            _undo()


def _undo() -> None:
    global _arrow_pool
    _patches.undo()
    _redirections().undo()
    _interpreter().undo()
    if _arrow_pool is not None:
        sys.modules["pyarrow.lib"].set_memory_pool(_arrow_pool)
        _arrow_pool = None


def _follow_libraries() -> None:
    global _arrow_pool
    patterns = adapters.spilled_libraries()
    _redirections().extend(lambda path: any(fnmatch.fnmatch(path, p) for p in patterns))
    # Arrow's other allocators don't call malloc.
    arrow: Any = sys.modules.get("pyarrow.lib")
    if hasattr(arrow, "set_memory_pool") and arrow.default_memory_pool().backend_name != "system":
        _arrow_pool = arrow.default_memory_pool()
        arrow.set_memory_pool(arrow.system_memory_pool())


def _loading(load: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        try:
            result = load(*args)
        except BaseException as error:
            frames.hide_from(error)
            raise
        with watch.unguarded(), _lock:
            if placements:
                _follow_libraries()
        return result

    return call


def _allocate(
    done: list[int], size: int, alignment: int, real: Callable[..., int], *given: int
) -> int:
    """Put a new block in ``done``, from disk or from the ``real`` function, and return it."""
    placement = next(reversed(placements), None) if alignment <= mmap.PAGESIZE else None
    wants_disk = placement is not None and placement.wants_disk(size)
    if placement and wants_disk:
        _spill(done, placement, size, alignment)
    # Many callers would crash without a block. If this one is too much, the guard stops the run.
    if not done:
        done.extend(filter(None, itertools.starmap(real, [given])))
    if placement and not (done or wants_disk):
        _spill(done, placement, size, alignment)
    return sum(done)


def _spill(done: list[int], placement: Placement, size: int, alignment: int, old: int = 0) -> None:
    """Put a block on disk in ``done`` if there can be one, and move the block ``old`` into it."""
    with signals_deferred():
        if address := placement.on_disk(size, alignment):
            if old:
                ctypes.memmove(address, old, own_mappings.usable_size(old))
            done.append(address)
            own_mappings.free(old)


# Each stand-in has its block in `done` from the moment that it exists, for `_on_error` to find.


def _malloc(size: int, _second: int, _third: int) -> int:
    done: list[int] = []
    return _allocate(done, size, _ALIGNMENT, own_mappings.malloc, size)


def _calloc(count: int, size: int, _third: int) -> int:
    done: list[int] = []
    return _allocate(done, count * size, _ALIGNMENT, own_mappings.calloc, count, size)


def _aligned_alloc(alignment: int, size: int, _third: int) -> int:
    done: list[int] = []
    return _allocate(done, size, alignment, own_mappings.memalign, alignment, size)


def _posix_memalign(result: int, alignment: int, size: int) -> int:
    done: list[int] = []
    return _stored(result, _allocate(done, size, alignment, own_mappings.memalign, alignment, size))


def _stored(result: int, address: int) -> int:
    if address:
        ctypes.c_size_t.from_address(result).value = address
    return 0 if address else errno.ENOMEM


def _realloc(old: int, size: int, _third: int) -> int:
    done: list[int] = []
    held = own_mappings.usable_size(old)
    if size <= held < size * _GROWTH:
        return old
    placement = next(reversed(placements), None) if size > held else None
    if placement and placement.wants_disk(size):
        _spill(done, placement, round(size * _GROWTH) if old else size, _ALIGNMENT, old)
    if not done:
        done.extend(map(own_mappings.realloc, [old], [size]))
    return done[0]


# Each function's stand-in, and the positions of the arguments that give its size.
_FUNCTIONS = {
    "malloc": (_malloc, (0,)),
    "calloc": (_calloc, (0, 1)),
    "realloc": (_realloc, (1,)),
    "aligned_alloc": (_aligned_alloc, (1,)),
    "posix_memalign": (_posix_memalign, (2,)),
}
_PYTHONS_FUNCTIONS = {
    "PyMem_RawMalloc": "malloc",
    "PyMem_RawCalloc": "calloc",
    "PyMem_RawRealloc": "realloc",
}
# A library may have copied a stub's address, so these last for good.
_callbacks: list[object] = []


@functools.cache
def _redirections() -> Redirections:
    least = adapters.SMALLEST_SPILLED
    targets = {name: _stub(name, least) for name in _FUNCTIONS}
    # Newer NumPy asks Python, which passes the request on as it is unless it is being debugged.
    if _python_asks_malloc():
        targets |= {raw: _stub(name, least, raw) for raw, name in _PYTHONS_FUNCTIONS.items()}
    return Redirections({name.encode(): stub for name, stub in targets.items()})


def _python_asks_malloc() -> bool:
    """Whether a block from ``PyMem_RawMalloc`` begins where malloc's does."""
    word = ctypes.c_size_t
    take = ctypes.PYFUNCTYPE(word, word)(("PyMem_RawMalloc", ctypes.pythonapi))
    address = take(1)
    # Python's debugging hooks put their own record before it, which ends in these bytes.
    is_padded = not address or ctypes.string_at(address - 7, 7) == b"\xfd" * 7
    ctypes.PYFUNCTYPE(None, word)(("PyMem_RawFree", ctypes.pythonapi))(address)
    return not is_padded


@functools.cache
def _interpreter() -> Redirections:
    # Since Python 3.15, pickle grows its bytes as it reads them.
    names = ("malloc", "realloc") if sys.version_info >= (3, 15) else ("malloc",)
    return Redirections({name.encode(): _stub(name, _SMALLEST_BYTES) for name in names})


def _stub(name: str, least: int, pythons: str = "") -> int:
    """The address of a function that is glibc's or ``pythons`` for small sizes, or else ours."""
    (stand_in, size_arguments), ffi, word = _FUNCTIONS[name], FFI(), ctypes.c_size_t
    # All are called with three arguments. A function ignores those that it doesn't have.
    real = own_mappings.function(name, word, word, word, word)
    on_error = functools.partial(_on_error, stand_in, real)
    callback = ffi.callback("size_t(size_t, size_t, size_t)", stand_in, onerror=on_error)
    _callbacks.append(callback)
    small = ctypes.cast(ctypes.pythonapi[pythons] if pythons else real, ctypes.c_void_p).value
    large = int(ffi.cast("size_t", callback))
    return stubs.by_size(size_arguments, least, small=small or 0, large=large)


def _on_error(
    stand_in: Callable[..., int],
    real: Callable[..., int],
    kind: Any,
    error: BaseException,
    trace: TracebackType | None,
) -> int:
    """Finish an allocation in which Python raised, and raise an interrupt once it is over."""
    if trace is None:
        return errno.ENOMEM if stand_in is _posix_memalign else 0
    given: Mapping[str, Any] = trace.tb_frame.f_locals
    is_failure = isinstance(error, OSError) and not isinstance(error, TimeoutError)
    is_interrupt = not (is_failure or isinstance(error, MemoryError | RecursionError))
    arguments = [given[name] for name in trace.tb_frame.f_code.co_varnames[:3]]
    if done := given.get("done"):
        result = _stored(arguments[0], done[0]) if stand_in is _posix_memalign else int(done[0])
    else:
        result = (stand_in if is_interrupt else real)(*arguments)
    if is_interrupt:
        [_] = raising_later(error)
    return result


def _stop_in_fork() -> None:
    global _lock
    _lock = threading.RLock()
    if placements:
        placements.clear()
        _undo()


os.register_at_fork(after_in_child=_stop_in_fork)
