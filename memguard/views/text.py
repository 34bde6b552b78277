"""A card as plain text."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from memguard.views.model import Card, Offer, Row
from memguard.words import shortened

CODE_WIDTH = 80
# File and column names can hold anything, and a terminal would obey these.
_CONTROLS = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]")


def render(card: Card) -> str:
    if card.quiet:
        return "\n".join(map(printable, [card.headline, *card.notes]))
    sections = [
        [card.headline] if card.headline else [],
        list(_rows(card.rows, card.rows_caption, len(card.all_rows))),
        [f"  {note}" for note in card.notes],
        list(_offers(card.offers)),
        ["  " + " ".join(card.advice).replace("`", "")] if card.advice else [],
    ]
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def printable(text: str) -> str:
    """``text`` with its control characters spelled out."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _rows(rows: Sequence[Row], caption: str, total: int) -> Iterator[str]:
    if rows and caption:
        yield f"  {caption}:"
    labels = [f"line {row.line}" if row.line else "in" for row in rows]
    codes = [shortened(row.code, CODE_WIDTH) for row in rows]
    label_width, code_width = (max(map(len, texts), default=0) for texts in (labels, codes))
    for row, label, code in zip(rows, labels, codes, strict=True):
        yield f"  {label:{label_width}}  {code:{code_width}}     {row.figures}"
        for remark in filter(None, [row.cause, row.basis and f"({row.basis})"]):
            yield f"  {'':{label_width}}  {remark}"
    if total:
        yield f"  and {total - len(rows)} more steps, all in the forecast's .steps"


def _offers(offers: Sequence[Offer]) -> Iterator[str]:
    title_width = max((len(offer.title) for offer in offers), default=0)
    for offer in offers:
        number = f"{offer.number}. " if offer.number else ""
        figures = f"{offer.peak:>7}   {offer.fit}"
        yield f"  {number}{offer.title:{title_width}}   {figures}   {offer.result}"
        for sign, line in offer.diff:
            yield f"     {sign} {line}".rstrip()
