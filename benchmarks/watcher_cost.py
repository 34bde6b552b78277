"""What the watcher process takes, for the benchmarks that report it. Linux only."""

from __future__ import annotations

import time
from collections.abc import Callable

from memguard.host import proc


def core_share(watcher: int, wait: Callable[[], object]) -> float:
    """The share of a core that it takes while ``wait`` runs."""

    def cpu_seconds() -> float:
        return int(proc.read(f"/proc/{watcher}/schedstat").split()[0]) / 1e9

    time.sleep(0.5)  # It may still be finishing the run before.
    before, began = cpu_seconds(), time.perf_counter()
    wait()
    return (cpu_seconds() - before) / (time.perf_counter() - began)


def print_memory(watcher: int) -> None:
    status = proc.status(watcher)
    assert status is not None
    print(f"| watcher's own memory | {status.used / 1e6:.1f} MB |")
    print(f"| with the interpreter's files | {(status.used + status.file) / 1e6:.1f} MB |")
