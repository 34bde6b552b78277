"""Sizes polars' eager calls by the buffers that are new in their results."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass
from typing import Any

from memguard.libraries.pandas import joins
from memguard.libraries.polars import buffers
from memguard.libraries.polars.values import is_polars
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, CannotTell, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.rules import positions
from memguard.rehearsal.rules.adapter_failures import checked
from memguard.rehearsal.rules.constructors import with_short_ranges
from memguard.rehearsal.sampling.provenance import WithoutNulls
from memguard.values import lazy_pandas as pd
from memguard.values.tables import tables_in
from memguard.words import count, names

_VIEWS = names("head tail slice limit")
_EXPORTS = names("to_arrow to_numpy to_pandas")
_BASIS = "its new buffers in a sample"
# Bytes for each row going in: row numbers, hashes and group lists.
_WORKING = {"join": 8, "sort": 16, "agg": 14, "unique": 24, "pivot": 24, "filter": 1}
# What any step needs beside its new buffers, as a share of them, and how far off it all may be.
_SPARE_SHARE, _WORKING_ERROR = 0.05, 1.8
# About what a distinct key adds to a result, which decides how closely the keys are counted.
_KEY_BYTES = 200
_MOST_KEY_COLUMNS = 6
# How far off a result's size may be where its rows can't be counted.
_UNCOUNTED_ERROR = 3


@dataclass(frozen=True)
class _GroupKeys:
    """The keys of a `group_by`, for the sample's rows."""

    keys: list[pd.Series]


@checked
def perform(call: Call, context: RunContext) -> Any:
    if call.library != "polars":
        return PASS
    if call.name.startswith(("collect", "sink_", "scan_", "fetch", "read_")):
        raise CannotRehearse("polars works this out lazily, where a rehearsal can't see")
    if call.name in ("__getattr__", "__len__"):
        return PASS
    call = with_short_ranges(call, context)
    if type(call.receiver).__name__ in ("Expr", "Col"):
        return call.run()
    for table in (table for operand in call.operands() for table in tables_in(operand)):
        buffers.follow(table, context, counted=False)
    try:
        override = _override(call, context)
    except (CannotTell, _query_error()):
        # Where the call names a column that isn't there, measuring raises what the cell would.
        override = SizeOverride(
            error_factor=_UNCOUNTED_ERROR if context.scaled_shapes.any_scaled else 1
        )
    result = context.measure(call, override)
    if call.name in ("group_by", "groupby") and is_polars(call.receiver):
        _note_grouping(call, context, result)
    if call.name in _EXPORTS and is_polars(call.receiver):
        _count_export(call.receiver, result, context)
    counted = call.name not in _VIEWS
    new = sum(buffers.follow(table, context, counted=counted) for table in tables_in(result))
    if is_polars(result):
        rows = max((shape.full[0] for shape in context.meter.scaled_shapes_of(call)), default=0)
        rows = max(rows, context.scaled_shapes.rows_of(result)) if call.name == "join" else rows
        working = _WORKING.get(call.name, 0) * rows + new * _SPARE_SHARE
        cause = override.cause or context.log.describe(result)
        context.add_working_memory(ByteRange.within(working, _WORKING_ERROR), cause, _BASIS, new)
    return result


def _query_error() -> type[Exception]:
    error: type[Exception] = sys.modules["polars"].exceptions.PolarsError
    return error


def _note_grouping(call: Call, context: RunContext, grouped: Any) -> None:
    named = (key for name, key in call.kwargs.items() if name != "maintain_order")
    # A wrong key raises an error only when the groups are used.
    with contextlib.suppress(_query_error()):
        if keys := _keys(call.receiver, [*call.args, *named]):
            context.attach(grouped, _GroupKeys(keys))


def _count_export(table: Any, result: Any, context: RunContext) -> None:
    """Count the buffers that polars allocates for another library's table."""
    if (scaled_shape := context.scaled_shapes.of(table)) is None:
        return
    kept, passing = (
        ByteRange.within(size * scaled_shape.ratio, scaled_shape.error_factor)
        for size in buffers.exported_bytes(table, result)
    )
    if kept.best or passing.best:
        context.ledger.add_unseen(kept, result)
        context.add_working_memory(passing, context.log.describe(result), _BASIS, kept.best)


def _keys(frame: Any, keys: Any) -> list[pd.Series]:
    """The columns that some names, expressions or lists of them give."""
    listed = [
        key for given in keys for key in (given if isinstance(given, list | tuple) else [given])
    ]
    return [column.to_pandas() for key in listed for column in frame.select(key).get_columns()]


def _override(call: Call, context: RunContext) -> SizeOverride:
    """The result's real shape, where that doesn't simply grow with the rows going in."""
    frame = call.receiver
    rows = context.scaled_shapes.rows_of(frame)
    grouping = context.attached(frame, _GroupKeys)
    override: Any = PASS
    if call.name == "join" and is_polars(frame):
        override = _join(call, context)
    elif grouping and call.name not in ("head", "tail", "map_groups"):
        keys = grouping.keys
        groups, error_factor = context.keys.distinct(keys, rows or len(keys[0]), _KEY_BYTES)
        cause = f"makes a row for each of {count(groups)} groups"
        override = SizeOverride(shape=(groups,), error_factor=error_factor, cause=cause)
    elif is_polars(frame) and rows > len(frame):
        override = _on_a_sample(call, context, rows)
    return override if isinstance(override, SizeOverride) else SizeOverride()


def _on_a_sample(call: Call, context: RunContext, rows: float) -> Any:
    frame = call.receiver if len(call.receiver.shape) == 2 else call.receiver.to_frame()

    def distinct(keys: Any) -> tuple[float, float]:
        columns = _keys(frame, [keys])
        return context.keys.distinct(columns, rows, _KEY_BYTES) if columns else (1, 1)

    def labels(chosen: Any, otherwise: list[str]) -> list[str]:
        return otherwise if chosen is None else list(frame.select(chosen).columns)

    if call.name in ("unique", "value_counts"):
        subset = call.optional_argument("subset")
        found, error_factor = distinct(labels(subset, frame.columns[:_MOST_KEY_COLUMNS]))
        return SizeOverride(shape=(found,), error_factor=error_factor)
    if call.name == "pivot":
        on = labels(call.argument("on"), [])
        used = {*on, *labels(call.kwargs.get("values"), [])}
        index = labels(call.kwargs.get("index"), [c for c in frame.columns if c not in used])
        (height, height_error), (width, width_error) = distinct(index), distinct(on)
        in_sample = frame.select(on).n_unique()
        return SizeOverride(
            shape=lambda wide: (height, wide.width * width / in_sample),
            error_factor=height_error * width_error,
            cause=f"{count(height)} rows x {count(width)} columns, filled or not",
        )
    if call.name == "to_dummies":
        encoded = labels(call.optional_argument("columns"), frame.columns)
        missing = sum(distinct(label)[0] - frame[label].n_unique() for label in encoded)
        return SizeOverride(shape=lambda wide: (rows, wide.width + missing), error_factor=1.1)
    if call.name in ("filter", "drop_nulls"):
        return SizeOverride(
            shape=lambda kept: (max(len(kept), 0.5) * rows / len(frame),), error_factor=1.05
        )
    if call.name in (*_VIEWS - {"slice"}, "sample"):
        return positions.first_rows(call, context)
    return PASS


def _join(call: Call, context: RunContext) -> Any:
    """Size a join with pandas' rule, which counts the keys of the same rows."""
    polars, how = sys.modules["polars"], call.argument("how", "inner")
    originals = (call.receiver, call.argument("other"))
    if how in ("semi", "anti") or not is_polars(originals[1]):
        return PASS
    on = call.argument("on")
    given = [call.kwargs.get(side) if on is None else on for side in ("left_on", "right_on")]
    labels = [_key_names(keys) for keys in given]
    tables = [frame.to_pandas() for frame in originals]
    for table, frame, keys in zip(tables, originals, labels, strict=True):
        if how != "cross" and not (keys and {*frame.columns} >= {*_listed(keys)}):
            raise CannotTell
        if scaled_shape := context.scaled_shapes.of(frame):
            context.scaled_shapes.remember(table, scaled_shape)
        # Unlike pandas, polars matches a null with nothing.
        if not (call.kwargs.get("nulls_equal") or call.kwargs.get("join_nulls")):
            context.attach(table, WithoutNulls(_listed(keys)))

    def run(*sides: Any) -> Any:
        left, right = (
            polars.from_pandas(side).cast(dict(original.schema))
            for side, original in zip(sides, originals, strict=True)
        )
        return call.on(left).with_argument("other", right).run()

    override = joins.join(context, tables, labels, how, run)
    override.working, override.hashing, override.ratio = ByteRange(), None, 1
    return override


def _listed(keys: Any) -> list[Any]:
    return list(keys) if isinstance(keys, list | tuple) else [keys]


def _key_names(keys: Any) -> Any:
    """A join's keys as the names of columns. Keys that are computed can't be counted."""
    if isinstance(keys, list | tuple):
        return [_key_names(key) for key in keys]
    if not isinstance(keys, sys.modules["polars"].Expr):
        return keys
    if not keys.meta.is_column():
        raise CannotTell
    return keys.meta.output_name()
