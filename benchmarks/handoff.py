"""The hand-off to Dask: a join and groupby over data three times 400 MB of room.

    python benchmarks/handoff.py [--files parquet|csv] [--on threads|workers]

Each row runs the fix that memguard offers, under the guard, and checks it against NumPy's answer.
"""

from __future__ import annotations

import argparse
import os
import tempfile
import time
from pathlib import Path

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
# The room that the fix runs in, and what starts and stops the workers. They keep partitions up to
# their own limits, so the fix that is offered for ROOM gets twice that.
WAYS = {"threads": (ROOM, "", ""), "workers": (2 * ROOM, CLUSTER, "client.shutdown()")}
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


def hand_off(folder: Path, kind: str, where: str, answer: np.ndarray) -> bool:
    """Print a row, and say whether the fix gave the right answer within its room."""
    room, start, stop = WAYS[where]
    with Kernel(folder) as kernel:
        kernel.run(f"%load_ext memguard\nimport memguard, pandas as pd\n{start}")
        kernel.run(f"forecast = memguard.forecast({CELL.format(kind=kind)!r}, limit='+{ROOM}')")
        forecast = kernel.value("forecast.to_dict()")
        fixes = {fix["title"]: fix for fix in forecast["fixes"]}
        if not (fix := fixes.get("Hand it to Dask")):
            raise SystemExit(f"The hand-off is not among the fixes: {list(fixes)}")
        started = time.monotonic()
        # The fix has been forecast already, and that time isn't the run's.
        code = f"%%memguard --limit +{room} --rehearse 0\n{fix['code']}"
        peak, error = kernel.watched(code, with_children=True, seconds=PATIENCE)
        seconds = time.monotonic() - started
        same = not error and np.allclose(kernel.value("by_region.tolist()"), answer)
        if not error:
            kernel.run(stop)
    sizes = map(megabytes, (room, forecast["peak"], fix["peak"], peak))
    row(kind, where, *sizes, f"{seconds:.0f}", "yes" if same else (error or "no").split(":")[0])
    return same


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--files", choices=KINDS)
    parser.add_argument("--on", choices=WAYS)
    options = parser.parse_args()
    os.environ.setdefault("MEMGUARD_REHEARSE", "30")
    sizes = ("Room MB", "pandas' forecast MB", "Promised MB", "Peak MB")
    header("Files", "Runs on", *sizes, "Seconds", "Same answer")
    right = []
    for kind in [options.files] if options.files else KINDS:
        with tempfile.TemporaryDirectory() as name:
            answer = write(Path(name), kind, -(-3 * ROOM // BYTES_AN_ORDER // BATCH) * BATCH)
            for where in [options.on] if options.on else WAYS:
                right.append(hand_off(Path(name), kind, where, answer))
    if not all(right):
        raise SystemExit("A hand-off did not give the right answer.")


if __name__ == "__main__":
    main()
