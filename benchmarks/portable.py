"""What `%memguard on` adds to a trivial cell without /proc, on a machine with many processes.

    python benchmarks/portable.py [--processes N]
    .ci/wine benchmarks/portable.py

On macOS and Windows it measures the system's own path. On Linux the kernel is made to take
gVisor's. Cells with the mode off and on alternate, and are timed from the client.
"""

from __future__ import annotations

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from kernel import Kernel

WITHOUT_PROC = """from memguard.host import facilities
facilities.available = lambda: facilities.Facilities(False, False, False, True)"""
# The first can take no memory, and so isn't guarded. The second is.
CELLS = ("x = 1", "y = np.sqrt(x)")
# A pause lets anything that is cached for a short time run out. Each has its rounds and batch.
PAUSES = {0: (12, 15), 1.1: (6, 2)}


def milliseconds(kernel: Kernel, code: str, pause: float) -> float:
    time.sleep(pause)
    began = time.perf_counter()
    kernel.run(code)
    return (time.perf_counter() - began) * 1000


def cost(kernel: Kernel, code: str, pause: float) -> str:
    times: dict[str, list[float]] = {"off": [], "on": []}
    rounds, batch = PAUSES[pause]
    for _ in range(rounds):
        for mode, found in times.items():
            kernel.run(f"%memguard {mode}")
            found += [milliseconds(kernel, code, pause) for _ in range(batch)]
    off, on = map(statistics.median, times.values())
    return f"{off:.1f} | {on:.1f} | {on - off:.1f}"


def start_idle_processes(count: int, stack: ExitStack) -> None:
    """Each ends when its input is closed."""
    command = ["cmd", "/q", "/k"] if sys.platform == "win32" else ["cat"]
    nowhere = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    for _ in range(count):
        stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, **nowhere))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=500)
    count = parser.parse_args().processes
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        kernel = stack.enter_context(Kernel(Path(folder)))
        start_idle_processes(count, stack)
        kernel.run(WITHOUT_PROC if sys.platform == "linux" else "")
        kernel.run("%load_ext memguard\nimport numpy as np, pandas as pd")
        print(f"| Cell, beside {count} processes | Pause s | Off ms | On ms | Added ms |")
        print("|---|---|---|---|---|")
        for cell in CELLS:
            for pause in PAUSES:
                print(f"| `{cell}` | {pause:g} | {cost(kernel, cell, pause)} |", flush=True)


if __name__ == "__main__":
    main()
