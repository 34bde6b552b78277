"""Scan a file with polars, so that it reads only what a chain of steps keeps."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.fixes.flow import Fate, binds
from memguard.fixes.proposal import Proposal, joined
from memguard.fixes.script import Script
from memguard.fixes.text import Edit
from memguard.fixes.variables import assigned_name, count_mentions
from memguard.rehearsal.words import names

_READERS = ("polars.read_csv", "polars.read_parquet", "polars.read_ndjson", "polars.read_ipc")
# The options that scanning takes too.
_OPTIONS = names(
    "separator has_header null_values n_rows skip_rows try_parse_dates schema schema_overrides "
    "infer_schema_length ignore_errors decimal_comma quote_char hive_partitioning"
)
_REDUCING = names("filter select drop head limit agg len sum mean min max unique drop_nulls")
_LAZY = _REDUCING | names("with_columns group_by rename sort cast fill_null")


def propose(script: Script) -> Iterator[Proposal]:
    edits: list[Edit] = []
    lost = []
    for node in script.nodes():
        if not isinstance(node, ast.Call) or script.function(node.func) not in _READERS:
            continue
        if len(node.args) != 1 or {option.arg for option in node.keywords} - _OPTIONS:
            continue
        end, methods = _chain(script, node)
        statement = script.flow.statement_of(node)
        name = assigned_name(statement) if getattr(statement, "value", None) is end else None
        later = script.flow.neighbours(statement)[1][:1]
        if name and later and (use := _only_use(script, name, later[0])):
            further, more = _chain(script, use)
            rebound = name in binds(later[0])
            if more and (rebound or script.flow.fate(name, later[0]) is not Fate.USED):
                end, methods = further, methods + more
                lost += [f"`{name}` is a LazyFrame"] * (not rebound)
        if set(methods) & _REDUCING and methods[-1] != "group_by":
            scan = script.function(node.func).replace(
                "polars.read", f"{script.module('polars')}.scan"
            )
            edits.append(script.replace(node.func, scan))
            edits.append(Edit(script.end(end), script.end(end), '.collect(engine="streaming")'))
    changes = joined(*lost, "groups may come out in another order, and sums may round differently")
    yield Proposal("Scan it lazily", edits, changes)


def _chain(script: Script, node: ast.expr) -> tuple[ast.expr, list[str]]:
    """The last of the calls after ``node`` that a LazyFrame has too, and their names."""
    methods = []
    while isinstance(method := script.parents[node], ast.Attribute) and method.attr in _LAZY:
        call = script.parents[method]
        if not isinstance(call, ast.Call):
            break
        node = call
        methods.append(method.attr)
    return node, methods


def _only_use(script: Script, name: str, statement: ast.stmt) -> ast.Name | None:
    if count_mentions(script, statement, name) != 1 + (name in binds(statement)):
        return None
    uses = (n for n in ast.walk(statement) if isinstance(n, ast.Name) and n.id == name)
    return next((use for use in uses if isinstance(use.ctx, ast.Load)), None)
