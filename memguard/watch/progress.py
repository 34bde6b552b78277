"""How far a run has got, read from its tqdm bars. Those of ``datasets`` are tqdm's too."""

from __future__ import annotations

import sys
import time
from contextlib import suppress
from typing import NamedTuple

from memguard.watch.timeline import Timeline


class BarProgress(NamedTuple):
    """How far a progress bar has got, and how fast it moves.

    ``done`` and ``pace`` are shares of the whole; the pace is for one second.
    """

    done: float
    pace: float
    # For how long the bar has been followed.
    seconds: float

    @property
    def seconds_left(self) -> float:
        return (1 - self.done) / self.pace


class _Bar(NamedTuple):
    """When an open bar started, and the share of it that is done."""

    started: float
    done: float


class Bars:
    """Follows the outermost of the bars that were opened after this was made."""

    _PARTS = 10**9

    def __init__(self) -> None:
        self._since = time.time()
        self._started = 0.0
        self._history = Timeline(64)

    def note(self, age: float) -> None:
        bar = min((bar for bar in _open_bars() if bar.started >= self._since), default=None)
        if bar is None or bar.started != self._started:
            self._started, self._history = bar.started if bar else 0.0, Timeline(64)
        points = self._history.points
        # Only the moments at which it moved, so that a bar with few steps has its true pace.
        if bar and (not points or int(bar.done * self._PARTS) > points[-1][1]):
            self._history.add(age, int(bar.done * self._PARTS))

    def progress(self, age: float, span: float) -> BarProgress | None:
        """The bar's progress, with its pace over ``span`` seconds. None until it has moved."""
        points = self._history.points
        if len(points) < 2:
            return None
        first = next((point for point in points[:-1] if point[0] >= age - span), points[-2])
        (start, before), (end, done) = first, points[-1]
        if end <= start:
            return None
        pace = (done - before) / self._PARTS / (end - start)
        return BarProgress(done / self._PARTS, pace, time.time() - self._started)


def _open_bars() -> list[_Bar]:
    found = []
    kind = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    # Other threads open and close bars meanwhile, and a bar's figures can be anything.
    with suppress(RuntimeError):
        for bar in list(getattr(kind, "_instances", ())):
            with suppress(Exception):
                if 0 <= (done := float(bar.n / bar.total)) < 1 and bar.total < float("inf"):
                    found.append(_Bar(bar.start_t, done))
    return found
