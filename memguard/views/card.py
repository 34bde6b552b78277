"""What each record says: the wording of every card.

``magic`` is the header to put above a fix in a new cell. It is given only where the cell ran under
the magic, and so only there does a card advise the magic's flags.
"""

from __future__ import annotations

from dataclasses import replace

from memguard.records import Budget, Fix, Forecast, Report, Stage, Stages, Step, Stop
from memguard.sizes import MB, format_size
from memguard.views import rows
from memguard.views.clusters import stages_card
from memguard.views.model import Card, Gauge, Offer, Row, Tone
from memguard.views.offers import offer_of
from memguard.views.words import format_growth, format_seconds
from memguard.watch import reserve

# A cell under all three of these gets one quiet line.
QUIET_BYTES = 100 * MB
QUIET_SHARE_OF_FREE = 0.5
QUIET_SECONDS = 2.0
MOST_NAMES = 5
# A fix has one figure, not a range.
FIX_HIGH_END = 1.1

STOPPED_IN_DRAWING = "Its lines had run. It was stopped as its figure or other output was drawn."
NOT_DRAWN = Card(
    "memguard", "the cell's figure or other output was not drawn, for lack of memory.", quiet=True
)

_ASK_FOR_FIXES = "`%%memguard --dry-run` above the cell looks for fixes."
_VERDICTS: dict[str, tuple[str, Tone]] = {
    "fits": ("Fits", "good"),
    "tight": ("Tight", "warning"),
    "exceeds": ("Won't fit", "danger"),
    "unknown": ("Unknown", "calm"),
}


def of(record: object, magic: str | None = None) -> Card:
    match record:
        case Report():
            return _of_report(record, magic)
        case Forecast():
            return _of_forecast(record, magic)
        case Budget():
            summary = (
                f"{format_size(record.used)} used and {format_size(record.free)} free"
                f" ({_limit(record)})."
            )
            return Card("Memory", summary, gauge=Gauge(record.limit, record.used))
        case Stage() | Stages():
            return stages_card(record)
        case Step():
            return Card("", "", rows=(rows.row_of(record, record.peak or 0),))
        case Fix():
            return Card("", "", offers=(offer_of(record, ""),))
    raise TypeError(f"{type(record).__name__} is not one of memguard's records")


def running(
    budget: Budget,
    forecast: Forecast | None,
    applied: Fix | None,
    magic: str | None = None,
) -> Card:
    """The card of a cell that is about to start."""
    card = Card("Running", "", gauge=_gauge(budget, forecast, applied))
    if forecast is None:
        return replace(card, summary=f"{_free(budget)}.")
    if applied:
        summary = f"it needs about {format_size(applied.peak)} and {_free(budget)}."
        offers = (offer_of(applied, forecast._code),)
        return replace(card, title="Running a fix", summary=summary, offers=offers)
    if _warns(forecast):
        title = "Running, but tight" if forecast.verdict == "tight" else "Running anyway"
        return replace(_of_forecast(forecast, magic), title=title, tone="warning", advice=())
    if _is_small(forecast.high, budget.free):
        card = replace(card, quiet=True)
    return replace(card, summary=_needs(forecast), rows=_unsized_rows(forecast))


def measured(card: Card, timeline: tuple[tuple[float, int], ...], used: int, peak: int) -> Card:
    """A running cell's card with the latest readings on its gauge; ``peak`` is a growth.

    A quiet card stays so for as long as the cell could still end in a quiet line.
    """
    assert card.gauge
    seconds = timeline[-1][0] if timeline else 0
    free = card.gauge.limit - card.gauge.before
    if card.quiet and seconds < QUIET_SECONDS and _is_small(peak, free):
        return card
    top = max(card.gauge.before + peak, used)
    gauge = replace(card.gauge, now=used, peak=top, timeline=timeline, running=True)
    return replace(card, quiet=False, gauge=gauge)


def trend_warning(text: str) -> Card:
    """An outlook's text, for a running cell that has no gauge."""
    return Card("Warning", f"memory is {text[0].lower()}{text[1:]}", "warning")


def without_forecast(card: Card) -> Card:
    """A final card less what was shown before the run, for where that can't be replaced."""
    stopped_on = tuple(row for row in card.rows if row.responsible and card.tone == "danger")
    return replace(card, rows=stopped_on, rows_caption="", all_rows=(), offers=())


def error_line(report: Report) -> str:
    """All that an error needs to say below its card, and enough for a log that lacks the card."""
    budget, forecast = report.budget, report.forecast
    if report.outcome == "refused" and forecast:
        step = rows.responsible_step(forecast.steps)
        short = format_size(max(forecast.peak - budget.free, 0))
        return (
            f"{f'line {step.line}' if step else 'this cell'} needs about {short} more than is free."
        )
    where = f" on line {report._stop.line}" if report._stop and report._stop.line else ""
    return f"stopped{where} for lack of memory, with a limit of {format_size(budget.limit)}."


def _of_forecast(forecast: Forecast, magic: str | None) -> Card:
    title, tone = _VERDICTS[forecast.verdict]
    shown, all_rows = rows.choose(forecast.steps)
    return Card(
        title,
        _needs(forecast),
        tone,
        gauge=_gauge(forecast.budget, forecast, None),
        rows=shown,
        all_rows=all_rows,
        notes=forecast.notes,
        offers=offers_of(forecast, magic),
        advice=_fix_advice(forecast, magic),
    )


def _of_report(report: Report, magic: str | None) -> Card:
    forecast = report.forecast
    card = (
        _of_forecast(forecast, magic)
        if forecast
        else Card("No forecast", f"{_free(report.budget)}.")
    )
    card = replace(card, notes=tuple(dict.fromkeys(card.notes + report.notes)))
    if report.outcome == "forecast-only":
        return replace(card, summary=f"{card.summary} Nothing was run.")
    if report.outcome == "refused":
        force = "`%%memguard --force` runs the cell" if magic else "`force=True` runs it"
        return replace(card, title="Not run", advice=(*card.advice, f"{force} anyway."))

    before = report.budget.used
    gauge = replace(
        _gauge(report.budget, forecast, report._applied),
        now=before + report.kept,
        peak=before + report.peak,
        timeline=report.timeline,
    )
    forecast_rows = any(row.peak_share is not None for row in card.rows)
    card = replace(card, gauge=gauge, rows_caption="Forecast by line" * forecast_rows)
    if report._applied and forecast:
        # The forecast's lines are those of the cell that didn't run.
        offer = offer_of(report._applied, forecast._code, cell=_cell(report._applied, magic))
        card = replace(card, rows=(), all_rows=(), offers=(offer,), advice=())
    return _stopped(report, card) if report.outcome == "stopped" else _ended(report, card, magic)


def _ended(report: Report, card: Card, magic: str | None) -> Card:
    if line := _quiet_line(report):
        return Card("memguard", line, quiet=True, notes=card.notes)
    forecast, free, failed = report.forecast, report.budget.free, report.outcome == "failed"
    if forecast and not _warns(forecast) and _is_small(max(report.peak, forecast.peak), free):
        # It was only slow, and no line is worth a row but those that weren't sized.
        card = replace(card, rows=_unsized_rows(forecast), rows_caption="", all_rows=())
    verb, change = ("kept", report.kept) if report.kept > -MB else ("freed", -report.kept)
    summary = (
        f"peak {format_growth(report.peak)}{_against_forecast(report)},"
        f" {verb} {format_growth(change)}, in {format_seconds(report.seconds)}."
    )
    over = report.peak > free
    if over:
        summary += f" That is {format_size(report.peak - free)} over the limit."
    elif _warns(forecast) and not report._applied:
        summary += f" It had {format_size(free)} free."
    title = ("Failed" if failed else "Finished") + " with a fix" * bool(report._applied)
    tone: Tone = "warning" if over else "calm" if failed else "good"
    advice = card.advice[-1:] if card.offers and magic else ()
    return replace(card, title=title, summary=summary, tone=tone, advice=advice)


def _quiet_line(report: Report) -> str:
    """All that is said of a cell that took little. Empty for one that deserves a card."""
    forecast, budget = report.forecast, report.budget
    uneventful = not _warns(forecast) and report.seconds < QUIET_SECONDS
    if not (_is_small(report.peak, budget.free) and uneventful):
        return ""
    remark = _unsized(forecast) if forecast and report.outcome != "failed" else ""
    free = format_size(max(budget.free - report.kept, 0))
    figures = f"peak {format_growth(report.peak)} in {format_seconds(report.seconds)}, {free} free"
    return "; ".join(filter(None, [figures, remark]))


def _stopped(report: Report, card: Card) -> Card:
    budget, stop = report.budget, report._stop or Stop(None, "")
    grown, free = format_growth(report.peak), format_size(budget.free)
    asked = " and was still growing"
    if stop.requested:
        asked = f" and asked for {format_size(stop.requested)} more"
    elif report.peak < budget.free / 2:
        asked = " and asked for more than was left"
    summary = f"this cell had taken {grown} of the {free} that was free{asked} ({_limit(budget)})."
    if (over := report.peak - budget.free) >= MB:
        summary = (
            f"this cell took {grown} where {free} was free ({_limit(budget)}). It passed the limit"
            f" by {format_size(over)} in a call that could not be stopped safely until it returned."
        )
    notes = ["Your earlier variables are intact."]
    if stop.partial_results:
        sizes = [f"`{name}` ({format_size(size)})" for name, size in stop.partial_results]
        names = ", ".join(name for name, _ in stop.partial_results[:MOST_NAMES])
        notes.append(f"The cell left {_listed(sizes)}: `del {names}` frees the memory.")
    if count := stop.ended_processes:
        ended = (
            "The process that it started was"
            if count == 1
            else f"The {count} processes that it started were"
        )
        notes.append(f"{ended} ended.")
    advice = card.advice or (
        "Try it on less data or in pieces, or delete variables that you no longer need.",
    )
    forecast = report.forecast
    if forecast and forecast.verdict == "fits" and not report._applied:
        notes.append(f"It asked for more than the forecast of {format_growth(forecast.peak)}.")
        card = replace(card, rows=(), rows_caption="", all_rows=())
    shown = card.rows
    if stop.line is not None or stop.code:
        steps = forecast.steps if forecast and not report._applied else ()
        others = [replace(row, responsible=False) for row in shown if row.line != stop.line]
        shown = tuple(sorted([*others, rows.stop_row(stop, steps)], key=lambda row: row.line or 0))
    return replace(
        card,
        title="Stopped",
        summary=summary,
        tone="danger",
        rows=shown,
        notes=(" ".join(notes), *card.notes),
        advice=advice,
    )


def _needs(forecast: Forecast) -> str:
    free = _free(forecast.budget)
    unsized = _unsized(forecast)
    if forecast.verdict == "unknown":
        known = (
            f"The rest needs about {format_size(forecast.peak)} and " if forecast.peak >= MB else ""
        )
        return f"{unsized or 'this cell could not be sized'}. {known}{free}."
    if unsized:
        return f"this cell needs at least {format_size(forecast.low)} and {free}; {unsized}."
    if forecast.high < MB:
        return f"this cell needs under 1 MB and {free}."
    return f"this cell needs about {_estimate(forecast)} and {free}."


def _estimate(forecast: Forecast) -> str:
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


def _against_forecast(report: Report) -> str:
    forecast = report.forecast
    if report._applied:
        return f" against a forecast of {format_size(report._applied.peak)}"
    if forecast is None or forecast.verdict == "unknown":
        return ""
    return f" against a forecast of {_estimate(forecast) if forecast.high >= MB else 'under 1 MB'}"


def _unsized(forecast: Forecast) -> str:
    lines = list(dict.fromkeys(str(s.line) for s in forecast.steps if not rows.is_sized(s)))
    return f"line{'s' * (len(lines) > 1)} {_listed(lines)} could not be sized" if lines else ""


def _unsized_rows(forecast: Forecast) -> tuple[Row, ...]:
    return rows.choose([step for step in forecast.steps if not rows.is_sized(step)])[0]


def _listed(items: list[str]) -> str:
    if len(items) > MOST_NAMES:
        items = [*items[:MOST_NAMES], f"{len(items) - MOST_NAMES} more"]
    return " and ".join(filter(None, [", ".join(items[:-1]), items[-1]]))


def _free(budget: Budget) -> str:
    return f"{format_size(budget.free)} is free ({_limit(budget)})"


def _limit(budget: Budget) -> str:
    if budget.source == "the limit you gave":
        return f"your limit is {format_size(budget.limit)}"
    return f"limit {format_size(budget.limit)}, from {budget.source}"


def _warns(forecast: Forecast | None) -> bool:
    return forecast is not None and forecast.verdict in ("tight", "exceeds")


def _is_small(growth: int, free: int) -> bool:
    return growth <= min(QUIET_BYTES, free * QUIET_SHARE_OF_FREE)


def _gauge(budget: Budget, forecast: Forecast | None, applied: Fix | None) -> Gauge:
    gauge, used = Gauge(budget.limit, budget.used), budget.used
    if applied:
        return replace(gauge, forecast=(used + applied.peak,) * 3)
    if forecast is None:
        return gauge
    at_least = forecast.verdict == "unknown"
    if (forecast.low if at_least else forecast.high) < MB:
        return gauge
    levels = (used + forecast.low, used + forecast.peak, used + forecast.high)
    return replace(gauge, forecast=levels, at_least=at_least)


def offers_of(forecast: Forecast, magic: str | None) -> tuple[Offer, ...]:
    return tuple(
        offer_of(fix, forecast._code, number, _cell(fix, magic))
        for number, fix in enumerate(forecast.fixes, start=1)
    )


def _cell(fix: Fix, magic: str | None) -> str:
    return f"{magic}\n{fix.code}".rstrip() if magic else fix.code.rstrip()


def _fix_advice(forecast: Forecast, magic: str | None) -> tuple[str, ...]:
    advice = []
    if not forecast._sought_fixes:
        return (_ASK_FOR_FIXES,) if forecast.verdict == "tight" else ()
    # A cell can also be tight for its cluster, where another limit for the kernel wouldn't help.
    short = forecast.high > forecast.budget.free - reserve(forecast.budget.free)
    if _warns(forecast) and short and not any(fix._fits for fix in forecast.fixes):
        advice.append(_what_would_do(forecast))
    if forecast.fixes and magic:
        advice.append("`%memguard fix 1` puts the code in a new cell.")
    return tuple(advice)


def _what_would_do(forecast: Forecast) -> str:
    def limit_for(growth: float) -> str:
        # The guard's reserve depends on the room; half as much again is more than it ever takes.
        return format_size(forecast.budget.used + growth + reserve(int(growth * 1.5)))

    amount, growth = ("at least", forecast.low) if _unsized(forecast) else ("about", forecast.high)
    as_it_is = f"As it is, the cell needs a limit of {amount} {limit_for(growth)}"
    if not forecast.fixes:
        return f"No fix was found. {as_it_is}."
    number, leanest = min(enumerate(forecast.fixes, start=1), key=lambda pair: pair[1].peak)
    with_fix = limit_for(leanest.peak * FIX_HIGH_END)
    return f"No fix fits. {as_it_is}; with fix {number}, {with_fix} would do."
