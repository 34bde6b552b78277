"""What this platform offers the guard. Tests replace ``available`` to switch facilities off."""

from __future__ import annotations

import functools
import mmap
import os
import signal
import sys
from dataclasses import dataclass

from memguard.host import proc


@dataclass(frozen=True)
class Facilities:
    """Which of the features that the guard uses this system has."""

    # Linux's /proc, with anonymous memory told apart from files.
    proc: bool
    # An RLIMIT_DATA that the system enforces on every mapping.
    data_limit: bool
    # A peak that can be reset, and so misses no spike.
    high_water: bool
    # A signal that can wake the main thread.
    signals: bool


def has_proc() -> bool:
    return sys.platform == "linux" and proc.status(os.getpid()) is not None


@functools.cache
def available() -> Facilities:
    linux = has_proc()
    return Facilities(
        proc=linux,
        data_limit=linux and _enforces_data_limit(),
        high_water=linux and os.access("/proc/self/clear_refs", os.W_OK),
        signals=hasattr(signal, "SIGURG"),
    )


def _enforces_data_limit() -> bool:
    """Whether RLIMIT_DATA works, found by trying.

    gVisor, and Linux booted with ignore_rlimit_data, take the limit and ignore it.
    """
    import resource

    memory = proc.status(os.getpid())
    before = resource.getrlimit(resource.RLIMIT_DATA)
    if memory is None or before[0] != resource.RLIM_INFINITY:
        return memory is not None
    # Far above what another thread could ask for meanwhile, and never touched.
    margin, no_reserve = 2**40, 0x4000
    try:
        resource.setrlimit(resource.RLIMIT_DATA, (memory.data + margin, before[1]))
    except (OSError, ValueError):
        return False
    try:
        mmap.mmap(-1, 2 * margin, flags=mmap.MAP_PRIVATE | no_reserve).close()
    except OSError:
        return True
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    return False
