"""Sizes a polars query that starts from a scan or ``.lazy()`` in the cell."""

from __future__ import annotations

import inspect
import sys
from dataclasses import replace
from typing import Any

from memguard.libraries.polars import compat
from memguard.libraries.polars.buffers import LINGERS, follow
from memguard.libraries.polars.values import columns_of, is_polars
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call, CannotTell
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.rules.adapter_failures import reported
from memguard.rehearsal.rules.lazy_plans import EagerResult, EagerRunner, QueryStep
from memguard.sizes import MB
from memguard.values.tables import all_rows
from memguard.words import names

NAME = "polars"
# A string is held as a view of this size, beside its text.
_VIEW_BYTES = 16

_SCANS = names("scan_csv scan_parquet scan_ipc")
_SINKS = names("sink_csv sink_parquet sink_ipc sink_ndjson")
_UNCHANGED = names("lazy collect cache clone") | _SINKS
_TUNING = names("cache low_memory rechunk parallel use_statistics retries memory_map")
_DESCRIBING = {"collect_schema": "schema"}
# Steps that take rows a batch at a time. Any other holds its input.
_STREAMED = names(
    "filter select with_columns drop rename cast head limit slice drop_nulls drop_nans fill_null "
    "fill_nan explode unnest unpivot concat group_by agg len count sum mean min max first last "
    "null_count with_row_index collect_schema top_k bottom_k"
).union(_UNCHANGED, _SCANS)
# Expressions that need a whole column or group at once, as polars prints them.
_WHOLE = tuple(
    f".{name}(" for name in names("median quantile over rank sort sort_by implode n_unique mode")
)
# Fitted to polars 2.2: what it starts with, what each thread holds, and a hash table's entry.
_START = 15 * MB
_ROWS_A_THREAD = 400_000
_TEXT_A_THREAD = 85 * MB
_GROUP_BYTES = 35
# The copies that a hash table makes of its rows. Any other step that holds its input has its own
# copies of that, and some bytes for each row.
_HASHED_COPIES, _HELD_COPIES, _HELD_ROW_BYTES = 2, 1.5, 12
_STREAMING_ERROR, _IN_MEMORY_ERROR = 1.7, 1.5


def engages(call: Call) -> bool:
    starts = call.name in _SCANS or (call.name == "lazy" and is_polars(call.receiver))
    return starts and call.library == "polars"


def node_of(_: Any) -> None:
    """Always None: a ``LazyFrame`` from an earlier cell is never followed."""


def column_bytes(table: Any) -> dict[Any, float]:
    return {
        column.name: column.estimated_size()
        + len(column) * _VIEW_BYTES * (str(column.dtype) == "String")
        for column in (columns_of(table) if is_polars(table) else ())
    }


def copy_of(result: EagerResult, *_: object) -> Any:
    return result.value[all_rows(result.value)]


def settle(
    result: Any, size: float, left: ByteRange, working: ByteRange, context: RunContext
) -> ByteRange:
    """Count the result.

    Nothing of the eager steps lingers in polars' allocator, but the query's buffers do.
    """
    context.ledger.add_unseen(ByteRange() - left)
    if not is_polars(result):
        return working
    context.ledger.add_unseen(working.times(LINGERS))
    follow(result, context, counted=True, total=size)
    return working.times(1 - LINGERS)


def computes(node: QueryStep) -> bool:
    if node.name in _SINKS and node.call and node.call.kwargs.get("lazy"):
        raise CannotRehearse("polars works this out lazily, where a rehearsal can't see")
    return node.name in _SINKS or node.name == "collect" or node.name in _DESCRIBING


def eager(call: Call, owner: Any, runner: EagerRunner) -> tuple[Any, float]:
    with reported(call, runner.context):
        return _step(call, owner, runner)


def _step(call: Call, owner: Any, runner: EagerRunner) -> tuple[Any, float]:
    if call.name in _SINKS:
        path = call.optional_argument("path") or call.first_argument()
        runner.method(call.site, owner.head(0), "write_parquet", path)
        return None, 0
    if call.name in _UNCHANGED:
        return owner, 0
    if call.name in _DESCRIBING:
        return getattr(owner, _DESCRIBING[call.name]), 0
    if owner is not None:
        if not hasattr(owner, call.name):
            raise CannotTell
        return runner.method(call.site, owner, call.name, *call.args, **call.kwargs), 0
    if call.name in _SCANS:
        reader = getattr(sys.modules["polars"], call.name.replace("scan", "read"))
        known = inspect.signature(reader).parameters
        options = {k: v for k, v in call.kwargs.items() if k in known or k not in _TUNING}
        call = Call.of(call.site, reader, call.args, options)
    return runner.perform(call), 0


def labels_in(arguments: list[Any]) -> set[Any] | None:
    """The columns that arguments name. None if one picks columns by a pattern or a type."""
    labels = {given for given in arguments if isinstance(given, str)}
    for expression in filter(_is_expression, arguments):
        if expression.meta.has_multiple_outputs():
            return None
        labels.update(expression.meta.root_names())
    return labels


def _is_expression(value: object) -> bool:
    return isinstance(value, sys.modules["polars"].Expr)


def working(steps: list[EagerResult], _: RunContext) -> ByteRange:
    """What a query needs beside its result. The high end is polars' in-memory engine."""
    polars, last = sys.modules["polars"], steps[-1]
    threads = polars.thread_pool_size()
    buffers = 0.0
    for step in (step for step in steps if step.node.name in _SCANS):
        if step.node.name == "scan_csv":
            buffers += min(sum(step.columns.values()), threads * _TEXT_A_THREAD)
        else:
            buffers += step.size * min(threads * _ROWS_A_THREAD / max(step.rows, 1), 1)
    # Of a sort, `head` keeps only the top rows as they go by.
    topped = [step.inputs[0] for step in steps if step.node.name in ("head", "limit")]
    held = (_held(s) for s in steps if s.node.name != "sort" or all(s is not t for t in topped))
    streamed = ByteRange.within(_START + buffers + sum(held), _STREAMING_ERROR)
    largest = sorted(step.size for step in steps if step.value is not last.value)[-2:]
    in_memory = streamed.at_least(ByteRange.within(_START + sum(largest), _IN_MEMORY_ERROR))
    engine = last.node.call.kwargs.get("engine", "auto") if last.node.call else "auto"
    streams_anyway = last.node.name != "collect" or compat.collects_by_streaming()
    if engine == "streaming" or (engine == "auto" and streams_anyway):
        return streamed
    return replace(in_memory, low=streamed.low)


def _held(step: EagerResult) -> float:
    call, inputs = step.node.call, step.tables
    if call is None or not inputs:
        return 0
    given = [*call.args, *call.kwargs.values()]
    given += [item for listed in given if isinstance(listed, list | tuple) for item in listed]
    whole = any(word in str(e) for e in filter(_is_expression, given) for word in _WHOLE)
    if step.node.name == "join":
        smaller = min(inputs, key=lambda table: table.size)
        return _HASHED_COPIES * smaller.size + smaller.rows * _GROUP_BYTES
    if whole or step.node.name not in _STREAMED:
        return _HELD_COPIES * sum(table.size for table in inputs) + inputs[0].rows * _HELD_ROW_BYTES
    grouped = step.inputs[0].node.name == "group_by"
    return _HASHED_COPIES * step.size + step.rows * _GROUP_BYTES if grouped else 0
