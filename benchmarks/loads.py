"""Forecast against actual memory for a spread of reads, each in a fresh process. Linux only.

python benchmarks/loads.py [--pool system|default] [--cores N] [--scale X] [PATTERN]

Without a pattern it makes one read of each kind. The pattern `.` makes them all, which is slow.
"""

from __future__ import annotations

import argparse
import ast
import importlib
import json
import os
import pickle
import re
import sqlite3
import statistics
import sys
import tempfile
import time
from pathlib import Path

from fresh import figures_of, measured
from tables import header, megabytes, row

MB = 10**6
FEWER = {".json": 0.15, ".jsonl": 0.15, "_records.pkl": 0.15, ".db": 0.25, ".xlsx": 0.02}

CASES = [
    "pd.read_parquet('floats.parquet')",
    "pd.read_parquet('floats_one_group.parquet')",
    "pd.read_parquet('floats_small_groups.parquet')",
    "pd.read_parquet('floats_hive')",
    "pd.read_parquet('wide.parquet')",
    "pd.read_parquet('trips.parquet')",
    "pd.read_parquet('reviews.parquet')",
    "pd.read_parquet('narrow.parquet')",
    "pd.read_parquet('nested.parquet')",
    "pd.read_parquet('trips.parquet', dtype_backend='pyarrow')",
    "pd.read_parquet('trips.parquet', dtype_backend='numpy_nullable')",
    "pd.read_parquet('trips.parquet', columns=['borough', 'fare', 'km'])",
    "pd.read_parquet('trips.parquet', filters=[('hour', '<', 2)])",
    "pq.read_table('floats.parquet')",
    "pq.read_table('floats_one_group.parquet')",
    "pq.read_table('floats_small_groups.parquet')",
    "pq.read_table('floats_hive')",
    "pq.read_table('wide.parquet')",
    "pq.read_table('trips.parquet')",
    "pq.read_table('reviews.parquet')",
    "pq.read_table('narrow.parquet')",
    "pq.ParquetFile('floats.parquet').read()",
    "pq.ParquetFile('reviews.parquet').read()",
    "pq.ParquetFile('floats_one_group.parquet').read_row_group(0)",
    "pq.ParquetFile('floats.parquet').iter_batches()",
    "pq.ParquetFile('trips.parquet').iter_batches()",
    *(
        f"pd.read_csv('{name}.csv'{options})"
        for options in ["", ", index_col=0", ", low_memory=False", ", engine='pyarrow'"]
        for name in ["floats", "wide", "trips", "reviews", "narrow"]
    ),
    "pd.read_csv('trips.csv.gz')",
    "pd.read_csv('trips.csv', usecols=['borough', 'fare', 'km'])",
    "pd.read_csv('trips.csv', dtype={'borough': 'category', 'status': 'category', 'km': 'f4'})",
    "pd.read_csv('trips.csv', dtype=str, nrows=700_000)",
    "pd.read_csv('narrow.csv', parse_dates=['time'])",
    "pd.read_csv('trips.csv', chunksize=400_000)",
    "pd.read_csv('trips.csv', engine='python', nrows=200_000)",
    "pd.read_csv('reviews.csv', engine='python', nrows=300_000)",
    "pacsv.read_csv('floats.csv')",
    "pacsv.read_csv('trips.csv')",
    "pacsv.read_csv('reviews.csv')",
    "pd.read_parquet('events.parquet')",
    "pd.read_parquet('events_hive')",
    "pd.read_parquet('events_hive', filters=[('part', '<', 30), ('paid', '==', True)])",
    "pd.read_csv('events.csv')",
    "pd.read_csv('events.csv', parse_dates=['day'], dtype={'customer': 'category'})",
    "pd.read_feather('events.feather')",
    "pl.read_parquet('events.parquet')",
    "pl.read_csv('events.csv')",
    "pd.read_feather('floats.feather')",
    "pd.read_feather('trips.feather')",
    "pd.read_feather('trips.arrow')",
    "feather.read_table('floats.feather')",
    "pd.read_json('reviews.jsonl', lines=True)",
    "pd.read_json('trips.jsonl', lines=True)",
    "pd.read_json('trips.jsonl', lines=True, chunksize=100_000)",
    "pd.read_json('trips.jsonl', lines=True, engine='pyarrow')",
    "pd.read_json('reviews.json')",
    "pd.read_json('trips_columns.json')",
    "json.load(open('reviews.json'))",
    "json.load(open('trips_columns.json'))",
    "pd.read_pickle('floats.pkl')",
    "pd.read_pickle('reviews.pkl')",
    "pickle.load(open('trips_records.pkl', 'rb'))",
    "np.load('floats.npy')",
    "np.loadtxt('wide.csv', delimiter=',', skiprows=1)",
    "np.genfromtxt('wide.csv', delimiter=',', skip_header=1, max_rows=5000)",
    "pd.read_sql('SELECT * FROM t', sqlite3.connect('trips.db'))",
    "pd.read_sql('SELECT * FROM t WHERE stars > 1', sqlite3.connect('reviews.db'))",
    "sqlite3.connect('trips.db').execute('SELECT * FROM t').fetchall()",
    "pd.read_excel('trips.xlsx')",
    "pd.read_excel('reviews.xlsx')",
    *(
        f"pl.read_{kind}('{name}.{kind}')"
        for kind in ["parquet", "csv"]
        for name in ["floats", "trips", "reviews"]
    ),
]
USUAL = [
    "pd.read_parquet('floats_hive')",
    "pd.read_parquet('trips.parquet')",
    "pq.read_table('trips.parquet')",
    "pd.read_csv('trips.csv')",
    "pd.read_csv('trips.csv', low_memory=False)",
    "pd.read_feather('trips.feather')",
    "pd.read_json('reviews.jsonl', lines=True)",
    "pd.read_pickle('floats.pkl')",
    "pd.read_sql('SELECT * FROM t', sqlite3.connect('trips.db'))",
]


def tables(scale: float) -> dict:
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    rng = np.random.default_rng(0)

    def pick(values, rows):
        return pa.array(values).take(rng.integers(0, len(values), rows))

    def floats(rows):
        return {
            f"x{k}": pa.array(
                rng.standard_normal(rows, dtype="float32"),
                mask=rng.random(rows) < 0.1 if k % 2 else None,
            )
            for k in range(40)
        }

    def wide(rows):
        return {f"v{k}": rng.integers(0, 100, rows) for k in range(400)}

    def trips(rows):
        return {
            "trip": np.arange(rows),
            "borough": pick(["North Quay", "Old Town", "Riverside", "University Hill"], rows),
            "status": pick(["completed", "cancelled_by_rider", "cancelled_by_driver"], rows),
            **{name: rng.integers(0, 7, rows) for name in ["seats", "bags", "hour", "stops"]},
            **{name: rng.gamma(2, 6, rows).round(2) for name in ["km", "fare", "tip"]},
        }

    def reviews(rows):
        phrases = [" ".join(f"w{k}" for k in rng.integers(0, 999, n % 9 + 1)) for n in range(5000)]
        return {
            "id": pa.array(np.arange(rows) + 10**9).cast("string"),
            "user": pick([f"user_{k:07d}" for k in range(90_000)], rows),
            "stars": rng.integers(1, 6, rows),
            "text": pc.binary_join_element_wise(*(pick(phrases, rows) for _ in range(5)), " "),
        }

    def narrow(rows):
        return {
            "time": (np.arange(rows) * 7 + 16 * 10**8).astype("datetime64[s]"),
            "sensor": rng.integers(0, 5000, rows),
            "value": rng.random(rows).round(4),
        }

    def nested(rows):
        values = rng.random(rows * 8, dtype="float32")
        return {
            "day": pa.array(rng.integers(0, 900, rows, dtype="int32")).cast("date32"),
            "vector": pa.ListArray.from_arrays(np.arange(rows + 1, dtype="int32") * 8, values),
            "point": pa.StructArray.from_arrays([rng.random(rows)] * 2, ["x", "y"]),
            "count": pa.array(rng.integers(0, 9, rows), mask=rng.random(rows) < 0.01),
        }

    def events(rows):
        customers = pa.array([f"{k * 7919:032x}" for k in range(rows // 13 + 1)])
        columns = {"customer": customers.take(np.arange(rows) // 13)}
        for k in range(8):
            columns[f"amount{k}"] = pa.array(rng.random(rows).round(3), mask=rng.random(rows) < 0.3)
            columns[f"count{k}"] = rng.poisson(3, rows).astype("int16")
        days = rng.integers(18_000, 19_000, rows, dtype="int32")
        return columns | {
            "day": pa.array(days).cast("date32"),
            "paid": rng.random(rows) < 0.5,
            "page": pa.array(rng.zipf(1.2, rows)).cast("string"),
        }

    sizes = {events: 1.5e6}
    sizes |= {floats: 1e6, wide: 6e4, trips: 2.2e6, reviews: 8e5, narrow: 6e6, nested: 5e5}
    return {
        make.__name__: lambda make=make, rows=rows: pa.table(make(int(rows * scale)))
        for make, rows in sizes.items()
    }


def write(name: str, scale: float) -> None:
    import pyarrow as pa
    import pyarrow.csv as pacsv
    import pyarrow.parquet as pq
    from pyarrow import feather

    # Formats that are slow to write and costly to read get fewer rows.
    scale *= next((share for ending, share in FEWER.items() if name.endswith(ending)), 1)
    table = tables(scale)[re.match("[a-z]+", name)[0]]()
    if name.endswith("_hive"):
        parts = 8 if name.startswith("floats") else 60
        rows = len(table) // parts
        for part in range(parts):
            os.makedirs(f"{name}/part={part}")
            pq.write_table(table.slice(part * rows, rows), f"{name}/part={part}/0.parquet")
    elif name.endswith(".parquet"):
        group = {"floats": 200_000, "floats_small_groups": 10_000}.get(name.partition(".")[0])
        pq.write_table(table, name, row_group_size=group)
    elif ".csv" in name:
        with pa.output_stream(name) as stream:
            pacsv.write_csv(table, stream)
    elif name.endswith((".feather", ".arrow")):
        feather.write_feather(table, name, "uncompressed" if name.endswith("w") else "lz4")
    elif name.endswith("_records.pkl"):
        Path(name).write_bytes(pickle.dumps(table.to_pylist()))
    else:
        write_frame(table.to_pandas(), name)


def write_frame(frame, name: str) -> None:
    import numpy as np

    writers = {
        "_columns.json": frame.to_json,
        ".json": lambda name: frame.to_json(name, orient="records"),
        ".jsonl": lambda name: frame.to_json(name, orient="records", lines=True),
        ".pkl": frame.to_pickle,
        ".npy": lambda name: np.save(name, frame.to_numpy()),
        ".db": lambda name: frame.to_sql("t", sqlite3.connect(name), index=False),
        ".xlsx": lambda name: frame.to_excel(name, index=False),
    }
    next(writer for ending, writer in writers.items() if name.endswith(ending))(name)


def namespace(cores: int) -> dict:
    import numpy as np
    import pandas as pd
    import pyarrow as pa
    import pyarrow.csv as pacsv
    import pyarrow.dataset
    import pyarrow.feather
    import pyarrow.parquet as pq

    if cores:
        pa.set_cpu_count(cores)
        if "max_threads" in dir(pd.options.mode):
            pd.options.mode.max_threads = min(cores, 4)
    libraries = {"np": np, "pd": pd, "pq": pq, "pacsv": pacsv, "feather": pyarrow.feather}
    return libraries | {"json": json, "pickle": pickle, "sqlite3": sqlite3}


def parts(case: str, names: dict) -> tuple:
    if case.startswith("pl."):
        names["pl"] = importlib.import_module("polars")
    if "excel" in case:
        importlib.import_module("openpyxl")
    call = ast.parse(case, mode="eval").body
    function = eval(ast.unparse(call.func), names)
    args = [eval(ast.unparse(arg), names) for arg in call.args]
    kwargs = {word.arg: eval(ast.unparse(word.value), names) for word in call.keywords}
    return function, args, kwargs


def forecast(function, args, kwargs) -> dict:
    from memguard import sources

    started = time.process_time()
    load = sources.describe(function, args, kwargs)
    count = max(16, min(16_000, 2 * MB // load.row_bytes))
    load.prepare(count)
    sample = [load.sample(count // 2), load.sample(count)][1] if load.has_sample else None
    result = load.result_bytes(sample)
    cost = load.cost(sample, result)
    # A loop over chunks holds the last one while the next is read.
    result *= 2 if load.chunk_rows else 1
    return {
        "result": result,
        "peak": result + cost.working,
        "low": result * (1 - load.rows_error) + cost.low,
        "high": result * (1 + load.rows_error) + cost.high,
        "kept": result + cost.retained,
        "seconds": time.process_time() - started,
    }


def read_whole(function, args, kwargs) -> object:
    result = function(*args, **kwargs)
    if hasattr(result, "__next__"):
        for chunk in result:
            result = chunk
    return result


def run(role: str, case: str, options: argparse.Namespace) -> dict:
    environment = dict(os.environ)
    environment.pop("ARROW_DEFAULT_MEMORY_POOL", None)
    if options.pool == "system":
        environment["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    command = [sys.executable, os.path.abspath(__file__), "--role", role, case]
    command += ["--cores", str(options.cores), "--scale", str(options.scale)]
    return figures_of(command, env=environment, cwd=options.data)


def compare(options: argparse.Namespace) -> None:
    header("Read", "Peak MB", "Forecast", "Range", "Error", "Kept MB", "Forecast", "CPU ms")
    errors, inside = [], 0
    for case in (c for c in CASES if re.search(options.pattern, c)) if options.pattern else USUAL:
        name = re.search(r"'(\w+[._][\w.]+)'", case)[1]
        if not Path(options.data, name).exists():
            run("write", name, options)
        guess, real = run("forecast", case, options), run("measure", case, options)
        errors.append(guess["peak"] / real["peak"] - 1)
        within = guess["low"] <= real["peak"] <= guess["high"]
        inside += within
        span = f"{megabytes(guess['low'])}-{megabytes(guess['high'])}{' (missed)' * (not within)}"
        peaks, kept = ([megabytes(real[key]), megabytes(guess[key])] for key in ("peak", "kept"))
        row(f"`{case}`", *peaks, span, f"{errors[-1]:+.0%}", *kept, f"{guess['seconds'] * 1e3:.0f}")
    sizes = [abs(error) for error in errors]
    print(
        f"\nMedian error {statistics.median(sizes):.0%}, worst {max(errors, key=abs):+.0%}; "
        f"{inside} of {len(errors)} peaks within the range."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only reads that match it")
    parser.add_argument("--pool", choices=["system", "default"], default="system")
    parser.add_argument("--cores", type=int, default=0, help="threads for Arrow and pandas")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the rows")
    parser.add_argument("--data", help="a folder that keeps the files between runs")
    parser.add_argument("--role", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role == "write":
        write(options.pattern, options.scale)
        print("{}")
    elif options.role:
        call = parts(options.pattern, namespace(options.cores))
        if options.role == "forecast":
            print(json.dumps(forecast(*call)), flush=True)
        else:
            measured(lambda: read_whole(*call))
        os._exit(0)
    else:
        with tempfile.TemporaryDirectory() as scratch:
            options.data = options.data or scratch
            os.makedirs(options.data, exist_ok=True)
            compare(options)


if __name__ == "__main__":
    main()
