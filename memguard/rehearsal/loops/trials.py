"""Tries a function on as many real items as time allows, to see what it keeps as it goes.

The function runs untraced, at nearly its real speed, and the allocators are asked what is in use.
That also sees what native libraries keep.
"""

from __future__ import annotations

import contextlib
import gc
import math
import time
import tracemalloc
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from memguard import sandbox
from memguard.host import allocators
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.growth import Curve, Growth
from memguard.rehearsal.loops.holders import Holder, holders_among, name_of, reached_from
from memguard.rehearsal.loops.keyed import KeySupply, by_keys
from memguard.rehearsal.measuring.untraced import TRACING_OVERHEAD, Untraced
from memguard.rehearsal.model.clock import Clock, Stopwatch
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.rehearsal.model.rule_sets import Batches
from memguard.values.tables import Array

# Of the time that is left. A trial ends early if nothing grows, or if keys are to be counted.
_SHARE, _QUIET_PART, _KEYED_PART = 0.45, 0.15, 0.6
_NEIGHBOURS = 32
_PIECE_BYTES = 6_000_000
_MOST_KEPT = 40_000_000
# Of the child's memory. An object that goes into a hole in the kernel's heap copies a whole page.
# So does one that is made after the trial, for which a run on fewer rows leaves more room.
_MOST_TAKEN, _MOST_TAKEN_AGAIN = 0.5, 0.2
# Free lists and caches move what is in use by this much.
_NOISE = 40_000
_FEWEST_MARKS = 3

# The noise in the power of a curve of bytes.
_BYTES_NOISE = 0.25
# Growth is faster than linear above this power, once a doubling adds that many bytes.
_ACCELERATING, _LEAST_ACCELERATING = 1.6, 1e6
# Bytes outpace keys where their power is higher by this much.
_OUTPACING = 0.35


@dataclass(frozen=True)
class TrialItems:
    """What a function is to be called on."""

    # How many are at hand, and how many one process will really go through.
    count: int
    wanted: float
    # Calls the function on the items at some positions.
    run: Callable[[Array], Any]
    # The plain values in the items at some positions.
    values: Callable[[Array], list[Any]]
    # Batches of all the real items, where those at hand are only a sample.
    whole: Callable[[], Batches] | None = None

    def batches(self) -> Batches:
        for start in range(0, self.count, 4 * _NEIGHBOURS):
            positions = self.positions(start, start + 4 * _NEIGHBOURS)
            yield len(positions), self.values(positions)

    def positions(self, start: int, stop: int) -> Array:
        """Part of an order whose every beginning is spread over all the items."""
        order = np.arange(start, min(stop, self.count))
        runs = self.count // _NEIGHBOURS
        if runs < 3:
            return order
        stride = next(n for n in range(round(runs * 0.618), 2 * runs) if math.gcd(n, runs) == 1)
        moved = order // _NEIGHBOURS * stride % runs * _NEIGHBOURS + order % _NEIGHBOURS
        return np.where(order < runs * _NEIGHBOURS, moved, order)


@dataclass(frozen=True)
class Probe:
    """What one traced piece of work gave and took."""

    result: Any
    # The most in use at once, beyond what was still held at the end.
    working: float
    # That, and the result.
    passing: float
    # The part of ``working`` that only resident memory showed.
    untraced: float


@dataclass(frozen=True)
class _TrialReading:
    """The memory in use, and each holder's size, after that many items."""

    items: int
    in_use: float
    lengths: list[int]
    tables: list[int]


def in_use() -> float:
    """The bytes that the allocators have handed out, after a collection."""
    gc.collect()
    exact = allocators.in_use()
    if exact is None:
        return float(tracemalloc.get_traced_memory()[0] + pa.total_allocated_bytes())
    return exact - tracemalloc.get_tracemalloc_memory() * TRACING_OVERHEAD


@contextlib.contextmanager
def unhindered() -> Iterator[None]:
    """Keep a function that is called for each item from sleeping, or meeting its own files."""
    sleep, time.sleep = time.sleep, lambda _: None
    try:
        with sandbox.writes_forgotten():
            yield
    finally:
        time.sleep = sleep


@contextlib.contextmanager
def apart(context: RunContext) -> Iterator[None]:
    """Run the user's function for its own sake: nothing that it keeps here is the cell's."""
    before, meter = context.meter.settle(), context.meter
    meter.busy = True
    try:
        with unhindered():
            yield
    finally:
        meter.busy = False
        gc.collect()
        context.ledger.add_unseen(before - meter.settle())


def probe(context: RunContext, work: Callable[[], Any], *, objects: bool = True) -> Probe:
    """Trace one piece of work. It must be called within ``apart``.

    Without ``objects``, Python's own show only as resident memory.
    """
    context.ledger.close_pool()
    start, pool = tracemalloc.get_traced_memory()[0], context.ledger.pool
    untraced = Untraced()
    reading = untraced.begin()
    context.tracing.reset_peak()
    result = context.tracing.run(objects, work)
    end, peak = tracemalloc.get_traced_memory()[0], context.tracing.peak()
    working = peak - max(start, end) + pool.max_memory() - pool.bytes_allocated()
    passing = peak - start + pool.max_memory()
    unseen = untraced.end(reading, passing)
    return Probe(result, working + unseen, passing + unseen + untraced.kept, unseen)


def growth_of(context: RunContext, site: int, function: Any, items: TrialItems) -> Growth:
    """What a function keeps as it goes. Its trial is made once for each place in the cell."""
    key = ("trial", context.sites[site])
    if key not in context.config.passes:
        reached = reached_from({name_of(function): function})
        with apart(context):
            context.config.passes[key] = _Trial(context, site, items, holders_among(reached)).run()
    growth: Growth = context.config.passes[key]
    return growth


class _Trial:
    """Calls a function on ever more items, and fits a ``Growth`` to what it keeps."""

    def __init__(
        self, context: RunContext, site: int, items: TrialItems, holders: list[Holder]
    ) -> None:
        self._context, self._site, self._items, self._holders = context, site, items, holders
        self._seconds = (context.clock.deadline - Clock.now()) * _SHARE
        self._watch = Stopwatch()
        self._marks: list[_TrialReading] = []
        self._traced = allocators.in_use() is None

    def _spent(self) -> float:
        """The share of the trial's time that has gone."""
        return self._watch.seconds() / max(self._seconds, 1e-3)

    def _mark(self, items: int) -> None:
        lengths = [holder.length() for holder in self._holders]
        tables = [holder.table_bytes() for holder in self._holders]
        self._marks.append(_TrialReading(items, in_use(), lengths, tables))

    def _call(self, start: int, stop: int) -> None:
        # Without malloc's own figures, only tracing can tell what is kept.
        self._context.tracing.run(self._traced, self._items.run, self._items.positions(start, stop))

    def run(self) -> Growth:
        items = self._items
        self._mark(0)
        self._call(0, 1)
        self._mark(done := 1)
        largest, pace = 1.0, 0.0
        while done < min(items.count, items.wanted) and not self._is_over():
            began = self._spent()
            affordable = (1 - began) / pace if pace else 1
            size = max(1, int(min(max(done * 0.4, min(done * 3, 32)), largest, affordable)))
            positions = items.positions(done, done + size)
            if done <= _NEIGHBOURS:
                passing = probe(self._context, lambda: items.run(positions)).passing  # noqa: B023
                largest = _PIECE_BYTES / max(passing / size, 1)
            else:
                self._call(done, done + size)
            done += len(positions)
            if done > self._marks[-1].items * 1.1 or self._spent() > _KEYED_PART:
                self._mark(done)
            pace = (self._spent() - began) / size
        if done > self._marks[-1].items:
            self._mark(done)
        return self._fit()

    def _is_over(self) -> bool:
        first, last = self._marks[0], self._marks[-1]
        if len(self._marks) < _FEWEST_MARKS:
            return False
        most = _MOST_TAKEN_AGAIN if self._context.config.capped else _MOST_TAKEN
        if last.in_use - self._marks[1].in_use > _MOST_KEPT or sandbox.has_taken(most):
            return True
        if self._spent() > _QUIET_PART and last.lengths == first.lengths and last.items > 64:
            return not self._is_growing(self._bytes_curve(None)) or self._spent() > 1
        return self._spent() > (1 if self._grower() is None else _KEYED_PART)

    def _curve(self, values: list[float], noise: float) -> Curve:
        items = tuple(mark.items for mark in self._marks[1:])
        return Curve(items, tuple(value - values[0] for value in values[1:]), noise)

    def _bytes_curve(self, holder: int | None) -> Curve:
        kept = [m.in_use - (0 if holder is None else m.tables[holder]) for m in self._marks]
        return self._curve(kept, _BYTES_NOISE)

    @staticmethod
    def _is_growing(kept: Curve) -> bool:
        return kept.gain() > _NOISE and kept.gain(1) + kept.gain(2) > kept.gain() / 8

    def _grower(self) -> int | None:
        """The holder that gained most in the second half, or else in the first."""
        last = self._marks[-1]
        middle = [mark for mark in self._marks if mark.items <= last.items / 2][-1]
        for earlier in (middle, self._marks[0]):
            gains = [now - then for now, then in zip(last.lengths, earlier.lengths, strict=True)]
            if max(gains, default=0) > 1:
                return gains.index(max(gains))
        return None

    def _fit(self) -> Growth:
        tried, grower = self._marks[-1].items, self._grower()
        kept = self._bytes_curve(grower)
        growth = Growth(tried, fixed=max(kept.values[-1], 0))
        accelerates = min(kept.power(), kept.power(1)) > _ACCELERATING
        if accelerates and kept.gain() > _LEAST_ACCELERATING and tried > 64:
            raise CannotRehearse("its function keeps more with every item")
        if grower is not None:
            holder = self._holders[grower]
            growth = replace(growth, holder=holder.label, kind=holder.kind)
            keys = self._curve([mark.lengths[grower] for mark in self._marks], 0)
            # Where bytes outpace keys, the entries themselves are growing, or something else is.
            outpaced = self._is_growing(kept) and kept.power() > keys.power() + _OUTPACING
            if keys.gain() > 0 and (holder.store or not outpaced):
                items = self._items
                tried_on = lambda n: items.values(items.positions(0, n))  # noqa: E731
                supply = KeySupply(tried_on, items.whole or items.batches, items.wanted)
                return by_keys(self._context, self._site, holder, keys, kept, supply)
        if not self._is_growing(kept):
            return growth
        return replace(growth, fixed=0, curve=kept)
