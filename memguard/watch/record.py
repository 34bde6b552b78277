"""One run's peak, timeline and outlook."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import NamedTuple

from memguard.host import facilities, proc
from memguard.watch.outlook import Lookout, Outlook
from memguard.watch.timeline import Timeline

_NOTICEABLE = 16 * 10**6


class Live(NamedTuple):
    """``used`` and the timeline are levels; ``peak`` is growth since the start."""

    seconds: float
    used: int
    peak: int
    timeline: tuple[tuple[float, int], ...]
    outlook: Outlook | None = None
    # Pairs of process id and bytes, largest first.
    workers: tuple[tuple[int, int], ...] = ()


class Record:
    def __init__(self, baseline: int, *, outermost: bool) -> None:
        self.baseline = self._used = self._highest = baseline
        self._began = time.monotonic()
        self._seconds: float | None = None
        self._timeline = Timeline()
        self.lookout = Lookout(outermost=outermost)
        self.workers: tuple[tuple[int, int], ...] = ()
        own = proc.status(os.getpid())
        self.children = baseline - own.used if own else 0

    @property
    def has_sample(self) -> bool:
        return bool(self._timeline.points)

    def add(self, moment: float, used: int) -> None:
        if self._seconds is None and moment >= self._began:
            self._timeline.add(moment - self._began, used)
            self._used, self._highest = used, max(self._highest, used)

    def add_spike(self, used: int) -> None:
        """A level that was reached between two samples, most likely next to the highest one."""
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

    def expect(self, growth: int | None, on_warning: Callable[[str], None] | None) -> None:
        """Give no trend warning within ``growth``, and later ones to ``on_warning`` if given."""
        self.lookout.foreseen = None if growth is None else self.baseline + growth
        self.lookout.on_warning = on_warning

    def refit(self, line: int) -> None:
        """Bring the outlook up to date, if it is time, for a run that may use up to ``line``."""
        if self._seconds is None and self.lookout.is_due(time.monotonic() - self._began):
            self.lookout.update(self.live().timeline, line)

    def close(self, used: int) -> None:
        self._used, self._highest = used, max(self._highest, used)
        self._seconds = time.monotonic() - self._began

    def live(self) -> Live:
        seconds = time.monotonic() - self._began if self._seconds is None else self._seconds
        points = ((0.0, self.baseline), *self._timeline.points, (seconds, self._used))
        peak = self._highest - self.baseline
        return Live(seconds, self._used, peak, points, self.lookout.outlook, self.workers)
