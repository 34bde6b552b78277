"""Peak memory and time of the lean readers beside pandas, each read in a fresh process.

    python benchmarks/readers.py [--scale 1.0] [--repeats 3] [--only WORD]

pyarrow keeps its default allocator. Memory is read from /proc, so this runs on Linux only.
"""

from __future__ import annotations

import argparse
import glob
import json
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq

import memguard
from memguard import lean

WORDS = np.array(["good", "bad", "fits", "small", "large", "broke", "love", "cheap", "late"])


def floats(rows: int, rng: np.random.Generator) -> pa.Table:
    columns = {"date_id": rng.integers(0, 1700, rows, dtype="int16")}
    for k in range(91):
        missing = rng.random(rows) < 0.1 if k % 2 else None
        columns[f"f{k}"] = pa.array(rng.standard_normal(rows, dtype="float32"), mask=missing)
    return pa.table(columns)


def numbers(rows: int, rng: np.random.Generator) -> pa.Table:
    counts = {f"n{k}": rng.integers(0, 1000, rows) for k in range(10)}
    return pa.table(counts | {f"x{k}": rng.gamma(2, 6, rows).round(2) for k in range(10)})


def mixed(rows: int, rng: np.random.Generator) -> pa.Table:
    table = numbers(rows, rng).select(["n0", "n1", "n2", "x0", "x1", "x2"])
    for name in ("kind", "status", "place"):
        table = table.append_column(name, pa.array(WORDS).take(rng.integers(0, len(WORDS), rows)))
    return table.append_column("id", pa.array(rng.integers(10**11, 10**12, rows)).cast(pa.string()))


def write(name: str, scale: float) -> None:
    """Make the file or folder of this name in the working directory."""
    rng = np.random.default_rng(0)
    million = int(1_000_000 * scale)
    if name == "hive":
        for part in range(10):
            os.makedirs(f"hive/part={part}")
            table = floats(million // 9, rng)
            pq.write_table(table, f"hive/part={part}/0.parquet", use_dictionary=False)
    elif name == "tall.parquet":
        pq.write_table(numbers(million * 5 // 2, rng), name, row_group_size=10**8)
    elif name == "wide.parquet":
        table = pa.table({f"c{k}": rng.integers(0, 9, million // 12) for k in range(572)})
        pq.write_table(table, name)
    elif name == "mixed.parquet":
        pq.write_table(mixed(3 * million, rng), name)
    elif name == "numbers.csv":
        pyarrow.csv.write_csv(numbers(million * 5 // 2, rng), name)
    elif name == "mixed.csv":
        pyarrow.csv.write_csv(mixed(3 * million, rng), name)
    elif name == "mixed.jsonl":
        mixed(million // 2, rng).to_pandas().to_json(name, orient="records", lines=True)
    else:
        with closing(sqlite3.connect(name)) as connection:
            mixed(million, rng).to_pandas().to_sql("t", connection, index=False)


def tagged(path: str) -> pd.DataFrame:
    return pd.read_parquet(path).assign(source=len(path))


Call = tuple[Callable[..., pd.DataFrame], tuple, dict]


def calls(case: str, name: str) -> tuple[Callable[[], pd.DataFrame], Call]:
    """The read with pandas, and the call of memguard that replaces it."""
    if case.startswith("Concat"):
        parts = sorted(glob.glob("hive/*/*.parquet"))
        reader = tagged if "own" in case else pd.read_parquet
        return lambda: pd.concat(map(reader, parts)), (memguard.read_many, (parts, reader), {})
    if name.endswith(".jsonl"):
        call = memguard.read_many, ([name], pd.read_json), {"lines": True}
        return lambda: pd.read_json(name, lines=True), call
    if name.endswith(".db"):
        query, options = "select * from t", {"con": sqlite3.connect(name)}
        call = memguard.read_many, ([query], pd.read_sql), options
        return lambda: pd.read_sql(query, **options), call
    function = "read_csv" if name.endswith(".csv") else "read_parquet"
    options = {"filters": [("date_id", ">", 400)]} if "filter" in case else {}
    call = getattr(memguard, function), (name,), options
    return lambda: getattr(pd, function)(name, **options), call


CASES = {
    "Parquet, 92 float32 columns in 10 partitions": "hive",
    "Parquet, the same with a filter": "hive",
    "Concat of the 10 parts": "hive",
    "Concat with the user's own reader": "hive",
    "Parquet, 20 numeric columns in one row group": "tall.parquet",
    "Parquet, 572 int64 columns": "wide.parquet",
    "Parquet, numbers and strings": "mixed.parquet",
    "CSV, 20 numeric columns": "numbers.csv",
    "CSV, numbers and strings": "mixed.csv",
    "JSON lines, numbers and strings": "mixed.jsonl",
    "SQLite, numbers and strings": "mixed.db",
}


def status(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(f"{field}:"))


def frame_bytes(frame: pd.DataFrame) -> int:
    """The frame's size, with each shared Python string counted once."""
    size = int(frame.memory_usage().sum())
    for _, column in frame.items():
        if column.dtype == object:
            size += sum(map(sys.getsizeof, {id(value): value for value in column}.values()))
    return size


def measure(case: str, side: str) -> dict[str, float]:
    plain, (function, args, kwargs) = calls(case, CASES[case])
    Path("/proc/self/clear_refs").write_text("5")
    before, mapped, start = status("VmRSS"), status("RssFile"), time.perf_counter()
    frame = plain() if side == "pandas" else function(*args, **kwargs)
    seconds = time.perf_counter() - start
    peak = status("VmHWM") - before - (status("RssFile") - mapped)
    working = lean.working_memory(function, args, kwargs) or 0
    return {"peak": peak, "seconds": seconds, "frame": frame_bytes(frame), "working": working}


def in_fresh_process(*arguments: str) -> str:
    command = [sys.executable, os.path.abspath(__file__), *arguments]
    env = {**os.environ, "MEMGUARD_PROGRESS": "0"}
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, env=env).stdout


def compare(case: str, repeats: int) -> str:
    runs = {"pandas": [], "memguard": []}
    for _ in range(repeats):
        for side, results in runs.items():
            results.append(json.loads(in_fresh_process("--measure", case, side)))
    plain, ours = ({k: min(run[k] for run in rs) for k in rs[0]} for rs in runs.values())
    frame = plain["frame"]
    return (
        f"| {case} | {frame / 1e6:.0f} | {plain['peak'] / frame:.2f} | {ours['peak'] / frame:.2f}"
        f" | {(ours['peak'] - frame) / 1e6:.0f} ({ours['working'] / 1e6:.0f})"
        f" | {ours['seconds'] / plain['seconds']:.2f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", default="", help="run the cases whose names contain this")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*options.measure)))
        return
    print(f"pandas {pd.__version__}, pyarrow {pa.__version__}, best of {options.repeats}\n")
    print(
        "| Read | Frame, MB | pandas peak / frame | memguard peak / frame"
        " | memguard working MB (estimate) | Time / pandas' |\n|---|---|---|---|---|---|"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for case, name in CASES.items():
            if options.only in case:
                if not os.path.exists(name):
                    write(name, options.scale)
                print(compare(case, options.repeats), flush=True)


if __name__ == "__main__":
    main()
