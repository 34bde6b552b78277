"""Times a rescue and its restore beside dill, and what being ready costs a cell. Linux only.

    python benchmarks/rescue.py [--gigabytes 2]

The kernel is made to crash, so that no memory runs out.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from pathlib import Path

from kernel import DIED, Kernel
from tables import header, megabytes, row

GB = 10**9
ROUNDS, CELLS = 5, 200
# Each makes about `size` bytes.
VARIABLES = {
    "A frame of numbers": "data = pd.DataFrame(rng.random((size // 160, 20)))",
    "A frame with a column of Python strings": (
        "ids = range(size // 240)\n"
        "data = pd.DataFrame(rng.random((len(ids), 20)))\n"
        "data['id'] = pd.Series([f'customer {n}' for n in ids], dtype=object)\ndel ids"
    ),
    "A list of records, a tenth of the size": (
        "data = [{'id': n, 'name': f'item {n}', 'price': n / 7} for n in range(size // 3000)]"
    ),
}
IMPORTS = "import numpy as np, pandas as pd\nrng = np.random.default_rng(0)"
CRASH = (
    "__import__('resource').setrlimit(__import__('resource').RLIMIT_CORE, (0, 0))\n"
    "__import__('ctypes').string_at(0)"
)
LOOP = "total = 0\nfor n in range(3_000_000):\n    total += n * n"


def timed(kernel: Kernel, code: str) -> float:
    began = time.perf_counter()
    kernel.run(code)
    return time.perf_counter() - began


def save_and_load(setup: str, save: str, load: str) -> tuple[float, int, float]:
    """The seconds and the extra memory of saving, and the seconds of loading."""
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run(f"%load_ext memguard\n{IMPORTS}\n{setup}\n__import__('dill')")
        length = kernel.value("len(data)")
        began = time.perf_counter()
        peak, error = kernel.watched(save, with_spikes=True)
        seconds = time.perf_counter() - began
        if error and not error.startswith(DIED):
            raise RuntimeError(error)
        kernel.restart()
        kernel.run(f"%load_ext memguard\n{IMPORTS}\n__import__('dill')")
        loading = timed(kernel, load)
        kernel.run(f"assert len(data) == {length}")
    return seconds, peak, loading


def compare_with_dill(size: int) -> None:
    header("Variables", "Saver", "Save, s", "Memory to save, MB", "Restore, s")
    ways = {
        "memguard": (CRASH, "%memguard restore"),
        "dill": ("__import__('dill').dump_module('all')", "__import__('dill').load_module('all')"),
    }
    for name, make in VARIABLES.items():
        for saver, (save, load) in ways.items():
            seconds, peak, loading = save_and_load(f"size = {size}\n{make}", save, load)
            row(name, saver, f"{seconds:.1f}", megabytes(peak), f"{loading:.1f}")


def cost_of_being_ready() -> None:
    header("Cell, under `%memguard on`", "`rescue = False`, ms", "`rescue = True`, ms", "Ratio")
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run("%load_ext memguard\n%memguard on")
        for name, code, count in (("`x = 1`", "x = 1", CELLS), ("A Python loop", LOOP, 3)):
            taken: dict[bool, list[float]] = {False: [], True: []}
            for _ in range(ROUNDS):
                for is_on, times in taken.items():
                    kernel.run(f"%config MemGuard.rescue = {is_on}")
                    times += [timed(kernel, code) for _ in range(count)]
            off, on = map(statistics.median, taken.values())
            row(name, f"{off * 1000:.2f}", f"{on * 1000:.2f}", f"{on / off:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=2)
    compare_with_dill(round(parser.parse_args().gigabytes * GB))
    cost_of_being_ready()


if __name__ == "__main__":
    main()
