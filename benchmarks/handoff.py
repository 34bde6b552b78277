"""The hand-off to Dask: a join and groupby over data three times the limit.

    python benchmarks/handoff.py [MEGABYTES_OF_ROOM] [parquet|csv] [threads|cluster]

Each row runs the fix that memguard offers, under the guard, and checks it against NumPy's answer.
"""

from __future__ import annotations

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from kernel import Kernel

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
client = start_dask(workers=2, memory="{{memory}}MB")
client.run(lambda: __import__("dask.dataframe") and None)
"""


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


def hand_off(folder: Path, kind: str, room: int, answer: np.ndarray, *, cluster: bool) -> str:
    with Kernel(folder) as kernel:
        # Workers spill by their own limits: half the room each, and what they start with.
        start = CLUSTER.format(memory=room // MB // 2 + 100) * cluster
        kernel.run(f"%load_ext memguard\nimport memguard, pandas as pd\n{start}")
        kernel.run(
            f"forecast = memguard.forecast({CELL.format(kind=kind)!r}, limit='+{room // MB}MB')"
        )
        forecast = kernel.value("forecast.to_dict()")
        fix = next(fix for fix in forecast["fixes"] if fix["title"] == "Hand it to Dask")
        started = time.monotonic()
        # The fix has been forecast already, and that time isn't the run's.
        magic = f"%%memguard --limit +{room // MB}MB --rehearse 0"
        peak = kernel.peak(f"{magic}\n{fix['code']}", with_children=True)
        seconds = time.monotonic() - started
        outcome = kernel.value("memguard.last_report().outcome")
        same = outcome == "finished" and np.allclose(kernel.value("by_region.tolist()"), answer)
        kernel.run("client.shutdown()" * cluster)
    sizes = " | ".join(f"{size / MB:,.0f}" for size in (forecast["peak"], fix["peak"], peak))
    where = "two workers" if cluster else "threads"
    return f"| {kind} | {where} | {sizes} | {seconds:.0f} | {'yes' if same else outcome} |"


def main() -> None:
    os.environ.setdefault("MEMGUARD_REHEARSE", "30")
    room = int(sys.argv[1] if sys.argv[1:] else 800) * MB
    orders = -(-3 * room // BYTES_AN_ORDER // BATCH) * BATCH
    print(f"{orders:,} orders and {orders // 4:,} customers, {room // MB} MB of room\n")
    print(
        "| Files | Runs on | pandas' forecast MB | Promised MB | Peak MB | Seconds | Same answer |"
    )
    print("|---|---|--:|--:|--:|--:|---|")
    for kind in sys.argv[2:3] or ("parquet", "csv"):
        with tempfile.TemporaryDirectory() as folder:
            answer = write(Path(folder), kind, orders)
            for where in sys.argv[3:4] or ("threads", "cluster"):
                cluster = where == "cluster"
                print(hand_off(Path(folder), kind, room, answer, cluster=cluster), flush=True)


if __name__ == "__main__":
    main()
