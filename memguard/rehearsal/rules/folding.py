"""Fewer distinct values in a sample, where a result would have a column or a row for each."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.samples.keys import as_column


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


def key_columns(table: Any, keys: Any) -> list[pd.Series]:
    """The columns that labels, index levels or arrays stand for, or ``LookupError``."""
    columns = []
    for key in keys if type(keys) is list else [keys]:
        if isinstance(key, pd.Grouper):
            column = binned(grouper_column(table, key), key.freq)
        elif (column := as_column(key)) is None:
            if isinstance(table, pd.DataFrame) and key in table.columns:
                column = table[key]
            else:
                column = as_column(table.index.get_level_values(key))
        if not isinstance(column, pd.Series):
            raise LookupError(key)
        columns.append(column)
    return columns


def grouper_column(table: Any, grouper: Any) -> pd.Series:
    (column,) = (
        key_columns(table, grouper.key) if grouper.key else index_columns(table, grouper.level)
    )
    return column


def binned(times: pd.Series, frequency: Any) -> pd.Series:
    if frequency is None:
        return times
    fixed = isinstance(frequency, pd.offsets.Tick | pd.offsets.Day)
    return (times.dt.floor(frequency) if fixed else times.dt.normalize() + frequency).rename(None)


def index_columns(table: Any, levels: Any = None) -> list[pd.Series]:
    index = table if isinstance(table, pd.Index) else table.index
    listed = (
        range(index.nlevels)
        if levels is None
        else levels
        if isinstance(levels, list | tuple)
        else [levels]
    )
    return [pd.Series(index.get_level_values(level), copy=False) for level in listed]
