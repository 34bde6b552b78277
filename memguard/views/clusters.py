"""A cluster's memory, and the stages of a Ray Data pipeline."""

from __future__ import annotations

from collections.abc import Sequence
from html import escape

from memguard.clusters import Meter
from memguard.views.style import GREY, MUTED, TONES, block, div, span, tint

_NEARLY_FULL = 0.85


def meters_html(meters: Sequence[Meter]) -> str:
    """A thin bar for each; nothing if there are none."""
    return "".join(map(_meter, meters))


def _meter(meter: Meter) -> str:
    share = min(1.0, meter.used / meter.total) if meter.total else 0.0
    colour = TONES["warning" if share > _NEARLY_FULL else "calm"]
    bar = div(
        "position:relative;height:6px",
        block(0, 1, f"top:0;height:6px;background-color:{tint(GREY, 0.18)}"),
        block(0, share, f"top:0;height:6px;background-color:{tint(colour)}"),
    )
    return div("margin-top:6px;font-size:12px", bar, span(MUTED, escape(str(meter))))
