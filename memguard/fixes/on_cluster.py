"""The forecast and the fixes of a cell that works on a Ray cluster."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from memguard.records import Forecast
from memguard.rehearsal.cell import Cell
from memguard.rehearsal.findings import Findings

Summariser = Callable[[Cell, Findings], Forecast]


def forecast_on_cluster(
    forecast: Forecast,
    findings: Findings,
    namespace: dict[str, Any],
    seconds: float | None,
    summarise: Summariser,
) -> Forecast | None:
    """``forecast`` with the cell's work on the cluster added; None if it does none."""
    return None
