"""From a cell's text and variables to a forecast with its verdict and fixes."""

from __future__ import annotations

import functools
import itertools
import re
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from memguard import adapters, calibration, host, rehearsal, settings, spilling
from memguard.cells.parsing import MAX_CHARACTERS, Cell, parse_cell
from memguard.cells.static_estimate import could_reach
from memguard.history import CellHistory
from memguard.records import Budget, Fix, Forecast, Step, Verdict
from memguard.rehearsal.loops.idle_lines import without_idle_lines
from memguard.rehearsal.model.evidence import firm_peak
from memguard.rehearsal.model.findings import Findings, StatementSize
from memguard.spilling.forecasts import StoppedRun, spilled
from memguard.watch import reserve

_MAGIC_LINE = re.compile(r"\A\s*%%memguard\b.*\n?")
_BRIEF_PATIENCE = 0.5 / settings.DEFAULT_REHEARSE_SECONDS
# With no room left, a cell that only deletes or prints must still run at once.
_LEAST_ROOM = 30_000_000
_ONLY_SAMPLED = "The figure rests on samples alone, which is no reason to refuse the cell."
_UNCHECKED = "A larger sample hasn't borne the figure out, so the cell isn't refused."

# It gets None as the rehearsal begins, and then the verdict with the fixes that were found so far.
OnProgress = Callable[[Forecast | None], None]


@dataclass(frozen=True)
class _Request:
    """What the forecasts of a cell and of its rewrites have in common."""

    namespace: dict[str, Any]
    budget: Budget
    seconds: float | None
    first_line: int
    rehearser: rehearsal.Rehearser
    # The whole cell runs with its large arrays on disk, unless it fits without.
    spill: bool = False
    on_progress: OnProgress = lambda so_far: None
    began: float = field(default_factory=time.monotonic)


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
    seconds, history = settings.rehearse(), CellHistory.of(body, namespace)
    result = forecast_cell(
        body, namespace, budget, rehearse=seconds, first_line=first_line, history=history
    )
    if limit is None or not result.fixes:
        return result
    from memguard.fixes.on_disk import with_limit

    # Here no magic or guard will be around a fix to give it the limit.
    return replace(result, fixes=tuple(with_limit(fix, limit) for fix in result.fixes))


def forecast_cell(
    code: str,
    namespace: dict[str, Any],
    budget: Budget,
    *,
    rehearse: float | None = None,
    first_line: int = 1,
    always_fixes: bool = False,
    history: CellHistory | None = None,
    spill: bool = False,
    on_progress: OnProgress = lambda so_far: None,
) -> Forecast:
    """Forecast ``code``, the text of a cell without its magic, which begins at ``first_line``.

    The text may hold IPython's syntax. ``rehearse`` is the time that the user allowed, if any.
    Fixes are sought for a cell that is tight or exceeds, and with ``always_fixes`` for any cell.
    ``history`` has the cell's earlier runs, which go before the rehearsal.
    """
    for_this_cell = rehearse is not None and not isinstance(rehearse, settings.DefaultSeconds)
    with rehearsal.Rehearser(namespace, rehearse, any_native_code=for_this_cell) as rehearser:
        request = _Request(namespace, budget, rehearse, first_line, rehearser, spill, on_progress)
        on_progress(None)
        result, findings = _forecast_text(code, request)
        if result.verdict == "exceeds" and not findings.checked:
            result = _if_firm(result, parse_cell(code), findings, _UNCHECKED)
        if revised := _revised(result, findings, request):
            return revised
        final = _recalled(result, findings, history)
        wanted = always_fixes or final.verdict in ("tight", "exceeds") or final.high > budget.free
        return _with_fixes(final, result, findings, request) if wanted else final


def forecast_if_near(
    code: str,
    namespace: dict[str, Any],
    budget: Budget,
    *,
    rehearse: float | None = None,
    first_line: int = 1,
    always_fixes: bool = False,
    make_room: Callable[[], Budget] | None = None,
    history: CellHistory | None = None,
    spill: bool = False,
    on_progress: OnProgress = lambda so_far: None,
) -> Forecast | None:
    """The always-on mode's forecast: None unless the cell could come near the limit.

    It exceeds only on firm evidence. Fixes take seconds to find, so they are sought only for a cell
    that exceeds, and with ``always_fixes`` for one that is tight. ``make_room`` is called for a
    cell that could come near, and gives the budget to judge it by.
    """
    if len(code) > MAX_CHARACTERS:
        return None
    try:
        cell, room = history.cell if history else parse_cell(code), max(budget.free, _LEAST_ROOM)
        came_near = history is not None and history.most_taken() > room / 2
        if not (came_near or could_reach(cell, namespace, room)):
            return None
    except (SyntaxError, RecursionError, ValueError, MemoryError):
        return None
    budget = make_room() if make_room else budget
    with rehearsal.Rehearser(namespace, rehearse) as rehearser:
        request = _Request(namespace, budget, rehearse, first_line, rehearser, spill, on_progress)
        on_progress(None)
        return _forecast_briefly(cell, request, always_fixes, history)


def forecast_after_stop(
    code: str,
    namespace: dict[str, Any],
    budget: Budget,
    stopped: StoppedRun,
    earlier: Forecast | None,
    *,
    rehearse: float | None,
    first_line: int,
    spill: bool,
) -> Forecast:
    """The ``earlier`` forecast or else a new one, with fixes that suit what was measured."""
    fitting = earlier is not None and any(fix.fits for fix in earlier.fixes)
    if earlier and fitting and stopped.taken <= earlier.high and stopped.objects < budget.free / 2:
        return earlier
    with rehearsal.Rehearser(namespace, rehearse) as rehearser:
        request = _Request(namespace, budget, rehearse, first_line, rehearser, spill)
        result, findings = _forecast_text(code, request, check=False)
        found = replace(earlier or result, fixes=(), fixes_skipped=True)
        # With no room, not even the search is imported for a run that the disk can't help.
        if rehearse != 0 or stopped.objects < stopped.taken / 2:
            found = _with_fixes(found, result, findings, request, stopped)
    if not (earlier and earlier.fixes and rehearse == 0):
        return found
    from memguard.fixes.on_disk import spills
    from memguard.fixes.search import MOST_FIXES

    holds = stopped.taken <= earlier.high
    rewrites = [replace(fix, fits=fix.fits and holds) for fix in earlier.fixes if not spills(fix)]
    return replace(found, fixes=(*found.fixes, *rewrites)[:MOST_FIXES], fixes_skipped=False)


def _forecast_briefly(
    cell: Cell, request: _Request, always_fixes: bool, history: CellHistory | None
) -> Forecast:
    budget, patience = request.budget, _BRIEF_PATIENCE if request.seconds is None else 1
    result, findings = _forecast_text(cell.text, request, patience, strict=True)
    if result.verdict == "exceeds":
        result = _if_firm(result, cell, findings, _ONLY_SAMPLED)
    elif result.verdict == "unknown" and result.high > budget.free:
        result = replace(result, verdict="tight")
    final = _recalled(result, findings, history)
    if final.verdict == "exceeds" or (always_fixes and final.verdict == "tight"):
        return _with_fixes(final, result, findings, request)
    return replace(final, fixes_skipped=True)


def _if_firm(result: Forecast, cell: Cell, findings: Findings, note: str) -> Forecast:
    """A forecast that exceeds, made tight unless real shapes and keys bear it out."""
    if (firm := round(firm_peak(cell, findings))) > result.budget.free:
        return result
    low = min(result.low, max(firm, 0))
    return replace(result, low=low, verdict="tight", notes=(*result.notes, note))


def _revised(result: Forecast, findings: Findings, request: _Request) -> Forecast | None:
    """The forecast with what the cell does outside the kernel, as on a cluster, if it does any."""
    summarise = functools.partial(_summarise, budget=request.budget, first_line=request.first_line)
    for adapter in adapters.loaded("forecast", also=set(re.findall(r"\w+", result.code))):
        if revised := adapter.revise(
            result, findings, request.namespace, request.seconds, summarise
        ):
            return revised  # type: ignore[no-any-return]
    return None


def _recalled(result: Forecast, findings: Findings, history: CellHistory | None) -> Forecast:
    """The forecast from what the cell really took, if it has run on inputs of this size."""
    if history is None or result.on_disk:
        return result

    def firm() -> float:
        return result.low if findings.checked else firm_peak(parse_cell(result.code), findings)

    return history.revise(result, firm, corrected=findings.corrected)


def _with_fixes(
    final: Forecast,
    result: Forecast,
    findings: Findings,
    request: _Request,
    stopped: StoppedRun | None = None,
) -> Forecast:
    """Add fixes to ``final``. Rewrites are only rehearsed, so they are compared with ``result``."""
    seconds = settings.DEFAULT_REHEARSE_SECONDS if request.seconds is None else request.seconds
    if not (stopped or (findings.sizings and seconds)):
        return final

    def on_found(fixes: tuple[Fix, ...]) -> None:
        request.on_progress(replace(final, fixes=fixes))

    on_found(())
    from memguard.fixes import find_fixes

    def forecast_rewrite(text: str, patience: float = 1) -> tuple[Forecast, Findings]:
        # A rewrite's figure must be comparable with the cell's, but needs no check of its own.
        return _forecast_text(text, request, patience, check=findings.corrected)

    fixes = find_fixes(
        result,
        findings,
        request.namespace,
        forecast_rewrite,
        seconds,
        request.began,
        stopped,
        on_found,
    )
    return replace(final, fixes=fixes, fixes_skipped=not seconds)


def _forecast_text(
    code: str, request: _Request, patience: float = 1, *, strict: bool = False, check: bool = True
) -> tuple[Forecast, Findings]:
    budget, first_line = request.budget, request.first_line

    def unreadable(line: int, reason: str) -> tuple[Forecast, Findings]:
        text = "".join(code.split("\n", line)[line - 1 : line]).strip()[:200]
        step = Step(first_line + line - 1, text, None, None, reason)
        return Forecast(0, 0, 0, 0, "unknown", (step,), (), budget, code=code), Findings()

    if len(code) > MAX_CHARACTERS:
        return unreadable(1, f"the cell is longer than {MAX_CHARACTERS:,} characters")
    try:
        cell = parse_cell(code)
        findings = Findings()
        if cell.statements:
            free = budget.free if check else None
            findings = request.rehearser.rehearse(cell, patience, strict=strict, free=free)
    except SyntaxError as error:
        return unreadable(error.lineno or 1, "it isn't valid Python")
    except (RecursionError, ValueError, MemoryError) as error:
        return unreadable(1, f"it can't be followed ({type(error).__name__})")
    result = _summarise(cell, findings, budget, first_line)
    all_lines = request.spill and result.verdict != "fits"
    if (all_lines or any(s.spills for s in findings.sizings.values())) and not spilling.obstacle():
        findings, on_disk = spilled(findings, budget.free, all_lines=all_lines)
        result = replace(_summarise(cell, findings, budget, first_line), on_disk=on_disk)
        # What stays in RAM is too much of a guess to refuse a cell for.
        result = replace(result, verdict="tight") if result.verdict == "exceeds" else result
    return result, findings


def _summarise(cell: Cell, findings: Findings, budget: Budget, first_line: int) -> Forecast:
    sizings = sorted(findings.sizings.items())
    peak = findings.peak()
    low = max(0, round(peak.best - calibration.BELOW.around(peak.best, peak.best - peak.low)))
    high = round(peak.best + calibration.ABOVE.around(peak.best, peak.high - peak.best))
    kept = next((s.kept for _, s in reversed(sizings) if not s.unknown), 0)
    shown = sorted(without_idle_lines(cell, findings.sizings).items())
    return Forecast(
        peak=round(peak.best),
        low=low,
        high=high,
        kept=round(min(kept, peak.best)),
        verdict=_verdict(low, high, budget, any(sizing.unknown for _, sizing in sizings)),
        steps=_by_line(_step(cell, index, sizing, first_line) for index, sizing in shown),
        fixes=(),
        budget=budget,
        notes=tuple(findings.notes),
        code=cell.text,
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


def _step(cell: Cell, index: int, sizing: StatementSize, first_line: int) -> Step:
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
