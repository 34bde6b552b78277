"""A run's time, counted on the processor so that a busy machine gives the same forecast."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from memguard import sandbox

T = TypeVar("T")

# On a busy machine a run may take this many times longer by the clock.
PATIENCE = 3
STEP_SHARE = 0.35
OUT_OF_TIME = "the time for the rehearsal ran out; `--rehearse` allows more"


class Stopwatch:
    """Processor time, or a share of the elapsed time where the machine is too busy to give it."""

    def __init__(self) -> None:
        self._processor, self._wall = time.thread_time(), time.monotonic()

    def seconds(self) -> float:
        waited = (time.monotonic() - self._wall) / (PATIENCE - 1)
        return max(time.thread_time() - self._processor, waited)


class Clock:
    """Ends the process when the run's time is up, even inside native code."""

    now = staticmethod(time.thread_time)

    def __init__(self, seconds: float, step_share: float = STEP_SHARE) -> None:
        self._start = self.now()
        self._postponed = 0.0
        self.deadline = self._start + seconds
        self._step_seconds = seconds * step_share
        self._arm()

    def spent(self) -> float:
        return self.now() - self._start - self._postponed

    def postpone(self, seconds: float) -> None:
        """Time spent on a whole column doesn't count against the run."""
        self.deadline += seconds
        self._postponed += seconds
        self._arm()
        sandbox.extend_time(seconds * PATIENCE)

    @contextlib.contextmanager
    def stopped(self, seconds: float) -> Iterator[None]:
        """The block may take that long, and doesn't count against the run."""
        began, by_the_wall = self.now(), time.monotonic()
        self.postpone(seconds)
        try:
            yield
        finally:
            spent = self.now() - began
            # Nor does its wait for a busy machine.
            sandbox.extend_time(max(0, time.monotonic() - by_the_wall - spent * PATIENCE))
            self.postpone(spent - seconds)

    def step(self, work: Callable[[], T]) -> T:
        """One call gets only part of the time, so that some is left to try it on fewer rows."""
        self._arm(self._step_seconds)
        try:
            return work()
        finally:
            self._arm()

    def _arm(self, most: float = math.inf) -> None:
        sandbox.end_after(min(max(self.deadline - self.now(), 0), most) + 0.05)
