"""Saving frames without copying them."""

from __future__ import annotations

import copyreg
from collections.abc import Callable
from typing import Any

import pandas as pd

from memguard.rescue import builders
from memguard.rescue.parts import Reduction


def reduce(value: Any, is_written: Callable[[object], bool]) -> Reduction | None:
    if isinstance(value, pd.DataFrame | pd.Series):
        return _without_class_list(*value.__reduce_ex__(5))
    if not isinstance(value, pd.arrays.ArrowExtensionArray):
        return None
    # Its own pickling would join its chunks into a copy.
    new, attributes = vars(copyreg)["__newobj__"], vars(value)
    return Reduction(new, (type(value),), attributes, None, None, builders.set_attributes)


def unshared_in(value: object) -> tuple[str, ...]:
    """The packages whose objects a frame must not share with another once it is restored.

    pandas copies a shared array when it is written to, and a pickle loses its record of those.
    """
    return ("numpy", "pandas") if isinstance(value, pd.DataFrame | pd.Series) else ()


def _without_class_list(*parts: Any) -> Reduction:
    """Every frame's state has one list of its class, which would make each need the first."""
    state = parts[2] if len(parts) > 2 else None
    if type(state) is dict and "_metadata" in state:
        parts = (*parts[:2], {**state, "_metadata": list(state["_metadata"])}, *parts[3:])
    return Reduction(*parts)
