"""One run's peak, timeline and projected growth."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from memguard import host
from memguard.host import facilities, portable, proc
from memguard.watch.timeline import Timeline
from memguard.watch.trend_warnings import Projection, TrendWatcher

_NOTICEABLE = 16 * 10**6


class Live(NamedTuple):
    """A run's figures so far. ``used`` and the timeline are levels; ``peak`` is a growth."""

    seconds: float
    used: int
    peak: int
    timeline: tuple[tuple[float, int], ...]
    projection: Projection | None = None
    # Pairs of process id and bytes, largest first.
    workers: tuple[tuple[int, int], ...] = ()
    # What it has spilled, and whether it mostly waits for that to be read back.
    on_disk: int = 0
    is_thrashing: bool = False


class RunHistory:
    """Collects one run's samples into its peak, its timeline and its trend."""

    def __init__(self, baseline: int, *, outermost: bool) -> None:
        self.baseline = self._used = self._highest = baseline
        self._began = time.monotonic()
        self._seconds: float | None = None
        self._timeline = Timeline()
        self.trend_watcher = TrendWatcher(outermost=outermost)
        self.workers: tuple[tuple[int, int], ...] = ()
        self.children = baseline - host.used_by_this_process()
        self._highest_before = _lifetime_peak()

    @property
    def has_sample(self) -> bool:
        return bool(self._timeline.points)

    def add(self, moment: float, used: int) -> None:
        if self._seconds is None and moment >= self._began:
            self._timeline.add(moment - self._began, used)
            self._used, self._highest = used, max(self._highest, used)

    def add_spike(self, used: int) -> None:
        """Add a level that was reached between two samples, most likely next to the highest one."""
        if used > self._highest:
            if not self._timeline.points:
                self._timeline.add((time.monotonic() - self._began) / 2, used)
            points = self._timeline.points
            top = max(range(len(points)), key=lambda n: points[n][1])
            self._highest, points[top] = used, (points[top][0], used)

    def add_high_water(self, most_file: int, children: int) -> None:
        """Take in the system's own peak, which misses nothing but includes mapped files."""
        own = proc.status(os.getpid()) if facilities.available().high_water else None
        # If a file was mapped and dropped again, nobody knows how much of the peak it was.
        if own and most_file < own.file + _NOTICEABLE:
            self.add_spike(own.high_water - max(most_file, own.file) + min(children, self.children))
        elif (highest := _lifetime_peak()) > self._highest_before:
            self.add_spike(highest + min(children, self.children))

    def expect(self, growth: int | None, on_warning: Callable[[str], None] | None) -> None:
        """Give no trend warning within ``growth``, and later ones to ``on_warning`` if given."""
        self.trend_watcher.foreseen = None if growth is None else self.baseline + growth
        self.trend_watcher.on_warning = on_warning

    def refit(self, threshold: int) -> None:
        """Update the projection, if it is time, for a run that may use up to ``threshold``."""
        if self._seconds is None and self.trend_watcher.is_due(time.monotonic() - self._began):
            self.trend_watcher.update(self.live().timeline, threshold)

    def close(self, used: int) -> None:
        self._used, self._highest = used, max(self._highest, used)
        self._seconds = time.monotonic() - self._began

    def live(self) -> Live:
        seconds = time.monotonic() - self._began if self._seconds is None else self._seconds
        points = ((0.0, self.baseline), *self._timeline.points, (seconds, self._used))
        peak = self._highest - self.baseline
        return Live(seconds, self._used, peak, points, self.trend_watcher.projection, self.workers)


def _lifetime_peak() -> int:
    """The peak that macOS and Windows keep. It can't be reset, so it tells only of a new record."""
    own = None if facilities.available().proc else portable.usage(os.getpid())
    return own.highest if own else 0
