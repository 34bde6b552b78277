"""Rewrites of a cell that need less memory, each with the peak that its own forecast gives."""

from __future__ import annotations

from typing import Any

from memguard import adapters
from memguard.fixes import rewrites
from memguard.fixes.candidates import Candidate
from memguard.fixes.proposal import Ranked
from memguard.fixes.search import Forecaster, OnFound, Search
from memguard.records import Fix, Forecast
from memguard.rehearsal.model.findings import Findings
from memguard.spilling.forecasts import StoppedRun

__all__ = ["find_fixes"]

_ACCOUNTED_SHARE = 0.9


def find_fixes(
    forecast: Forecast,
    findings: Findings,
    namespace: dict[str, Any],
    forecast_rewrite: Forecaster,
    seconds: float,
    began: float,
    stopped: StoppedRun | None = None,
    on_found: OnFound | None = None,
) -> tuple[Fix, ...]:
    """At most three fixes: those that fit first, and among them the exact ones.

    ``seconds`` is the time for one rehearsal, and the forecast ``began`` then. ``stopped`` is what
    a real run has shown. ``on_found`` gets the best fixes so far, as the search goes on.
    """
    original = Candidate(forecast, findings)
    search = Search(original, namespace, forecast_rewrite, seconds, began, stopped, on_found)
    # A rehearsal that missed the memory can't tell what a rewrite would save.
    missed = stopped is not None and forecast.high < stopped.taken * _ACCOUNTED_SHARE
    if missed or not (seconds and findings.sizings):
        return search.without_rewrites()
    return search.run(_in_order("SAME_RESULT"), _in_order("OTHER_RESULT"))


def _in_order(name: str) -> list[Ranked]:
    """A rewrite may bring in a library that the notebook hasn't imported, so all adapters count."""
    listed = [*getattr(rewrites, name), *adapters.listed("rewrites", name)]
    return sorted(listed, key=lambda each: each.rank)
