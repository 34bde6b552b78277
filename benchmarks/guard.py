"""What the guard costs a cell that fits, and what its watcher and records take. Linux only.

    python benchmarks/guard.py [--rounds N]

Plain and guarded runs alternate in one process, and the median of each round's ratio is given. A
second plain run shows the machine's noise. The forecast is left out: it has a benchmark of its own.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from kernel import Kernel
from tables import header, row

from memguard.host import proc
from memguard.run import Options, Run

LIMITS = {"far from the limit": "+8GB", "with 300 MB of room": "+300MB"}
VALUES = np.random.default_rng(0).random(100_000)
FRAME = pd.DataFrame({"key": np.arange(2_000_000) % 1000, "value": np.arange(2_000_000.0)})
STATEMENT = compile("cell()", "<cell>", "exec")
# The kernel's own processor time for a trivial cell, without the messages around it.
BATCH = """
import time
def batch():
    began = time.thread_time()
    for _ in range(50):
        get_ipython().run_cell("x = 1", store_history=True)
    return (time.thread_time() - began) / 50
"""


def python_loop() -> None:
    counts: dict[int, int] = {}
    for number in range(3_000_000):
        counts[number % 1000] = number


def small_objects() -> None:
    for _ in range(4):
        len([str(number) for number in range(800_000)])


def numpy_temporaries() -> None:
    for _ in range(2000):
        (VALUES * 2 + VALUES) * (VALUES - 1)


def temporaries_among_pandas() -> None:
    FRAME.head()
    numpy_temporaries()


def small_arrays() -> None:
    point = np.ones(3)
    for _ in range(1_000_000):
        point * 2 + point


def small_arrays_among_pandas() -> None:
    """Code that isn't listed, so that only NumPy's allocator can refuse it."""
    point = FRAME["value"].iloc[:3].rank().to_numpy()
    for _ in range(1_000_000):
        np.zeros(3) + point


def loop_that_catches() -> None:
    for number in range(3_000_000):
        try:
            str(number)
        except Exception:
            continue


def json_lines() -> None:
    for _ in range(300_000):
        json.loads('{"id": 7, "tags": ["a", "b"]}')


def small_frames() -> None:
    part = FRAME.iloc[:5000]
    for _ in range(1000):
        pd.concat([part, part])["key"].astype("int32").tolist()


def group_by() -> None:
    for _ in range(10):
        FRAME.groupby("key")["value"].mean()


CELLS: dict[str, Callable[[], None]] = {
    "a Python loop": python_loop,
    "millions of small objects": small_objects,
    "800 kB NumPy temporaries": numpy_temporaries,
    "those in unlisted code": temporaries_among_pandas,
    "two million small arrays": small_arrays,
    "as many in unlisted code": small_arrays_among_pandas,
    "a loop with `except Exception`": loop_that_catches,
    "small JSON texts": json_lines,
    "many small pandas calls": small_frames,
    "a pandas group-by": group_by,
}


@contextmanager
def guarded(cell: Callable[[], object], limit: str) -> Iterator[None]:
    run = Run(Options(limit))
    run.start()
    run.before_code(STATEMENT, {"cell": cell})
    yield
    assert run.finish(None) is None, run.report


def seconds(cell: Callable[[], object], limit: str | None) -> float:
    began = time.perf_counter()
    with guarded(cell, limit) if limit else nullcontext():
        cell()
    return time.perf_counter() - began


def one_round(cell: Callable[[], object], limits: tuple[str | None, ...]) -> dict[int, float]:
    """In a new order each time, since a run warms the allocator for the next."""
    return {k: seconds(cell, limits[k]) for k in random.sample(range(len(limits)), len(limits))}


def core_share(watcher: int, wait: Callable[[], object]) -> str:
    """The share of a core that the watcher takes while ``wait`` runs."""

    def cpu_seconds() -> float:
        return int(proc.read(f"/proc/{watcher}/schedstat").split()[0]) / 1e9

    time.sleep(0.5)  # It may still be finishing the run before.
    before, began = cpu_seconds(), time.perf_counter()
    wait()
    return f"{(cpu_seconds() - before) / (time.perf_counter() - began):.2%}"


def print_costs_in_a_kernel(kernel: Kernel) -> None:
    def cell_seconds(record: bool) -> float:
        kernel.run(f"%config MemGuard.record = {record}")
        return kernel.value("batch()")

    kernel.run(f"%load_ext memguard\n{BATCH}")
    added = statistics.median(-cell_seconds(False) + cell_seconds(True) for _ in range(9))
    row("The record for `%memguard why`, in every cell", f"{added * 1000:.2f} ms")
    [watcher] = proc.descendants(kernel.value("__import__('os').getpid()"))
    magics = {name: f"%%memguard --rehearse 0 --limit {limit}" for name, limit in LIMITS.items()}
    for name, magic in (magics | {"in an unguarded cell": ""}).items():
        share = core_share(watcher, partial(kernel.run, f"{magic}\ntime.sleep(4)"))
        row(f"The watcher's share of a core, {name}", share)
    row("The same between cells", core_share(watcher, partial(time.sleep, 4)))
    status = proc.status(watcher)
    row("The watcher's own memory", f"{status.used / 1e6:.1f} MB")
    row("The same with the interpreter's files", f"{(status.used + status.file) / 1e6:.1f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    header(f"Time over plain time, median of {rounds}", "plain again", *LIMITS)
    limits = (None, None, *LIMITS.values())
    for name, cell in CELLS.items():
        times = [one_round(cell, limits) for _ in range(rounds)]
        ratios = [statistics.median(each[k] / each[0] for each in times) for k in (1, 2, 3)]
        row(name, *(f"{ratio:.2f}" for ratio in ratios))

    header("Fixed costs", "")
    for name, limit in LIMITS.items():
        empty = statistics.median(seconds(int, limit) for _ in range(101))
        row(f"Starting and finishing a run, {name}", f"{empty * 1000:.1f} ms")
    with tempfile.TemporaryDirectory() as folder, Kernel(Path(folder)) as kernel:
        print_costs_in_a_kernel(kernel)


if __name__ == "__main__":
    main()
