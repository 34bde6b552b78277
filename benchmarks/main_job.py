"""The full-size load: 47,127,338 rows x 92 columns in ten Parquet partitions, a 16 GB frame.

    python benchmarks/main_job.py FOLDER [--rows N]

It needs about 18 GB of free memory and 5 GB of disk in FOLDER, so it runs only when asked. With
less than about 33 GB free, the plain read should be refused and its fix should load the table.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from kernel import Kernel

GB = 10**9
PARTS, GROUP_ROWS, FEATURES = 10, 500_000, 85
CELL = 'df = pd.read_parquet("train.parquet")'


def write_table(root: Path, rows: int) -> None:
    rng = np.random.default_rng(0)
    columns = {
        name: pa.array(rng.integers(0, top, GROUP_ROWS, dtype=dtype))
        for name, top, dtype in [
            ("date_id", 1700, "int16"), ("time_id", 968, "int16"), ("symbol_id", 39, "int8"),
            ("code_0", 80, "int8"), ("code_1", 12, "int8"), ("code_2", 540, "int16"),
        ]
    }  # fmt: skip
    for number in range(FEATURES):
        # Few distinct values keep the files small; the frame is the same size.
        values = (rng.integers(-100, 100, GROUP_ROWS) / 16).astype("float32")
        missing = rng.random(GROUP_ROWS) < 0.1 if number % 2 else None
        columns[f"feature_{number:02d}"] = pa.array(values, mask=missing)
    group = pa.table(columns)
    for part in range(PARTS):
        folder = root / f"partition_id={part}"
        folder.mkdir(parents=True)
        part_rows = rows * (part + 1) // PARTS - rows * part // PARTS
        with pq.ParquetWriter(folder / "part-0.parquet", group.schema) as writer:
            for start in range(0, part_rows, GROUP_ROWS):
                writer.write_table(group.slice(0, min(GROUP_ROWS, part_rows - start)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=47_127_338)
    options = parser.parse_args()
    if not (options.folder / "train.parquet").exists():
        write_table(options.folder / "train.parquet", options.rows)
    with Kernel(options.folder) as kernel:
        kernel.run("import pandas as pd\n%load_ext memguard\nimport memguard")
        kernel.run(f"%%memguard --dry-run\n{CELL}")
        print(kernel.run("print(memguard.last_report())"))
        if kernel.value("memguard.last_report().forecast.verdict") != "exceeds":
            raise SystemExit("The plain read isn't refused on this machine, so it is not tried.")
        print("The plain read ends in", kernel.run(f"%%memguard\n{CELL}", may_fail=True))
        fix = kernel.value("memguard.last_report().forecast.fixes[0].code")
        peak = kernel.peak(f"%%memguard\n{fix}")
        print(kernel.run("print(memguard.last_report())"))
        shape, frame = kernel.value("[df.shape, int(df.memory_usage().sum())]")
    print(f"{shape[0]:,} x {shape[1]}: {frame / GB:.2f} GB, at a peak of {peak / frame:.3f} times")


if __name__ == "__main__":
    main()
