"""The full-size load: 47,127,338 rows x 92 columns in ten Parquet partitions, a 16 GB frame.

    python benchmarks/main_job.py [FOLDER] [--rows N]

It is skipped without about 18 GB of free memory, and 5 GB of disk in FOLDER (a temporary one by
default). The plain read should be refused, and its first fix should load the table. Where more is
free, the cell gets a limit that the plain read can't meet.
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from kernel import Kernel
from tables import header, row

from memguard import host

GB = 10**9
PARTS, GROUP_ROWS, FEATURES = 10, 500_000, 85
ROW_BYTES, ROW_BYTES_ON_DISK = 350, 105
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


def shortage(folder: Path, rows: int) -> str | None:
    """What this machine lacks, if anything."""
    needed, free = 1.05 * rows * ROW_BYTES + GB, host.budget().free
    if free < needed:
        return f"it needs {needed / GB:.0f} GB of free memory, and there are {free / GB:.0f}"
    needed, free = rows * ROW_BYTES_ON_DISK, shutil.disk_usage(folder).free
    if free < needed and not (folder / "train.parquet").exists():
        return f"it needs {needed / GB:.0f} GB of disk in {folder}, and there are {free / GB:.0f}"
    return None


def load(folder: Path, rows: int) -> None:
    with Kernel(folder) as kernel:
        kernel.run("import pandas as pd\n%load_ext memguard\nimport memguard")
        room = min(host.budget().free, int(1.5 * rows * ROW_BYTES))
        magic = f"%%memguard --limit +{room // 10**6}MB"
        kernel.run(f"{magic} --dry-run\n{CELL}")
        forecast = "memguard.last_report().forecast"
        if kernel.value(f"{forecast}.verdict") != "exceeds":
            raise SystemExit("The plain read would not be refused, so it is not tried.")
        plain = kernel.value(f"{forecast}.peak")
        ending = kernel.run(f"{magic}\n{CELL}", may_fail=True)
        fix, promised = kernel.value(f"[{forecast}.fixes[0].code, {forecast}.fixes[0].peak]")
        started = time.perf_counter()
        peak = kernel.peak(f"{magic}\n{fix}")
        seconds = time.perf_counter() - started
        shape, frame = kernel.value("[df.shape, int(df.memory_usage().sum())]")
    print(
        f"{shape[0]:,} x {shape[1]}, a frame of {frame / GB:.2f} GB, with {room / GB:.1f} GB free"
    )
    header("Cell", "Forecast, GB", "Outcome")
    row("`pd.read_parquet`", f"{plain / GB:.1f}", f"refused with `{ending}`")
    outcome = f"peak {peak / GB:.2f} GB, {peak / frame:.3f} times the frame, in {seconds:.0f} s"
    row("Its first fix", f"{promised / GB:.1f}", outcome)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", help="keeps the table between runs")
    parser.add_argument("--rows", type=int, default=47_127_338)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if not (reason := shortage(folder, options.rows)):
            if not (folder / "train.parquet").exists():
                write_table(folder / "train.parquet", options.rows)
            # Files in a tmpfs have taken memory.
            reason = shortage(folder, options.rows)
        if reason:
            raise SystemExit(f"The full-size load is skipped: {reason}.")
        load(folder, options.rows)


if __name__ == "__main__":
    main()
