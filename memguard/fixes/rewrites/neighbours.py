"""Compare rows with all others a block at a time, where only a summary of each row is kept."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from memguard.cells.bindings import binds
from memguard.cells.editing import STEP, Edit, argument, keyword
from memguard.cells.flow import Fate, free_names
from memguard.fixes.expressions import is_steady
from memguard.fixes.proposal import Proposal, joined, no_longer_made
from memguard.fixes.script import Script
from memguard.fixes.variables import assigned_name, without_deletions
from memguard.rehearsal.model.details import AllPairs
from memguard.words import names

_SUMMARIES = names("argmax argmin max min amax amin sum mean median std any all count_nonzero")
_ORDERINGS = names("argsort sort argpartition partition")
# These scale by statistics of all the rows that they are given.
_FITTED_METRICS = ("seuclidean", "mahalanobis", "se", "s", "mahal", "mah", "precomputed")
_BLOCK_SHARE_OF_FREE = 1 / 12
_LARGEST_BLOCK = 128_000_000


@dataclass
class _Comparison:
    """An expression that compares all pairs of rows."""

    node: ast.expr
    rows: ast.expr
    # The same comparison, for some of the rows: "{}" stands for them.
    before: str
    after: str
    row_bytes: float


def propose(script: Script) -> Iterator[Proposal]:
    for node in script.nodes():
        if (pairs := _pairs_at(script, node)) and (proposal := _in_blocks(script, pairs)):
            yield proposal
            return


def _pairs_at(script: Script, node: ast.AST) -> _Comparison | None:
    observation, result = script.seen(node), script.result(node)
    if not observation or not result or result.kind != "numpy.ndarray" or len(result.shape) != 2:
        return None
    if not script.is_notable(result.nbytes / 10):
        return None
    row_bytes = result.nbytes / result.shape[0]
    match node:
        case ast.BinOp(rows, ast.MatMult(), others) if is_steady(node):
            return _Comparison(node, rows, "", f" @ {script.atom(others)}", row_bytes)
        case ast.Call(function, [rows, *rest], options) if observation.detail(AllPairs):
            metrics = (observation.arguments.get(2), observation.arguments.get("metric"))
            steady = all(map(is_steady, (*node.args, *options)))
            if steady and not any(metric in _FITTED_METRICS for metric in metrics):
                against = [] if rest or keyword(node, "Y") else [rows]
                given = ", ".join(script.of(part) for part in (*against, *rest, *options))
                return _Comparison(node, rows, f"{script.of(function)}(", f", {given})", row_bytes)
    return None


def _in_blocks(script: Script, pairs: _Comparison) -> Proposal | None:
    first = script.flow.statement_of(pairs.node)
    if not script.flow.runs_once(pairs.node) or not script.stands_alone(first):
        return None
    start, block, numpy = script.fresh("start"), script.fresh("block"), script.module("numpy")
    room = min(script.forecast.budget.free * _BLOCK_SHARE_OF_FREE, _LARGEST_BLOCK)
    step = max(int(float(f"{room / pairs.row_bytes:.0e}")), 1)
    rows = script.atom(pairs.rows)
    inside = [f"{block} = {pairs.before}{rows}[{start} : {start} + {step}]{pairs.after}"]
    name = assigned_name(first) if getattr(first, "value", None) is pairs.node else None
    edits: list[Edit] = [script.in_place_of(first)] if name else []
    statements = script.flow.block_of(first)[script.flow.block_of(first).index(first) + 1 :]
    lists: list[str] = []
    changed: set[str] = set()
    for statement in statements if name else [first]:
        uses = [n for n in ast.walk(statement) if n is pairs.node or getattr(n, "id", 0) == name]
        summaries = [_summary(script, use) for use in uses]
        if (filler := _diagonal(script, statement, name)) and not free_names(filler) & changed:
            inside.append(f"{numpy}.fill_diagonal({block}[:, {start}:], {script.of(filler)})")
            edits.append(script.in_place_of(statement))
        elif isinstance(statement, ast.Assign | ast.Expr) and all(summaries):
            for use, summary in zip(uses, filter(None, summaries), strict=True):
                if free_names(summary) & changed:
                    return None
                lists.append(
                    script.fresh(f"{assigned_name(statement) or 'row'}_parts{len(lists) or ''}")
                )
                code = script.of(summary, [script.replace(use, block)])
                inside.append(
                    f"{lists[-1]}.append({code}{'.copy()' * isinstance(summary, ast.Subscript)})"
                )
                edits.append(script.replace(summary, f"{numpy}.concatenate({lists[-1]})"))
            changed |= binds(statement)
        else:
            break
        last = statement
    if not lists:
        return None
    fate = script.flow.fate(name, last) if name else Fate.GONE
    if fate is Fate.USED or (
        name
        and any(script.flow.may_read(n, name) and name not in free_names(n) for n in statements)
    ):
        return None
    loop = f"for {start} in range(0, {rows}.shape[0], {step}):"
    lines = [
        *(f"{parts} = []" for parts in lists),
        loop,
        *(STEP + line for line in inside),
        f"del {block}",
    ]
    edits += [script.before(first, lines), *without_deletions(script, [name or ""], last)]
    lost = no_longer_made(script, [name] if name and fate is Fate.LEFT else [])
    changes = joined(lost, "rounding may differ, and so may the choice between near ties")
    return Proposal("Compare the rows in blocks", edits, changes)


def _diagonal(script: Script, statement: ast.stmt, name: str | None) -> ast.expr | None:
    match statement:
        case ast.Expr(ast.Call(function, [ast.Name(filled), value], [])) if filled == name:
            single = script.result(value) is None and name not in free_names(value)
            return value if single and script.function(function) == "numpy.fill_diagonal" else None
    return None


def _summary(script: Script, node: ast.AST) -> ast.expr | None:
    """The expression around a use of the matrix that leaves a few values for each row."""
    parent = script.parents[node]
    outer = script.parents.get(parent)
    match parent:
        case ast.UnaryOp(ast.USub()):
            return _summary(script, parent)
        case ast.BinOp(left, _, right) | ast.Compare(left, _, [right]):
            other = script.constant(right if left is node else left)
            return _summary(script, parent) if isinstance(other, int | float) else None
        case ast.Subscript(owner, ast.Tuple([ast.Slice(None, None, None), columns]), ast.Load()):
            if owner is not node or not isinstance(columns, ast.Slice | ast.Constant | ast.UnaryOp):
                return None
            return _summary(script, parent) or parent
        case ast.Attribute(_, method) if isinstance(outer, ast.Call) and outer.func is parent:
            return _along_rows(script, outer, method, 0)
        case ast.Call(function, [first, *_]) if first is node:
            library, _, method = script.function(function).partition(".")
            return _along_rows(script, parent, method, 1) if library == "numpy" else None
    return None


def _along_rows(script: Script, call: ast.Call, method: str, position: int) -> ast.expr | None:
    given = argument(call, position + ("partition" in method), "axis")
    axis = script.constant(given) if given else -1 if method in _ORDERINGS else None
    in_place = position == 0 and method in ("sort", "partition")
    if axis not in (1, -1) or in_place or keyword(call, "out"):
        return None
    if method in _ORDERINGS:
        return _summary(script, call)
    return call if method in _SUMMARIES else None
