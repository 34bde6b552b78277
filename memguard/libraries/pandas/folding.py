"""Gives a sample fewer distinct values, where a result would have a column or row for each."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.values import lazy_pandas as pd


def fold(column: pd.Series, most: int) -> pd.Series:
    """The column with its values mapped onto ``most`` of them."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        if len(column.dtype.categories) <= most:
            return column
        codes = column.array.codes
        values: Any = pd.Categorical.from_codes(
            np.where(codes < 0, -1, codes % most),
            column.dtype.categories[:most],
            column.dtype.ordered,
        )
    else:
        codes, distinct = column.factorize()
        if len(distinct) <= most:
            return column
        values = distinct.array.take(
            np.where(codes < 0, -1, codes % most), allow_fill=bool((codes < 0).any())
        )
    return pd.Series(values, index=column.index, name=column.name)


def with_columns(frame: pd.DataFrame, replacements: dict[Any, Any]) -> pd.DataFrame:
    changed = frame.copy(deep=False)
    for label, column in replacements.items():
        changed[label] = column
    return changed
