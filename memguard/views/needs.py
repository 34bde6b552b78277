"""What a cell needs and what is free, in the words that every card uses."""

from __future__ import annotations

from memguard.records import NO_KNOWN_END, Budget, Forecast, Step
from memguard.sizes import MB, format_size
from memguard.views import rows
from memguard.views.model import Row
from memguard.views.words import listed
from memguard.watch import reserve


def summary(forecast: Forecast) -> str:
    """The sentences after a verdict. What constrains the cell comes first."""
    in_kernel = _in_kernel(forecast)
    if reaches_the_reserve(forecast):
        in_kernel += f" {reserve_of(forecast.budget)}"
    if constraint := forecast.constraint:
        return f"{constraint[0].lower()}{constraint[1:]} On this machine, {in_kernel}"
    return in_kernel


def _in_kernel(forecast: Forecast) -> str:
    room, left_out = free(forecast.budget), unsized(forecast)
    if loop := endless_loop(forecast):
        return f"the loop on line {loop.line} keeps growing with no known end, and {room}."
    if forecast.verdict == "unknown":
        # An earlier run may have shown more than any of the lines.
        by_lines = any((step.peak or 0) + MB > forecast.peak for step in forecast.steps)
        needs = "The rest needs about" if by_lines else "It needs at least"
        known = f"{needs} {format_size(forecast.peak)} and " if forecast.peak >= MB else ""
        return f"{left_out or 'this cell could not be sized'}. {known}{room}."
    if left_out:
        return f"this cell needs at least {format_size(forecast.low)} and {room}; {left_out}."
    if forecast.high < MB:
        return f"this cell needs under 1 MB and {room}."
    on_disk = f", with {format_size(forecast.on_disk)} more on disk," * (forecast.on_disk >= MB)
    return f"this cell needs about {estimate(forecast)}{on_disk} and {room}."


def reaches_the_reserve(forecast: Forecast) -> bool:
    """Whether a tight cell seems to fit what is free, until the guard's reserve is counted."""
    room = forecast.budget.free
    is_near = forecast.peak <= room and forecast.high > room - reserve(room)
    return forecast.verdict == "tight" and is_near


def reserve_of(budget: Budget) -> str:
    kept_back = reserve(budget.free)
    return (
        f"The guard keeps {format_size(kept_back)} of that in reserve, so it stops a cell at"
        f" {format_size(budget.free - kept_back)}."
    )


def endless_loop(forecast: Forecast) -> Step | None:
    """The loop with no known end whose rounds would pass what is free, if the cell has one."""
    top = rows.responsible_step(forecast.steps)
    if top is None or forecast.peak <= forecast.budget.free:
        return None
    loops = (step for step in _unsized_steps(forecast) if step.basis.endswith(NO_KNOWN_END))
    return next((loop for loop in loops if loop.line <= top.line), None)


def estimate(forecast: Forecast) -> str:
    """``49 GB (44-53)``; the range spells out its units where they differ from the peak's."""
    peak, low, high = map(format_size, (forecast.peak, forecast.low, forecast.high))
    if low == high:
        return peak
    if forecast.low < MB:
        return f"{peak} (up to {high})"
    unit = peak[peak.index(" ") :]
    if low.endswith(unit) and high.endswith(unit):
        return f"{peak} ({low.removesuffix(unit)}-{high.removesuffix(unit)})"
    return f"{peak} ({low} to {high})"


def unsized(forecast: Forecast) -> str:
    lines = list(dict.fromkeys(str(step.line) for step in _unsized_steps(forecast)))
    return f"line{'s' * (len(lines) > 1)} {listed(lines)} could not be sized" if lines else ""


def unsized_rows(forecast: Forecast) -> tuple[Row, ...]:
    return rows.choose(_unsized_steps(forecast))[0]


def _unsized_steps(forecast: Forecast) -> list[Step]:
    """The steps that the forecast leaves out. An earlier run leaves out none."""
    return [s for s in forecast.steps if not (rows.is_sized(s) or forecast.from_earlier_run)]


def free(budget: Budget) -> str:
    return f"{format_size(budget.free)} is free ({limit(budget)})"


def limit(budget: Budget) -> str:
    size = format_size(budget.limit)
    hint = f"; a bare number is bytes, so did you mean `{budget.limit}MB`?" * (budget.limit < MB)
    if budget.source == "the limit you gave":
        return f"your limit is {size}{hint}"
    return f"limit {size}, from {budget.source}{hint}"


def warns(forecast: Forecast | None) -> bool:
    return forecast is not None and forecast.verdict in ("tight", "exceeds")
