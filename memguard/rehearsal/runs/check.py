"""Checks what small samples foretell against a run on a much larger one."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from memguard.rehearsal.context import RunConfig
from memguard.rehearsal.model.findings import ByteRange, CheckLimits, Findings
from memguard.rehearsal.runs.attempts import RunAttempt

# The answer matters where the cell may take this share of what is free.
_MATTERS = 1 / 3
# Elsewhere a guessed shape is checked, in this share of the time, if the range is large and wide.
_LEAST_PEAK, _WIDE, _UNHURRIED_SHARE = 50e6, 1.5, 0.3
# However much time is allowed, this much is enough, or this many times the last run's.
_ENOUGH_SECONDS, _ENOUGH_TIMES = 2, 4
# The shares of the time and memory left that the run is planned to take.
_TIME_SHARE, _MEMORY_SHARE = 0.6, 0.4
# The least share of a run's time that is taken to grow with its samples.
_GROWING_TIME = 0.15
# A run that takes less says nothing of how its memory grows.
_LEAST_TELLING = 300_000
_STEPS = (256, 128, 64, 32, 16, 8, 4)
# The check of a loop must measure this many times more than the small runs did.
_LEAST_GAIN = 2
# Figures agree within this factor, or this many bytes.
_AGREEING, _AGREEING_BYTES = 1.15, 10e6
# A figure that has moved may move again, by this power of the factor, and at most by this one.
_FURTHER_DRIFT, _MOST_DRIFT = 0.5, 1.5
# One that may fall by more than this factor again is checked once more, this much larger.
_SETTLED, _NEXT_STEP = 2, 8


def checked(
    small: Sequence[RunAttempt], attempt: Callable[[RunConfig], RunAttempt], limits: CheckLimits,
    seconds: float,
) -> Findings:  # fmt: skip
    """The findings of the last of the ``small`` runs, or of a larger one where it matters."""
    last = small[-1]
    result, peak = last.result, last.findings.peak()
    if result is None or last.too_large or not (result.has_samples or result.cut_a_loop):
        return last.findings
    if peak.high < limits.free * _MATTERS:
        wide = result.guessed_a_shape and peak.high > max(peak.low * _WIDE, _LEAST_PEAK)
        if not (wide or result.needs_more_rows):
            return last.findings
        if not result.needs_more_rows:
            seconds = min(seconds, small[0].config.seconds * _UNHURRIED_SHARE / _TIME_SHARE)
    seconds = min(seconds, max(_ENOUGH_SECONDS, last.seconds * _ENOUGH_TIMES))
    step = _largest_step(small, limits.memory * _MEMORY_SHARE, seconds * _TIME_SHARE)
    while step >= _STEPS[-1] and seconds > last.seconds:
        config = replace(last.next_config(), memory=limits.memory, seconds=seconds, is_check=True)
        large = attempt(replace(config, factor=config.factor * step))
        seconds -= large.seconds
        if not large.result or large.too_large:
            step //= 4
            continue
        if not _is_better(large, last):
            break
        lowest = _compare(last, large)
        small, last = (last, large), large
        best = large.findings.peak().best
        large.findings.checked = lowest > limits.free or lowest == best
        if lowest > limits.free or (lowest > best / _SETTLED and best < limits.free):
            break
        # It is still falling, so its memory is no obstacle.
        step = _largest_step(small, math.inf, seconds * _TIME_SHARE)
        step = 0 if lowest == best else min(step, _NEXT_STEP)
    return last.findings


def _largest_step(small: Sequence[RunAttempt], memory: float, seconds: float) -> int:
    """How many times larger than the last run's the samples can be; 0 if not much."""
    first, last = min(small, key=lambda run: run.config.factor), small[-1]
    ratio = last.config.factor / first.config.factor
    power, growing = 1.0, last.seconds / 2
    if ratio > 1 and first.config.draws == last.config.draws:
        power = 1 + (last.sample_peak > max(first.sample_peak, _LEAST_TELLING) * ratio**1.6)
        measured = (last.seconds - first.seconds) / (1 - 1 / ratio)
        growing = min(max(measured, last.seconds * _GROWING_TIME), last.seconds)
    fitting = (
        step
        for step in _STEPS
        if last.sample_peak * step**power < memory
        and last.seconds + growing * (step**power - 1) < seconds
    )
    return next(fitting, 0)


def _measured_share(run: RunAttempt) -> float:
    return run.sample_peak / max(run.findings.peak().best, run.sample_peak)


def _is_better(large: RunAttempt, small: RunAttempt) -> bool:
    if large.rank() != small.rank() or not (small.result and small.result.cut_a_loop):
        return large.rank() >= small.rank()
    # A loop runs for as long as there is time, so larger samples alone don't show more of it.
    gains = large.sample_peak / small.sample_peak, _measured_share(large) / _measured_share(small)
    return max(gains) >= _LEAST_GAIN


def _compare(small: RunAttempt, large: RunAttempt) -> float:
    """Widen the larger run's findings where the smaller didn't foretell them.

    Returns what the figure would come to if it went on falling as it has.
    """
    foretold, findings = small.findings, large.findings
    step = large.config.factor / small.config.factor
    # How far there is still to go to the full size, in steps like this one.
    remaining = math.log(1 / _measured_share(large)) / math.log(step)
    moved = _moved(foretold.peak(), findings.peak())
    # A call on whole tables isn't observed, and the fixes go by observations.
    findings.observations = foretold.observations | findings.observations
    findings.corrected = moved != 1 or foretold.corrected
    for index, sizing in findings.sizings.items():
        before = foretold.sizings.get(index)
        if before and not before.unknown:
            drift = _moved(before.peak, sizing.peak) ** (min(remaining, 1) * _FURTHER_DRIFT)
            drift = min(max(drift, 1 / _MOST_DRIFT), _MOST_DRIFT)
            ends = sizing.peak.low, sizing.peak.high, sizing.peak.best * drift
            sizing.peak = ByteRange(sizing.peak.best, min(ends), max(ends))
    if findings.corrected:
        findings.notes.append("Small samples misled, so the figure is from a much larger one.")
    return float(findings.peak().best * min(moved, 1) ** remaining)


def _moved(before: ByteRange, after: ByteRange) -> float:
    """The factor by which a figure has changed; 1 if the two agree."""
    factor = max(after.best, _AGREEING_BYTES) / max(before.best, _AGREEING_BYTES)
    close = 1 / _AGREEING < factor < _AGREEING or abs(after.best - before.best) < _AGREEING_BYTES
    return 1 if close else factor
