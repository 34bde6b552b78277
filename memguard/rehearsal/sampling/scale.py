"""Chooses how many rows a sample has, and which."""

from __future__ import annotations

import numpy as np

from memguard.values.tables import Array

_MOST_ROWS = 8_192
_MOST_BYTES = 3_000_000
_FEWEST_ROWS = 32
# Even all pairs of this many rows are cheap.
ALWAYS_WHOLE = 1_000
# A table this small beside a much longer one is a lookup table, and is more faithful whole.
_LOOKUP_BYTES = 4_000_000
_LOOKUP_ROWS = 65_536
# Runs of neighbours keep sorted groups together, and touch few of the kernel's pages.
_RUNS = 256
# Multiples of this, less their whole parts, are spread evenly and fall in step with no period.
GOLDEN_RATIO = 0.6180339887


class Scale:
    """One run's sample sizes. They depend only on length, so that X, y and masks line up.

    Every sample is a power-of-two share of its source, times ``factor``. With ``lookups_whole``
    off, as after a run that ran out of memory, nothing is spared for being small.
    """

    def __init__(self, factor: float, *, lookups_whole: bool) -> None:
        self.factor = factor
        self.lookups_whole = lookups_whole
        self.longest = 0
        # The lengths whose rows were chosen by their keys.
        self.drawn: set[int] = set()
        self._rows: dict[int, int] = {}
        self._positions: dict[int, Array] = {}

    def rows(self, full: int, row_bytes: float, *, sharing: int = 1, power: int = 1) -> int:
        """The sample's length for ``full`` rows, where ``sharing`` such samples are held at once.

        ``power`` is the number of axes that have this length.
        """
        if full not in self._rows:
            self._rows[full] = self._choose(full, max(row_bytes, 1), sharing, power)
            self.longest = max(self.longest, full)
        return self._rows[full]

    def known_rows(self, full: int) -> int | None:
        return self._rows.get(full)

    def settle(self, full: int, rows: int) -> int:
        """Make ``rows`` the sample's length for ``full``, unless it already has one."""
        return self._rows.setdefault(full, rows)

    def derived_rows(self, full: float, row_bytes: float) -> int:
        """The most rows that a step may make of a result that would have ``full``."""
        affordable = min(8 * _MOST_ROWS, 2 * _MOST_BYTES / max(row_bytes, 1))
        most = full if full <= affordable else max(full / 2, affordable)
        return max(2, round(min(most, affordable * self.factor)))

    def _choose(self, full: int, row_bytes: float, sharing: int, power: int) -> int:
        size = full**power * row_bytes
        budget = _MOST_BYTES / min(sharing, 4)
        short = ALWAYS_WHOLE if self.lookups_whole else ALWAYS_WHOLE / 10
        if full <= 4 or (full <= short and size <= budget):
            return full
        is_lookup = size <= _LOOKUP_BYTES and full <= min(_LOOKUP_ROWS, self.longest / 8)
        if is_lookup and self.lookups_whole and sharing == 1:
            return full
        rows = full / (8 if full > 8 * _FEWEST_ROWS else 2)
        while rows > _MOST_ROWS / min(sharing, 2) or rows**power * row_bytes > budget:
            # Very wide rows may go over the budget, so that there are enough of them.
            if rows <= 8 or (rows <= 2 * _FEWEST_ROWS and rows * row_bytes <= 4 * budget):
                break
            rows /= 2
        # It stays a sample in the largest run too, so that the same rules apply.
        return max(2, min(full // 2, round(rows * self.factor)))

    def keep_rows(self, full: int, positions: Array) -> None:
        """Use these rows, which were chosen by their keys, for everything of this length."""
        self.drawn.add(full)
        self._rows[full] = len(positions)
        self._positions[full] = positions

    def positions(self, full: int) -> Array:
        if full not in self._positions:
            self._positions[full] = spread_positions(full, self._rows[full])
        return self._positions[full]


def run_lengths(count: int) -> Array:
    """The lengths of the runs of neighbours in a sample of ``count`` rows."""
    runs = max(1, min(_RUNS, count // 2))
    return np.diff(np.arange(runs + 1, dtype=np.int64) * count // runs)


def spread_positions(full: int, count: int) -> Array:
    """``count`` sorted positions, in runs from all over ``full`` rows."""
    lengths = run_lengths(count)
    runs = len(lengths)
    edges = np.arange(runs + 1, dtype=np.int64) * full // runs
    room = np.maximum(np.diff(edges) - lengths, 0)
    starts = edges[:-1] + (room * (np.arange(runs) * GOLDEN_RATIO % 1)).astype(np.int64)
    within = np.arange(count) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    return np.asarray(np.minimum(np.repeat(starts, lengths) + within, full - 1))
