"""What `%memguard on` adds to a trivial cell, and whether its own memory stays flat. Linux only.

    python benchmarks/always_on.py [--gigabytes N] [--cells N]

Batches with the mode off and on alternate in one kernel, and each cell is timed from the client.
The memory figures are for two kernels side by side, since IPython's history grows in both.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from kernel import Kernel
from variables import CROWD

SETUP = "%load_ext memguard\nimport numpy as np, pandas as pd"
# The first two can take no memory, and so aren't guarded. The last is.
CELLS = ("x = 1", "print(big.shape)", "y = np.sqrt(x)")
ROUNDS, BATCH = 8, 15


def milliseconds(kernel: Kernel, code: str) -> float:
    began = time.perf_counter()
    kernel.run(code)
    return (time.perf_counter() - began) * 1000


def cost(kernel: Kernel, code: str) -> str:
    times: dict[str, list[float]] = {"off": [], "on": []}
    for _ in range(ROUNDS):
        for mode, found in times.items():
            kernel.run(f"%memguard {mode}")
            found += [milliseconds(kernel, code) for _ in range(BATCH)]
    off, on = map(statistics.median, times.values())
    return f"{off:.1f} | {on:.1f} | {on - off:.1f}"


def growth(folder: Path, mode: str, cells: int) -> list[float]:
    """In MB, with the watcher, over each fifth of the cells, after a fifth to warm up."""
    with Kernel(folder) as kernel:
        kernel.run(f"%load_ext memguard\n%memguard {mode}")
        levels = []
        for fifth in range(6):
            for number in range(cells // 5):
                kernel.run(f"x = hex({fifth * cells + number})")
            levels.append(kernel.used(with_children=True))
    return [(level - levels[0]) / 1e6 for level in levels[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=5)
    parser.add_argument("--cells", type=int, default=5000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        print("| Namespace | Cell | Off ms | On ms | Added ms |\n|---|---|---|---|---|")
        with Kernel(Path(name)) as kernel:
            kernel.run(SETUP)
            crowded = f"1,000 variables, a {options.gigabytes:g} GB frame"
            for title, code in {
                "nearly empty": "big = pd.DataFrame({'a': [1]})",
                crowded: CROWD % (options.gigabytes * 1e9 / 400),
            }.items():
                kernel.run(f"%memguard off\n{code}")
                for cell in CELLS:
                    print(f"| {title} | `{cell}` | {cost(kernel, cell)} |", flush=True)
        if options.cells:
            marks = [f"{options.cells * fifth // 5:,}" for fifth in range(1, 6)]
            print(f"\n| MB grown after cells | {' | '.join(marks)} |\n|---|{'---|' * 5}")
            for mode in ("off", "on"):
                figures = (f"{size:.1f}" for size in growth(Path(name), mode, options.cells))
                print(f"| {mode} | {' | '.join(figures)} |", flush=True)


if __name__ == "__main__":
    main()
