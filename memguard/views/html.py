"""A card as static HTML, which survives saving, an untrusted notebook and nbconvert."""

from __future__ import annotations

import json
from html import escape

from memguard.views import gauge
from memguard.views.model import Card, Offer, Row, Tone
from memguard.views.style import GREY, MONO, MUTED, TONES, block, div, literal, prose, span, tint

_SECTION = f"margin-top:10px;padding-top:6px;border-top:1px solid {tint(GREY, 0.25)}"
_CELL = "display:table-cell;vertical-align:top"
_DIFF_TINTS = {
    "-": f"background-color:{tint(TONES['danger'], 0.15)}",
    "+": f"background-color:{tint(TONES['good'], 0.17)}",
}
# The button works through JupyterLab's commands, so it stays hidden everywhere else.
_SHOW_BUTTONS = "<style>.jp-NotebookPanel .memguard-insert{display:block!important}</style>"


def render(card: Card) -> str:
    return _root(card, _top(card) + _details(card))


def framed(content: str) -> str:
    """Some HTML in a card's frame."""
    return _root(Card("", ""), content)


def unframed(*content: str) -> str:
    """Some HTML in a card's type, with no frame."""
    return _root(Card("", "", quiet=True), "".join(content))


def render_halves(card: Card) -> tuple[str, str]:
    """The gauge, and what is below it, to be stacked as one card.

    Redrawing only the first lets the user select code and press buttons while a cell runs.
    """
    details = _details(card)
    if not details:
        return render(card), ""
    upper = ";margin-bottom:0;padding-bottom:0;border-bottom:0;border-radius:6px 6px 0 0"
    lower = ";margin-top:0;padding-top:1px;border-top:0;border-radius:0 0 6px 6px"
    return _root(card, _top(card), upper), _root(card, details, lower)


def _top(card: Card) -> str:
    if card.quiet:
        return div(f"font-size:12px;{MUTED}", prose(card.headline))
    title = f"<b>{literal(card.title)}:</b> " if card.title else ""
    return div("", title, prose(card.summary)) + (
        gauge.render(card.gauge, card.tone) if card.gauge else ""
    )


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
        parts.append(_SHOW_BUTTONS)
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
    return div(
        "display:table;table-layout:fixed;width:100%;margin-top:4px",
        div(
            f"{_CELL};width:60px;font-size:12px;{weight or MUTED}",
            f"line {row.line}" if row.line else "",
        ),
        div(
            _CELL,
            div(f"{MONO};white-space:pre-wrap", literal(row.code)),
            div("", prose(row.cause)) if row.cause else "",
            div(f"font-size:12px;{MUTED}", prose(row.basis)) if row.basis else "",
        ),
        div(
            f"{_CELL};width:236px;padding-left:12px;white-space:nowrap;font-size:12px;{weight}",
            row.figures,
            bar,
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
        chip("fits", "good") if offer.fits else chip("doesn't fit", "danger"),
        chip(same, "good") if offer.exact else chip("changes the result", "warning"),
    )
    lines = [
        div(
            f"padding:0 8px;white-space:pre-wrap;{_DIFF_TINTS.get(sign, '')}",
            literal(f"{sign} {line}"),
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
        "display:none;float:right;cursor:pointer;padding:2px 12px;font-size:12px;color:inherit;"
        f"border:1px solid {tint(GREY, 0.6)};border-radius:4px;background-color:{tint(GREY, 0.1)}"
    )
    return (
        f'<button class="memguard-insert" style="{style}" title="Put this code in a new cell below"'
        ' data-commandlinker-command="apputils:run-all-enabled"'
        f' data-commandlinker-args="{escape(arguments)}">Insert</button>'
    )
