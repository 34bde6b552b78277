"""Chooses the sample sizes: a small run first, then another that is lined up with it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from memguard.rehearsal.findings import Findings
from memguard.rehearsal.runs.performance import Review
from memguard.rehearsal.stage import Direction

_FIRST_FACTOR = 1 / 4
_SMALLEST_FACTOR = 1 / 256


@dataclass(eq=False)
class Attempt:
    findings: Findings
    # None where the run was ended from outside.
    review: Review | None
    ended_by: str
    # Without the passes over whole columns, which the next run doesn't repeat.
    seconds: float

    @property
    def too_large(self) -> bool:
        return self.review.out_of_memory if self.review else self.ended_by in ("time", "memory")

    def rank(self) -> tuple[int, int]:
        sizings = self.findings.sizings.values()
        return sum(not s.unknown for s in sizings), -sum(bool(s.unknown) for s in sizings)


def direct(attempt: Callable[[Direction], Attempt], first: Direction) -> Findings:
    """The best findings that the time and memory of ``first`` allow."""
    seconds, memory = first.seconds, first.memory
    direction = replace(first, factor=first.factor * _FIRST_FACTOR)
    attempts = [attempt(direction)]
    left = seconds - attempts[-1].seconds
    while attempts[-1].too_large and direction.factor > _SMALLEST_FACTOR and left > seconds / 10:
        timed_out = attempts[-1].ended_by == "time"
        factor = direction.factor / (16 if timed_out else 4)
        whole = direction.lookups_whole and timed_out
        direction = replace(direction, factor=factor, seconds=left, lookups_whole=whole)
        direction.after_memory |= not timed_out
        attempts.append(attempt(direction))
        left -= attempts[-1].seconds
    last = attempts[-1]
    review = last.review if last.review and last.review.unsure and not last.too_large else None
    if review:
        lined_up = replace(
            direction, other=review.trace, other_factor=direction.factor, passes=review.passes
        )
        for step in _steps(review.sample_peak, last.seconds, memory, left):
            attempts.append(
                attempt(replace(lined_up, factor=direction.factor * step, seconds=left))
            )
            left -= attempts[-1].seconds
            if not attempts[-1].too_large or left < last.seconds / 2:
                break
    # Of runs that got equally far, the one that was lined up, or else the one with most rows.
    best = max((*reversed(attempts[attempts.index(last) + 1 :]), *attempts), key=Attempt.rank)
    if best is last and review:
        _widen(best.findings)
    return best.findings


def _steps(sample_peak: int, seconds: float, memory: int, left: float) -> list[float]:
    """The sizes to try for the second run, as multiples of the first."""
    affordable = [
        step
        for step in (4, 2)
        if sample_peak * step * 2 < memory and seconds * (0.8 + step * 0.4) < left
    ]
    return [*affordable[:1], 0.5] if left > seconds / 2 else []


def _widen(findings: Findings) -> None:
    """One sample size alone can't tell what grows with the data from what doesn't."""
    for sizing in findings.sizings.values():
        peak = sizing.peak
        sizing.peak = replace(
            peak, low=min(peak.low, peak.best * 0.8), high=max(peak.high, peak.best * 1.25)
        )
