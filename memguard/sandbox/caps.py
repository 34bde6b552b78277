"""The child's own limits on memory and processor time.

Reservations that are never filled, such as threads' stacks, are kept from tripping the first.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import re
import signal
import sys
import threading
import time
from collections.abc import Iterable

from memguard.host.forks import data_size
from memguard.sandbox import libc, system_limits
from memguard.sandbox.patching import replace

if sys.platform != "win32":
    import resource

_MIB = 1 << 20
_PYTHON_STACK = 8 * _MIB
_NATIVE_STACK = 1 * _MIB
# One OpenBLAS buffer each for NumPy and SciPy, and a stack for each thread in Arrow's two pools.
RESERVED = 2 * 32 * _MIB + ((os.cpu_count() or 1) + 8) * _NATIVE_STACK

_OPENMP = re.compile(r"/lib[gi]?omp[^/]*$")
_OPENBLAS = re.compile(r"/lib[^/]*openblas[^/]*$")
ONE_THREAD = {
    "OMP_NUM_THREADS": "1",
    "OMP_THREAD_LIMIT": "1",  # Also where a library asks for more: they spin on a busy machine.
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "POLARS_MAX_THREADS": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "ARROW_DEFAULT_MEMORY_POOL": "system",
}
HEADLESS = {"MPLBACKEND": "agg", "CUDA_VISIBLE_DEVICES": ""}
# How a child ends when its processor time is up.
OUT_OF_TIME = 124 if sys.platform == "win32" else -signal.SIGPROF
_TIMER_SECONDS = 0.02

_limit: int | None = None
_end = math.inf


def set_room(room: int) -> None:
    """Refuse allocations that go more than ``room`` (and RESERVED) beyond now."""
    if (size := data_size()) is not None:
        _set_limit(size + room + RESERVED)


def widen(size: int) -> None:
    """Make room for a reservation that is about to be made."""
    if _limit is not None:
        _set_limit(_limit + size)


def lift() -> None:
    """Drop the limit, which may be a guard's that was inherited with no room left."""
    with contextlib.suppress(ValueError, OSError):
        _set_limit(None)


def _set_limit(limit: int | None) -> None:
    global _limit
    _limit = limit
    if sys.platform == "win32":
        system_limits.limit_commit(limit)
        return
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    most = sys.maxsize if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(
        resource.RLIMIT_DATA, (hard if limit is None else min(int(limit), most), hard)
    )


def end_after(seconds: float | None) -> None:
    """End this process once it has used that much more processor time. None calls that off."""
    global _end
    if sys.platform != "win32":
        signal.setitimer(signal.ITIMER_PROF, seconds or 0)
        return
    _end = math.inf if seconds is None else time.process_time() + seconds
    _start_timer()


@functools.cache
def _start_timer() -> None:
    """Windows has no such signal. While native code holds the GIL, the parent's deadline serves."""
    pause = threading.Event().wait

    def watch() -> None:
        while time.process_time() < _end:
            pause(_TIMER_SECONDS)
        os._exit(OUT_OF_TIME)

    threading.Thread(target=watch, daemon=True).start()


def forbid_core_dumps() -> None:
    # Linux ignores a limit of 0 when cores are piped to a program, but honours 1 in both cases.
    size = int(resource.getrlimit(resource.RLIMIT_CORE)[1] != 0 and sys.platform == "linux")
    resource.setrlimit(resource.RLIMIT_CORE, (size, size))


def tame_native_libraries(paths: Iterable[str]) -> None:
    """One thread for OpenMP and BLAS, small native stacks, and Arrow on the system allocator."""
    os.environ.update(ONE_THREAD)
    shrink_native_stacks()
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


def shrink_native_stacks() -> None:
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
