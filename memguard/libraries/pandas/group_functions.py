"""Sizes a Python function that runs for each group, by trying it on a few of them."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.libraries.pandas import compat
from memguard.libraries.pandas.distinct import SHORT_GROUPS
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call, CannotTell, SizeOverride
from memguard.rehearsal.model.findings import ByteRange
from memguard.values import lazy_pandas as pd
from memguard.values.objects import object_bytes
from memguard.values.tables import Array, shallow_bytes, take_rows
from memguard.words import count

WINDOWS = {"shift": "periods", "diff": "periods", "pct_change": "periods", "rolling": "window"}
GROUPS_TRIED = 24
# What pandas keeps for each group that a Python function has returned.
PIECE_BYTES = 1400
# What it keeps for a group whose function returned a single value.
_SCALAR_BYTES = 60
# For each row: its group's number and its place in the order.
_ORDER_BYTES = 24
# And to put a transform's rows back, where the groups' rows were mixed: an index and its sorting.
_REORDER_BYTES = 32
# The least share of the rows that a filter is taken to keep, where the sample's groups are short.
_FILTER_KEEPS = 0.75
_ERROR = 1.4


def _some_groups(grouped: Any, key_columns: list[pd.Series], chosen: Array) -> Any:
    table, keys = grouped.obj, grouped.keys
    listed = keys if isinstance(keys, list) else [keys]
    by_label = table.ndim == 2 and all(isinstance(key, str) and key in table for key in listed)
    if not by_label and keys is not None:
        keys = [pd.Index(column.iloc[chosen]) for column in key_columns]
    names = ("as_index", "sort", "group_keys", "dropna", "level")
    options = {name: getattr(grouped, name) for name in names}
    fewer = table.iloc[chosen].groupby(keys, observed=True, **options)
    selection = compat.selection_of(grouped)
    return fewer if table.ndim == 1 or selection is None else fewer[selection]


def on_some_groups(
    call: Call, context: RunContext, key_columns: list[pd.Series], counted: tuple[float, float]
) -> Any:
    """The call's result, from a few groups. ``counted`` is their real number and its error."""
    grouped, table, (groups, error_factor) = call.receiver, call.receiver.obj, counted
    if not grouped.ngroups or (table.ndim == 1 and not grouped.as_index):
        # No groupby of a Series can be made with `as_index=False`.
        raise CannotTell
    rows = context.scaled_shapes.rows_of(table)
    numbers = grouped.ngroup().to_numpy()
    (chosen,) = np.nonzero(numbers % max(1, grouped.ngroups // GROUPS_TRIED) == 0)
    tried = len(np.unique(numbers[chosen]))
    group_ratio = max(1, rows / groups / (len(table) / grouped.ngroups))
    if group_ratio > 1:
        context.adjust_callbacks = lambda inner: with_shorter_window(inner, group_ratio)
    try:
        piece = context.meter.unhooked(call.on(_some_groups(grouped, key_columns, chosen)).run)
    finally:
        context.adjust_callbacks = None
    if not isinstance(piece, pd.DataFrame | pd.Series):
        raise CannotTell
    per_group = len(piece) % tried == 0 and len(piece) != len(chosen) and call.name != "filter"
    share = len(piece) / (tried if per_group else len(chosen))
    if call.name == "filter":
        if group_ratio > SHORT_GROUPS:
            # Short groups fail a test of their size that the real ones may pass.
            share, error_factor = max(share, _FILTER_KEEPS), _ERROR
            context.mark_rest_as_guessed()
        piece = table
    wanted = round((grouped.ngroups if per_group else len(table)) * share)
    full = (groups if per_group else rows) * share

    def spread() -> Any:
        result = take_rows(piece, np.arange(wanted) % max(len(piece), 1))
        if wanted == len(table) and not per_group and result.index.nlevels == table.index.nlevels:
            result.index = table.index
        elif per_group and wanted == grouped.ngroups and grouped.as_index:
            result.index = compat.group_labels(grouped)
        return result

    made = shallow_bytes(piece) / max(len(piece), 1) * full
    scalars = per_group and piece.ndim == 1
    # A sorted copy of the input, the pieces, and their concatenation before it is put in order.
    sorted_copy = context.full_bytes(compat.grouped_values(grouped) if table.ndim == 2 else table)
    working = max(sorted_copy + made, 2 * made) + _ORDER_BYTES * rows
    if call.name == "transform" and np.any(numbers[1:] < numbers[:-1]):
        working += _REORDER_BYTES * rows
    working += groups * (_SCALAR_BYTES if scalars else PIECE_BYTES)
    # Lists or joined strings, which hold something of every row.
    held = ByteRange.within(object_bytes(piece) * rows / len(chosen) if scalars else 0, _ERROR)
    override = SizeOverride(
        spread, (full,), error_factor, ByteRange.within(working, _ERROR), extra_working=held
    )
    override.basis = "tried on some of the groups"
    override.cause = f"a Python function runs on each of {count(groups)} groups"
    result = context.measure(call, override)
    context.ledger.add_unseen(held, result)
    return result


def with_shorter_window(call: Call, group_ratio: float) -> Call:
    """Shorten a window as its group was shortened: `shift(28)` might leave nothing but gaps."""
    keyword = WINDOWS.get(call.name)
    window = call.argument(keyword, 1) if keyword and call.library == "pandas" else None
    if not isinstance(window, int) or group_ratio < SHORT_GROUPS or keyword is None:
        return call
    shorter = round(window / group_ratio)
    if keyword == "window":
        call = call.with_argument("min_periods", 1)
    return call.with_argument(keyword, max(shorter, int(keyword == "window")))
