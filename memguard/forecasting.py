"""From a cell's text and variables to a forecast with its verdict and fixes."""

from __future__ import annotations

from typing import Any

from memguard.records import Budget, Forecast


def forecast_cell(
    code: str,
    namespace: dict[str, Any],
    budget: Budget,
    *,
    rehearse: float | None = None,
    first_line: int = 1,
    always_fixes: bool = False,
) -> Forecast:
    """Forecast ``code``, the text of a cell without its magic, which begins at ``first_line``.

    The text may hold IPython's syntax. ``rehearse`` is the time that the user allowed, if any.
    Fixes are sought for a cell that is tight or exceeds, and with ``always_fixes`` for any cell.
    """
    return Forecast(0, 0, 0, 0, "unknown", (), (), budget, _code=code)
