"""Rules for picking rows by condition, or by a position that means a row of the real data."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.scaled_numbers import FEW_ROWS, SCALED, at_full_size, plain
from memguard.rehearsal.sampling.provenance import Provenance, WithoutNulls
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.rehearsal.sampling.wrappers import indexer_of
from memguard.values import lazy_pandas as pd
from memguard.values.tables import all_rows, is_table, shape_of, take_rows

# A piece this short is taken as it is, where the sample has room for it.
_SHORT_PIECE = 200
# The rows that are let through a filter which none passes.
_KEPT_OF_NONE = 4
# The error of a filter that one sampled row passes. It falls with the root of their number.
_ONE_ROW_ERROR = 0.7
# The error factor where no row passes.
_NONE_PASS_ERROR = 16
# The share of the rows that `dropna` is taken to keep, where only the sample is all gaps.
_KEPT_OF_GAPS, _KEPT_OF_GAPS_ERROR = 0.8, 1.4


@dataclass(frozen=True)
class PickedKeys:
    """Attached to a mask that picks keys which were found in the sample."""

    # The real rows that pass, as a share of what the sample's suggest.
    share: float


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


def _subscript(call: Call, context: RunContext) -> Any:
    container, key = call.args[:2]
    indexer, table = indexer_of(container)
    storing = call.name == "__setitem__"
    scaled_shape = context.scaled_shapes.of(table) if shape_of(table) else None
    if scaled_shape is None or not scaled_shape.scaled:
        return PASS
    keys = list(key) if type(key) is tuple else [key]
    by_label = indexer in ("loc", "at") or (
        not indexer and isinstance(table, pd.DataFrame | pd.Series)
    )
    if _is_mask(keys[0]) and not storing:
        return _filter(call, keys, scaled_shape, context)
    lengths: dict[int, float] = {}
    axis = 0
    for place, part in enumerate(keys):
        if part is Ellipsis:
            axis = len(scaled_shape.sample) - sum(later is not None for later in keys[place + 1 :])
        elif part is not None and axis < len(scaled_shape.sample):
            sample, full = scaled_shape.sample[axis], scaled_shape.full[axis]
            positional = indexer != "loc" or (axis == 0 and isinstance(table.index, pd.RangeIndex))
            if type(part) is slice and sample != full and positional and _is_positional(part):
                keys[place], length = scale_slice(part, sample, full)
                lengths[len(range(sample)[keys[place]])] = length
            elif sample != full and not by_label:
                keys[place] = _wrapped(part, sample)
            axis += 1
    call = replace(
        call, args=(container, tuple(keys) if type(key) is tuple else keys[0], *call.args[2:])
    )
    override = SizeOverride(call.run)
    if type(container) is np.ndarray and not storing and all(type(k) in (slice, int) for k in keys):
        # A view takes nothing, so whatever the interpreter allocates meanwhile isn't to be scaled.
        override.working = ByteRange()
    if lengths and not storing:
        override.shape = lambda result: tuple(lengths.pop(n, None) for n in shape_of(result) or ())
    try:
        return context.measure(call, override)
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
    return context.measure(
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


def _filter(
    call: Call, keys: list[Any], scaled_shape: ScaledShape, context: RunContext
) -> SizeOverride:
    mask = keys[0]
    kept = int(mask.sum())
    picked = context.attached(mask, PickedKeys)
    rows = kept * scaled_shape.row_ratio * (picked.share if picked else 1)
    error_factor = 1 + _ONE_ROW_ERROR * math.sqrt((1 - kept / max(len(mask), 1)) / max(kept, 1))
    if kept or len(mask) < 4 * _KEPT_OF_NONE:
        run = as_a_copy(call, len(mask))
        return SizeOverride(run, lambda result: _rows_first(result, rows, kept), error_factor)
    # No row of the sample passes. A few are let through, so that later lines have something to do.
    few = np.zeros(len(mask), bool)
    few[:: len(mask) // _KEPT_OF_NONE] = True
    rows, error_factor = scaled_shape.row_ratio / 2, _NONE_PASS_ERROR
    if context.counted_groups and Provenance.LOOKUP in context.scaled_shapes.provenance_of(mask):
        # A condition on its group can pass most of the real rows and none of a sample's.
        few, rows, error_factor = np.arange(len(mask)) % 2 == 0, scaled_shape.full[0] / 2, 2
        context.mark_rest_as_guessed()
    keys[0] = few
    key = tuple(keys) if type(call.args[1]) is tuple else few
    run = replace(call, args=(call.args[0], key)).run
    return SizeOverride(run, (rows,), error_factor, basis="no row of the sample passes the filter")


def as_a_copy(call: Call, rows: int) -> Callable[[], Any]:
    """Make a filter copy its rows even if all the sample's pass: pandas would share them."""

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


def first_rows(call: Call, context: RunContext) -> Any:
    """Scale the number of rows in `head(n)`, `sample(n)` and `nlargest(n)`."""
    scaled_shape = context.scaled_shapes.of(call.receiver) if is_table(call.receiver) else None
    number = call.optional_argument("n")
    if scaled_shape is None or not scaled_shape.scaled or not isinstance(number, int | np.integer):
        return PASS
    wanted = at_full_size(number)
    if call.kwargs.get("replace"):
        rows = context.scale.rows(wanted, 8 * scaled_shape.cells / max(scaled_shape.sample[0], 1))
        return SizeOverride(call.with_argument("n", rows).run, (wanted,))
    picked, length = scale_slice(slice(None, number), scaled_shape.sample[0], scaled_shape.full[0])
    return SizeOverride(call.with_argument("n", picked.stop).run, (length,))


def _take(call: Call, context: RunContext) -> Any:
    table, positions = call.receiver, call.optional_argument("indices")
    if not is_table(table) or context.scaled_shapes.row_ratio(table) == 1:
        return PASS
    if call.optional_argument("axis", 0) not in (0, "index", "rows"):
        return PASS
    return SizeOverride(call.with_argument("indices", _wrapped(positions, len(table))).run)


def _drop_labels(call: Call, context: RunContext) -> Any:
    """Drop rows by labels that the real table has, and its sample may lack."""
    table = call.receiver
    rows = context.scaled_shapes.rows_of(table) if is_table(table) else 0
    by_position = (
        call.optional_argument("axis", 0) in (0, "index", "rows") and "columns" not in call.kwargs
    )
    labels = call.kwargs.get("index", call.optional_argument("labels") if by_position else None)
    if labels is None or not rows or rows == len(table) or table.index.nlevels > 1:
        return PASS
    if table.index.dtype.kind in "iu" and np.asarray(labels).dtype.kind not in "iuf":
        return PASS  # A column's name, where `axis=1` has been forgotten.
    known = table.index.intersection(pd.Index(np.ravel(labels)))
    fewer = known if len(known) else table.index[len(table) // 2 :][: min(np.size(labels), 1)]
    return SizeOverride(
        call.with_argument("index" if "index" in call.kwargs else "labels", fewer).run
    )


def _drop_rows(call: Call, context: RunContext) -> Any:
    """Size `dropna` and `query` by the share of the sample's rows that they keep."""
    table = call.receiver
    scaled_shape = context.scaled_shapes.of(table) if is_table(table) else None
    if (
        scaled_shape is None
        or not scaled_shape.scaled
        or call.kwargs.get("axis", 0) not in (0, "index", "rows")
    ):
        return PASS
    result = context.measure(
        call,
        SizeOverride(
            as_a_copy(call, len(table)), lambda kept: (len(kept) * scaled_shape.row_ratio,)
        ),
    )
    if call.name == "dropna" and isinstance(result, pd.DataFrame) and {*call.kwargs} <= {"subset"}:
        labels = call.kwargs.get("subset")
        labels = result.columns if labels is None else labels
        context.attach(result, WithoutNulls([labels] if np.isscalar(labels) else list(labels)))
    if result is None or len(result) or len(table) < 4 * _KEPT_OF_NONE:
        return result
    if call.name == "dropna" and Provenance.GAPS in scaled_shape.provenance:
        # The gaps are likelier the sample's own, since nobody drops every row on purpose.
        whole = SizeOverride(
            lambda: take_rows(table, all_rows(table)),
            (scaled_shape.full[0] * _KEPT_OF_GAPS,),
            _KEPT_OF_GAPS_ERROR,
            ByteRange(),
        )
        return context.measure(call, whole)
    nothing = np.zeros(len(table), bool)
    again = Call(
        call.site, operator.getitem, call.module, "__getitem__", table, (table, nothing), {}
    )
    context.scaled_shapes.remember(
        nothing,
        ScaledShape(nothing.shape, scaled_shape.full[:1], provenance=scaled_shape.provenance),
    )
    return context.measure(again, _filter(again, [nothing], scaled_shape, context))


RULES: Rules = [
    ("*", "__getitem__ __setitem__", _subscript),
    ("pandas", "head tail sample nlargest nsmallest limit", first_rows),
    ("pandas", "drop", _drop_labels),
    ("numpy pandas pyarrow", "take", _take),
    ("pandas pyarrow", "dropna query filter drop_nulls drop_null", _drop_rows),
]
