"""What a card advises. ``magic`` is as in ``card``."""

from __future__ import annotations

from memguard import spilling
from memguard.records import Forecast, Report
from memguard.sizes import format_size
from memguard.views import needs
from memguard.views.offers import card_id
from memguard.watch import reserve

# A fix has one figure, not a range.
FIX_HIGH_END = 1.1

_SWAPS = "This system swaps by itself: `%%memguard --spill` runs it all the same, but slowly."
_RUNS_AGAIN = "A fix runs the whole cell, also the lines that have run already."
_ASK_FOR_FIXES = "`%%memguard --dry-run` above the cell looks for fixes."
_ENDLESS = "No limit is enough for a loop that never ends: give it an end, or keep less each round."


def on_fixes(forecast: Forecast, magic: str | None) -> tuple[str, ...]:
    advice = []
    if forecast.fixes_skipped:
        return (_ASK_FOR_FIXES,) if forecast.verdict == "tight" else ()
    # A cell can also be tight for its cluster, where another limit for the kernel wouldn't help.
    short = forecast.high > forecast.budget.free - reserve(forecast.budget.free)
    if needs.endless_loop(forecast):
        advice.append(_ENDLESS)
    elif needs.warns(forecast) and short and not any(fix.fits for fix in forecast.fixes):
        advice.append(_what_would_do(forecast))
        advice += [_SWAPS] * (bool(magic) and spilling.swaps_by_itself())
    return (*advice, *how_to_insert(forecast, magic))


def after_a_stop(report: Report, magic: str | None) -> tuple[str, ...]:
    forecast, stop = report.forecast, report.stop
    if forecast and forecast.fixes and not report.applied_fix:
        # With the rehearsal off, the first line is the one step.
        is_later = stop and stop.line and forecast.steps and stop.line > forecast.steps[0].line
        return (*how_to_insert(forecast, magic), *[_RUNS_AGAIN] * bool(is_later))
    if forecast and forecast.fixes_skipped and magic:
        return (_ASK_FOR_FIXES, *["Free the memory first."] * bool(stop and stop.partial_results))
    return ("Work on it in pieces and keep less of each, or delete what you no longer need.",)


def how_to_insert(forecast: Forecast, magic: str | None) -> tuple[str, ...]:
    """The command for the first fix that fits. One that doesn't is not recommended."""
    numbers = [number for number, fix in enumerate(forecast.fixes, start=1) if fix.fits]
    if not (numbers and magic):
        return ()
    command = f"%memguard fix {numbers[0]} --card {card_id(forecast, magic)}"
    return (f"`{command}` puts the code in a new cell.",)


def _what_would_do(forecast: Forecast) -> str:
    def limit_for(growth: float) -> str:
        # The guard's reserve depends on the room; half as much again is more than it ever takes.
        return format_size(forecast.budget.used + growth + reserve(int(growth * 1.5)))

    is_floor = bool(needs.unsized(forecast))
    amount, growth = ("at least", forecast.low) if is_floor else ("about", forecast.high)
    as_it_is = f"As it is, the cell needs a limit of {amount} {limit_for(growth)}"
    if not forecast.fixes:
        return f"No fix was found. {as_it_is}."
    number, leanest = min(enumerate(forecast.fixes, start=1), key=lambda pair: pair[1].peak)
    if leanest.peak * FIX_HIGH_END >= growth or leanest.peak < forecast.budget.free:
        return f"No fix is sure to fit. {as_it_is}."
    with_fix = f"{amount} {limit_for(leanest.peak * FIX_HIGH_END)}"
    return f"No fix fits. {as_it_is}; with fix {number}, {with_fix}."
