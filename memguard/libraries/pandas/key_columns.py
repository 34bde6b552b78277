"""Finds the columns that the keys of a groupby, a join or a pivot stand for."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.rehearsal.model.calls import CannotTell
from memguard.rehearsal.sampling.keys import as_column
from memguard.values import lazy_pandas as pd


def key_columns(table: Any, keys: Any) -> list[pd.Series]:
    """The columns that labels, index levels or arrays stand for.

    Raises ``CannotTell`` for any other key, such as a function or a dict, and for no keys at all.
    """
    columns = [_key_column(table, key) for key in (keys if type(keys) is list else [keys])]
    if not columns or not all(isinstance(column, pd.Series) for column in columns):
        raise CannotTell
    return columns


def _key_column(table: Any, key: Any) -> Any:
    if isinstance(key, pd.Grouper):
        return binned(grouper_column(table, key), key.freq)
    if (column := as_column(key)) is not None:
        return column
    if table is None or not is_label(key):
        return None
    if isinstance(table, pd.DataFrame) and key in table.columns:
        return table[key]
    return as_column(table.index.get_level_values(level_number(table.index, key)))


def is_label(key: Any) -> bool:
    """Whether a key names a column or a level, as opposed to giving its values."""
    return bool(pd.api.types.is_hashable(key)) and not callable(key)


def level_number(index: Any, level: Any) -> int:
    """The place of a level that is given by its name or its number."""
    if level in index.names:
        return list(index.names).index(level)
    if isinstance(level, int | np.integer) and -index.nlevels <= level < index.nlevels:
        return int(level % index.nlevels)
    raise CannotTell


def grouper_column(table: Any, grouper: Any) -> pd.Series:
    (column,) = (
        key_columns(table, grouper.key) if grouper.key else index_columns(table, grouper.level)
    )
    return column


def binned(times: pd.Series, frequency: Any) -> pd.Series:
    if frequency is None:
        return times
    if times.dtype.kind != "M":
        raise CannotTell
    fixed = isinstance(frequency, pd.offsets.Tick | pd.offsets.Day)
    return (times.dt.floor(frequency) if fixed else times.dt.normalize() + frequency).rename(None)


def index_columns(table: Any, levels: Any = None) -> list[pd.Series]:
    index = table if isinstance(table, pd.Index) else table.index
    if levels is None:
        levels = list(range(index.nlevels))
    listed = levels if isinstance(levels, list | tuple) else [levels]
    return [pd.Series(index.get_level_values(level), copy=False) for level in listed]
