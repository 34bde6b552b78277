"""Chooses the sample sizes: a small run, a second whose calls are compared with it, and a check."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from memguard.rehearsal.context import RunConfig
from memguard.rehearsal.model.findings import CheckLimits, Findings
from memguard.rehearsal.runs.attempts import RunAttempt
from memguard.rehearsal.runs.check import checked

_FIRST_FACTOR = 1 / 4
_SMALLEST_FACTOR = 1 / 256


def run_on_sample_sizes(
    attempt: Callable[[RunConfig], RunAttempt], first: RunConfig, limits: CheckLimits | None
) -> Findings:
    """The best findings that the time and memory of ``first`` allow. No ``limits``, no check."""
    seconds, memory = first.seconds, first.memory
    config = replace(first, factor=first.factor * _FIRST_FACTOR)
    attempts = [attempt(config)]
    left = seconds - attempts[-1].seconds
    while attempts[-1].too_large and config.factor > _SMALLEST_FACTOR and left > seconds / 10:
        timed_out = attempts[-1].ended_by == "time"
        factor = config.factor / (16 if timed_out else 4)
        whole = config.lookups_whole and timed_out
        config = replace(config, factor=factor, seconds=left, lookups_whole=whole)
        config.capped |= attempts[-1].capped
        attempts.append(attempt(config))
        left -= attempts[-1].seconds
    last = attempts[-1]
    result = last.result if last.result and last.result.unsure and not last.too_large else None
    if result:
        lined_up = replace(last.next_config(), draws=result.should_draw)
        for step in _steps(result.sample_peak, last.seconds, memory, left):
            attempts.append(attempt(replace(lined_up, factor=config.factor * step, seconds=left)))
            left -= attempts[-1].seconds
            if not attempts[-1].too_large or left < last.seconds / 2:
                break
    # Of runs that got equally far, the one that was lined up, or else the one with most rows.
    best = max((*reversed(attempts[attempts.index(last) + 1 :]), *attempts), key=RunAttempt.rank)
    if best is last and result:
        _widen(best.findings)
    findings = best.findings
    if limits:
        findings = checked([best] if best is last else [last, best], attempt, limits, left)
    if findings is best.findings and best.config.draws and result and not result.cut_a_loop:
        # One small drawing is mostly the figure itself, so the guess is the better of the two.
        _widen(findings := last.findings)
    return findings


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
