"""Keeps a loop's growth off the lines in it that only wait, print or count.

Memory is read as a loop ends, and goes to the line that ran last, whatever that line does.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from dataclasses import replace

from memguard.cells.parsing import Cell, called_name
from memguard.rehearsal.loops.waiting import WAITING
from memguard.rehearsal.model.findings import StatementSize

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
# What a reading of the clock is made of, such as `time.time() - start`.
_PLAIN = (ast.Call, ast.Attribute, ast.Name, ast.Load, ast.BinOp, ast.Sub)


def without_idle_lines(
    cell: Cell, sizings: Mapping[int, StatementSize]
) -> dict[int, StatementSize]:
    """The sizings, with those of a loop's idle lines given to its highest line that does work."""
    found = dict(sizings)
    indexes = {id(statement): index for index, statement in enumerate(cell.statements)}
    # Inner loops first, so that a figure stays in the loop that it came from.
    for loop in (each for each in reversed(cell.statements) if isinstance(each, _LOOPS)):
        inside = (indexes.get(id(node), -1) for node in ast.walk(loop))
        body = [index for index in inside if index in found and not found[index].unknown]
        simple = [index for index in body if not hasattr(cell.statements[index], "body")]
        idle = [i for i in simple if _is_idle(cell.statements[i]) and not found[i].cause]
        working = [index for index in simple if index not in idle]
        if not working:
            continue
        heir = max(working, key=lambda index: found[index].peak.best)
        for sizing in map(found.pop, idle):
            if sizing.peak.best > found[heir].peak.best:
                found[heir] = replace(found[heir], peak=sizing.peak, kept=sizing.kept)
    return found


def _is_idle(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Call() as call) | ast.Expr(ast.Await(ast.Call() as call)):
            inner = (node for node in ast.walk(call) if isinstance(node, ast.Call))
            does_work = any(called_name(each) not in ("print", "len", "round") for each in inner)
            return called_name(call) == "sleep" or not does_work
        case ast.Assign([ast.Name()], value):
            inside = list(ast.walk(value))
            calls = {called_name(node) for node in inside if isinstance(node, ast.Call)}
            return bool(calls) and calls <= WAITING and all(isinstance(n, _PLAIN) for n in inside)
        case ast.AugAssign(ast.Name(), ast.Add() | ast.Sub(), ast.Constant(int())):
            return True
    return isinstance(statement, ast.Pass | ast.Break | ast.Continue)
