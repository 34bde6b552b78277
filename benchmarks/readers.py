"""Peak memory and time of the lean readers beside pandas, polars and DuckDB. Linux only.

    python benchmarks/readers.py [--scale 1.25] [--repeats 3] [--only WORD] [--all]

Each read gives a pandas frame, in a fresh process, with the library's defaults. It is made at two
sizes, ten times apart. Peaks leave out mapped files, and are given in multiples of pandas' frame.
"""

from __future__ import annotations

import argparse
import glob
import importlib
import importlib.util
import json
import os
import sqlite3
import sys
import tempfile
from collections.abc import Callable
from contextlib import closing
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.dataset
import pyarrow.parquet as pq
from fresh import figures_of, measured
from tables import header, megabytes, row

import memguard
from memguard import readers

SCRIPT = os.path.abspath(__file__)
WARMED_BYTES = 3 * 10**9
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


# For each read: its file, and whether it is made without `--all`.
CASES = {
    "Parquet, 92 float32 columns, 10 partitions": ("hive", True),
    "The same with a filter": ("hive", True),
    "`read_many` with your own reader": ("hive", True),
    "`read_many` with pandas' reader": ("hive", False),
    "Parquet, 20 numeric columns, one row group": ("tall.parquet", False),
    "Parquet, 572 int64 columns": ("wide.parquet", True),
    "Parquet, numbers and text": ("mixed.parquet", True),
    "CSV, 20 numeric columns": ("numbers.csv", True),
    "CSV, numbers and text": ("mixed.csv", True),
    "JSON lines, numbers and text": ("mixed.jsonl", False),
    "SQLite, numbers and text": ("mixed.db", False),
}
PEERS = {"polars": "polars", "DuckDB": "duckdb"}
Read = Callable[[], pd.DataFrame]


def with_pandas(case: str, name: str) -> tuple[Read, partial]:
    """The read with pandas, and the call of memguard that replaces it."""
    if "read_many" in case:
        parts = sorted(glob.glob("hive/*/*.parquet"))
        reader = tagged if "own" in case else pd.read_parquet
        return lambda: pd.concat(map(reader, parts)), partial(memguard.read_many, parts, reader)
    if name.endswith((".jsonl", ".db")):
        if name.endswith(".db"):
            reader, source, options = pd.read_sql, "select * from t", {"con": sqlite3.connect(name)}
        else:
            reader, source, options = pd.read_json, name, {"lines": True}
        ours = partial(memguard.read_many, [source], reader, **options)
        return partial(reader, source, **options), ours
    function = "read_csv" if name.endswith(".csv") else "read_parquet"
    options = {"filters": [("date_id", ">", 400)]} if "filter" in case else {}
    plain, ours = (partial(getattr(module, function), name, **options) for module in (pd, memguard))
    return plain, ours


def with_peer(peer: str, case: str, name: str) -> Read:
    library = importlib.import_module(peer)
    kind = "csv" if name.endswith(".csv") else "parquet"
    if peer == "polars":
        scan = getattr(library, f"scan_{kind}")
        passes = library.col("date_id") > 400 if "filter" in case else True
        return lambda: scan(name).filter(passes).collect().to_pandas()
    library.sql("set enable_progress_bar = false")
    files = "hive/*/*.parquet" if name == "hive" else name
    where = "where date_id > 400" if "filter" in case else ""
    return lambda: library.sql(f"select * from read_{kind}('{files}') {where}").df()


def frame_bytes(frame: pd.DataFrame) -> int:
    """The frame's size, with each shared Python string counted once."""
    size = int(frame.memory_usage().sum())
    for _, column in frame.items():
        if column.dtype == object:
            size += sum(map(sys.getsizeof, {id(value): value for value in column}.values()))
    return size


def measure(case: str, tool: str) -> dict[str, float]:
    name = CASES[case][0]
    if tool in PEERS:
        return {"rows": len(measured(with_peer(PEERS[tool], case, name)))}
    plain, ours = with_pandas(case, name)
    frame = measured(plain if tool == "pandas" else ours)
    if tool == "pandas":
        return {"rows": len(frame), "frame": frame_bytes(frame)}
    working = readers.working_memory(ours.func, ours.args, ours.keywords)
    return {"rows": len(frame), "working": working or 0}


def compare(case: str, repeats: int) -> None:
    runs: dict[str, list[dict]] = {"memguard": [], "pandas": []}
    if "read_many" not in case and not CASES[case][0].endswith((".jsonl", ".db")):
        runs |= {tool: [] for tool, module in PEERS.items() if importlib.util.find_spec(module)}
    for _ in range(repeats):
        for tool, results in runs.items():
            # A virtual machine hands idle pages to its host, and their next user would wait.
            np.ones(WARMED_BYTES, np.uint8)
            command = [sys.executable, SCRIPT, "--measure", case, tool]
            results.append(figures_of(command, env={**os.environ, "MEMGUARD_PROGRESS": "0"}))
    best = {tool: {k: min(run[k] for run in rs) for k in rs[0]} for tool, rs in runs.items()}
    assert len({figures["rows"] for figures in best.values()}) == 1, best
    frame, seconds = best["pandas"]["frame"], best["pandas"]["seconds"]
    cells = {
        tool: f"{figures['peak'] / frame:.2f} / {figures['seconds'] / seconds:.2f}"
        for tool, figures in best.items()
    }
    cells["pandas"] = f"{best['pandas']['peak'] / frame:.2f} / {seconds:.2f} s"
    ours = best["memguard"]
    working = f"{megabytes(ours['peak'] - frame)} ({megabytes(ours['working'])})"
    tools = (cells.get(tool, "") for tool in ("memguard", "pandas", *PEERS))
    row(case, megabytes(frame), *tools, working)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=float, default=1.25, help="of the larger size; 1 is 400 MB")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", help="run the cases whose names contain this")
    parser.add_argument("--all", action="store_true", help="also JSON lines, SQL and others")
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        print(json.dumps(measure(*options.measure)), flush=True)
        os._exit(0)
    print(
        f"pandas {pd.__version__}, pyarrow {pa.__version__}, best of {options.repeats}. Each cell"
        " is the peak as a multiple of the frame / the time as a multiple of pandas'."
    )
    working = "memguard's MB beyond the frame (forecast)"
    header("Read", "Frame, MB", "memguard", "pandas", *PEERS, working)
    for scale in options.scale, options.scale / 10:
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            for case, (name, usual) in CASES.items():
                if options.only in case if options.only else usual or options.all:
                    if not os.path.exists(name):
                        write(name, scale)
                    compare(case, options.repeats)


if __name__ == "__main__":
    main()
