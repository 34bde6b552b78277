"""The options of ``shrink`` that change types, and the type that they give a column."""

from __future__ import annotations

from dataclasses import dataclass, fields

import pandas as pd

from memguard.readers.narrow_types import ValueRange, numbers_in
from memguard.readers.parts import Array, Dtype


@dataclass(frozen=True)
class Narrowing:
    """The options of ``shrink`` that let it change a column's type."""

    min_bits: int = 64
    float32: bool = False
    categories: bool = False

    def may_narrow(self, dtype: Dtype) -> bool:
        stored = numbers_in(dtype)
        return stored is not None and (self.float32 if stored.kind == "f" else self.min_bits < 64)

    def dtype_for(self, dtype: Dtype, extent: ValueRange) -> Dtype:
        if not self.may_narrow(dtype):
            return dtype
        return extent.narrowest(dtype, min_bits=self.min_bits, float32=self.float32)

    def arguments(self) -> list[str]:
        """The options that aren't at their defaults, as they would be typed."""
        values = {field: getattr(self, field.name) for field in fields(self)}
        return [f"{f.name}={value}" for f, value in values.items() if value != f.default]


def extent_of(values: Array) -> ValueRange:
    extent = ValueRange()
    extent.cover(values)
    return extent


def is_text(values: Array) -> bool:
    if isinstance(values.dtype, pd.ArrowDtype):
        # pandas can't infer a type for all of Arrow's.
        return str(values.dtype.pyarrow_dtype) in ("string", "large_string")
    return not isinstance(values, pd.Categorical) and pd.api.types.infer_dtype(values) == "string"
