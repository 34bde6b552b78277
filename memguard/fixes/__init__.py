"""Rewrites of a cell that need less memory, each with the peak that its own forecast gives."""

from __future__ import annotations

from typing import Any

from memguard.fixes.rewrites import CHANGING, KEEPING, ON_DISK
from memguard.fixes.search import Attempt, Forecaster, Search
from memguard.records import Fix, Forecast
from memguard.rehearsal.findings import Findings

__all__ = ["find_fixes"]


def find_fixes(
    forecast: Forecast, findings: Findings, namespace: dict[str, Any], forecast_rewrite: Forecaster
) -> tuple[Fix, ...]:
    """At most three fixes: those that fit first, and among them the exact ones."""
    search = Search(Attempt(forecast, findings), namespace, forecast_rewrite)
    return search.run(KEEPING, CHANGING, ON_DISK)
