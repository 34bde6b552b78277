"""The dashboard's panels, as HTML. Nothing in them is told by colour alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from memguard.records import Budget, Forecast
from memguard.sizes import MB, format_size
from memguard.views import advice, card, html, timeline, variables
from memguard.views.model import CellEntry, Inventory, Tone, Variable
from memguard.views.offers import offers_of
from memguard.views.style import (
    GREY,
    MONO,
    MUTED,
    TONES,
    WRAPPING,
    block,
    div,
    hatching,
    literal,
    prose,
    span,
    tint,
)
from memguard.views.tables import RULE, Column, html_head, html_row
from memguard.views.words import format_seconds

MOST_CELL_ROWS = 10
_SNAPSHOT = "This is a snapshot. `%memguard dashboard` in a running notebook keeps it up to date."
# With no width of its own, a long line can't widen the widget that it is in.
_ONE_LINE = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis;width:0;min-width:100%"
_CELL_COLUMNS = (
    (Column("Cell", 36), Column("", 170, grows=True), Column("", 88, ">")),
    tuple(Column(title, 64, ">") for title in ("Forecast", "Peak", "Kept", "Time")),
)
_OUTCOMES: dict[str, tuple[str, Tone]] = {
    "running": ("running", "calm"),
    "failed": ("! failed", "warning"),
    "interrupted": ("interrupted", "calm"),
    "refused": ("✕ refused", "danger"),
    "stopped": ("■ stopped", "danger"),
}


class Usage(NamedTuple):
    """The figures of the dashboard's memory bar.

    The kernel holds what is used, less ``workers``. ``others`` lies beyond the limit.
    """

    budget: Budget
    workers: int
    others: int


def usage(now: Usage, mode: str) -> str:
    budget = now.budget
    workers = min(now.workers, budget.used)
    full = max(budget.limit, budget.used, 1)
    # Others may hold far more than a small limit, and must not squeeze it out of the bar.
    beyond = min(now.others, full / 4)
    parts = [
        ("kernel", budget.used - workers, f"background-color:{tint(TONES['calm'])}"),
        ("workers", workers, hatching(TONES["calm"], 45)),
        ("free", budget.free, f"background-color:{tint(GREY, 0.18)}"),
        ("other processes", now.others, hatching(GREY, 135)),
    ]
    bar, keys, start = [], [], 0.0
    for label, size, paint in parts:
        end = start + (beyond if label == "other processes" else size) / (full + beyond)
        bar.append(block(start, start := end, f"top:4px;height:16px;{paint}"))
        swatch = span(f"display:inline-block;width:11px;height:11px;margin-right:5px;{paint}")
        key = f"{label} <b>{format_size(size)}</b>"
        keys.append(span("display:inline-block;margin-right:14px", swatch, key))
    at = budget.limit / (full + beyond)
    bar.append(block(at, at, "top:0;height:24px;margin-left:-2px;border-left:2px solid"))
    return html.unframed(
        div(
            f"{WRAPPING};justify-content:space-between;column-gap:12px",
            div("", "<b>Memory:</b> ", prose(card.of(budget).summary)),
            div(f"font-size:12px;{MUTED}", prose(mode)),
        ),
        div("position:relative;height:24px;margin-top:6px", *bar),
        div("font-size:12px;margin-top:2px", *keys),
    )


def cells(entries: Sequence[CellEntry], limit: int) -> str:
    rows = [html_row(_CELL_COLUMNS, _cell_row(entry)) for entry in _worth_a_row(entries)]
    table = [_heading("Cells"), html_head(_CELL_COLUMNS), *rows] if rows else []
    return html.unframed(_heading("Timeline"), timeline.render(entries, limit), *table)


def variables_head() -> str:
    return html.unframed(_heading("Largest variables"))


def variable_row(variable: Variable, savings: Mapping[str, int]) -> str:
    """A variable, with what each of its buttons would free. Delete's figure is its own."""
    others = [f"{verb} about <b>{format_size(size)}</b>" for verb, size in savings.items() if size]
    figures = [f"Delete frees <b>{variables.frees(variable)}</b>", *others]
    name = span(f"{MONO};font-weight:600;margin-right:6px", literal(variables.names_of(variable)))
    what = variables.described(variable.description, variables.remark_on(variable))
    sizes = div("font-size:12px", ", ".join(span("white-space:nowrap", each) for each in figures))
    return html.unframed(div(f"padding:3px 0;{RULE}", name, " ", what, sizes))


def variables_foot(inventory: Inventory) -> str:
    if inventory.releasable >= MB:
        held = format_size(inventory.releasable)
        return message(f"{held} more is held only by `Out`, the last traceback and allocators.")
    rest = "Free looks for memory that no variable holds."
    return message(rest if inventory.variables else f"There are no variables yet. {rest}")


def fixes(number: int | None, forecast: Forecast, magic: str) -> str:
    # An Insert button works only outside a widget.
    listed = [html.offer_html(replace(offer, cell="")) for offer in offers_of(forecast, None)]
    commands = [
        div("margin-top:6px", prose(line)) for line in advice.how_to_insert(forecast, magic)
    ]
    return html.unframed(_heading(f"Latest fixes, for cell [{number}]"), *listed, *commands)


def snapshot(*panels: str) -> str:
    """The dashboard for where its widgets can't be drawn."""
    return div("max-width:880px", *panels, message(_SNAPSHOT))


def message(text: str, *, asks: bool = False) -> str:
    paint = f";padding:4px 8px;background-color:{tint(TONES['warning'], 0.2)}" if asks else ""
    return html.unframed(div(f"padding:3px 0{paint}", prose(text)))


def _heading(title: str) -> str:
    return div("margin:12px 0 2px 0;font-weight:600", title)


def _worth_a_row(entries: Sequence[CellEntry]) -> list[CellEntry]:
    """The latest, newest first, and with them the earlier ones that peaked highest."""
    order = range(len(entries))
    latest = order[-(MOST_CELL_ROWS - 3) :]
    earlier = sorted(order[: len(order) - len(latest)], key=lambda n: entries[n].peak)[-3:]
    return [entries[n] for n in sorted([*earlier, *latest], reverse=True)]


def _cell_row(entry: CellEntry) -> list[str]:
    def growth(size: int) -> str:
        return format_size(size) if abs(size) >= MB else span(MUTED, "0 MB")

    if entry.number is None:
        return ["", span(MUTED, entry.code), "", "", growth(entry.peak), growth(entry.kept), ""]
    ran = entry.outcome not in ("refused", "forecast-only")
    forecast = "" if entry.forecast is None else growth(entry.forecast)
    if entry.at_least:
        forecast = f"≥{forecast}" if (entry.forecast or 0) >= MB else span(MUTED, "unknown")
    label, tone = _OUTCOMES.get(entry.outcome, (entry.outcome, None))
    outcome = html.chip(label, tone) if tone else span(MUTED, label)
    return [
        span(f"{MUTED};white-space:nowrap", f"[{entry.number}]"),
        div(f"{MONO};{_ONE_LINE}", literal(entry.code)),
        div("white-space:nowrap", outcome),
        forecast or span(MUTED, "none"),
        growth(entry.peak) if ran else "",
        growth(entry.kept) if ran and entry.outcome != "running" else "",
        format_seconds(entry.seconds) if ran else "",
    ]
