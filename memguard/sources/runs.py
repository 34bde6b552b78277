"""Which rows a sample takes: runs of neighbours, at places that depend only on the length."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import numpy.typing as npt

T = TypeVar("T")
Positions = npt.NDArray[np.int64]

RUNS = 32


def run_starts(rows: int) -> list[int]:
    """The first row of each run. Runs may grow until they meet, and then cover every row."""
    return np.cumsum([0, *run_lengths(rows)[:-1]]).tolist()  # type: ignore[no-any-return]


def run_lengths(count: int) -> list[int]:
    return [count // RUNS + (run < count % RUNS) for run in range(RUNS)]


def positions(rows: int, count: int) -> Positions:
    """``count`` of ``rows`` positions, in order. A smaller count gives a subset of a larger."""
    runs = zip(run_starts(rows), run_lengths(min(count, rows)), strict=True)
    return np.concatenate([np.arange(start, start + n, dtype=np.int64) for start, n in runs])


def stretched(rows: int, count: int) -> Positions:
    """``positions``, with rows repeated where there are fewer than ``count``."""
    if 0 < rows < count:
        return np.arange(count, dtype=np.int64) * rows // count
    return positions(rows, count)


def spread(items: Sequence[T], most: int) -> list[T]:
    """At most ``most`` items, each from the middle of an equal share of them all."""
    most = max(1, most)
    if len(items) <= most:
        return list(items)
    return [items[(2 * k + 1) * len(items) // (2 * most)] for k in range(most)]
