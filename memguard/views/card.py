"""What each record says: the card for each verdict and outcome.

``magic`` is the header to put above a fix in a new cell. It is given only where the cell ran under
the magic, and so only there does a card advise the magic's flags.
"""

from __future__ import annotations

from dataclasses import replace

from memguard.records import Budget, Fix, Forecast, Report, Stage, Stages, Step, Stop
from memguard.sizes import MB, format_size
from memguard.views import advice, needs, rows, stops
from memguard.views.clusters import stages_card
from memguard.views.model import Card, Gauge, Tone
from memguard.views.offers import cell_for, offer_of, offers_of
from memguard.views.words import format_growth, format_seconds
from memguard.watch import reserve

# A cell under all three of these gets one quiet line.
QUIET_BYTES = 100 * MB
QUIET_SHARE_OF_FREE = 0.5
QUIET_SECONDS = 2.0

STOPPED_IN_DRAWING = "Its lines had run. It was stopped as its figure or other output was drawn."
NOT_DRAWN = Card(
    "memguard", "the cell's figure or other output was not drawn, for lack of memory.", quiet=True
)

THRASHING = (
    "It is thrashing: it reads the same data back from disk again and again, and may take very"
    " long. Working on fewer rows or columns at a time would help."
)

_LAST_SEEN = "Last seen running"
_SEARCH_INTERRUPTED = "The search for fixes was interrupted."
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
                f" ({needs.limit(record)})."
            )
            return Card("Memory", summary, gauge=Gauge(record.limit, record.used))
        case Stage() | Stages():
            return stages_card(record)
        case Step():
            return Card("", "", rows=(rows.row_of(record, record.peak or 0),))
        case Stop():
            return Card("", "", rows=(rows.stop_row(record, ()),))
        case Fix():
            return Card("", "", offers=(offer_of(record, ""),))
    raise TypeError(f"{type(record).__name__} is not one of memguard's records")


def forecasting(so_far: Forecast | None, seconds: float) -> Card:
    """The card of a cell that is being forecast. ``so_far`` has its verdict, once that is known."""
    waited = f"{seconds:.0f} s so far"
    if so_far is None:
        summary = f"trying the cell on samples of its data ({waited}). None of it has run yet."
        return Card("Forecasting", summary, quiet=True, stale_title="Last seen forecasting")
    card = _of_forecast(so_far, None)
    return replace(
        card,
        all_rows=(),
        # The list may yet change, so there is nothing to insert from it.
        offers=tuple(replace(offer, cell="") for offer in card.offers),
        advice=(f"Looking for {'more ' * bool(card.offers)}fixes ({waited})…",),
        stale_title=card.title,
    )


def seeking_fixes(seconds: float) -> Card:
    """The card of a cell that has just been stopped."""
    summary = f"the cell neared its limit. Looking for fixes ({seconds:.0f} s so far)…"
    return Card("Stopped", summary, "danger", stale_title="Stopped")


def running(
    budget: Budget,
    forecast: Forecast | None,
    applied: Fix | None,
    magic: str | None = None,
) -> Card:
    """The card of a cell that is about to start."""
    card = Card("Running", "", gauge=_gauge(budget, forecast, applied), stale_title=_LAST_SEEN)
    if forecast is None:
        return replace(card, summary=f"{needs.free(budget)}.")
    if applied:
        summary = f"it needs about {format_size(applied.peak)} and {needs.free(budget)}."
        offers = (offer_of(applied, forecast.code),)
        return replace(card, title="Running a fix", summary=summary, offers=offers)
    if needs.warns(forecast):
        title = "Running, but tight" if forecast.verdict == "tight" else "Running anyway"
        warning = replace(_of_forecast(forecast, magic), tone="warning", advice=())
        return replace(warning, title=title, stale_title=_LAST_SEEN)
    if _is_small(forecast.high, budget.free):
        card = replace(card, quiet=True)
    return replace(card, summary=needs.summary(forecast), rows=needs.unsized_rows(forecast))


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
    """The card with a projection's text, for a running cell that has no gauge."""
    return Card("Warning", f"memory is {text[0].lower()}{text[1:]}", "warning")


def without_forecast(card: Card) -> Card:
    """A final card less what was shown before the run, for where that can't be replaced."""
    stopped_on = tuple(row for row in card.rows if row.responsible and card.tone == "danger")
    return replace(card, rows=stopped_on, rows_caption="", all_rows=(), offers=())


def error_line(report: Report) -> str:
    """All that an error needs to say below its card, and enough for a log that lacks the card."""
    budget, forecast = report.budget, report.forecast
    if report.outcome == "refused" and forecast:
        if loop := needs.endless_loop(forecast):
            return f"the loop on line {loop.line} would take more than is free."
        step = rows.responsible_step(forecast.steps)
        short = format_size(max(forecast.peak - budget.free, 0))
        return (
            f"{f'line {step.line}' if step else 'this cell'} needs about {short} more than is free."
        )
    where = f" on line {report.stop.line}" if report.stop and report.stop.line else ""
    return f"stopped{where} for lack of memory, with a limit of {format_size(budget.limit)}."


def _of_forecast(forecast: Forecast, magic: str | None) -> Card:
    title, tone = _VERDICTS[forecast.verdict]
    shown, all_rows = rows.choose(forecast.steps)
    if needs.endless_loop(forecast):
        # Their figures only tell how long the rehearsal went on.
        shown = tuple(replace(r, figures="keeps growing") if r.responsible else r for r in shown)
    return Card(
        title,
        needs.summary(forecast),
        tone,
        gauge=_gauge(forecast.budget, forecast, None),
        rows=shown,
        all_rows=all_rows,
        notes=tuple(note for note in forecast.notes if note != forecast.constraint),
        offers=offers_of(forecast, magic),
        advice=advice.on_fixes(forecast, magic),
    )


def _of_report(report: Report, magic: str | None) -> Card:
    forecast = report.forecast
    card = (
        _of_forecast(forecast, magic)
        if forecast
        else Card("No forecast", f"{needs.free(report.budget)}.")
    )
    card = replace(card, notes=tuple(dict.fromkeys(card.notes + report.notes)))
    if report.outcome == "forecast-only":
        if report.interrupted and forecast:
            ending = (_SEARCH_INTERRUPTED, *advice.how_to_insert(forecast, magic))
            return replace(card, advice=ending)
        return replace(card, summary=f"{card.summary} Nothing was run.")
    if report.outcome == "refused":
        force = "`%%memguard --force` runs the cell" if magic else "`force=True` runs it"
        return replace(card, title="Not run", advice=(*card.advice, f"{force} anyway."))

    before = report.budget.used
    gauge = replace(
        _gauge(report.budget, forecast, report.applied_fix),
        now=before + report.kept,
        peak=before + report.peak,
        timeline=report.timeline,
    )
    forecast_rows = any(row.peak_share is not None for row in card.rows)
    card = replace(card, gauge=gauge, rows_caption="Forecast by line" * forecast_rows)
    if report.applied_fix and forecast:
        # The forecast's lines are those of the cell that didn't run.
        offer = offer_of(
            report.applied_fix, forecast.code, cell=cell_for(report.applied_fix, magic)
        )
        card = replace(card, rows=(), all_rows=(), offers=(offer,), advice=())
    if report.outcome != "stopped":
        return _ended(report, card, magic)
    card = replace(card, gauge=replace(gauge, reserve=reserve(report.budget.free)))
    card = stops.card_of(report, card, magic)
    return replace(card, advice=(*[_SEARCH_INTERRUPTED] * report.interrupted, *card.advice))


def _ended(report: Report, card: Card, magic: str | None) -> Card:
    if line := _quiet_line(report):
        return Card("memguard", line, quiet=True, notes=card.notes)
    forecast, free, failed = report.forecast, report.budget.free, report.outcome == "failed"
    if forecast and not needs.warns(forecast) and _is_small(max(report.peak, forecast.peak), free):
        # It was only slow, and no line is worth a row but those that weren't sized.
        card = replace(card, rows=needs.unsized_rows(forecast), rows_caption="", all_rows=())
    verb, change = ("kept", report.kept) if report.kept > -MB else ("freed", -report.kept)
    summary = (
        f"peak {format_growth(report.peak)}{_against_forecast(report)},"
        f" {verb} {format_growth(change)}, in {format_seconds(report.seconds)}."
    )
    over = report.peak > free
    if over:
        summary += f" That is {format_size(report.peak - free)} over the limit."
    elif needs.warns(forecast) and not report.applied_fix:
        summary += f" It had {format_size(free)} free."
    title = "Interrupted" if report.interrupted else "Failed" if failed else "Finished"
    title += " with a fix" * bool(report.applied_fix)
    tone: Tone = "warning" if over else "calm" if failed else "good"
    command = advice.how_to_insert(forecast, magic) if forecast and not report.applied_fix else ()
    return replace(card, title=title, summary=summary, tone=tone, advice=command)


def _quiet_line(report: Report) -> str:
    """All that is said of a cell that took little. Empty for one that deserves a card."""
    forecast, budget = report.forecast, report.budget
    uneventful = not needs.warns(forecast) and report.seconds < QUIET_SECONDS
    if not (_is_small(report.peak, budget.free) and uneventful):
        return ""
    remark = needs.unsized(forecast) if forecast and report.outcome != "failed" else ""
    free = format_size(max(budget.free - report.kept, 0))
    figures = f"peak {format_growth(report.peak)} in {format_seconds(report.seconds)}, {free} free"
    return "; ".join(filter(None, ["interrupted" * report.interrupted, figures, remark]))


def _against_forecast(report: Report) -> str:
    forecast = report.forecast
    if report.applied_fix:
        return f" against a forecast of {format_size(report.applied_fix.peak)}"
    if forecast is None or forecast.verdict == "unknown":
        return ""
    figure = needs.estimate(forecast) if forecast.high >= MB else "under 1 MB"
    return f" against a forecast of {figure}"


def _is_small(growth: int, free: int) -> bool:
    return growth <= min(QUIET_BYTES, free * QUIET_SHARE_OF_FREE)


def _gauge(budget: Budget, forecast: Forecast | None, applied: Fix | None) -> Gauge:
    gauge, used = Gauge(budget.limit, budget.used), budget.used
    if applied:
        return replace(gauge, forecast=(used + applied.peak,) * 3)
    if forecast is None:
        return gauge
    at_least = forecast.verdict == "unknown" or needs.endless_loop(forecast) is not None
    if (forecast.low if at_least else forecast.high) < MB:
        return gauge
    levels = (used + forecast.low, used + forecast.peak, used + forecast.high)
    kept_back = reserve(budget.free) if needs.reaches_the_reserve(forecast) else 0
    return replace(gauge, forecast=levels, at_least=at_least, reserve=kept_back)
