"""What narrower types would do to the cell's own code."""

from __future__ import annotations

import ast
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from memguard.fixes.flow import names_in
from memguard.fixes.proposal import joined, listed
from memguard.fixes.script import Script
from memguard.fixes.text import Edit
from memguard.rehearsal.words import names

_GROWING_CALLS = names(
    "prod cumprod square power pow mul multiply dot matmul outer cumsum left_shift"
)
_WIDE = {"int64": '"int32", "int64"', "float64": '"float32", "float64"'}
# The room that a narrowed column has above its largest value.
_ROOM = 100


@dataclass
class Effects:
    # Integer columns that must stay wide.
    wide: list[Any] = field(default_factory=list)
    edits: list[Edit] = field(default_factory=list)
    caveat: str = ""


def effects_of(script: Script, integers: Collection[Any], had_narrow: bool) -> Effects:
    """``integers`` are the columns that would become int32."""
    effects, sources = Effects(), _sources(script, integers)
    kept, unsure = None, None
    for node in script.nodes():
        if isinstance(node, ast.expr | ast.AugAssign) and _may_overflow(script, node):
            if found := [c for c in integers if c in _columns_in(script, node, sources)]:
                effects.wide += [column for column in found if column not in effects.wide]
                kept = kept or node
            elif integers and (result := script.result(node)) and "int64" in result.dtypes:
                unsure = unsure or node
    effects.edits = _mended_selections(script)
    stay = "stays" if len(effects.wide) == 1 else "stay"
    effects.caveat = joined(
        f"{listed(effects.wide)} {stay} 64-bit, as {script.quote(kept)} could overflow"
        if kept
        else "",
        f"{script.quote(unsure)} may overflow int32 without an error" if unsure else "",
        "`select_dtypes` now takes all 32-bit columns too" * (bool(effects.edits) and had_narrow),
    )
    return effects


def _may_overflow(script: Script, node: ast.AST) -> bool:
    match node:
        case ast.BinOp(left, operator, right) | ast.AugAssign(left, operator, right):
            if isinstance(operator, ast.Pow | ast.LShift | ast.MatMult):
                return not isinstance(script.constant(right), float)
            factors = [script.constant(left), script.constant(right)]
            if isinstance(operator, ast.Add | ast.Sub):
                return any(type(f) is int and abs(f) > 2**30 for f in factors)
            return isinstance(operator, ast.Mult) and _factor(script, node) > _ROOM // 2
        case ast.Call(ast.Attribute(_, name)):
            return name in _GROWING_CALLS
    return False


def _factor(script: Script, node: ast.AST) -> float:
    """The most that an expression multiplies a column by: 0 if it makes floats of it."""
    match node:
        case ast.BinOp(left, ast.Mult(), right) | ast.AugAssign(left, ast.Mult(), right):
            for number, other in ((left, right), (right, left)):
                value, table = script.constant(number), script.result(number)
                if isinstance(value, float) or (table and "float64" in table.dtypes[:1]):
                    return 0
                if isinstance(value, int):
                    return abs(value) * _factor(script, other)
            return float("inf")
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return _factor(script, left) + _factor(script, right)
    return 1


def _columns_in(script: Script, node: ast.AST, sources: dict[Any, set[Any]]) -> set[Any]:
    words: set[Any] = set(names_in(node))
    for inner in ast.walk(node):
        if isinstance(inner, ast.Subscript):
            key = script.constant(inner.slice)
            words.update(k for k in (key if isinstance(key, list) else [key]) if isinstance(k, str))
        elif isinstance(inner, ast.Attribute):
            words.add(inner.attr)
    return set().union(*(sources.get(word, ()) for word in words))


def _sources(script: Script, integers: Collection[Any]) -> dict[Any, set[Any]]:
    """For each column or variable that the cell computes, the integer columns that went into it."""
    sources = {column: {column} for column in integers}
    for node in script.nodes():
        if isinstance(node, ast.Assign):
            target, result = node.targets[0], script.result(node.value)
            if result and (len(result.shape) > 1 or not "".join(result.dtypes).startswith("int")):
                continue
            label = script.constant(target.slice) if isinstance(target, ast.Subscript) else None
            label = label if isinstance(label, str) else getattr(target, "id", "")
            sources.setdefault(label, set()).update(_columns_in(script, node.value, sources))
    return sources


def _mended_selections(script: Script) -> list[Edit]:
    """``select_dtypes(int)`` takes int32 too, but ``select_dtypes("int64")`` doesn't."""
    edits = []
    for node in script.nodes():
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "select_dtypes":
            for given in (*node.args, *(option.value for option in node.keywords)):
                items = given.elts if isinstance(given, ast.List | ast.Tuple) else [given]
                for item in items:
                    name = script.constant(item)
                    name = (
                        name if isinstance(name, str) else script.function(item).rpartition(".")[2]
                    )
                    if both := _WIDE.get(name):
                        edits.append(script.replace(item, f"[{both}]" if item is given else both))
    return edits
