"""A run's time, counted on the processor so that a busy machine gives the same forecast."""

from __future__ import annotations

import math
import signal
import time
from collections.abc import Callable
from typing import TypeVar

from memguard.rehearsal.findings import Halt

T = TypeVar("T")

# On a busy machine a run may take this many times longer by the wall.
PATIENCE = 3
STEP_SHARE = 0.35
OUT_OF_TIME = "the time for the rehearsal ran out; `--rehearse` allows more"


class Stopwatch:
    """Processor time, or a share of the wall's where the machine is too busy to give it."""

    def __init__(self) -> None:
        self._processor, self._wall = time.thread_time(), time.monotonic()

    def seconds(self) -> float:
        waited = (time.monotonic() - self._wall) / (PATIENCE - 1)
        return max(time.thread_time() - self._processor, waited)


class Clock:
    now = staticmethod(time.thread_time)

    def __init__(self, seconds: float, *, forked: bool) -> None:
        self._forked = forked
        if forked:
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
        self._start = self.now()
        self._postponed = 0.0
        self.deadline = self._start + seconds
        self._step_seconds = seconds * STEP_SHARE
        self._wall_deadline = time.monotonic() + seconds * PATIENCE
        self._arm()

    def spent(self) -> float:
        return self.now() - self._start - self._postponed

    def postpone(self, seconds: float) -> None:
        """Time spent on a whole column doesn't count against the run."""
        self.deadline += seconds
        self._postponed += seconds
        self._wall_deadline += seconds * PATIENCE
        self._arm()
        if self._forked:
            from memguard.rehearsal.containment import extend_time

            extend_time(seconds * PATIENCE)

    def step(self, work: Callable[[], T]) -> T:
        """One call gets only part of the time, so that some is left to try it on fewer rows."""
        self._arm(self._step_seconds)
        try:
            return work()
        finally:
            self._arm()

    def _arm(self, most: float = math.inf) -> None:
        # The signal ends a child even inside native code.
        if self._forked:
            signal.setitimer(
                signal.ITIMER_PROF, min(max(self.deadline - self.now(), 0), most) + 0.05
            )

    def check(self) -> None:
        if not self._forked and (
            self.now() > self.deadline or time.monotonic() > self._wall_deadline
        ):
            raise Halt(OUT_OF_TIME, final=True)
