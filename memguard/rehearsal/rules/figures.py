"""What the figures of a loop keep until they are closed, in a run that doesn't draw them."""

from __future__ import annotations

import math
import os
import sys
from dataclasses import dataclass, field
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import ByteRange
from memguard.values.tables import is_table

_MANY_FIGURES = 8
# What any figure keeps. The high end allows for what is drawn by other calls than these.
_EMPTY = ByteRange(1e6, 0, 30e6)
_POINT_BYTES = {"plot": 32, "scatter": 24}
_PIXEL_BYTES, _USUAL_INCHES, _USUAL_DPI = 4, (6.4, 4.8), 100
# An image is resampled as floats, at the size of the canvas, each time that it is drawn.
_RESAMPLED_CANVASES = 8
# A closed figure is a cycle. About this many wait for Python's next full collection.
_UNCOLLECTED = 10


def backend() -> str:
    """The name of the backend that matplotlib has or will take; empty if it is yet to choose."""
    if not (settings := getattr(sys.modules.get("matplotlib"), "rcParams", None)):
        return os.environ.get("MPLBACKEND", "").lower()
    # Asking in the usual way would make it choose.
    chosen = dict.__getitem__(settings, "backend")
    return chosen.lower() if isinstance(chosen, str) else ""


@dataclass(eq=False)
class _Figure:
    """The ledger counts its memory for as long as it lives."""

    number: object
    square_inches: float
    dpi: float
    kept: float = 0
    has_canvas: bool = False
    has_image: bool = False

    def keep(self, size: ByteRange, context: RunContext) -> None:
        self.kept += size.best
        context.ledger.add_unseen(size, self)


@dataclass
class _Figures:
    open: list[_Figure] = field(default_factory=list)
    # The bytes of the last figure to be closed, until the cell collects garbage.
    closed: float = 0
    # The inline backend holds closed figures until the next `show`.
    held: list[_Figure] = field(default_factory=list)


def note(call: Call, values: float, context: RunContext) -> ByteRange:
    """Count what a call on that many values keeps. Returns what it takes only for a moment."""
    figures, rounds = context.state_of(_Figures), math.prod(context.loop_lengths)
    passing = figures.closed * min(rounds - 1, _UNCOLLECTED)
    if call.name in ("figure", "subplots") and rounds > _MANY_FIGURES:
        context.should_draw = True
        _open(call, figures, context)
    elif call.name == "show" and "inline" in backend():
        figures.closed = max((each.kept for each in (*figures.open, *figures.held)), default=0)
        figures.open, figures.held = [], []
    elif figures.open and call.name == "close":
        _close(figures, everything=any(isinstance(a, str) and a == "all" for a in call.args))
    elif figures.open and rounds > _MANY_FIGURES:
        figure = figures.open[-1]
        if size := _kept_by(call, values, figure, context):
            figure.keep(ByteRange(size, 0, 2 * size), context)
        passing += size * _RESAMPLED_CANVASES * (call.name == "savefig" and figure.has_image)
    return ByteRange(passing, 0, 2 * passing)


def collect(context: RunContext) -> None:
    """The cell collects garbage, which frees the figures that it has closed."""
    context.state_of(_Figures).closed = 0


def _open(call: Call, figures: _Figures, context: RunContext) -> None:
    number = call.args[0] if call.args and call.name == "figure" else call.kwargs.get("num")
    if isinstance(number, int | str) and any(each.number == number for each in figures.open):
        return
    inches = call.kwargs.get("figsize")
    if not (isinstance(inches, tuple | list) and all(map(_is_number, inches))):
        inches = _USUAL_INCHES
    figures.open.append(_Figure(number, math.prod(inches), _dpi(call, _USUAL_DPI)))
    figures.open[-1].keep(_EMPTY, context)


def _close(figures: _Figures, *, everything: bool) -> None:
    first = 0 if everything else -1
    if "inline" in backend():
        figures.held += figures.open[first:]
    else:
        figures.closed = figures.open[-1].kept
    del figures.open[first:]


def _kept_by(call: Call, values: float, figure: _Figure, context: RunContext) -> float:
    if call.name == "imshow" and call.args and is_table(call.args[0]):
        figure.has_image = True
        return context.full_bytes(call.args[0])
    if call.name == "savefig" and not figure.has_canvas:
        figure.has_canvas = True
        return figure.square_inches * _dpi(call, figure.dpi) ** 2 * _PIXEL_BYTES
    return values * _POINT_BYTES.get(call.name, 0)


def _dpi(call: Call, default: float) -> float:
    given: Any = call.kwargs.get("dpi")
    return float(given) if _is_number(given) else default


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)
