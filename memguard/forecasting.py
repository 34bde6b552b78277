"""From a cell's text and variables to a forecast with its verdict and fixes."""

from __future__ import annotations

import functools
import itertools
import math
import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from memguard import clusters, host, rehearsal, settings
from memguard.records import Budget, Forecast, Step, Verdict
from memguard.rehearsal.cell import MAX_CHARACTERS, Cell, parse_cell
from memguard.rehearsal.evidence import firm_peak
from memguard.rehearsal.findings import Amount, Findings, Sizing
from memguard.rehearsal.reach import could_reach
from memguard.watch import reserve

# What no step accounts for: where the allocators place things, and first-use caches.
_UNACCOUNTED_BELOW, _UNACCOUNTED_ABOVE = 0.09, 0.15
_SLACK = 12_000_000
_MAGIC_LINE = re.compile(r"\A\s*%%memguard\b.*\n?")
_BRIEF_PATIENCE = 0.5 / settings.DEFAULT_REHEARSE_SECONDS
# With no room left, a cell that only deletes or prints must still run at once.
_LEAST_ROOM = 30_000_000
_ONLY_SAMPLED = "The figure rests on samples alone, which is no reason to refuse the cell."


class _Request(NamedTuple):
    namespace: dict[str, Any]
    budget: Budget
    seconds: float | None
    first_line: int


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
    request = _Request(namespace, budget, rehearse, first_line)
    result, findings = _forecast_text(code, request)
    if revised := _on_a_cluster(result, findings, request):
        return revised
    wanted = always_fixes or result.verdict in ("tight", "exceeds") or result.high > budget.free
    return _with_fixes(result, findings, request) if wanted else result


def forecast_if_near(
    code: str,
    namespace: dict[str, Any],
    budget: Budget,
    *,
    rehearse: float | None = None,
    first_line: int = 1,
    always_fixes: bool = False,
    make_room: Callable[[], Budget] | None = None,
) -> Forecast | None:
    """The always-on mode's forecast: None unless the cell could come near the limit.

    It exceeds only on firm evidence. Fixes take seconds to find, so they are sought only for a cell
    that exceeds, and with ``always_fixes`` for one that is tight. ``make_room`` is called for a
    cell that could come near, and gives the budget to judge it by.
    """
    if len(code) > MAX_CHARACTERS:
        return None
    try:
        cell = parse_cell(code)
        if not could_reach(cell, namespace, max(budget.free, _LEAST_ROOM)):
            return None
    except (SyntaxError, RecursionError, ValueError, MemoryError):
        return None
    budget = make_room() if make_room else budget
    request = _Request(namespace, budget, rehearse, first_line)
    patience = _BRIEF_PATIENCE if rehearse is None else 1
    result, findings = _forecast_text(code, request, patience, strict=True)
    if result.verdict == "exceeds" and (firm := round(firm_peak(cell, findings))) <= budget.free:
        low, notes = min(result.low, max(firm, 0)), (*result.notes, _ONLY_SAMPLED)
        result = replace(result, low=low, verdict="tight", notes=notes)
    elif result.verdict == "unknown" and result.high > budget.free:
        result = replace(result, verdict="tight")
    if result.verdict == "exceeds" or (always_fixes and result.verdict == "tight"):
        return _with_fixes(result, findings, request)
    return replace(result, _sought_fixes=False)


def _on_a_cluster(result: Forecast, findings: Findings, request: _Request) -> Forecast | None:
    if not clusters.may_concern(result._code):
        return None
    from memguard.fixes.on_cluster import forecast_on_cluster

    summarise = functools.partial(_summarise, budget=request.budget, first_line=request.first_line)
    return forecast_on_cluster(result, findings, request.namespace, request.seconds, summarise)


def _with_fixes(result: Forecast, findings: Findings, request: _Request) -> Forecast:
    if not findings.sizings:
        return result

    from memguard.fixes import find_fixes

    def forecast_rewrite(text: str, patience: float = 1) -> tuple[Forecast, Findings]:
        return _forecast_text(text, request, patience)

    return replace(result, fixes=find_fixes(result, findings, request.namespace, forecast_rewrite))


def _forecast_text(
    code: str, request: _Request, patience: float = 1, *, strict: bool = False
) -> tuple[Forecast, Findings]:
    namespace, budget, seconds, first_line = request

    def unreadable(line: int, reason: str) -> tuple[Forecast, Findings]:
        text = "".join(code.split("\n", line)[line - 1 : line]).strip()[:200]
        step = Step(first_line + line - 1, text, None, None, reason)
        return Forecast(0, 0, 0, 0, "unknown", (step,), (), budget, _code=code), Findings()

    if len(code) > MAX_CHARACTERS:
        return unreadable(1, f"the cell is longer than {MAX_CHARACTERS:,} characters")
    try:
        cell = parse_cell(code)
        findings = Findings()
        if cell.statements:
            findings = rehearsal.rehearse(cell, namespace, seconds, patience, strict=strict)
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
