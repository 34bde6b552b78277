"""Times cells with their arrays on disk, beside the same cells as they are. Linux only.

    python benchmarks/spilling.py

The limit is the user's own, so the system still has RAM in which to keep the files' pages.
"""

from __future__ import annotations

import statistics
import tempfile
import time
from pathlib import Path

from kernel import Kernel
from tables import header, megabytes, row

SETUP = """
%load_ext memguard
import numpy as np, pandas as pd
from sklearn.preprocessing import StandardScaler
rng = np.random.default_rng(0)
sales = pd.DataFrame({"store": rng.integers(0, 5000, 5_000_000), "total": rng.random(5_000_000)})
stores = pd.DataFrame(rng.random((5000, 8))).add_prefix("x").assign(store=range(5000))
"""
CELLS = {
    "NumPy arithmetic": "a = rng.random(30_000_000)\nout = np.sqrt(a) * 2 + np.sort(a)",
    "A merge and a sort": "out = sales.merge(stores, on='store').sort_values('total')",
    "Group statistics": "g = sales.groupby('store').total\n"
    "out = sales.assign(mean=g.transform('mean'), rank=g.rank(), last=g.shift())",
    "Text": "out = (sales.store.astype(str) + ' is the name of this store').str.upper()",
    "A scaler": "out = StandardScaler().fit_transform(rng.random((500_000, 60)))",
    "Many small arrays": "for _ in range(20_000):\n    out = np.ones(10_000) * 2",
}
ROUNDS, ROOM_SHARE, LEAST_ROOM = 3, 0.4, 100_000_000


def timed(kernel: Kernel, first_line: str, cell: str) -> tuple[float, int]:
    kernel.run("a = g = out = None\n%memguard free")
    began = time.monotonic()
    peak = kernel.peak(first_line + cell)
    return time.monotonic() - began, peak


def main() -> None:
    header("Cell", "Plain", "`--spill`, RAM to spare", "`--spill`, 40% of the peak")
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        kernel.run(SETUP)
        for name, cell in CELLS.items():
            room = max(round(timed(kernel, "", cell)[1] * ROOM_SHARE), LEAST_ROOM)
            spill = "%%memguard --spill --rehearse 0"
            ways = ["", f"{spill}\n", f"{spill} --limit +{room}\n"]
            runs = [[timed(kernel, way, cell) for way in ways] for _ in range(ROUNDS)]
            (seconds, peak), *others = (
                map(statistics.median, zip(*way, strict=True)) for way in zip(*runs, strict=True)
            )
            ratios = (
                f"{taken / seconds:.2f} times, {megabytes(most)} MB" for taken, most in others
            )
            row(name, f"{seconds:.2f} s, {megabytes(peak)} MB", *ratios)


if __name__ == "__main__":
    main()
