"""The narrowest type that keeps every value of a column, and leaves room for arithmetic."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.readers.parts import Array, Dtype, array_of, series_of

# In 32 bits, every value can be multiplied by this much and still be exact.
ROOM = 100
SLICE_ROWS = 256 * 1024
_FLOAT32_WHOLE_NUMBERS = 2**24
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FLOAT32_TINY = float(np.finfo(np.float32).tiny)
_MASKED = (pd.arrays.IntegerArray, pd.arrays.FloatingArray)


class DoesNotFit(ValueError):
    """A ``dtype`` map asks for what the data can't give."""


@dataclass
class ValueRange:
    """What is known of all the values of a numeric column."""

    low: float = 0
    high: float = 0
    exact_in_float32: bool = True
    whole_numbers: bool = True
    # Some value is so near zero that float32 would keep few of its digits, or none.
    too_small: bool = False

    def widen(self, low: float, high: float) -> None:
        self.low, self.high = min(self.low, low), max(self.high, high)

    def cover(self, values: Array) -> None:
        """Take in more of the column, a slice at a time."""
        stored = numbers_in(values.dtype)
        for start in range(0, len(values), SLICE_ROWS):
            some = values[start : start + SLICE_ROWS]
            if not isinstance(some, np.ndarray):
                some = some.to_numpy(dtype=stored, na_value=0)
            if some.dtype.kind == "f":
                some = some[np.isfinite(some)]
                with np.errstate(over="ignore", under="ignore"):
                    self.exact_in_float32 &= bool((some.astype(np.float32) == some).all())
                self.whole_numbers = self.whole_numbers and bool((np.rint(some) == some).all())
                self.too_small |= bool(((np.abs(some) < _FLOAT32_TINY) & (some != 0)).any())
            if len(some):
                self.widen(some.min().item(), some.max().item())

    def narrowest(self, dtype: Dtype, *, min_bits: int = 32, float32: bool = False) -> Dtype:
        """A narrower dtype of the same family as ``dtype``, or ``dtype`` itself."""
        stored = numbers_in(dtype)
        if stored is None:
            return dtype
        room = ROOM if min_bits >= 32 else 1
        if stored.kind == "f":
            largest = max(-self.low, self.high) * room
            # Whole numbers in floats are ids, counts or times, which must stay whole.
            limit = _FLOAT32_WHOLE_NUMBERS if self.whole_numbers else _FLOAT32_MAX
            fits = (self.exact_in_float32 or (float32 and not self.too_small)) and largest <= limit
            return _like(dtype, np.dtype(np.float32)) if fits and stored.itemsize > 4 else dtype
        for bits in (8, 16, 32):
            narrow = np.iinfo(f"int{bits}")
            fits = narrow.min <= self.low * room and self.high * room <= narrow.max
            if fits and min_bits <= bits < 8 * stored.itemsize:
                return _like(dtype, narrow.dtype)
        return dtype


def numbers_in(dtype: Dtype) -> np.dtype[Any] | None:
    """The NumPy type of the numbers in a plain, nullable or Arrow column of them."""
    if isinstance(dtype, pd.ArrowDtype):
        numeric = pa.types.is_integer(dtype.pyarrow_dtype) or pa.types.is_floating(
            dtype.pyarrow_dtype
        )
        dtype = dtype.numpy_dtype if numeric else None
    elif not isinstance(dtype, np.dtype):
        dtype = dtype.numpy_dtype if dtype.construct_array_type() in _MASKED else None
    return dtype if dtype is not None and dtype.kind in "iuf" and dtype.itemsize <= 8 else None


def name_of(dtype: Dtype) -> str:
    """A numeric dtype as text that pandas reads back as the same one."""
    return str(dtype).replace("float[", "float32[")


def check_bits(min_bits: object) -> None:
    if min_bits not in (8, 16, 32, 64):
        raise ValueError(f"min_bits= takes 8, 16, 32 or 64, not {min_bits!r}.")


def _like(dtype: Dtype, narrow: np.dtype[Any]) -> Dtype:
    if isinstance(dtype, pd.ArrowDtype):
        return pd.ArrowDtype(pa.from_numpy_dtype(narrow))
    return narrow if isinstance(dtype, np.dtype) else pd.api.types.pandas_dtype(narrow.name.title())


def narrowed_positions(frame: pd.DataFrame, asked: Any) -> dict[int, Dtype]:
    """A ``dtype`` map of numeric columns, by position."""
    if not isinstance(asked, Mapping):
        raise DoesNotFit(f"dtype= takes a dict from columns to numeric types, not {asked!r}.")
    positions = {}
    for position, (label, dtype) in enumerate(frame.dtypes.items()):
        if label in asked:
            positions[position] = wanted = pd.api.types.pandas_dtype(asked[label])
            if numbers_in(dtype) is None or numbers_in(wanted) is None:
                raise DoesNotFit(
                    f"dtype= is for numbers: column {label!r} is {dtype}, not {wanted}."
                )
    return positions


def narrow_to(values: Array, dtype: Dtype, label: Hashable) -> Array:
    """``values`` as ``dtype``. Floats may round; integers never wrap, lose a fraction or a null."""
    try:
        with np.errstate(all="ignore"):
            plain = isinstance(values, np.ndarray) and isinstance(dtype, np.dtype)
            narrow = values.astype(dtype) if plain else array_of(series_of(values).astype(dtype))
        if dtype.kind == "f" or (narrow == values).all():
            return narrow
    except (ValueError, TypeError):
        pass
    raise DoesNotFit(f"Column {label!r} has values or nulls that {dtype} can't hold.")
