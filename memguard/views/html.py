"""A card as static HTML, which survives saving, an untrusted notebook and nbconvert."""

from __future__ import annotations

import json
from html import escape

from memguard.views import gauge
from memguard.views.model import Card, Offer, Row, Tone
from memguard.views.style import (
    GREY,
    MONO,
    MUTED,
    TONES,
    WRAPPING,
    block,
    code,
    div,
    fixed,
    flexible,
    literal,
    prose,
    span,
    tint,
)

_SECTION = f"margin-top:10px;padding-top:6px;border-top:1px solid {tint(GREY, 0.25)}"
_DIFF_LINE = "padding:0 6px 0 35px;text-indent:-29px;white-space:pre-wrap"
_DIFF_TINTS = {
    "-": f"background-color:{tint(TONES['danger'], 0.15)}",
    "+": f"background-color:{tint(TONES['good'], 0.17)}",
}
# The button works through JupyterLab's commands, so it stays hidden everywhere else. The rule
# holds only beside itself, and so not in an untrusted notebook that is open in the same page.
_SHOW_BUTTONS = "<style>.jp-NotebookPanel style~* .memguard-insert{display:block!important}</style>"
_FIT_TONES: dict[str, Tone] = {"fits": "good", "may fit": "warning", "doesn't fit": "danger"}

# A reload or a restart leaves the last frame of a running cell on the page, where nothing can reach
# it. So each frame says that it is out of date, and an animation hides that while the frame is new.
FRESH_SECONDS = 6
_WHILE_FRESH = (
    "<style>@keyframes memguard-hide{from,to{font-size:0;visibility:hidden;margin:0}}"
    "@keyframes memguard-show{from,to{font-size:1em;visibility:visible}}"
    f".memguard-stale{{animation:memguard-hide {FRESH_SECONDS}s}}"
    f".memguard-fresh{{animation:memguard-show {FRESH_SECONDS}s}}</style>"
)
_STALE = (
    "Updates have ceased: the kernel has restarted or is in a long native call, or this page was"
    " reloaded. Once the cell is over, memguard.last_report() shows how it ended."
)


def render(card: Card) -> str:
    return _root(card, _top(card) + _details(card))


def framed(content: str) -> str:
    """Some HTML in a card's frame."""
    return _root(Card("", ""), content)


def unframed(*content: str) -> str:
    """Some HTML in a card's type, with no frame."""
    return _root(Card("", "", quiet=True), "".join(content))


def render_halves(card: Card) -> tuple[str, str]:
    """The headline with the gauge, and what is below them, each in a frame of its own."""
    return _root(card, _top(card)), _root(card, _details(card), ";padding-top:0;border-top:0")


def _top(card: Card) -> str:
    title, notice = literal(card.title), ""
    if card.stale_title:
        title = (
            f'<span class="memguard-fresh" style="font-size:0;visibility:hidden">{title}</span>'
            f'<span class="memguard-stale">{literal(card.stale_title)}</span>'
        )
        style = f"margin-top:4px;font-style:italic;{MUTED}"
        notice = f'{_WHILE_FRESH}<div class="memguard-stale" style="{style}">{_STALE}</div>'
    if card.quiet:
        return div(
            "font-size:12px", div(MUTED, title, ": " * bool(title), prose(card.summary)), notice
        )
    headline = div("", f"<b>{title}:</b> " * bool(title), prose(card.summary))
    return headline + notice + (gauge.render(card.gauge, card.tone) if card.gauge else "")


def _details(card: Card) -> str:
    notes = [div("margin-top:6px", prose(note)) for note in card.notes]
    if card.quiet:
        return "".join(notes)
    parts = [_rows(card.rows, card.tone, card.rows_caption)]
    if card.all_rows:
        label = f"All {len(card.all_rows)} steps"
        summary = f'<summary style="cursor:pointer;font-size:12px">{label}</summary>'
        parts.append(f"<details>{summary}{_rows(card.all_rows, card.tone)}</details>")
    parts += [*notes, *map(offer_html, card.offers)]
    if card.advice:
        parts.append(div(_SECTION, prose(" ".join(card.advice))))
    if any(offer.cell for offer in card.offers):
        parts.insert(0, _SHOW_BUTTONS)
    return "".join(parts)


def _root(card: Card, content: str, edges: str = "") -> str:
    style = (
        "font-family:system-ui,sans-serif;font-size:13px;line-height:1.5;text-align:left;"
        "color:inherit;overflow-wrap:anywhere"
    )
    if not card.quiet:
        style += (
            f";box-sizing:border-box;max-width:880px;margin:4px 0;padding:10px 14px;"
            f"border:1px solid {tint(GREY, 0.3)};border-left:4px solid {tint(TONES[card.tone])};"
            f"border-radius:6px;background-color:{tint(GREY, 0.04)}{edges}"
        )
    # The last two classes keep MathJax away from dollar signs in the user's code.
    return f'<div class="memguard tex2jax_ignore mathjax_ignore" style="{style}">{content}</div>'


def _rows(rows: tuple[Row, ...], tone: Tone, caption: str = "") -> str:
    if not rows:
        return ""
    heading = div(f"font-size:11px;{MUTED}", caption) if caption else ""
    return div(_SECTION, heading, *(_row(row, tone) for row in rows))


def _row(row: Row, tone: Tone) -> str:
    colour = TONES[tone] if row.responsible else GREY
    bar = ""
    if row.peak_share is not None:
        bar = div(
            "position:relative;height:4px;margin-top:1px",
            block(0, row.peak_share, f"height:4px;background-color:{tint(colour, 0.4)}"),
            block(0, row.kept_share, f"height:4px;background-color:{tint(colour)}"),
        )
    weight = "font-weight:600" if row.responsible else ""
    label = f"line {row.line}" if row.line else ""
    statement = div(
        f"{flexible(300, 999)};padding-right:12px",
        div(f"{MONO};white-space:pre-wrap", code(row.code)),
        div("", prose(row.cause)) if row.cause else "",
        div(f"font-size:12px;{MUTED}", prose(row.basis)) if row.basis else "",
    )
    return div(
        f"{WRAPPING};margin-top:6px",
        div(f"{fixed(56)};font-size:12px;{weight or MUTED}", label),
        div(
            f"{WRAPPING};{flexible(280)}",
            statement,
            div(f"{flexible(224)};font-size:12px;{weight}", row.figures, bar),
        ),
    )


def offer_html(offer: Offer) -> str:
    number = f"{offer.number}. " if offer.number else ""
    same, _, caveat = offer.result.partition("; ") if offer.exact else ("", "", offer.result)
    heading = div(
        "overflow:hidden",
        _insert_button(offer.cell) if offer.cell else "",
        f"<b>{number}{prose(offer.title)}</b> ",
        span("margin:0 4px 0 8px;white-space:nowrap", offer.peak),
        chip(offer.fit, _FIT_TONES[offer.fit]),
        chip(same, "good") if offer.exact else chip("changes the result", "warning"),
    )
    lines = [
        div(
            f"{_DIFF_LINE};{_DIFF_TINTS.get(sign, '')}",
            code(f"{sign} {line}"),
        )
        for sign, line in offer.diff
    ]
    return div(
        _SECTION,
        heading,
        div("margin-top:2px", prose(caveat)) if caveat else "",
        div(f"{MONO};margin-top:6px;background-color:{tint(GREY, 0.08)}", *lines),
    )


def chip(label: str, tone: Tone) -> str:
    style = "margin-left:4px;padding:1px 8px;border-radius:9px;font-size:12px;white-space:nowrap"
    return " " + span(f"{style};background-color:{tint(TONES[tone], 0.22)}", literal(label))


def _insert_button(cell: str) -> str:
    commands = ["notebook:insert-cell-below", "notebook:replace-selection"]
    arguments = json.dumps({"commands": commands, "args": {"text": cell}})
    style = (
        "display:none;float:right;margin-left:8px;cursor:pointer;padding:2px 12px;"
        "font-size:12px;color:inherit;"
        f"border:1px solid {tint(GREY, 0.6)};border-radius:4px;background-color:{tint(GREY, 0.1)}"
    )
    return (
        f'<button class="memguard-insert" style="{style}" title="Put this code in a new cell below"'
        ' data-commandlinker-command="apputils:run-all-enabled"'
        f' data-commandlinker-args="{escape(arguments)}">Insert</button>'
    )
