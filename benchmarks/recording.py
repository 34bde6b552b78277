"""What the record for `%memguard why` costs an unguarded cell, and its watcher. Linux only.

python benchmarks/recording.py
"""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

from kernel import Kernel
from watcher_cost import core_share, print_memory

from memguard.host import proc

# The kernel's own processor time for 50 trivial cells, without the messages around them.
BATCH = """
import time
def batch():
    began = time.thread_time()
    for _ in range(50):
        get_ipython().run_cell("x = 1", store_history=True)
    return (time.thread_time() - began) / 50
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run(f"%load_ext memguard\n%config MemGuard.record_folder = {folder!r}\n{BATCH}")

        def cell_seconds(record: bool) -> float:
            kernel.run(f"%config MemGuard.record = {record}")
            return float(kernel.value("batch()"))

        added = statistics.median(-cell_seconds(False) + cell_seconds(True) for _ in range(9))
        print(f"| Recording | |\n|---|---|\n| added to a trivial cell | {added * 1000:.2f} ms |")
        [watcher] = proc.descendants(kernel.value("__import__('os').getpid()"))
        for name, wait in {
            "an unguarded cell": lambda: kernel.run("time.sleep(8)"),
            "a guarded cell": lambda: kernel.run("%%memguard --rehearse 0\ntime.sleep(8)"),
            "between cells": lambda: time.sleep(8),
        }.items():
            print(f"| watcher's share of a core, {name} | {core_share(watcher, wait):.2%} |")
        print_memory(watcher)


if __name__ == "__main__":
    main()
