"""Works out what a cell will take from what it took, and from what has changed since."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from memguard.records import Forecast, Verdict
from memguard.sizes import format_size
from memguard.watch import reserve

# Two runs of a cell, or two rehearsals of it, differ by up to this share and these bytes.
_VARIATION, _SLACK = 0.1, 12_000_000
_RECALLED = "The forecast comes from an earlier run on inputs of the same size, which took {}."
_CHANGED = "It has run before on inputs of this size, but the rehearsal shows that they differ."
_NOT_REFUSED = "It isn't refused, because other data of the same size may take less."


class Rehearsed(NamedTuple):
    """What a rehearsal alone made of a cell: its peak, and how many lines it couldn't size."""

    peak: int
    unknown: int
    # A larger sample had put the figure right. It can't be compared with one that none has.
    corrected: bool


@dataclass(frozen=True)
class Start:
    """What was there as a cell began that moves its peak, apart from its inputs."""

    # The old values of the variables that it binds, and those that it may free before its peak.
    outputs: int
    early_outputs: int
    # Freed memory that is still resident, which the cell can use without growing.
    spare: int
    rehearsed: Rehearsed | None


@dataclass(frozen=True)
class PastRun:
    """What one run took. Unless it ``finished``, the cell takes at least that."""

    start: Start
    finished: bool
    peak: int
    kept: int
    # What may not be needed again, such as a cache, and the most that its imports can have taken.
    once: int
    imports: int


def revised(forecast: Forecast, firm: float, past: PastRun, now: Start) -> Forecast:
    """The rehearsal's forecast, put right by an earlier run. ``firm`` is what it is sure of."""
    then, rehearsed = past.start, now.rehearsed
    assert rehearsed is not None
    if not rehearsed.unknown and max(past.peak, forecast.high) < _SLACK:
        return forecast
    freed = now.early_outputs - then.early_outputs
    less = past.once + max(freed, 0) + max(now.spare - then.spare, 0)
    more = max(-freed, 0) + then.spare
    before = then.rehearsed
    compared = before is not None and before._replace(peak=rehearsed.peak) == rehearsed
    if before and compared:
        change, noise = rehearsed.peak - before.peak, _noise(max(rehearsed.peak, before.peak))
        changed = not -less - past.imports - noise <= change <= more + noise
    else:
        change, changed = 0, past.finished and firm > past.peak + more + _noise(past.peak)
    if changed:
        return _noting(forecast, _CHANGED) if past.finished else forecast

    confirmed, imports = compared and not rehearsed.unknown, min(past.imports, past.once)
    if imports and not confirmed:
        change = min(change, -imports)
    peak = max(past.peak + min(max(change, -less), more), 0)
    low = max(min(past.peak - less, peak) - _noise(peak), 0)
    if not past.finished:
        return _at_least(forecast, past, low, peak)
    high = max(past.peak + more, peak)
    if not rehearsed.unknown:
        # The rehearsal has followed the old outputs and the allocator, which narrows the range.
        high = min(high, max(forecast.high, peak))
        agrees = forecast.low <= peak <= forecast.high
        low = max(low, forecast.low) if agrees else low
        if not (agrees or compared):
            low, high = min(low, forecast.peak), max(high, forecast.peak)
    high += _noise(peak)
    kept = min(past.kept - imports + then.outputs - now.outputs, peak)
    note = _RECALLED.format(format_size(past.peak))
    result = replace(forecast, peak=peak, low=low, high=high, kept=kept, from_earlier_run=True)
    return _judged(_with_steps_under(_noting(result, note)), forecast, confirmed)


def _noise(size: int) -> int:
    return round(size * _VARIATION) + min(_SLACK, 1_000_000 + size)


def _noting(forecast: Forecast, note: str) -> Forecast:
    return replace(forecast, notes=(*forecast.notes, note))


def _at_least(forecast: Forecast, past: PastRun, low: int, peak: int) -> Forecast:
    """A run that ended early matters only where it shows the rehearsal to be too low."""
    if peak <= forecast.high + _SLACK or forecast.verdict == "exceeds":
        return forecast
    high, free = peak + _noise(peak), forecast.budget.free
    verdict: Verdict = "tight" if high > free - reserve(free) else "unknown"
    result = replace(forecast, peak=peak, low=min(low, max(free, 0)), high=high, verdict=verdict)
    took = format_size(past.peak)
    return _noting(result, f"An earlier run had taken {took} before it ended, and wasn't done.")


def _with_steps_under(forecast: Forecast) -> Forecast:
    """No line takes more than the whole cell."""
    top = forecast.peak
    steps = (
        replace(step, peak=top, kept=step.kept and min(step.kept, top))
        if (step.peak or 0) > top
        else step
        for step in forecast.steps
    )
    return replace(forecast, steps=tuple(steps))


def _judged(result: Forecast, rehearsed: Forecast, confirmed: bool) -> Forecast:
    """Give the verdict. A refusal needs a whole rehearsal to have shown that nothing changed."""
    free = result.budget.free
    if result.low <= max(free, 0):
        return replace(result, verdict="fits" if result.high <= free - reserve(free) else "tight")
    if confirmed or rehearsed.verdict == "exceeds":
        return replace(result, verdict="exceeds")
    return _noting(replace(result, low=min(rehearsed.low, free), verdict="tight"), _NOT_REFUSED)
