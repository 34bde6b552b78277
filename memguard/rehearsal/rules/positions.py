"""Picking rows by position or by condition, where a position means a row of the real data."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import all_rows, is_table, shape_of, take_rows
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.numbers import FEW_ROWS, SCALED, at_full_size, plain
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.stage import Stage

# A piece this short is taken as it is, where the sample has room for it.
_SHORT_PIECE = 200
_KEPT_OF_NONE = 4
_GROUP_TESTS = {"transform", "isin", "map"}
_LAGGING = {"shift", "rolling", "diff", "pct_change", "merge", "join", "map", "reindex", "concat"}


def scale_slice(key: slice, sample: int, full: float) -> tuple[slice, float]:
    """The slice of the sample, and the length of the real one."""
    bounds = (key.start, key.stop, key.step)
    real = range(round(full))[
        slice(*(None if b is None else round(at_full_size(b)) for b in bounds))
    ]
    share = sample / max(full, 1)

    def place(bound: Any) -> Any:
        if bound is None:
            return None
        if type(bound) in SCALED and abs(bound - bound.full * share) <= 2 + FEW_ROWS * (
            abs(bound) > FEW_ROWS
        ):
            return int(bound)
        bound = at_full_size(bound)
        return (
            bound
            if abs(bound) <= min(FEW_ROWS, sample / 4)
            else round(bound * share) or bound // abs(bound)
        )

    short = len(real) <= min(_SHORT_PIECE, sample)
    window = type(key.start) is int and type(key.stop) is int and key.start >= 0 < key.stop
    if real.step == 1 and (
        short or (window and key.start > FEW_ROWS) or (window and len(real) < full / 2)
    ):
        # Every window of one length has the same length in the sample, wherever it starts.
        length = len(real) if short else max(1, round(len(real) * share))
        start = min(round(real.start * share), sample - length)
        return slice(start, start + length), len(real)
    picked = slice(
        place(key.start), place(key.stop), None if key.step is None else int(at_full_size(key.step))
    )
    if len(real) and not len(range(sample)[picked]):
        start = min(round(real.start * share), sample - 1)
        picked = slice(start, start + 1)
    return picked, len(real)


def _is_positional(key: Any) -> bool:
    bounds = (key.start, key.stop, key.step)
    return all(bound is None or isinstance(bound, int | np.integer) for bound in bounds)


def _is_mask(key: Any) -> bool:
    return (
        is_table(key)
        and len(shape_of(key) or ()) == 1
        and str(key.dtype).lower().startswith("bool")
    )


def _subscript(call: Call, stage: Stage) -> Any:
    container, key = call.args[:2]
    indexer = type(container).__name__ if call.module == "pandas.core.indexing" else ""
    table = container.obj if indexer else container
    storing = call.name == "__setitem__"
    extent = stage.extents.of(table) if shape_of(table) else None
    if extent is None or not extent.scaled:
        return PASS
    keys = list(key) if type(key) is tuple else [key]
    by_label = indexer in ("_LocIndexer", "_AtIndexer") or (
        not indexer and isinstance(table, pd.DataFrame | pd.Series)
    )
    if _is_mask(keys[0]) and not storing:
        return _filter(call, keys, extent, stage)
    lengths: dict[int, float] = {}
    axis = 0
    for place, part in enumerate(keys):
        if part is Ellipsis:
            axis = len(extent.sample) - sum(later is not None for later in keys[place + 1 :])
        elif part is not None and axis < len(extent.sample):
            sample, full = extent.sample[axis], extent.full[axis]
            positional = indexer != "_LocIndexer" or (
                axis == 0 and isinstance(table.index, pd.RangeIndex)
            )
            if type(part) is slice and sample != full and positional and _is_positional(part):
                keys[place], length = scale_slice(part, sample, full)
                lengths[len(range(sample)[keys[place]])] = length
            elif sample != full and not by_label:
                keys[place] = _wrapped(part, sample)
            axis += 1
    call = replace(
        call, args=(container, tuple(keys) if type(key) is tuple else keys[0], *call.args[2:])
    )
    ruling = Ruling(call.run)
    if type(container) is np.ndarray and not storing and all(type(k) is slice for k in keys):
        # A view takes nothing, so whatever the interpreter allocates meanwhile isn't to be scaled.
        ruling.working = Amount()
    if lengths and not storing:
        ruling.shape = lambda result: tuple(lengths.pop(n, None) for n in shape_of(result) or ())
    try:
        return stage.measure(call, ruling)
    except KeyError:
        if not by_label or (isinstance(table, pd.DataFrame) and not indexer) or not len(table):
            raise
    # The label is in the real table, but not among the sample's rows.
    labels = table.index.unique()
    keys[0] = (
        labels[np.arange(len(keys[0])) % len(labels)]
        if shape_of(keys[0]) and not isinstance(keys[0], str | tuple)
        else labels[0]
    )
    return stage.measure(
        replace(
            call, args=(container, tuple(keys) if type(key) is tuple else keys[0], *call.args[2:])
        )
    )


def _wrapped(position: Any, length: int) -> Any:
    """Positions in the real data, brought within the sample."""
    if isinstance(position, int | np.integer) and not isinstance(position, bool):
        return (
            int(position) % length
            if length and not -length <= position < length
            else plain(position)
        )
    if isinstance(position, np.ndarray | pd.Series | pd.Index | list) and len(position) and length:
        values = np.asarray(position)
        if values.dtype.kind in "iu" and values.max() >= length:
            return values % length
    return position


def _filter(call: Call, keys: list[Any], extent: Extent, stage: Stage) -> Ruling:
    mask = keys[0]
    kept = int(mask.sum())
    rows, doubt = (
        kept * extent.row_ratio * getattr(mask, "__dict__", {}).get("_memguard_share", 1),
        1 + 0.7 * math.sqrt((1 - kept / max(len(mask), 1)) / max(kept, 1)),
    )
    if kept or len(mask) < 4 * _KEPT_OF_NONE:
        run = as_a_copy(call, len(mask))
        return Ruling(run, lambda result: _rows_first(result, rows, kept), doubt)
    # No row of the sample passes. A few are let through, so that later lines have something to do.
    few = np.zeros(len(mask), bool)
    few[:: len(mask) // _KEPT_OF_NONE] = True
    rows, doubt = extent.row_ratio / 2, 16
    if stage.counted_groups and stage.words & _GROUP_TESTS:
        # A condition on its group can pass most of the real rows and none of a sample's.
        few, rows, doubt = np.arange(len(mask)) % 2 == 0, extent.full[0] / 2, 2
        stage.doubt_what_follows()
    keys[0] = few
    key = tuple(keys) if type(call.args[1]) is tuple else few
    run = replace(call, args=(call.args[0], key)).run
    return Ruling(run, (rows,), doubt, basis="no row of the sample passes the filter")


def as_a_copy(call: Call, rows: int) -> Callable[[], Any]:
    """pandas shares the data where a filter keeps every row, as it may in a sample alone."""

    def run() -> Any:
        result = call.run()
        if (
            not isinstance(result, pd.DataFrame)
            or pd.major_version() < 3
            or not 2 < len(result) == rows
        ):
            return result
        return result.take(np.r_[1, 0, 2:rows])

    return run


def _rows_first(result: Any, rows: float, kept: int) -> tuple[float, ...]:
    return (rows,) if (shape_of(result) or (None,))[0] == kept else ()


def first_rows(call: Call, stage: Stage) -> Any:
    """`head(n)`, `sample(n)`, `nlargest(n)`."""
    extent = stage.extents.of(call.receiver) if is_table(call.receiver) else None
    number = call.argument(0, "n")
    if extent is None or not extent.scaled or not isinstance(number, int | np.integer):
        return PASS
    wanted = at_full_size(number)
    if call.kwargs.get("replace"):
        rows = stage.scale.rows(wanted, 8 * extent.cells / max(extent.sample[0], 1))
        return Ruling(call.with_argument(0, "n", rows).run, (wanted,))
    picked, length = scale_slice(slice(None, number), extent.sample[0], extent.full[0])
    return Ruling(call.with_argument(0, "n", picked.stop).run, (length,))


def _take(call: Call, stage: Stage) -> Any:
    if not is_table(call.receiver) or stage.extents.row_ratio(call.receiver) == 1 or not call.args:
        return PASS
    if call.kwargs.get("axis", 0) not in (0, "index"):
        return PASS
    return Ruling(call.with_argument(0, "indices", _wrapped(call.args[0], len(call.receiver))).run)


def _drop_rows(call: Call, stage: Stage) -> Any:
    """`dropna` and `query`, which keep a share of the rows."""
    table = call.receiver
    extent = stage.extents.of(table) if is_table(table) else None
    if extent is None or not extent.scaled or call.kwargs.get("axis", 0) not in (0, "index"):
        return PASS
    result = stage.measure(
        call, Ruling(as_a_copy(call, len(table)), lambda kept: (len(kept) * extent.row_ratio,))
    )
    if result is None or len(result) or len(table) < 4 * _KEPT_OF_NONE:
        return result
    if call.name == "dropna" and stage.words & _LAGGING:
        # The gaps are likelier the sample's own, since nobody drops every row on purpose.
        whole = Ruling(
            lambda: take_rows(table, all_rows(table)), (extent.full[0] * 0.8,), 1.4, Amount()
        )
        return stage.measure(call, whole)
    nothing = np.zeros(len(table), bool)
    again = Call(
        call.site, operator.getitem, call.module, "__getitem__", table, (table, nothing), {}
    )
    return stage.measure(again, _filter(again, [nothing], extent, stage))


RULES: Rules = [
    ("*", "__getitem__ __setitem__", _subscript),
    ("pandas", "head tail sample nlargest nsmallest limit", first_rows),
    ("numpy pandas pyarrow", "take", _take),
    ("pandas pyarrow", "dropna query filter drop_nulls drop_null", _drop_rows),
]
