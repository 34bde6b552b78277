"""Colours and the few tags that cards are built from.

An untrusted notebook loses ``<style>``, ``var()`` and inline SVG, and no front end says reliably
whether it is dark. So styles are inline, text inherits its colour, and every tint is translucent
or a mid-tone that reads on white and on black.
"""

from __future__ import annotations

import re
from html import escape

from memguard.views.model import Tone
from memguard.views.text import printable

GREY = (128, 134, 144)
TONES: dict[Tone, tuple[int, int, int]] = {
    "calm": (59, 130, 246),
    "good": (34, 160, 100),
    "warning": (222, 145, 20),
    "danger": (229, 72, 77),
}
FORECAST = (146, 110, 235)
MONO = "font-family:Menlo,Consolas,monospace;font-size:12px"
MUTED = "opacity:0.72"


def tint(colour: tuple[int, int, int], alpha: float = 1) -> str:
    return f"rgba({colour[0]},{colour[1]},{colour[2]},{alpha})"


def div(style: str, *children: str) -> str:
    return f'<div style="{style}">{"".join(children)}</div>'


def span(style: str, *children: str) -> str:
    return f'<span style="{style}">{"".join(children)}</span>'


def literal(text: str) -> str:
    """``text`` as HTML that shows it and does nothing else."""
    return escape(printable(text))


def prose(text: str) -> str:
    """As ``literal``, with what is in backticks set as code."""
    style = f"{MONO};background-color:{tint(GREY, 0.16)};padding:1px 4px;border-radius:3px"
    return re.sub(r"`([^`]+)`", lambda match: span(style, match[1]), literal(text))


def block(start: float, end: float, style: str) -> str:
    """A box across part of its parent, between two shares of the width."""
    start, end = (min(max(share, 0.0), 1.0) for share in (start, end))
    place = f"position:absolute;left:{start:.2%};width:{max(end - start, 0):.2%}"
    return div(f"{place};{style}")
