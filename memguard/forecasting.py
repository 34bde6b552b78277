"""From a cell's text and variables to a forecast with its verdict and fixes."""

from __future__ import annotations

import itertools
import math
import re
import sys
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from memguard import host, rehearsal, settings
from memguard.records import Budget, Forecast, Step, Verdict
from memguard.rehearsal.cell import MAX_CHARACTERS, Cell, parse_cell
from memguard.rehearsal.findings import Amount, Findings, Sizing
from memguard.watch import reserve

# What no step accounts for: where the allocators place things, and first-use caches.
_UNACCOUNTED_BELOW, _UNACCOUNTED_ABOVE = 0.09, 0.15
_SLACK = 12_000_000
_MAGIC_LINE = re.compile(r"\A\s*%%memguard\b.*\n?")


def forecast(
    code: str, namespace: dict[str, Any] | None = None, *, limit: str | int | None = None
) -> Forecast:
    """Forecast the peak memory of ``code`` without running it or changing anything.

    ``namespace`` holds its variables, and is the caller's globals by default. ``limit`` is a size
    such as ``"8GB"``. Code that doesn't parse has the verdict ``unknown``.
    """
    if not isinstance(code, str):
        raise TypeError(f"forecast() takes the text of a cell, not {type(code).__name__}.")
    if namespace is None:
        namespace = sys._getframe(1).f_globals
    elif not isinstance(namespace, dict):
        namespace = dict(namespace)
    magic = _MAGIC_LINE.match(code)
    first_line = 1 + (magic[0].count("\n") if magic else 0)
    body = code[magic.end() :] if magic else code
    budget = host.budget(limit)
    return forecast_cell(
        body, namespace, budget, rehearse=settings.rehearse(), first_line=first_line
    )


def forecast_cell(
    code: str,
    namespace: dict[str, Any],
    budget: Budget,
    *,
    rehearse: float | None = None,
    first_line: int = 1,
    always_fixes: bool = False,
) -> Forecast:
    """Forecast ``code``, the text of a cell without its magic, which begins at ``first_line``.

    The text may hold IPython's syntax. ``rehearse`` is the time that the user allowed, if any.
    Fixes are sought for a cell that is tight or exceeds, and with ``always_fixes`` for any cell.
    """
    result, findings = _forecast_text(code, namespace, budget, rehearse, first_line)
    wanted = always_fixes or result.verdict in ("tight", "exceeds") or result.high > budget.free
    if not wanted or not findings.sizings:
        return result

    from memguard.fixes import find_fixes

    def forecast_rewrite(text: str) -> tuple[Forecast, Findings]:
        return _forecast_text(text, namespace, budget, rehearse, first_line)

    return replace(result, fixes=find_fixes(result, findings, namespace, forecast_rewrite))


def _forecast_text(
    code: str, namespace: dict[str, Any], budget: Budget, seconds: float | None, first_line: int
) -> tuple[Forecast, Findings]:
    def unreadable(line: int, reason: str) -> tuple[Forecast, Findings]:
        text = "".join(code.split("\n", line)[line - 1 : line]).strip()[:200]
        step = Step(first_line + line - 1, text, None, None, reason)
        return Forecast(0, 0, 0, 0, "unknown", (step,), (), budget, _code=code), Findings()

    if len(code) > MAX_CHARACTERS:
        return unreadable(1, f"the cell is longer than {MAX_CHARACTERS:,} characters")
    try:
        cell = parse_cell(code)
        findings = rehearsal.rehearse(cell, namespace, seconds) if cell.statements else Findings()
    except SyntaxError as error:
        return unreadable(error.lineno or 1, "it isn't valid Python")
    except (RecursionError, ValueError, MemoryError) as error:
        return unreadable(1, f"it can't be followed ({type(error).__name__})")
    return _summarise(cell, findings, budget, first_line), findings


def _summarise(cell: Cell, findings: Findings, budget: Budget, first_line: int) -> Forecast:
    sizings = sorted(findings.sizings.items())
    peak = Amount()
    for _, sizing in sizings:
        if sizing.floor or not sizing.unknown:
            peak = peak.at_least(sizing.peak)
    slack = min(_SLACK, 1_000_000 + peak.best * 4)
    # The doubts are independent, so they add as squares.
    low = max(
        0,
        round(peak.best - math.hypot(peak.best - peak.low, peak.best * _UNACCOUNTED_BELOW, slack)),
    )
    high = round(
        peak.best + math.hypot(peak.high - peak.best, peak.best * _UNACCOUNTED_ABOVE, slack)
    )
    kept = next((s.kept for _, s in reversed(sizings) if not s.unknown), 0)
    return Forecast(
        peak=round(peak.best),
        low=low,
        high=high,
        kept=round(min(kept, peak.best)),
        verdict=_verdict(low, high, budget, any(sizing.unknown for _, sizing in sizings)),
        steps=_by_line(_step(cell, index, sizing, first_line) for index, sizing in sizings),
        fixes=(),
        budget=budget,
        notes=tuple(findings.notes),
        _code=cell.text,
        _untouched=findings.untouched,
    )


def _by_line(steps: Iterable[Step]) -> tuple[Step, ...]:
    """Of the statements on one line, the one that is unknown or else peaks highest."""
    lines = (list(alike) for _, alike in itertools.groupby(steps, lambda step: step.line))
    return tuple(max(reversed(line), key=lambda s: (s.kept is None, s.peak or 0)) for line in lines)


def _verdict(low: int, high: int, budget: Budget, unknown: bool) -> Verdict:
    if low > max(budget.free, 0):
        return "exceeds"
    if unknown:
        return "unknown"
    return "fits" if high <= budget.free - reserve(budget.free) else "tight"


def _step(cell: Cell, index: int, sizing: Sizing, first_line: int) -> Step:
    line, code = cell.statements[index].lineno + first_line - 1, cell.code_of(index)
    peak = max(0, round(sizing.peak.best))
    if sizing.floor:
        return Step(line, code, peak, None, f"at least this; {sizing.unknown}", sizing.cause)
    if sizing.unknown:
        # The rehearsal counts lines from the start of the text that it was given.
        reason = re.sub(
            r"line \{(\d+)\}", lambda m: f"line {int(m[1]) + first_line - 1}", sizing.unknown
        )
        return Step(line, code, None, None, reason)
    basis = sizing.basis or "tried in the rehearsal"
    return Step(line, code, peak, min(peak, round(sizing.kept)), basis, sizing.cause)
