"""The options of one guarded run."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """How to guard a run: the flags of ``%%memguard``, or the arguments of ``guard()``."""

    limit: str | int | None = None
    dry_run: bool = False
    force: bool = False
    fix: bool = False
    watch_only: bool = False
    rehearse: float | None = None
    spill: bool = False
    # False for a `spill()` block, which is only guarded.
    forecasts: bool = True
    # For the always-on mode: a brief forecast, and only of a cell that could come near the limit.
    always_on: bool = False
    # For the dashboard: the run is measured, and `last_report()` doesn't get it.
    unreported: bool = False
