"""The part of xarray's private API that memguard uses."""

from __future__ import annotations

from typing import Any


def stored_data(variable: Any) -> Any:
    """What holds a variable's values. Its public ``data`` would load them from their file."""
    return getattr(variable, "_data", None)
