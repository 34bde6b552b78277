"""Colours and the few tags that cards are built from.

An untrusted notebook loses ``<style>``, ``var()`` and inline SVG, and no front end says reliably
whether it is dark. So styles are inline, text inherits its colour, and every tint is translucent
or a mid-tone that reads on white and on black. Nor is there a media query, so what is side by side
wraps onto the next line where the width runs out.
"""

from __future__ import annotations

import base64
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
WRAPPING = "display:flex;flex-wrap:wrap"
_LONG_WORD = re.compile(r"\S{25,}")


def tint(colour: tuple[int, int, int], alpha: float = 1) -> str:
    return f"rgba({colour[0]},{colour[1]},{colour[2]},{alpha})"


def div(style: str, *children: str) -> str:
    return f'<div style="{style}">{"".join(children)}</div>'


def span(style: str, *children: str) -> str:
    return f'<span style="{style}">{"".join(children)}</span>'


def flexible(width: int, growth: int = 1) -> str:
    """The style of a part that wants ``width`` pixels, or else a line to itself."""
    return f"flex-basis:{width}px;flex-grow:{growth};min-width:0"


def fixed(width: int) -> str:
    return f"width:{width}px;flex-shrink:0"


def literal(text: str) -> str:
    """``text`` as HTML that shows it and does nothing else."""
    return escape(printable(text))


def code(text: str) -> str:
    """As ``literal``. A long expression may wrap at its punctuation, and so not within a name."""
    return _with_breaks(literal(text))


def prose(text: str) -> str:
    """As ``literal``, with what is in backticks set as code, which wraps as a whole if it can."""
    style = (
        f"{MONO};background-color:{tint(GREY, 0.16)};padding:0 4px;border-radius:3px;"
        "display:inline-block;box-sizing:border-box;max-width:100%"
    )
    return re.sub(r"`([^`]+)`", lambda match: span(style, _with_breaks(match[1])), literal(text))


def _with_breaks(html: str) -> str:
    return _LONG_WORD.sub(
        lambda word: re.sub(r"(?<=[(\[,/=])|(?=\.[^\W\d])", "<wbr>", word[0]), html
    )


def svg_image(label: str, height: int, shapes: list[str], style: str = "") -> str:
    """Shapes that are 1,000 wide, stretched to the full width. Inline SVG would be stripped."""
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 1000 {height}"'
        f' preserveAspectRatio="none">{"".join(shapes)}</svg>'
    )
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    size = f"display:block;width:100%;height:{height}px"
    return f'<img alt="{label}" style="{size};{style or "margin:0"}" src="{source}">'


def hatching(colour: tuple[int, int, int], angle: int) -> str:
    """Stripes, over a plain tint for where a gradient is stripped."""
    stripes = f"{tint(colour)} 0 2px,transparent 2px 5px"
    gradient = f"repeating-linear-gradient({angle}deg,{stripes})"
    return f"background-color:{tint(colour, 0.25)};background-image:{gradient}"


def block(start: float, end: float, style: str) -> str:
    """A box across part of its parent, between two shares of the width."""
    start, end = (min(max(share, 0.0), 1.0) for share in (start, end))
    place = f"position:absolute;left:{start:.2%};width:{max(end - start, 0):.2%}"
    return div(f"{place};{style}")
