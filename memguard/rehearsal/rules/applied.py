"""pandas' `apply` and `map` with a function that is slow, or that keeps something as it goes."""

from __future__ import annotations

import contextlib
import itertools
import pickle
import sys
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import Array, take_rows
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.clock import Clock
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.functions import own_functions_of
from memguard.rehearsal.repeats import trials
from memguard.rehearsal.repeats.holders import (
    Holder,
    holders_among,
    is_pipeline,
    name_of,
    reached_from,
)
from memguard.rehearsal.repeats.keyed import key_columns, plain_rows, whole_columns
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count
from memguard.sizes import format_size

_FIRST_ROWS = 4
# With fewer rows, pandas' own allocations would hide those for the rows.
_TELLING_ROWS = 256
# Of the time that is left, for the sample's rows. Tracing makes them several times slower.
_SHARE, _TRACED = 0.1, 3
_NAMES = "apply map applymap progress_apply progress_map"


def _applied(call: Call, stage: Stage) -> Any:
    table, function = call.receiver, call.argument(0, "func", call.kwargs.get("arg"))
    if not isinstance(table, pd.Series | pd.DataFrame) or not stage.direction.forked:
        return PASS
    by_column = table.ndim == 2 and "apply" in call.name and call.name != "applymap"
    if by_column and call.argument(1, "axis", 0) not in (1, "columns"):
        return PASS
    extent = stage.extents.of(table)
    own = callable(function) and (is_pipeline(function) or any(own_functions_of(function)))
    if not own or extent is None or len(table) <= 8 * _FIRST_ROWS:
        return PASS
    rows, holders = extent.full[0], holders_among(reached_from({name_of(function): function}))

    def run(positions: Array) -> Any:
        return call.on(table.iloc[positions]).run()

    items = trials.Items(len(table), rows, run, lambda _: [])
    lengths = [holder.length() for holder in holders]
    fewer = _affordable_rows(call, stage, items)
    gains = [holder.length() - before for holder, before in zip(holders, lengths, strict=True)]
    grew = [holder for holder, gain in zip(holders, gains, strict=True) if gain > 1]
    growth = None
    # A list that grows does so for the sample's rows too, and is measured with them.
    if any(holder.kind != "items" for holder in grew):
        items = _with_keys(items, table, holders[gains.index(max(gains))], max(gains), stage)
        growth = trials.growth_of(stage, call.site, function, items)
    positions = items.positions(0, fewer) if fewer < len(table) else np.arange(len(table))
    if growth:
        # The function has then met these rows, and keeps nothing more of them.
        with trials.apart(stage):
            run(positions)
    ruling = Ruling(shape=(rows,), basis=f"tried on {count(fewer)} of {count(rows)} rows")
    if fewer < min(_TELLING_ROWS, len(table)) and (quick := _replayed(call, stage, positions)):
        result = stage.measure(quick, ruling)
    else:
        result = _on_some_rows(call, stage, positions, ruling, extent)
    if growth:
        state = growth.after(rows)
        stage.ledger.add_unseen(state)
        stage.log.reach(stage.log.recent_peak + state)
        cause = f"{growth.cause(name_of(function))}: {format_size(state.best)} in all"
        stage.use_briefly(Amount(), cause, growth.basis(rows), state.best * 2)
        ruling.facts.update(holder=growth.holder, holder_kind=growth.kind, state=state.best)
        ruling.facts["plain_results"] = _is_plain(result.to_numpy(object).ravel()[:64].tolist())
    elif grew:
        added = stage.log.recent_peak.best
        stage.log.explain(added, f"`{grew[0].label}` keeps something of every row", ruling.basis)
    _describe(call, stage, result, ruling.facts)
    return result


def _with_keys(
    items: trials.Items, table: Any, holder: Holder, gained: int, stage: Stage
) -> trials.Items:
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

    return replace(items, values=values, whole=whole_columns(stage, columns))


def _affordable_rows(call: Call, stage: Stage, items: trials.Items) -> int:
    """The sample's length, halved until the function gets through it in time."""
    key = ("halvings", stage.sites[call.site])
    with trials.apart(stage):
        # The first call may load something.
        items.run(items.positions(0, 1))
        seconds = []
        for start, stop in ((1, 2), (2, 2 + _FIRST_ROWS)):
            began = Clock.now()
            items.run(items.positions(start, stop))
            seconds.append(Clock.now() - began)
    each = max(seconds[1] - seconds[0], 1e-7) / (_FIRST_ROWS - 1)
    affordable = (stage.clock.deadline - Clock.now()) * _SHARE / (each * _TRACED)
    needed = max(0, int(np.ceil(np.log2(items.count / max(affordable, 1)))))
    # The same share in every run, so that they line up.
    halvings = stage.direction.passes.setdefault(key, needed)
    return max(items.count >> max(halvings, needed - 1), _FIRST_ROWS)


def _replayed(call: Call, stage: Stage, positions: Array) -> Call | None:
    """The call with a quick function, which gives copies of a few of the real results."""
    keyword = "arg" if "arg" in call.kwargs else "func"
    function, results = call.argument(0, keyword), []

    def recording(*args: Any, **kwargs: Any) -> Any:
        results.append(function(*args, **kwargs))
        return results[-1]

    some = call.on(call.receiver.iloc[positions]).with_argument(0, keyword, recording)
    with trials.apart(stage):
        working = trials.probe(stage, lambda: some.run().shape).working
        if not all(map(_is_plain, results)):
            results.clear()
            return None
        # What the function holds too, as a memo does, is not made again for each row.
        replies = [
            pickle.dumps(results[n]) if sys.getrefcount(results[n]) == 2 else (results[n],)
            for n in range(len(results))
        ]
    stage.use_briefly(Amount.within(working), "", "tried on a few rows")
    cycle = itertools.cycle(replies)

    def replay(*_: object, **__: object) -> Any:
        reply = next(cycle)
        return pickle.loads(reply) if isinstance(reply, bytes) else reply[0]

    return call.with_argument(0, keyword, replay)


def _on_some_rows(
    call: Call, stage: Stage, positions: Array, ruling: Ruling, extent: Extent
) -> Any:
    """The result for a few rows, repeated to the length of the sample."""
    table = call.receiver
    ruling.run = lambda: _without_waiting(call)
    if len(positions) == len(table):
        return stage.measure(call, ruling)
    some = table.iloc[positions]
    stage.extents.remember(some, replace(extent, sample=some.shape))
    call, ruling.doubt = call.on(some), 1 + 0.5 / len(some) ** 0.5
    few = stage.measure(call, ruling)
    if len(few) != len(some):
        return few
    result = take_rows(few, np.arange(len(table)) % len(few)).set_axis(table.index)
    spread = Extent(result.shape, (extent.full[0], *result.shape[1:]), ruling.doubt)
    stage.extents.remember(result, spread)
    stage.ledger.add(result, spread)
    stage.ledger.close_pool(spread.row_ratio)
    return result


def _is_plain(value: Any) -> bool:
    """Whether a result holds nothing of the library that made it."""
    if type(value) in (list, tuple, set, dict):
        return all(map(_is_plain, value.items() if type(value) is dict else value))
    return value is None or isinstance(value, str | bytes | int | float | np.generic | np.ndarray)


def _without_waiting(call: Call) -> Any:
    with trials.unhindered():
        return call.run()


def _describe(call: Call, stage: Stage, result: Any, facts: dict[str, object]) -> None:
    if isinstance(result, pd.DataFrame) and "apply" in call.name and call.name != "applymap":
        rows = stage.extents.rows_of(result)
        cause = f"a Series is made for each of {count(rows)} rows, and all are held at once"
        sizing = stage.log.sizing()
        stage.log.explain(stage.log.recent_peak.high, cause, sizing.basis, evidence=sizing.evidence)
        with contextlib.suppress(TypeError):
            numeric = all(dtype.kind in "if" for dtype in result.dtypes)
            facts["same_numbers"] = numeric and bool(result.notna().all(axis=None))
        facts["series_rows"] = rows
    stage.log.forget_sighting(call)
    stage.log.sight(call, result, facts)


RULES: Rules = [("pandas", _NAMES, _applied)]
