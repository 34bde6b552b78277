"""Picking rows by position or by condition, where a position means a row of the real data."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from memguard.rehearsal.anatomy import all_rows, is_table, shape_of, tables_in, take_rows
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.extents import Extent
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.numbers import FEW_ROWS, SCALED, at_full_size, plain
from memguard.rehearsal.stage import Stage

# A piece this short is taken as it is, where the sample has room for it.
_SHORT_PIECE = 200
_KEPT_OF_NONE = 4
_PAGE = 4096
_LAGGING = {"shift", "rolling", "diff", "pct_change", "merge", "join", "map", "reindex", "concat"}
_SHARES_UNFILTERED = int(pd.__version__.partition(".")[0]) >= 3
_KEYED = {"merge", "join", "groupby", "get_dummies", "pivot", "pivot_table", "crosstab", "resample"}


def _scale_slice(key: slice, sample: int, full: float) -> tuple[slice, float]:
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

    if real.step == 1 and len(real) <= min(_SHORT_PIECE, sample):
        start = min(round(real.start * share), sample - len(real))
        return slice(start, start + len(real)), len(real)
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
    if storing:
        _touch(table, key, stage)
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
                keys[place], length = _scale_slice(part, sample, full)
                lengths[len(range(sample)[keys[place]])] = length
            elif sample != full and not by_label:
                keys[place] = _wrapped(part, sample)
            axis += 1
    call = replace(
        call, args=(container, tuple(keys) if type(key) is tuple else keys[0], *call.args[2:])
    )
    ruling = Ruling(call.run)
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
        kept * extent.row_ratio,
        1 + 0.7 * math.sqrt((1 - kept / max(len(mask), 1)) / max(kept, 1)),
    )
    if kept or len(mask) < 4 * _KEPT_OF_NONE:
        run = as_a_copy(call, len(mask))
        return Ruling(run, lambda result: _rows_first(result, rows, kept), doubt)
    # No row of the sample passes. A few are let through, so that later lines have something to do.
    few = np.zeros(len(mask), bool)
    few[:: len(mask) // _KEPT_OF_NONE] = True
    keys[0] = few
    rows = extent.row_ratio / 2
    # A condition on the size of a group can pass most of the real rows and none of a sample's.
    doubt = extent.full[0] / rows if stage.counted_groups else 16
    key = tuple(keys) if type(call.args[1]) is tuple else few
    run = replace(call, args=(call.args[0], key)).run
    return Ruling(run, (rows,), doubt, basis="no row of the sample passes the filter")


def as_a_copy(call: Call, rows: int) -> Callable[[], Any]:
    """pandas shares the data where a filter keeps every row, as it may in a sample alone."""

    def run() -> Any:
        result = call.run()
        if (
            not _SHARES_UNFILTERED
            or not isinstance(result, pd.DataFrame)
            or not 2 < len(result) == rows
        ):
            return result
        return result.take(np.r_[1, 0, 2:rows])

    return run


def _rows_first(result: Any, rows: float, kept: int) -> tuple[float, ...]:
    return (rows,) if (shape_of(result) or (None,))[0] == kept else ()


def _touch(table: Any, key: Any, stage: Stage) -> None:
    """A write to reserved memory makes the pages that it reaches resident."""
    extent = stage.extents.of(table) if is_table(table) else None
    if extent is None:
        return
    first = key[0] if type(key) is tuple and key else key
    share = 1.0
    if not stage.loop_lengths and isinstance(table, np.ndarray) and table.flags.c_contiguous:
        rows = None
        if isinstance(first, int | np.integer):
            rows = 1.0
        elif type(first) is slice and _is_positional(first):
            rows = _scale_slice(first, extent.sample[0], extent.full[0])[1]
        if rows is not None:
            share = min(1, rows / max(extent.full[0], 1))
    # Without huge pages, scattered writes reach only the small pages that they fall on.
    sparse = stage.loop_lengths or (type(key) is tuple and type(key[-1]) is not slice)
    few = (
        min(share, extent.full[0] * _PAGE / max(extent.full_cells * table.itemsize, 1))
        if sparse and isinstance(table, np.ndarray) and not stage.loop_lengths
        else share
    )
    stage.ledger.touch(table, Amount(share, few, share))


def _write_in_place(call: Call, stage: Stage) -> Any:
    written = call.kwargs.get("out") if "out" in call.kwargs else next(call.operands(), None)
    for table in tables_in(written):
        stage.ledger.touch(table, Amount.within(1))
    return PASS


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
    picked, length = _scale_slice(slice(None, number), extent.sample[0], extent.full[0])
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


def _reshape(call: Call, stage: Stage) -> Any:
    method = call.receiver is not None
    values = call.receiver if method else call.args[0]
    extent = stage.extents.of(values)
    given = call.args if method else (call.argument(1, "shape", call.kwargs.get("newshape")),)
    shape = list(given[0]) if isinstance(given[0], tuple | list) else list(given)
    if extent is None or not extent.scaled:
        return PASS
    known = math.prod(at_full_size(length) for length in shape if length != -1)
    full = tuple(
        extent.full_cells / known if length == -1 else at_full_size(length) for length in shape
    )
    for place, length in enumerate(shape):
        if type(length) not in SCALED and length != -1:
            shape[place] = next((n for n, real in extent.axes() if real == length), length)
    rest = math.prod(length for length in shape if length != -1)
    if (extent.cells % rest if -1 in shape else extent.cells != rest) or not rest:
        # The lengths don't divide the sample. The longest gives way, and the values are cut to fit.
        shape = [round(length) for length in full]
        for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
            shape[axis] = max(
                1, min(shape[axis], int(extent.cells * shape[axis] // math.prod(shape)))
            )
        return Ruling(lambda: values.reshape(-1)[: math.prod(shape)].reshape(shape), full)
    order = call.kwargs.get("order", "C")
    return Ruling(lambda: np.reshape(values, [int(length) for length in shape], order=order), full)


def _split(call: Call, stage: Stage) -> Any:
    extent = stage.extents.of(call.args[0])
    places = call.argument(1, "indices_or_sections")
    if extent is None or not extent.scaled or call.argument(2, "axis", 0) != 0:
        return PASS
    if isinstance(places, list):
        places = [
            _scale_slice(slice(None, place), extent.sample[0], extent.full[0])[0].stop
            for place in places
        ]
    elif at_full_size(places) > extent.sample[0]:
        return PASS
    places = at_full_size(places)
    return Ruling(
        lambda: np.array_split(call.args[0], places), lambda part: (len(part) * extent.row_ratio,)
    )


def _join_rows(call: Call, stage: Stage) -> Any:
    """Along the axis that is joined, the lengths add up."""
    parts = call.argument(0, "objs", call.kwargs.get("arrays"))
    if call.name == "append" and call.library == "numpy":
        parts = call.args[:2]
    tables = (
        [part for part in (parts.values() if isinstance(parts, dict) else parts) if shape_of(part)]
        if isinstance(parts, list | tuple | dict)
        else []
    )
    extents = [extent for table in tables if (extent := stage.extents.of(table))]
    listed = stage.extents.row_ratio(parts)
    if not extents or (listed == 1 and not any(extent.scaled for extent in extents)):
        return PASS
    flat = all(len(extent.sample) == 1 for extent in extents)
    default = {"hstack": 0 if flat else 1, "column_stack": 1, "append": None}.get(call.name, 0)
    axis = call.kwargs.get(
        "axis", call.args[1] if call.name == "concatenate" and len(call.args) > 1 else default
    )
    axis = int(axis == "columns") if isinstance(axis, str) else axis
    if axis is None:
        return Ruling(shape=(sum(extent.full_cells for extent in extents) * listed,))

    def shape(result: Any) -> tuple[float | None, ...]:
        lengths: list[float | None] = [None] * len(shape_of(result) or ())
        along = axis % len(lengths)
        lengths[along] = listed * sum(
            e.full[along]
            if len(e.full) == len(lengths) or (call.library == "pandas" and along == 0)
            else 1
            for e in extents
        )
        if along and (rows := len(result) if hasattr(result, "iloc") else 0) > max(
            e.sample[0] for e in extents
        ):
            # Aligned on an index: samples share fewer labels than the real tables do.
            lengths[0] = max(extent.full[0] for extent in extents) * min(1.0, rows)
        return tuple(lengths)

    rows = sum(extent.full[0] for extent in extents) * listed
    cause = (
        f"copies {round(len(tables) * listed):,} pieces, {round(rows):,} rows in all, while they "
        "are still held"
    )
    ruling = Ruling(shape=shape, cause=cause if axis == 0 else "")
    result = stage.measure(call, ruling)
    if axis == 0 and isinstance(result, pd.DataFrame) and listed == 1 and stage.words & _KEYED:
        stage.keys.stack(tables, result, round(rows))
    return result


RULES: Rules = [
    ("*", "__getitem__ __setitem__", _subscript),
    (
        "numpy pandas",
        "fill fill_diagonal copyto put place putmask shuffle __iadd__ __isub__ __imul__ "
        "__itruediv__ __ior__ at",
        _write_in_place,
    ),
    ("pandas", "head tail sample nlargest nsmallest limit", first_rows),
    ("numpy pandas pyarrow", "take", _take),
    ("pandas pyarrow", "dropna query filter drop_nulls drop_null", _drop_rows),
    ("numpy", "reshape", _reshape),
    ("numpy", "split array_split", _split),
    (
        "numpy pandas pyarrow scipy",
        "concat concatenate vstack hstack column_stack append concat_tables",
        _join_rows,
    ),
]
