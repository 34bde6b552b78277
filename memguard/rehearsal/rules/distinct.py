"""Calls whose result has a row for each distinct value."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.accounts.meter import hash_table_bytes
from memguard.rehearsal.anatomy import arrays_in, shallow_bytes, shape_of
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Evidence
from memguard.rehearsal.numbers import scaled
from memguard.rehearsal.rules.folding import key_columns
from memguard.rehearsal.rules.positions import as_a_copy
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.stage import Stage

# pandas sizes a hash table for all the rows, up to this many.
_MOST_PRESIZED = 2**20
_PAGE = 4096
_MOST_KEY_COLUMNS = 6


def real_hash_table(rows: float, distinct: float) -> float:
    """The resident part of a hash table: few keys touch few of its pages."""
    presized = hash_table_bytes(min(rows, _MOST_PRESIZED))
    return max(min(presized, distinct * 2 * _PAGE), hash_table_bytes(distinct))


def as_real_counts(counts: Any, thinning: float) -> Any:
    """A test such as `counts >= 20` should go by the real groups' sizes, not by thin ones."""
    if thinning >= 1.5 and isinstance(counts, pd.Series) and counts.dtype == np.int64:
        array = next(arrays_in(counts))
        if array.flags.writeable:
            array *= round(thinning)
        else:  # The counts of a column of Arrow's are Arrow's too.
            counts._mgr.blocks[0].values = array * round(thinning)
    return counts


def _subject(call: Call) -> tuple[Any, list[pd.Series] | None]:
    table = call.receiver if call.receiver is not None else call.args[0]
    if isinstance(table, pd.DataFrame):
        subset = call.argument(0, "subset") if call.name != "nunique" else None
        labels = (
            list(table.columns)
            if subset is None
            else [subset]
            if isinstance(subset, str)
            else list(subset)
        )
        return table, key_columns(
            table, labels[:_MOST_KEY_COLUMNS]
        ) if call.name != "nunique" else None
    column = (
        as_column(table) if shape_of(table) and not isinstance(table, str | dict | set) else None
    )
    return table, None if column is None else [column]


def _distinct_values(call: Call, stage: Stage) -> Any:
    if call.receiver is None and not call.args:
        return PASS
    table, columns = _subject(call)
    ratio = stage.extents.row_ratio(table)
    if columns is None or ratio == 1 or call.kwargs.get("bins") is not None:
        return PASS
    rows = len(table) * ratio
    stage.counted_groups |= call.name in ("value_counts", "Counter")
    key_bytes = 64 + (shallow_bytes(table) / len(table) if call.name == "drop_duplicates" else 0)
    found, doubt = stage.keys.distinct(columns, rows, key_bytes)
    ruling = Ruling(doubt=doubt, basis="the distinct values of its key", evidence=Evidence.RULE)
    if call.library == "pandas":
        ruling.hashing = (len(table), real_hash_table(rows, found))
    if call.name == "nunique":
        return scaled(stage.measure(call, ruling), found)
    if call.name == "duplicated":
        return Ruling(hashing=ruling.hashing)
    parts = (
        2
        if call.name == "factorize"
        else 1 + sum(bool(v) for k, v in call.kwargs.items() if k.startswith("return_"))
    )
    # `factorize` and `np.unique` may also give something for every row.
    ruling.shape = lambda part: (
        () if parts > 1 and len(part) == len(table) and found < rows * 0.9 else (found,)
    )
    if call.name == "value_counts":
        counts = stage.measure(call, ruling)
        return as_real_counts(counts, ratio * len(counts) / max(found, 1))
    if call.name == "drop_duplicates" and not call.kwargs.get("inplace"):
        ruling.run = as_a_copy(call, len(table))
    if call.name == "drop_duplicates" and call.kwargs.get("keep") is False:
        ruling.doubt *= 2
    return ruling


def _to_category(call: Call, stage: Stage) -> Any:
    """The codes get wider with the real number of categories, and those have to be stored."""
    column, dtype = call.receiver, call.argument(0, "dtype")
    if not isinstance(column, pd.Series) or not (isinstance(dtype, str) and dtype == "category"):
        return PASS
    ratio = stage.extents.row_ratio(column)
    if ratio == 1 or isinstance(column.dtype, pd.CategoricalDtype):
        return PASS
    found, _ = stage.keys.distinct([column], len(column) * ratio, 64)
    return Ruling(hashing=(len(column), real_hash_table(len(column) * ratio, found)))


def _picks_keys(call: Call, stage: Stage) -> Any:
    """A key that was found in the sample has fewer real rows than its rows there suggest."""
    column, wanted = call.receiver, call.args[-1]
    ratio = stage.extents.row_ratio(column)
    if not isinstance(column, pd.Series) or ratio == 1 or stage.extents.row_ratio(wanted) > 1:
        return PASS
    if call.name == "isin":
        from_sample = (column.name,) in stage.keys.whole_groups and stage.counted_groups
    else:
        from_sample = (
            bool(stage.loop_lengths) and stage.loop_lengths[-1] > 64 and np.isscalar(wanted)
        )
    if not from_sample:
        return PASS
    mask = stage.measure(call)
    found, _ = stage.keys.distinct([column], len(column) * ratio, 64)
    share = column.nunique() / max(found, 1)
    if call.name != "isin" and share < 0.5 and 0 < mask.sum() <= 4:
        # So few rows say nothing of this key's size, and it is taken to be an average one.
        share = len(column) / found / mask.sum()
    vars(mask)["_memguard_share"] = min(1, share)
    return mask


def _bincount(call: Call, stage: Stage) -> Any:
    values = call.args[0]
    if stage.extents.row_ratio(values) == 1 or not isinstance(values, np.ndarray | pd.Series):
        return PASS
    return Ruling(shape=lambda counts: (len(counts),))


RULES: Rules = [
    (
        "pandas numpy",
        "unique nunique value_counts drop_duplicates duplicated factorize",
        _distinct_values,
    ),
    ("builtins collections", "set frozenset Counter", _distinct_values),
    ("pandas", "astype", _to_category),
    ("pandas", "__eq__ isin", _picks_keys),
    ("numpy", "bincount", _bincount),
]
