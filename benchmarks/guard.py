"""What the guard costs a cell that fits, and what its watcher takes. Linux only.

    python benchmarks/guard.py [--rounds N]

Plain and guarded runs alternate in one process, and the median of each round's ratio is given. A
second plain run shows the machine's noise. The forecast is left out: it has a benchmark of its own.
"""

from __future__ import annotations

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import pandas as pd
from watcher_cost import core_share, print_memory

from memguard.host import proc
from memguard.run import Options, Run

LIMITS = {"far from the limit": "+8GB", "with 300 MB of room": "+300MB"}
VALUES = np.random.default_rng(0).random(100_000)
FRAME = pd.DataFrame({"key": np.arange(2_000_000) % 1000, "value": np.arange(2_000_000.0)})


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


def group_by() -> None:
    for _ in range(10):
        FRAME.groupby("key")["value"].mean()


CELLS: dict[str, Callable[[], None]] = {
    "a Python loop": python_loop,
    "millions of small objects": small_objects,
    "800 kB NumPy temporaries": numpy_temporaries,
    "a pandas group-by": group_by,
}


@contextmanager
def guarded(limit: str) -> Iterator[None]:
    run = Run(Options(limit))
    run.start()
    yield
    assert run.finish(None) is None, run.report


def seconds(cell: Callable[[], object], limit: str | None) -> float:
    began = time.perf_counter()
    with guarded(limit) if limit else nullcontext():
        cell()
    return time.perf_counter() - began


def one_round(cell: Callable[[], object], limits: tuple[str | None, ...]) -> dict[int, float]:
    """In a new order each time, since a run warms the allocator for the next."""
    return {k: seconds(cell, limits[k]) for k in random.sample(range(len(limits)), len(limits))}


def watcher_load(watcher: int, limit: str | None) -> float:
    """The share of a core that the watcher takes over three seconds."""
    return core_share(watcher, lambda: seconds(lambda: time.sleep(3), limit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25)
    rounds = range(parser.parse_args().rounds)
    print(f"| Time over plain time | plain again | {' | '.join(LIMITS)} |\n|---|---|---|---|")
    limits = (None, None, *LIMITS.values())
    for name, cell in CELLS.items():
        times = [one_round(cell, limits) for _ in rounds]
        ratios = [statistics.median(row[k] / row[0] for row in times) for k in (1, 2, 3)]
        print(f"| {name} | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |")

    [watcher] = proc.descendants(os.getpid())
    print("\n| The guard | |\n|---|---|")
    for name, limit in LIMITS.items():
        empty = statistics.median(seconds(int, limit) for _ in range(101))
        print(f"| starting and finishing, {name} | {empty * 1000:.1f} ms |")
    for name, limit in (LIMITS | {"between cells": None}).items():
        print(f"| watcher's share of a core, {name} | {watcher_load(watcher, limit):.2%} |")
    print_memory(watcher)


if __name__ == "__main__":
    main()
