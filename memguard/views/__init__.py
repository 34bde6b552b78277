"""Records as plain text and as HTML.

``card`` decides what is said, once; ``text`` and ``html`` only lay it out.
"""

from __future__ import annotations

from memguard.records import Report
from memguard.views import card, html, text
from memguard.views.model import Card


def as_text(record: object) -> str:
    """Any record, for a terminal."""
    return text.render(card.of(record))


def as_html(record: object) -> str:
    """Any record, for a notebook. It needs no script and no widget."""
    return html.render(card.of(record))


def as_bundle(shown: Card) -> dict[str, str]:
    """A card in both forms, by their MIME types."""
    return {"text/plain": text.render(shown), "text/html": html.render(shown)}


def error_message(report: Report) -> str:
    """The text of a ``MemoryLimitError``. It stands alone, since a script shows no card."""
    return text.render(card.of(report))
