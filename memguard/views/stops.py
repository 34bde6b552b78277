"""What the card of a stopped cell says: how far it got, and what it changed and left."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from memguard.records import Report, Stop
from memguard.sizes import MB, format_size
from memguard.views import advice, needs, rows
from memguard.views.model import Card
from memguard.views.words import MOST_NAMES, format_growth, listed


def card_of(report: Report, card: Card, magic: str | None) -> Card:
    """``card``, which has the run's gauge and forecast, as that of a stop."""
    stop, forecast = report.stop or Stop(None, ""), report.forecast
    notes = _leftovers(stop)
    if forecast and forecast.verdict == "fits" and not report.applied_fix:
        notes.append(f"It asked for more than the forecast of {format_growth(forecast.peak)}.")
        card = replace(card, rows=(), rows_caption="", all_rows=())
    shown = card.rows
    if stop.line is not None or stop.code:
        steps = forecast.steps if forecast and not report.applied_fix else ()
        others = [replace(row, responsible=False) for row in shown if row.line != stop.line]
        shown = tuple(sorted([*others, rows.stop_row(stop, steps)], key=lambda row: row.line or 0))
    return replace(
        card,
        title="Stopped",
        summary=_summary(report, stop),
        tone="danger",
        rows=shown,
        notes=(*filter(None, [_effects(stop), " ".join(notes)]), *card.notes),
        advice=advice.after_a_stop(report, magic),
    )


def _summary(report: Report, stop: Stop) -> str:
    budget = report.budget
    grown, free, limit = format_growth(report.peak), format_size(budget.free), needs.limit(budget)
    if (over := report.peak - budget.free) >= MB:
        return (
            f"this cell took {grown} where {free} was free ({limit}). It passed the limit"
            f" by {format_size(over)} in a call that could not be stopped safely until it returned."
        )
    asked = "was still growing"
    if stop.requested:
        asked = f"asked for {format_size(stop.requested)} more"
    elif report.peak < budget.free / 2:
        asked = "asked for more than was left"
    return f"this cell had taken {grown} of the {free} that was free and {asked} ({limit})."


def _effects(stop: Stop) -> str:
    """Which lines took effect, and on which variables."""
    spans = [(stop.ran, "ran"), (stop.ran_in_part, "ran in part")]
    lines = ", and ".join(f"{_lines(*span)} {how}" for span, how in spans if span)
    sentences = [f"{lines.capitalize()}."] if lines else []
    deeds = [
        (stop.changed, "changed {}"),
        (stop.may_have_changed, "may have changed {}"),
        (stop.created, "created {}"),
    ]
    if done := [words.format(_names(names)) for names, words in deeds if names]:
        sentences.append(f"The cell {', and '.join(done)}.")
    which = "other" if stop.changed or stop.may_have_changed else "earlier"
    return " ".join([*sentences, f"No {which} variable was reassigned or deleted."])


def _leftovers(stop: Stop) -> list[str]:
    notes = []
    if stop.partial_results:
        sizes = [f"`{name}` ({format_size(size)})" for name, size in stop.partial_results]
        names = ", ".join(name for name, _ in stop.partial_results[:MOST_NAMES])
        notes.append(f"It left {listed(sizes)}: `del {names}` frees the memory.")
    if (count := stop.ended_processes) == 1:
        notes.append("The process that it started was ended.")
    elif count:
        notes.append(f"The {count} processes that it started were ended.")
    return notes


def _lines(first: int, last: int) -> str:
    if first == last:
        return f"line {first}"
    return f"lines {first} {'and' if last == first + 1 else 'to'} {last}"


def _names(names: Sequence[str]) -> str:
    return listed([f"`{name}`" for name in names], most=3 * MOST_NAMES)
