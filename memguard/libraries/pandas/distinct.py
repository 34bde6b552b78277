"""Rules for calls whose result has a row for each distinct value."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.libraries.pandas import compat
from memguard.libraries.pandas.key_columns import key_columns
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.measuring.meter import hash_table_bytes
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import Evidence
from memguard.rehearsal.model.scaled_numbers import scaled
from memguard.rehearsal.rules.positions import PickedKeys, as_a_copy
from memguard.rehearsal.sampling.keys import KEY_BYTES, as_column
from memguard.values import lazy_pandas as pd
from memguard.values.tables import arrays_in, shallow_bytes, shape_of
from memguard.words import names

# pandas sizes a hash table for all the rows, up to this many.
_MOST_PRESIZED = 2**20
_PAGE = 4096
_MOST_KEY_COLUMNS = 6
# These give the cell the keys, their number or their codes.
_SETTING_SIZES = names("factorize frozenset nunique set unique")
# A part of a result that has the sample's length is for each row, unless this share are distinct.
_MOSTLY_DISTINCT = 0.9
# A loop of more rounds than this, which compares a column with a value, goes over its keys.
_LOOP_OVER_KEYS = 64
# A key's rows in the sample say nothing if they are this few, and under this share of keys was met.
_FEW_MATCHES, _FEW_KEYS_MET = 4, 0.5
# Counts and windows are adjusted where real groups are this many times as long as the sample's.
SHORT_GROUPS = 1.5


def real_hash_table(rows: float, distinct: float) -> float:
    """The resident part of a hash table: few keys touch few of its pages."""
    presized = hash_table_bytes(min(rows, _MOST_PRESIZED))
    return max(min(presized, distinct * 2 * _PAGE), hash_table_bytes(distinct))


def as_real_counts(counts: Any, group_ratio: float) -> Any:
    """Scale a sample's counts up, so that `counts >= 20` goes by the real groups' sizes."""
    if group_ratio >= SHORT_GROUPS and isinstance(counts, pd.Series) and counts.dtype == np.int64:
        array = next(arrays_in(counts))
        if array.flags.writeable:
            array *= round(group_ratio)
        else:  # The counts of a column of Arrow's are Arrow's too.
            compat.replace_values(counts, array * round(group_ratio))
    return counts


def _keys_of(table: Any, call: Call) -> list[pd.Series] | None:
    """The columns whose distinct values a call finds; None if it doesn't take them together."""
    if not isinstance(table, pd.DataFrame):
        listed = shape_of(table) and not isinstance(table, str | dict | set)
        column = as_column(table) if listed else None
        return None if column is None else [column]
    if call.name == "nunique" or call.receiver is None:
        return None
    subset = call.argument("subset")
    if subset is None:
        subset = table.columns
    single = not pd.api.types.is_list_like(subset) or (type(subset) is tuple and subset in table)
    return key_columns(table, [subset] if single else list(subset)[:_MOST_KEY_COLUMNS])


def _distinct_values(call: Call, context: RunContext) -> Any:
    table: Any = next(call.operands(), None)
    ratio = context.scaled_shapes.row_ratio(table)
    columns = None if ratio == 1 else _keys_of(table, call)
    if columns is None or call.kwargs.get("bins") is not None:
        return PASS
    rows = len(table) * ratio
    context.counted_groups |= call.name in ("value_counts", "Counter")
    key_bytes = KEY_BYTES + (
        shallow_bytes(table) / len(table) if call.name == "drop_duplicates" else 0
    )
    found, error_factor = context.keys.distinct(
        columns, rows, key_bytes, sets_sizes=call.name in _SETTING_SIZES
    )
    override = SizeOverride(
        error_factor=error_factor, basis="the distinct values of its key", evidence=Evidence.RULE
    )
    if call.name in ("unique", "nunique") and getattr(columns[0].dtype, "storage", "") == "pyarrow":
        # Arrow's hash table grows with the keys that it meets, and nothing else is allocated.
        override.ratio = max(found / max(columns[0].nunique(), 1), 1)
    elif call.library == "pandas":
        override.hashing = (len(table), real_hash_table(rows, found))
    if call.name == "nunique":
        return scaled(context.measure(call, override), found)
    if call.name == "duplicated":
        return SizeOverride(hashing=override.hashing)
    parts = (
        2
        if call.name == "factorize"
        else 1 + sum(bool(v) for k, v in call.kwargs.items() if k.startswith("return_"))
    )
    # `factorize` and `np.unique` may also give something for every row.
    override.shape = lambda part: (
        ()
        if parts > 1 and len(part) == len(table) and found < rows * _MOSTLY_DISTINCT
        else (found,)
    )
    if call.name == "value_counts":
        counts = context.measure(call, override)
        return as_real_counts(counts, ratio * len(counts) / max(found, 1))
    if call.name == "drop_duplicates" and not call.kwargs.get("inplace"):
        override.run = as_a_copy(call, len(table))
    if call.name == "drop_duplicates" and call.kwargs.get("keep") is False:
        override.error_factor *= 2
    return override


def _to_category(call: Call, context: RunContext) -> Any:
    """Size the hash table of `astype("category")` by the real number of categories."""
    column, dtype = call.receiver, call.argument("dtype")
    if not isinstance(column, pd.Series) or not (isinstance(dtype, str) and dtype == "category"):
        return PASS
    ratio = context.scaled_shapes.row_ratio(column)
    if ratio == 1 or isinstance(column.dtype, pd.CategoricalDtype):
        return PASS
    found, _ = context.keys.distinct([column], len(column) * ratio, KEY_BYTES, sets_sizes=True)
    return SizeOverride(hashing=(len(column), real_hash_table(len(column) * ratio, found)))


def _picks_keys(call: Call, context: RunContext) -> Any:
    """Mark a mask of keys from the sample, which have fewer real rows than it suggests."""
    column = call.receiver
    wanted = call.argument("values") if call.name == "isin" else call.args[-1]
    ratio = context.scaled_shapes.row_ratio(column)
    if (
        not isinstance(column, pd.Series)
        or ratio == 1
        or context.scaled_shapes.row_ratio(wanted) > 1
    ):
        return PASS
    if call.name == "isin":
        from_sample = context.counted_groups and context.cohorts.of([column]) is not None
    else:
        from_sample = (
            bool(context.loop_lengths)
            and context.loop_lengths[-1] > _LOOP_OVER_KEYS
            and np.isscalar(wanted)
        )
    if not from_sample:
        return PASS
    mask = context.measure(call)
    found, _ = context.keys.distinct([column], len(column) * ratio, KEY_BYTES)
    share = column.nunique() / max(found, 1)
    if call.name != "isin" and share < _FEW_KEYS_MET and 0 < mask.sum() <= _FEW_MATCHES:
        # So few rows say nothing of this key's size, and it is taken to be an average one.
        share = len(column) / found / mask.sum()
    context.attach(mask, PickedKeys(min(1, share)))
    return mask


def _bincount(call: Call, context: RunContext) -> Any:
    values = call.first_argument()
    if context.scaled_shapes.row_ratio(values) == 1 or not isinstance(
        values, np.ndarray | pd.Series
    ):
        return PASS
    return SizeOverride(shape=lambda counts: (len(counts),))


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
