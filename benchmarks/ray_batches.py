"""`memguard.batches` beside Ray Data's `iter_batches`, on the same files. Linux only.

python benchmarks/ray_batches.py
"""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from kernel import Kernel

FILES, ROWS, COLUMNS = 16, 62_500, 32
HELPER_FOLDER = str(Path(__file__).parents[1] / "demo_notebooks")

IMPORTS = "import sys, time, numpy, pandas, pyarrow, memguard"
START_RAY = f"""
sys.path.append({HELPER_FOLDER!r})
import local_cluster
local_cluster.start_ray()
import ray
"""
# Both shuffle the files and then the rows within a buffer, and give X and y as NumPy arrays.
LOADERS = {
    "`memguard.batches`": (
        "",
        'data = memguard.batches("*.parquet", target="label", batch_size=1024)\n'
        "def epoch():\n    return data",
    ),
    "Ray Data `iter_batches`": (
        START_RAY,
        'data = ray.data.read_parquet(".", shuffle="files")\n'
        "def epoch():\n"
        "    for batch in data.iter_batches(batch_size=1024, local_shuffle_buffer_size=100_000):\n"
        '        y = batch.pop("label")\n'
        "        yield numpy.column_stack(list(batch.values())), y",
    ),
}
TWO_EPOCHS = """
began, rates = time.perf_counter(), []
{make}
for _ in range(2):
    rows = sum(len(X) for X, y in epoch())
    assert rows == {rows}
    rates.append(rows / (time.perf_counter() - began))
    began = time.perf_counter()
"""


def main() -> None:
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            table = pd.DataFrame(rng.random((ROWS, COLUMNS), "float32")).add_prefix("x")
            table.assign(label=rng.integers(0, 2, ROWS)).to_parquet(f"{folder}/{number}.parquet")
        print(f"{FILES * ROWS:,} rows x {COLUMNS + 1} columns in {FILES} Parquet files.\n")
        print("| Loader | Rows a second, epoch 1 | Epoch 2 | Idle cluster | Peak, with it |")
        print("|---|---|---|---|---|")
        for name, (start, make) in LOADERS.items():
            with Kernel(Path(folder)) as kernel:
                kernel.run(IMPORTS)
                before = kernel.used(with_children=True)
                kernel.run(start)
                idle = max(0, kernel.used(with_children=True) - before)
                code = TWO_EPOCHS.format(make=make, rows=FILES * ROWS)
                peak = idle + kernel.peak(code, with_children=True)
                first, second = kernel.value("rates")
                kernel.run("ray.shutdown()" if start else "")
            sizes = f"{idle / 1e6:,.0f} MB | {peak / 1e6:,.0f} MB"
            print(f"| {name} | {first:,.0f} | {second:,.0f} | {sizes} |")


if __name__ == "__main__":
    main()
