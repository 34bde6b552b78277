"""The dashboard's panels, as HTML. Nothing in them is told by colour alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from memguard.records import Budget, Report
from memguard.sizes import MB, format_size
from memguard.views import card, html, timeline, variables
from memguard.views.model import CellEntry, Inventory, Tone, Variable
from memguard.views.style import GREY, MONO, MUTED, TONES, block, div, literal, prose, span, tint
from memguard.views.tables import Column, html_head, html_row
from memguard.views.words import format_seconds

MOST_CELL_ROWS = 10
_ONE_LINE = "white-space:nowrap;overflow:hidden;text-overflow:ellipsis"
_CELL_COLUMNS = (
    Column("Cell", "40px"),
    Column(""),
    Column("Forecast", "72px", ">"),
    *(Column(title, "62px", ">") for title in ("Peak", "Kept", "Time")),
    Column("Outcome", "90px", ">"),
)
_VARIABLE_COLUMNS = (
    Column("Variable", "20%"),
    Column(""),
    Column("Deleting frees", "86px", ">"),
    Column("Shrink saves", "86px", ">"),
)
_OUTCOMES: dict[str, tuple[str, Tone]] = {
    "running": ("running", "calm"),
    "failed": ("! failed", "warning"),
    "refused": ("✕ refused", "danger"),
    "stopped": ("■ stopped", "danger"),
}


class Usage(NamedTuple):
    """The kernel holds what is used, less ``workers``. ``others`` lies beyond the limit."""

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
        ("workers", workers, _hatching(TONES["calm"], 45)),
        ("free", budget.free, f"background-color:{tint(GREY, 0.18)}"),
        ("other processes", now.others, _hatching(GREY, 135)),
    ]
    bar, keys, start = [], [], 0.0
    for label, size, paint in parts:
        end = start + (beyond if label == "other processes" else size) / (full + beyond)
        bar.append(block(start, start := end, f"top:4px;height:16px;{paint}"))
        swatch = span(f"display:inline-block;width:11px;height:11px;margin-right:5px;{paint}")
        keys.append(span("margin-right:14px", swatch, f"{label} <b>{format_size(size)}</b>"))
    at = budget.limit / (full + beyond)
    bar.append(block(at, at, "top:0;height:24px;margin-left:-2px;border-left:2px solid"))
    return html.unframed(
        span(f"float:right;font-size:12px;{MUTED}", prose(mode)),
        div("", "<b>Memory:</b> ", literal(card.of(budget).summary)),
        div("position:relative;height:24px;margin-top:6px", *bar),
        div("font-size:12px;margin-top:2px", *keys),
    )


def cells(entries: Sequence[CellEntry], limit: int) -> str:
    rows = [html_row(_CELL_COLUMNS, _cell_row(entry)) for entry in _worth_a_row(entries)]
    table = [_heading("Cells"), html_head(_CELL_COLUMNS), *rows] if rows else []
    return html.unframed(_heading("Timeline"), timeline.render(entries, limit), *table)


def variables_head() -> str:
    return html.unframed(_heading("Largest variables"), html_head(_VARIABLE_COLUMNS))


def variable_row(variable: Variable, saving: int) -> str:
    remark = variables.remark_on(variable)
    content = [
        span(MONO, literal(variables.names_of(variable))),
        literal(variable.description) + (span(MUTED, "; ", prose(remark)) if remark else ""),
        variables.frees(variable),
        f"about {format_size(saving)}" if saving else "",
    ]
    return html.unframed(html_row(_VARIABLE_COLUMNS, content))


def variables_foot(inventory: Inventory) -> str:
    if inventory.releasable >= MB:
        held = format_size(inventory.releasable)
        return message(f"{held} more is held only by `Out` and the last traceback.")
    return "" if inventory.variables else message("There are no variables yet.")


def fixes(latest: tuple[int, Report] | None) -> str:
    if latest is None:
        return ""
    number, report = latest
    offers = card.offers_of(report.forecast, None) if report.forecast else ()
    # An Insert button works only outside a widget.
    listed = [html.offer_html(replace(offer, cell="")) for offer in offers]
    return html.unframed(_heading(f"Latest fixes, for cell [{number}]"), *listed)


def message(text: str, *, asks: bool = False) -> str:
    paint = f";padding:4px 8px;background-color:{tint(TONES['warning'], 0.2)}" if asks else ""
    return html.unframed(div(f"padding:3px 0{paint}", prose(text)))


def _heading(title: str) -> str:
    return div("margin:12px 0 2px 0;font-weight:600", title)


def _hatching(colour: tuple[int, int, int], angle: int) -> str:
    stripes = f"{tint(colour)} 0 2px,{tint(colour, 0.15)} 2px 5px"
    return f"background-image:repeating-linear-gradient({angle}deg,{stripes})"


def _worth_a_row(entries: Sequence[CellEntry]) -> list[CellEntry]:
    """The latest, newest first, and with them the earlier ones that peaked highest."""
    order = range(len(entries))
    latest = order[-(MOST_CELL_ROWS - 3) :]
    earlier = sorted(order[: len(order) - len(latest)], key=lambda n: entries[n].peak)[-3:]
    return [entries[n] for n in sorted([*earlier, *latest], reverse=True)]


def _cell_row(entry: CellEntry) -> list[str]:
    def growth(size: int) -> str:
        return format_size(size) if abs(size) >= MB else span(MUTED, "0 MB")

    ran = entry.outcome not in ("refused", "forecast-only")
    forecast = "" if entry.forecast is None else growth(entry.forecast)
    if entry.at_least:
        forecast = f"≥ {forecast}" if (entry.forecast or 0) >= MB else span(MUTED, "unknown")
    label, tone = _OUTCOMES.get(entry.outcome, (entry.outcome, None))
    return [
        span(MUTED, f"[{entry.number}]"),
        div(f"{MONO};{_ONE_LINE}", literal(entry.code)),
        forecast or span(MUTED, "none"),
        growth(entry.peak) if ran else "",
        growth(entry.kept) if ran and entry.outcome != "running" else "",
        format_seconds(entry.seconds) if ran else "",
        html.chip(label, tone) if tone else span(MUTED, label),
    ]
