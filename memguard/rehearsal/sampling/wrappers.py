"""Looks inside the objects that wrap a table, such as a groupby or `frame.loc`.

Only a library's adapter may use its private API, so these ask the adapter's ``values`` module.
"""

from __future__ import annotations

from typing import Any

from memguard import adapters
from memguard.values.tables import library_of


def indexer_of(value: Any) -> tuple[str, Any]:
    """For `frame.loc` and the like, that name and the frame. For any other value, "" and itself."""
    found: tuple[str, Any] | None = _ask("indexer_of", value)
    return found or ("", value)


def selection_of(grouped: Any) -> Any:
    """The columns that were picked from a groupby; None for all of them."""
    return _ask("selection_of", grouped)


def cached_columns(table: Any) -> list[Any]:
    """The views of its columns that a table holds itself."""
    return _ask("cached_columns", table) or []


def _ask(name: str, value: Any) -> Any:
    function = getattr(adapters.of_package(library_of(value), "values"), name, None)
    return function and function(value)
