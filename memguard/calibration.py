"""Turns the error that a rehearsal knows of into a forecast's range."""

from __future__ import annotations

import math
from typing import NamedTuple

# First-use caches, and where the allocators place things, move any peak by up to this much.
_SLACK = 12_000_000


class Margin(NamedTuple):
    """How far one end of a range lies from the peak."""

    # The weight of the error that the steps account for.
    known: float
    # What they don't, as a share of the peak.
    unaccounted: float

    def around(self, peak: float, known_error: float) -> float:
        # The errors are independent, so they add as squares.
        slack = min(_SLACK, 1_000_000 + peak * 4)
        return math.hypot(known_error * self.known, peak * self.unaccounted, slack)


# Written by benchmarks/calibrate.py. docs/benchmarks.md says which cells they were fitted on.
BELOW = Margin(1.0, 0.14)
ABOVE = Margin(1.0, 0.16)
