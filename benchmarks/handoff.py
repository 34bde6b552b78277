"""A join and groupby over data three times 400 MB of room, in each way that could make it fit.

    python benchmarks/handoff.py [--files parquet|csv] [--ways WORD...]

memguard's fixes run under the guard. polars and DuckDB run queries written for them, unguarded.
Each answer is checked against NumPy's.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from kernel import Kernel
from tables import header, megabytes, row

MB = 10**6
REGIONS = 40
# In memory: an order has four numbers, and every fourth order's customer has three.
BYTES_AN_ORDER = 4 * 8 + 3 * 8 // 4
BATCH = 100_000
CELL = """\
orders = pd.read_{kind}("orders.{kind}")
customers = pd.read_{kind}("customers.{kind}")
joined = orders.merge(customers, on="customer")
joined["net"] = joined["price"] * joined["quantity"] - joined["discount"] - joined["credit"]
by_region = joined.groupby("region")["net"].sum()
"""
CLUSTER = f"""\
import sys
sys.path.insert(0, {str(Path(__file__).resolve().parents[1] / "demo_notebooks")!r})
from local_cluster import start_dask
client = start_dask(workers=2, memory="500MB")
client.run(lambda: __import__("dask.dataframe") and None)
"""
ROOM = 400 * MB
KINDS = ("parquet", "csv")
POLARS = """\
orders, customers = pl.scan_{kind}("orders.{kind}"), pl.scan_{kind}("customers.{kind}")
net = pl.col("price") * pl.col("quantity") - pl.col("discount") - pl.col("credit")
query = orders.join(customers, on="customer").group_by("region").agg(net=net.sum())
by_region = query.sort("region").collect(engine="streaming")["net"].to_numpy()
"""
DUCKDB = """\
by_region = duckdb.connect(config={{"memory_limit": "250MB"}}).sql('''
    select sum(price * quantity - discount - credit) as net
    from 'orders.{kind}' join 'customers.{kind}' using (customer) group by region order by region
''').df()["net"]
"""
DASK = "Hand it to Dask"


class Way(NamedTuple):
    """A fix's title or a cell, the code before and after it, and its room."""

    name: str
    fix: str = ""
    cell: str = ""
    before: str = ""
    after: str = ""
    room: int = ROOM


WAYS = {
    "spill": Way("Run it on disk", fix="un it on disk"),
    "polars": Way("polars' streaming engine", cell=POLARS, before="import polars as pl"),
    "duckdb": Way("DuckDB, with a limit of 250 MB", cell=DUCKDB, before="import duckdb"),
    "threads": Way(f"{DASK}, on threads", fix=DASK),
    # Workers keep partitions up to their own limits, so the same fix gets twice the room.
    "workers": Way(f"{DASK}, on two workers", DASK, "", CLUSTER, "client.shutdown()", 2 * ROOM),
}
PATIENCE = 300


def write(folder: Path, kind: str, orders: int) -> np.ndarray:
    """Write both tables a batch at a time, and give the right answer."""
    rng, customers = np.random.default_rng(0), orders // 4
    opener = pyarrow.csv.CSVWriter if kind == "csv" else pyarrow.parquet.ParquetWriter
    writers: dict[str, object] = {}

    def add(name: str, **columns: np.ndarray) -> None:
        table = pa.table(columns)
        if name not in writers:
            writers[name] = opener(folder / f"{name}.{kind}", table.schema)
        writers[name].write_table(table)

    for start in range(0, customers, BATCH):
        ids = np.arange(start, min(start + BATCH, customers))
        add("customers", customer=ids, region=ids * 7 % REGIONS, credit=ids % 3 + 0.1)
    answer = np.zeros(REGIONS)
    for _ in range(orders // BATCH):
        ids, quantity = rng.integers(0, customers, BATCH), rng.integers(1, 9, BATCH)
        price, discount = rng.integers(1, 9999, (2, BATCH)) / [[100], [1000]]
        add("orders", customer=ids, quantity=quantity, price=price, discount=discount)
        net = price * quantity - discount - (ids % 3 + 0.1)
        answer += np.bincount(ids * 7 % REGIONS, net, REGIONS)
    for writer in writers.values():
        writer.close()
    return answer


def run(folder: Path, kind: str, way: Way, answer: np.ndarray) -> bool:
    """Print a row, and say whether the answer was right."""
    code, place, promised = way.cell.format(kind=kind), "", ""
    with Kernel(folder) as kernel:
        kernel.run(f"%load_ext memguard\nimport memguard, pandas as pd\n{way.before}")
        if way.fix:
            kernel.run(f"forecast = memguard.forecast({CELL.format(kind=kind)!r}, limit='+{ROOM}')")
            fixes = kernel.value("forecast.to_dict()")["fixes"]
            place, fix = next(
                ((k, f) for k, f in enumerate(fixes, 1) if way.fix in f["title"]), (0, {})
            )
            if not fix:
                raise SystemExit(f"{way.name} is not among {[each['title'] for each in fixes]}")
            # The fix has been forecast already, and that time isn't the run's.
            code = f"%%memguard --limit +{way.room} --rehearse 0\n{fix['code']}"
            promised = megabytes(fix["peak"])
        started = time.monotonic()
        peak, error = kernel.watched(code, with_children=bool(way.after), seconds=PATIENCE)
        seconds = time.monotonic() - started
        same = not error and np.allclose(kernel.value("by_region.tolist()"), answer)
        if not error:
            kernel.run(way.after)
    sizes = megabytes(way.room), promised, megabytes(peak)
    outcome = "yes" if same else (error or "no").split(":")[0]
    row(kind, way.name, place, *sizes, f"{seconds:.0f}", outcome)
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", choices=KINDS, default=KINDS[0])
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    options = parser.parse_args()
    os.environ.setdefault("MEMGUARD_REHEARSE", "30")
    sizes = ("Room MB", "Promised MB", "Peak MB")
    header("Files", "Way", "Offered as fix", *sizes, "Seconds", "Same answer")
    with tempfile.TemporaryDirectory() as name:
        answer = write(Path(name), options.files, -(-3 * ROOM // BYTES_AN_ORDER // BATCH) * BATCH)
        right = [run(Path(name), options.files, WAYS[way], answer) for way in options.ways]
    if not all(right):
        raise SystemExit("A way did not give the right answer.")


if __name__ == "__main__":
    main()
