"""pyplot's open figures, without importing matplotlib."""

from __future__ import annotations

import sys
import traceback
from typing import Any

from memguard.watch import frames


def open_figures() -> list[Any]:
    registry = _registry()
    return [manager.canvas.figure for manager in registry.figs.values()] if registry else []


def being_drawn(error: BaseException | None) -> list[Any]:
    """The open figures whose drawing ended in ``error``."""
    drawn = [
        frame.f_locals.get("self")
        for frame, _ in traceback.walk_tb(error.__traceback__ if error else None)
        if frames.module(frame) == "matplotlib.figure" and frame.f_code.co_name == "draw"
    ]
    return [figure for figure in open_figures() if any(figure is other for other in drawn)]


def close(figures: list[Any]) -> None:
    for figure in figures:
        _registry().destroy_fig(figure)


def mark_as_drawn() -> None:
    """Mark the open figures as up to date, or pyplot would draw them again after every cell."""
    for figure in open_figures():
        figure.stale = False


def _registry() -> Any:
    return getattr(sys.modules.get("matplotlib._pylab_helpers"), "Gcf", None)
