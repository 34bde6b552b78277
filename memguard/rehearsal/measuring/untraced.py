"""Measures the memory that neither tracemalloc nor Arrow counts, as resident memory less theirs.

This is how a rehearsal sees what any native library allocates for itself.
"""

from __future__ import annotations

import contextlib
import time
import tracemalloc
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from memguard.host import native
from memguard.host.resident import resident, touched

# The system counts resident pages in batches, so a smaller change may be no change.
_NOISE = 300_000
# Traced memory is resident with up to this share on top: rounding, and the gaps between blocks.
_TRACED_SLACK = 0.3
# What tracemalloc's tables take from malloc, against what it reports for them.
TRACING_OVERHEAD = 1.2
# Handing free memory back walks the whole heap. It gets at most this share of the time.
_RELEASING_SHARE = 0.1


class Reading(NamedTuple):
    """The process's memory at one moment."""

    resident: int
    highest: int
    touched: int
    traced: float

    @property
    def untraced(self) -> float:
        return self.resident - self.traced


class Untraced:
    """Follows untraced memory. It grows only in a watched call, and may fall at any time."""

    def __init__(self) -> None:
        self.kept = 0.0
        # What small calls have added, which counts once it is more than noise.
        self._pending = 0.0
        # The untraced memory that isn't the cell's.
        self._base = 0.0
        # What has been left out of the running call.
        self._left_out = 0.0
        self._touched_at_release = 0
        self._next_release = 0.0

    def settle(self) -> None:
        """Take off what has been freed since the last call."""
        if self._pending > _NOISE:
            self.kept, self._pending = self.kept + self._pending, 0
        if self.kept and (left := self.read().untraced - self._base) < self.kept - _NOISE:
            self.kept = left if left > _NOISE else 0

    def begin(self) -> Reading:
        self._left_out = 0
        return self.read()

    def end(self, start: Reading, traced_peak: float) -> float:
        """Add what a call has kept, and return its working memory beyond that."""
        highest = resident().highest
        end = self.read()
        peak = highest - start.resident
        if highest <= start.highest:
            # The peak is hidden below an earlier one, but can't be more than the pages touched.
            peak = min(peak, end.touched - start.touched)
        slack = _TRACED_SLACK * max(traced_peak, end.traced - start.traced)
        gained = end.untraced - start.untraced - self._left_out
        # Objects that came and went leave their arenas behind, and were in tracemalloc's tables.
        passing = max(traced_peak - max(end.traced - start.traced, 0), 0)
        gained -= min(max(gained, 0), passing)
        if abs(gained) > _NOISE + slack:
            self.kept = max(0, self.kept + gained)
        elif slack < _NOISE / 100:
            self._pending = max(self._pending + gained, -_NOISE)
        self._base = end.untraced - self.kept - self._pending
        working = peak - self._left_out - max(traced_peak, end.traced - start.traced)
        working -= max(gained, 0)
        working -= passing
        return working if working > _NOISE + slack else 0

    @contextlib.contextmanager
    def left_out(self) -> Iterator[None]:
        """What is kept in here is counted elsewhere."""
        start = self.read()
        try:
            yield
        finally:
            gained = self.read().untraced - start.untraced
            self._left_out += gained
            self._base += gained

    def read(self) -> Reading:
        # Free memory that is resident would hide the growth that reuses it.
        began = time.thread_time()
        if began > self._next_release or touched() > self._touched_at_release + 4 * _NOISE:
            native.release_unused()
            self._touched_at_release = touched()
            self._next_release = began + (time.thread_time() - began) / _RELEASING_SHARE
        traced = tracemalloc.get_traced_memory()[0] + pa.system_memory_pool().bytes_allocated()
        tables = tracemalloc.get_tracemalloc_memory() * TRACING_OVERHEAD
        return Reading(*resident(), touched(), traced + tables)
