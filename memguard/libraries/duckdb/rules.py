"""Fetches the first rows of a query's result, and counts the rest."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from memguard.cells.functions import REHEARSED_FILE
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values.tables import is_table, shallow_bytes, shape_of, take_rows
from memguard.words import count, names

_CELL_BYTES = 32
_VIEWS = """
    SELECT view_name, list(column_name ORDER BY column_index)
    FROM duckdb_views() JOIN duckdb_columns() ON table_oid = view_oid
    WHERE temporary AND regexp_matches(coalesce(sql, ''), '^$|_scan[(][)]') GROUP BY view_name
"""
_QUERY = re.compile(r"\s*\(?\s*(select|with|from|pivot|unpivot)\b", re.IGNORECASE)


def _variables() -> dict[str, Any]:
    """Those of the code that is making the call."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename != REHEARSED_FILE:
        frame = frame.f_back
    return {**frame.f_globals, **frame.f_locals} if frame else {}


def _sample(table: Any, context: RunContext) -> Any:
    """A sample of a table that only a query's text names, which has therefore been left whole."""
    shape = shape_of(table) if is_table(table) and not context.scaled_shapes.knows(table) else None
    if (
        not shape
        or context.scale.rows(shape[0], shallow_bytes(table) / max(shape[0], 1)) == shape[0]
    ):
        return table
    sample = take_rows(table, context.scale.positions(shape[0]))
    context.scaled_shapes.remember(sample, ScaledShape(shape_of(sample) or (), shape))
    return sample


def _registered(
    connection: Any, words: set[str], variables: dict[str, Any]
) -> Iterator[tuple[str, Any]]:
    """The registered tables among ``words``. DuckDB doesn't hand them back, so columns tell."""
    if not hasattr(connection, "register"):
        return
    tables = [value for value in variables.values() if is_table(value)]
    for view, columns in connection.sql(_VIEWS).fetchall():
        alike = [t for t in tables if list(map(str, getattr(t, "columns", ()))) == columns]
        if view in words and alike:
            yield view, max(alike, key=len)


def _query(call: Call, context: RunContext) -> Any:
    text = call.args[0] if call.args else None
    if not isinstance(text, str):
        return PASS
    function = call.function
    if call.name == "execute" and _QUERY.match(text) and len(call.args) == 1 and call.receiver:
        function = call.receiver.sql  # Its result can be cut short.
    variables, words = _variables(), set(re.findall(r"\w+", text))
    named = {word: _sample(variables[word], context) for word in words & variables.keys()}
    connection = call.receiver or sys.modules["duckdb"].default_connection()
    for view, table in _registered(connection, words, variables):
        named[view] = _sample(table, context)
        connection.register(view, named[view])
    queries = context.state_of(_Queries)
    queries.note_samples(named.values(), context)
    if queries.sample is not None and not _QUERY.match(text):
        raise CannotRehearse("it stores a table in DuckDB, of which the rehearsal has a sample")
    # DuckDB finds a table among the variables of the code that calls it.
    scope = {**named, "_query": function, "_call": call}
    result = context.measure(
        call, SizeOverride(lambda: eval("_query(*_call.args, **_call.kwargs)", scope))
    )
    queries.latest[id(call.receiver)] = result
    return result


class _Queries:
    """Each connection's latest result, and a sample that DuckDB has been given, if any."""

    def __init__(self) -> None:
        self.latest: dict[int, Any] = {}
        self.sample: Any = None

    def note_samples(self, values: Iterable[Any], context: RunContext) -> None:
        samples = [v for v in (self.sample, *values) if context.scaled_shapes.row_ratio(v) > 1]
        self.sample = max(samples, key=context.scaled_shapes.rows_of, default=None)


def _register(call: Call, context: RunContext) -> Any:
    context.state_of(_Queries).note_samples(call.args, context)
    return PASS


def _fetch(call: Call, context: RunContext) -> Any:
    queries = context.state_of(_Queries)
    result: Any = call.receiver
    result = result if hasattr(type(result), "limit") else queries.latest.get(id(result))
    if not hasattr(type(result), "limit"):
        return PASS
    if queries.sample is not None:
        # The sample is an operand, so that two runs show how the result grows with it.
        return context.measure(
            replace(call, args=(queries.sample,)), SizeOverride(call.on(result).run)
        )
    [(rows,)] = context.measure(call, SizeOverride(result.aggregate("count(*)").fetchall))
    fewer = context.scale.rows(rows, _CELL_BYTES * len(result.columns))
    cause = f"fetches {count(rows)} rows, outside DuckDB's own limit"
    return context.measure(
        call, SizeOverride(call.on(result.limit(fewer)).run, (rows,), cause=cause)
    )


_RULES = {
    **dict.fromkeys(names("sql query execute from_query"), _query),
    **dict.fromkeys(names("register from_df from_arrow"), _register),
    **dict.fromkeys(names("df to_df fetchdf fetch_df fetchall fetchnumpy pl"), _fetch),
    **dict.fromkeys(names("to_arrow_table fetch_arrow_table"), _fetch),
}


def _perform(call: Call, context: RunContext) -> Any:
    # DuckDB 2 gives its functions other names than those that they are called by.
    name = re.sub(r"^(_connection|_relation|module)_", "", call.name)
    rule = _RULES.get(name) if call.library == "duckdb" else None
    return rule(replace(call, name=name), context) if rule else PASS


RULE_SET = RuleSet(perform=_perform)
