"""A Python function for each group. It is tried on a few, which stand for the rest."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import Array, object_bytes, shallow_bytes, take_rows
from memguard.rehearsal.calls import Call, Ruling
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count

GROUPS_TRIED = 24
# What pandas keeps for each group that a Python function has returned.
PIECE_BYTES = 1400


def _some_groups(grouped: Any, key_columns: list[pd.Series], chosen: Array) -> Any:
    table, keys = grouped.obj, grouped.keys
    listed = keys if isinstance(keys, list) else [keys]
    by_label = table.ndim == 2 and all(isinstance(key, str) and key in table for key in listed)
    if not by_label and keys is not None:
        keys = [pd.Index(column.iloc[chosen]) for column in key_columns]
    names = ("as_index", "sort", "group_keys", "dropna", "level")
    options = {name: getattr(grouped, name) for name in names}
    fewer = table.iloc[chosen].groupby(keys, observed=True, **options)
    return fewer if table.ndim == 1 or grouped._selection is None else fewer[grouped._selection]


def on_some_groups(
    call: Call, stage: Stage, key_columns: list[pd.Series], counted: tuple[float, float]
) -> Any:
    """``counted`` is the real number of groups, and its doubt."""
    grouped, table, (groups, doubt) = call.receiver, call.receiver.obj, counted
    rows = stage.extents.rows_of(table)
    numbers = grouped.ngroup().to_numpy()
    (chosen,) = np.nonzero(numbers % max(1, grouped.ngroups // GROUPS_TRIED) == 0)
    tried = len(np.unique(numbers[chosen]))
    thinning = stage.thinning = max(1, rows / groups / (len(table) / grouped.ngroups))
    try:
        piece = stage.meter.unhooked(call.on(_some_groups(grouped, key_columns, chosen)).run)
    finally:
        stage.thinning = 1
    per_group = len(piece) % tried == 0 and len(piece) != len(chosen) and call.name != "filter"
    share = len(piece) / (tried if per_group else len(chosen))
    if call.name == "filter":
        if thinning > 1.5:
            # Thin groups fail a test of their size that the real ones may pass.
            share, doubt = max(share, 0.75), 1.4
            stage.doubt_what_follows()
        piece = table
    wanted = round((grouped.ngroups if per_group else len(table)) * share)
    full = (groups if per_group else rows) * share

    def spread() -> Any:
        result = take_rows(piece, np.arange(wanted) % max(len(piece), 1))
        if wanted == len(table) and not per_group and result.index.nlevels == table.index.nlevels:
            result.index = table.index
        elif per_group and wanted == grouped.ngroups and grouped.as_index:
            result.index = grouped._grouper.result_index
        return result

    made = shallow_bytes(piece) / max(len(piece), 1) * full
    scalars = per_group and piece.ndim == 1
    # A sorted copy of the input, the pieces, and their concatenation before it is put in order.
    sorted_copy = stage.full_bytes(grouped._obj_with_exclusions if table.ndim == 2 else table)
    working = max(sorted_copy + made, 2 * made) + 24 * rows
    working += groups * (60 if scalars else PIECE_BYTES)
    # Lists or joined strings, which hold something of every row.
    held = Amount.within(object_bytes(piece) * rows / len(chosen) if scalars else 0, 1.4)
    ruling = Ruling(spread, (full,), doubt, Amount.within(working, 1.4), extra_working=held)
    ruling.basis = "tried on some of the groups"
    ruling.cause = f"a Python function runs on each of {count(groups)} groups"
    result = stage.measure(call, ruling)
    stage.ledger.add_unseen(held, result)
    return result
