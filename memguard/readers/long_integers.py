"""Integers too long for a float: how to find them, and a warning where pandas has rounded them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from memguard.readers.calls import warn_caller
from memguard.readers.parts import Array, array_of, arrays_of

# A float64 holds every integer below this.
FLOAT64_LIMIT = 2**53
# Beyond this, whole floats are taken for measurements and not for integers that were rounded.
INTEGER_LIMIT = 2**64
_SLICE_ROWS = 64 * 1024


def bounds_of(values: Array) -> tuple[float, float]:
    """The least and the greatest of zero and the finite numbers in a column."""
    if values.dtype.kind not in "iuf" or isinstance(values.dtype, pd.SparseDtype):
        return 0, 0
    if not isinstance(values, np.ndarray):
        values = values.to_numpy(values.dtype.numpy_dtype, na_value=0)
    low, high = np.fmin.reduce(values, initial=0).item(), np.fmax.reduce(values, initial=0).item()
    if low == -np.inf or high == np.inf:
        return bounds_of(values[np.isfinite(values)])
    return low, high


def has_fractions(values: Array) -> bool:
    if values.dtype.kind != "f":
        return False
    for start in range(0, len(values), _SLICE_ROWS):
        some = values[start : start + _SLICE_ROWS]
        some = some if isinstance(some, np.ndarray) else some.to_numpy(float, na_value=0)
        if (np.floor(some) < some).any():
            return True
    return False


def first_rounded(values: Array, dtype: Any) -> int | None:
    """The position of the first number, within 64 bits, that a float type doesn't hold."""
    if not isinstance(values, np.ndarray):
        values = values.to_numpy(values.dtype.numpy_dtype, na_value=0)
    with np.errstate(all="ignore"):
        floats = values.astype(dtype)
        if values.dtype.kind == "f":
            changed = (floats != values) & (np.abs(values) <= float(INTEGER_LIMIT))
        else:  # The largest integers round to one that their type lacks.
            beyond = floats >= float(np.iinfo(values.dtype).max + 1)
            changed = (floats.astype(values.dtype) != values) | beyond
    return int(changed.argmax()) if changed.any() else None


def is_typed(label: Hashable, options: Mapping[str, Any]) -> bool:
    """Whether a reader's ``dtype`` option says what this column is."""
    given = options.get("dtype")
    if isinstance(given, Mapping):
        return label in given or isinstance(given, defaultdict)
    return given is not None and not isinstance(given, bool)


def warn_of_rounding(frame: Any, is_exempt: Callable[[Hashable], bool]) -> list[Hashable]:
    """Warn of each float column whose values look like rounded integers, and give their names."""
    if not isinstance(frame, pd.DataFrame):
        return []
    columns = list(zip(frame.columns, arrays_of(frame), strict=True))
    if frame.index.dtype.kind == "f":
        columns.append((frame.index.name, array_of(frame.index)))
    rounded = [
        label
        for label, values in columns
        if values.dtype.kind == "f" and not is_exempt(label) and _looks_rounded(values)
    ]
    for label in rounded:
        warn_caller(
            f"Column {label!r} is read as floats, as pandas reads it, and has whole numbers beyond"
            " 2**53, which floats round. To keep every digit, pass a dtype= such as 'Int64' or"
            " 'UInt64', or use memguard.chunks without reader=.",
            pd.errors.DtypeWarning,
        )
    return rounded


def _looks_rounded(values: Array) -> bool:
    if isinstance(values.dtype, pd.SparseDtype) or has_fractions(values[:16]):
        return False
    starts = range(0, len(values), _SLICE_ROWS)
    bounds = (bounds_of(values[start : start + _SLICE_ROWS]) for start in starts)
    largest = max((max(-low, high) for low, high in bounds), default=0)
    return FLOAT64_LIMIT <= largest <= INTEGER_LIMIT and not has_fractions(values)
