"""The child's RLIMIT_DATA, and keeping reservations that are never filled from tripping it."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import threading
from collections.abc import Iterable

from memguard.host.forks import data_size
from memguard.rehearsal.containment import libc
from memguard.rehearsal.containment.patching import replace

if sys.platform != "win32":
    import resource

_MIB = 1 << 20
_PYTHON_STACK = 8 * _MIB
_NATIVE_STACK = 1 * _MIB
# One OpenBLAS buffer each for NumPy and SciPy, and a stack for each thread in Arrow's two pools.
RESERVED = 2 * 32 * _MIB + ((os.cpu_count() or 1) + 8) * _NATIVE_STACK

_OPENMP = re.compile(r"/lib[gi]?omp[^/]*$")
_OPENBLAS = re.compile(r"/lib[^/]*openblas[^/]*$")
_FOR_LATER_IMPORTS = {
    "OMP_NUM_THREADS": "1",
    "OMP_THREAD_LIMIT": "1",  # Also where a library asks for more: they spin on a busy machine.
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}

_capped = False


def allow_memory(extra: int) -> None:
    """In a child: refuse allocations that go more than ``extra`` (and RESERVED) beyond now."""
    if not _capped:
        raise RuntimeError("this works only inside a contained child")
    set_room(extra)


def set_room(room: int) -> None:
    global _capped
    _capped = True
    if (size := data_size()) is not None:
        _set_limit(size + room + RESERVED)


def widen(size: int) -> None:
    """Make room for a reservation that is about to be made."""
    soft = resource.getrlimit(resource.RLIMIT_DATA)[0]
    if soft != resource.RLIM_INFINITY:
        _set_limit(soft + size)


def lift() -> None:
    """Drop the soft limit, which may be a guard's that was inherited with no room left."""
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_DATA, (hard, hard))


def _set_limit(limit: int) -> None:
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    most = sys.maxsize if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_DATA, (min(int(limit), most), hard))


def forbid_core_dumps() -> None:
    # Linux ignores a limit of 0 when cores are piped to a program, but honours 1 in both cases.
    size = int(resource.getrlimit(resource.RLIMIT_CORE)[1] != 0 and sys.platform == "linux")
    resource.setrlimit(resource.RLIMIT_CORE, (size, size))


def tame_native_libraries(paths: Iterable[str]) -> None:
    """One thread for OpenMP and BLAS, small native stacks, and Arrow on the system allocator."""
    os.environ.update(_FOR_LATER_IMPORTS)
    _shrink_native_stacks()
    for path in paths:
        with contextlib.suppress(OSError, AttributeError, ValueError):
            if "omp" in path and _OPENMP.search(path):
                _serialise_openmp(ctypes.CDLL(path, os.RTLD_NOLOAD))
            elif "openblas" in path and _OPENBLAS.search(path):
                _serialise_openblas(ctypes.CDLL(path, os.RTLD_NOLOAD))
    if arrow := sys.modules.get("pyarrow"):
        with contextlib.suppress(AttributeError):  # Another thread may have been importing it.
            arrow.set_memory_pool(arrow.system_memory_pool())


def _serialise_openmp(library: ctypes.CDLL) -> None:
    # The parent's workers didn't survive the fork, and a parallel region would wait for them.
    # With no active levels, even a region that asks for n threads (LightGBM's n_jobs) gets one.
    library.omp_set_num_threads(1)
    library.omp_set_max_active_levels(0)


def _serialise_openblas(library: ctypes.CDLL) -> None:
    try:
        # The setter would first start the whole pool again.
        ctypes.c_int.in_dll(library, "blas_cpu_number").value = 1
    except ValueError:
        for prefix in ("", "scipy_"):
            for suffix in ("", "64_"):
                if setter := getattr(library, f"{prefix}openblas_set_num_threads{suffix}", None):
                    setter(1)


def _shrink_native_stacks() -> None:
    threading.stack_size(_PYTHON_STACK)
    with contextlib.suppress(AttributeError):  # macOS has small stacks and no such call.
        attributes = libc.opaque_struct()
        libc.call("pthread_attr_init", attributes)
        libc.call("pthread_attr_setstacksize", attributes, _NATIVE_STACK)
        libc.call("pthread_setattr_default_np", attributes)


def make_room_for_python_threads() -> None:
    real_start = threading.Thread.start

    def start(thread: threading.Thread) -> None:
        widen(_PYTHON_STACK)
        real_start(thread)

    replace(threading.Thread, start=start)
