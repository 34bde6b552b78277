"""Who holds the memory under the limit: this process, each of its descendants, and the rest."""

from __future__ import annotations

import os
from typing import NamedTuple

from memguard.host import enforced_ceilings, facilities, limits, portable, proc
from memguard.records import Budget


class Breakdown(NamedTuple):
    """A budget, and who holds its memory. ``kernel`` and ``workers`` add up to what is used.

    ``others`` is what other processes hold of the tightest real limit. The budget's limit is
    already that much lower.
    """

    budget: Budget
    kernel: int
    # Pairs of process id and bytes, largest first. A shared page is divided among its holders.
    workers: tuple[tuple[int, int], ...]
    others: int


def breakdown(limit: str | int | None = None) -> Breakdown:
    """Measure each process afresh. While there are forked workers, that takes about 17 ms a GB."""
    own = os.getpid()
    if facilities.available().proc:
        sizes = proc.used_by_each([own, *proc.descendants(own)])
    else:
        sizes = portable.own_tree().sizes()
    used = sum(sizes.values())
    tightest = min(enforced_ceilings(used), key=lambda ceiling: ceiling.free)
    others = max(0, tightest.total - tightest.free - used)
    kernel = sizes.pop(own, 0)
    workers = tuple(sorted(sizes.items(), key=lambda pair: -pair[1]))
    return Breakdown(limits(used, limit).budget, kernel, workers, others)
