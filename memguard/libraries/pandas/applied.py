"""Rules for `apply` and `map` with a function that is slow, or keeps something as it goes."""

from __future__ import annotations

import itertools
import pickle
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.cells.functions import own_functions_of
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops import trials
from memguard.rehearsal.loops.holders import (
    Holder,
    holders_among,
    name_of,
    reached_from,
    word_store_of,
)
from memguard.rehearsal.loops.keyed import key_columns, plain_rows, whole_columns
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.model.details import KeptState, SeriesPerRow
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.sizes import format_size
from memguard.values import lazy_pandas as pd
from memguard.values.tables import Array, take_rows
from memguard.words import count

_FIRST_ROWS = 4
# With fewer rows, pandas' own allocations would hide those for the rows.
_ENOUGH_ROWS = 256
# The share of the time that is left which the sample's rows may take.
_TIME_SHARE = 0.1
# How many times slower a function is while its allocations are traced.
_TRACING_SLOWDOWN = 3
_FUNCTION = ("func", "arg")
_NAMES = "apply map applymap progress_apply progress_map"
_RESULTS_INSPECTED = 64
# The error of a trial on one row. It falls with the square root of the rows.
_ONE_ROW_ERROR = 0.5


def _applied(call: Call, context: RunContext) -> Any:
    table, function = call.receiver, call.optional_argument(_FUNCTION)
    if not isinstance(table, pd.Series | pd.DataFrame):
        return PASS
    by_column = table.ndim == 2 and "apply" in call.name and call.name != "applymap"
    if by_column and call.argument("axis", 0) not in (1, "columns"):
        return PASS
    scaled_shape = context.scaled_shapes.of(table)
    own = callable(function) and (word_store_of(function) or any(own_functions_of(function)))
    if not own or scaled_shape is None or len(table) <= 8 * _FIRST_ROWS:
        return PASS
    rows, holders = scaled_shape.full[0], holders_among(reached_from({name_of(function): function}))

    def run(positions: Array) -> Any:
        return call.on(table.iloc[positions]).run()

    items = trials.TrialItems(len(table), rows, run, lambda _: [])
    lengths = [holder.length() for holder in holders]
    fewer = _affordable_rows(call, context, items)
    gains = [holder.length() - before for holder, before in zip(holders, lengths, strict=True)]
    grew = [holder for holder, gain in zip(holders, gains, strict=True) if gain > 1]
    growth = None
    # A list that grows does so for the sample's rows too, and is measured with them.
    if any(holder.kind != "items" for holder in grew):
        items = _with_keys(items, table, holders[gains.index(max(gains))], max(gains), context)
        growth = trials.growth_of(context, call.site, function, items)
    positions = items.positions(0, fewer) if fewer < len(table) else np.arange(len(table))
    if growth:
        # The function has then met these rows, and keeps nothing more of them.
        with trials.apart(context):
            run(positions)
    basis = f"tried on {count(fewer)} of {count(rows)} rows"
    override = SizeOverride(shape=(rows,), basis=basis, by_row=True)
    if fewer < min(_ENOUGH_ROWS, len(table)) and (quick := _replayed(call, context, positions)):
        result = context.measure(quick, override)
    else:
        result = _on_some_rows(call, context, positions, override, scaled_shape)
    if growth:
        state = growth.after(rows)
        context.ledger.add_unseen(state)
        context.log.reach(context.log.recent_peak + state)
        cause = f"{growth.cause(name_of(function))}: {format_size(state.best)} in all"
        context.add_working_memory(ByteRange(), cause, growth.basis(rows), state.best * 2)
        plain = _is_plain(result.to_numpy(object).ravel()[:_RESULTS_INSPECTED].tolist())
        override.details.append(KeptState(growth.holder, growth.kind, state.best, plain))
    elif grew:
        added = context.log.recent_peak.best
        context.log.explain(
            added, f"`{grew[0].label}` keeps something of every row", override.basis
        )
    _describe(call, context, result, override.details)
    return result


def _with_keys(
    items: trials.TrialItems, table: Any, holder: Holder, gained: int, context: RunContext
) -> trials.TrialItems:
    """The items as the columns that the holder's keys come from, which can be counted whole."""
    columns = [table]
    if table.ndim == 2:
        places = key_columns(holder, gained, table.iloc[items.positions(0, 2 + _FIRST_ROWS)])
        texts = [n for n, value in enumerate(table.iloc[0]) if isinstance(value, str)]
        longest = sorted(texts, key=lambda place: len(table.iat[0, place]))[-1:]
        columns = [table.iloc[:, place] for place in places or longest]
    if not columns:
        return items

    def values(positions: Array) -> list[Any]:
        return plain_rows([column.iloc[positions] for column in columns])

    return replace(items, values=values, whole=whole_columns(context, columns))


def _affordable_rows(call: Call, context: RunContext, items: trials.TrialItems) -> int:
    """The sample's length, halved until the function gets through it in time."""
    key = ("halvings", context.sites[call.site])
    with trials.apart(context):
        # The first call may load something.
        items.run(items.positions(0, 1))
        seconds = []
        for start, stop in ((1, 2), (2, 2 + _FIRST_ROWS)):
            began = Clock.now()
            items.run(items.positions(start, stop))
            seconds.append(Clock.now() - began)
    each = max(seconds[1] - seconds[0], 1e-7) / (_FIRST_ROWS - 1)
    affordable = (context.clock.deadline - Clock.now()) * _TIME_SHARE / (each * _TRACING_SLOWDOWN)
    needed = max(0, int(np.ceil(np.log2(items.count / max(affordable, 1)))))
    # The same share in every run, so that they line up.
    halvings = context.config.passes.setdefault(key, needed)
    return max(items.count >> max(halvings, needed - 1), _FIRST_ROWS)


def _replayed(call: Call, context: RunContext, positions: Array) -> Call | None:
    """The call with a quick function, which gives copies of a few of the real results."""
    function, results = call.argument(_FUNCTION), []

    def recording(*args: Any, **kwargs: Any) -> Any:
        results.append(function(*args, **kwargs))
        return results[-1]

    some = call.on(call.receiver.iloc[positions]).with_argument(_FUNCTION, recording)
    with trials.apart(context):
        working = trials.probe(context, lambda: some.run().shape).working
        if not all(map(_is_plain, results)):
            results.clear()
            return None
        # What the function holds too, as a memo does, is not made again for each row.
        replies = [
            pickle.dumps(results[n]) if sys.getrefcount(results[n]) == 2 else (results[n],)
            for n in range(len(results))
        ]
    context.add_working_memory(ByteRange.within(working), "", "tried on a few rows")
    cycle = itertools.cycle(replies)

    def replay(*_: object, **__: object) -> Any:
        reply = next(cycle)
        return pickle.loads(reply) if isinstance(reply, bytes) else reply[0]

    return call.with_argument(_FUNCTION, replay)


def _on_some_rows(
    call: Call,
    context: RunContext,
    positions: Array,
    override: SizeOverride,
    scaled_shape: ScaledShape,
) -> Any:
    """The result for a few rows, repeated to the length of the sample."""
    table = call.receiver
    override.run = lambda: _without_waiting(call)
    if len(positions) == len(table):
        return context.measure(call, override)
    some = table.iloc[positions]
    context.scaled_shapes.remember(some, replace(scaled_shape, sample=some.shape))
    call, override.error_factor = call.on(some), 1 + _ONE_ROW_ERROR / len(some) ** 0.5
    few = context.measure(call, override)
    if len(few) != len(some):
        return few
    result = take_rows(few, np.arange(len(table)) % len(few)).set_axis(table.index)
    spread = ScaledShape(
        result.shape, (scaled_shape.full[0], *result.shape[1:]), override.error_factor
    )
    context.scaled_shapes.remember(result, spread)
    context.scaled_shapes.mark(result, context.scaled_shapes.provenance_of(few))
    context.ledger.add(result, spread)
    context.ledger.close_pool(spread.row_ratio)
    return result


def _is_plain(value: Any) -> bool:
    """Whether a result holds nothing of the library that made it."""
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or isinstance(value, str | bytes | int | float | np.generic | np.ndarray)


def _without_waiting(call: Call) -> Any:
    with trials.unhindered():
        return call.run()


def _describe(call: Call, context: RunContext, result: Any, details: list[object]) -> None:
    if isinstance(result, pd.DataFrame) and "apply" in call.name and call.name != "applymap":
        rows = context.scaled_shapes.rows_of(result)
        cause = f"a Series is made for each of {count(rows)} rows, and all are held at once"
        step = context.log.sizing()
        context.log.explain(context.log.recent_peak.high, cause, step.basis, evidence=step.evidence)
        numeric = all(getattr(dtype, "kind", "O") in "if" for dtype in result.dtypes)
        details.append(SeriesPerRow(rows, numeric and bool(result.notna().all(axis=None))))
    context.log.forget_observation(call)
    context.log.observe(call, result, *details)


RULES: Rules = [("pandas", _NAMES, _applied)]
