"""What a run's trend means for it, in words, and when that is a warning."""

from __future__ import annotations

import _thread
import contextvars
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple

from memguard.sizes import format_size
from memguard.watch import trend as trends
from memguard.watch.progress import BarProgress, Bars
from memguard.watch.trend import Trend

# Most warm-ups are over by then.
EARLIEST_WARNING = 9.0
# Growth that slows this much is given longer to level off.
_TAPERING, _LONGEST_TAPER = 0.3, 30.0
# Growth is not extended by more than this many times the stretch over which it was seen.
REACH = 20
_FIRST_FIT, _PAUSES = 1.0, (0.5, 5.0)
# A warning is logged again once the time left has shrunk to this share, down to a minute.
_REMINDER = 0.25
# Importing a library from a slow disk is a steady climb. This many modules between two looks show
# that, and the trend then starts afresh.
_IMPORTING = 5

_gauges: list[None] = []


class Projection(NamedTuple):
    """Where a run's growth leads, in words, and whether that is a warning."""

    text: str
    is_warning: bool
    # Bytes a second.
    rate: float
    seconds_to_limit: float | None = None


def project(
    trend: Trend, progress: BarProgress | None, threshold: int, *, foreseen: bool = False
) -> Projection:
    """Where ``trend`` leads a run that may use up to ``threshold``.

    Foreseen growth is no warning.
    """
    growing = f"Growing by {_format_rate(trend.rate)}{', and slowing' * (trend.slowing > 0)}"
    left, reach = trend.seconds_to(threshold), REACH * trend.span
    # Memory that grew before the bar began will go on growing after it.
    if progress and trend.span > 1.5 * progress.seconds:
        progress = None
    if progress and progress.seconds_left < min(left, reach):
        level = format_size(trend.level_after(progress.seconds_left))
        text = f"{growing}: will finish at about {level}, in {format_wait(progress.seconds_left)}."
        return Projection(text, False, trend.rate)
    is_sure = 0 < left <= reach and trend.at_best().seconds_to(threshold) <= 3 * reach
    may_taper = trend.most_slowing > _TAPERING and trend.age < min(_LONGEST_TAPER, left / 2)
    if foreseen or not is_sure or may_taper or trend.age < EARLIEST_WARNING:
        return Projection(f"{growing}.", False, trend.rate)
    if progress:
        share = min(0.99, progress.done + progress.pace * left)
        text = f"{growing}: will reach the limit at about {share:.0%}, in {format_wait(left)}."
    else:
        text = f"{growing}: if that goes on, it will reach the limit in {format_wait(left)}."
    return Projection(text, True, trend.rate, left)


class TrendWatcher:
    """Refits one run's trend as it goes, and warns. Any thread may read ``projection``."""

    def __init__(self, *, outermost: bool) -> None:
        self.projection: Projection | None = None
        # The level that a forecast which fits has allowed for, until the run passes it.
        self.foreseen: int | None = None
        # Takes warnings in the log's place. They then leave a note only if the run is stopped.
        self.on_warning: Callable[[str], None] | None = None
        self._outermost = outermost
        self._bars = Bars()
        # It tells ipykernel which cell the warning belongs to.
        self._context = contextvars.copy_context()
        self._due = _FIRST_FIT
        self._modules, self._imported = len(sys.modules), 0.0
        self._first_warning: float | None = None
        self._last_warning: tuple[float, Projection] | None = None
        self._logged = math.inf

    def is_due(self, age: float) -> bool:
        return age >= self._due

    def update(self, points: trends.Points, threshold: int) -> None:
        age = points[-1][0]
        self._due = age + min(max(age / 40, _PAUSES[0]), _PAUSES[1])
        self._bars.note(age)
        modules, self._modules = self._modules, len(sys.modules)
        if self._modules - modules >= _IMPORTING:
            self._imported = age
        trend = trends.find(points, since=self._imported)
        if self.foreseen is not None and any(used > self.foreseen for _, used in points):
            self.foreseen = None
        progress = trend and self._bars.progress(age, trend.span)
        projection = trend and project(
            trend, progress, threshold, foreseen=self.foreseen is not None
        )
        if projection and projection.seconds_to_limit:
            self._first_warning, self._last_warning = self._first_warning or age, (age, projection)
            self._announce(projection.text, projection.seconds_to_limit)
        elif self._is_warning_recent(age) and self.projection and self.projection.is_warning:
            return  # One uneven moment doesn't make the warning flicker.
        self.projection = projection

    def notes(self, age: float, *, stopped: bool) -> list[str]:
        """What is left of a warning once the run is over."""
        if (
            self._last_warning is None
            or self._first_warning is None
            or (self.on_warning and not stopped)
        ):
            return []
        moment, last = self._last_warning
        grew = f"Memory grew steadily, by {_format_rate(last.rate)}"
        if stopped and self._is_warning_recent(age):
            return [f"{grew}. The warning came {format_wait(self._first_warning)} into the run."]
        when = format_wait(moment + (last.seconds_to_limit or 0))
        ending = "" if self._is_warning_recent(age) else " The growth did not go on like that."
        return [f"{grew}, which would reach the limit {when} into the run.{ending}"]

    def _is_warning_recent(self, age: float) -> bool:
        return self._last_warning is not None and age - self._last_warning[0] < max(3.0, age / 20)

    def _announce(self, text: str, left: float) -> None:
        is_news = self._logged == math.inf or 60 < left < self._logged * _REMINDER
        if is_news and not (_gauges and self._outermost):
            self._logged = left
            # Writing may block, and the caller is the thread that stops runs.
            with suppress(RuntimeError):
                _thread.start_new_thread(
                    self._context.copy().run, (self.on_warning or log_warning, text)
                )


@contextmanager
def shown_on_a_gauge() -> Iterator[None]:
    """Keep the outermost run's warning out of the log while a gauge shows it."""
    _gauges.append(None)
    try:
        yield
    finally:
        _gauges.pop()


def format_wait(seconds: float) -> str:
    """A time in words, no more exactly than an estimate deserves."""
    if seconds < 147.5:
        count, unit = max(1, round(seconds) if seconds < 20 else 5 * round(seconds / 5)), "second"
        return f"{count} {unit}{'s' * (count != 1)}"
    amount, unit = (seconds / 60, "minutes") if seconds < 5970 else (seconds / 3600, "hours")
    return f"{round(amount * 2) / 2 if amount < 5 else round(amount):g} {unit}"


def _format_rate(rate: float) -> str:
    for seconds, unit in ((1, "a second"), (60, "a minute")):
        if rate * seconds >= 2 * 10**6:
            return f"{format_size(rate * seconds)} {unit}"
    return f"{format_size(rate * 3600)} an hour"


def log_warning(text: str) -> None:
    """Send a projection's text to the logger ``memguard``."""
    import logging

    # tqdm clears its bars and draws them again, so that the warning has a line to itself.
    bars = getattr(sys.modules.get("tqdm.std"), "tqdm", None)
    # Without a bar it would make its lock, and so settle multiprocessing's start method.
    has_bars = getattr(bars, "_instances", None)
    with bars.external_write_mode(file=sys.stderr) if bars and has_bars else nullcontext():
        logging.getLogger("memguard").warning("memguard: memory is %s", text[0].lower() + text[1:])
