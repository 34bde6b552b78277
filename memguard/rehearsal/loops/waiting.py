"""Tells a loop that ends by the clock, or once something outside has happened.

A rehearsal skips sleeps and works on samples, so it fits far more rounds into the same wait.
"""

from __future__ import annotations

import ast
import types

from memguard.cells.bindings import binds
from memguard.cells.parsing import called_name
from memguard.words import names

WAITING = names(
    "sleep time time_ns monotonic monotonic_ns perf_counter perf_counter_ns process_time"
    " now utcnow today"
)
ARITHMETIC = names("len int float min max abs round sum range")
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.NamedExpr)


def waits(function: object) -> bool:
    """Whether it sleeps or reads the clock."""
    is_native = type(function) in (types.BuiltinFunctionType, types.MethodType)
    return is_native and getattr(function, "__name__", "") in WAITING


def ends_by_a_call(loop: ast.For | ast.While) -> bool:
    """Whether a call's result decides when the loop ends, where a count alone would not."""
    inside = list(ast.walk(loop))
    deciding: list[ast.AST] = [loop.test] if isinstance(loop, ast.While) else []
    deciding += [node.test for node in inside if isinstance(node, ast.If) and _leaves(node)]
    assignments = [node for node in inside if isinstance(node, _ASSIGNMENTS)]
    for expression in deciding:
        for node in ast.walk(expression):
            if isinstance(node, ast.Call) and called_name(node) not in ARITHMETIC:
                return True
            if isinstance(node, ast.Name):
                feeding = [each for each in assignments if node.id in binds(each)]
                assignments = [each for each in assignments if each not in feeding]
                deciding += feeding
    return False


def _leaves(branch: ast.If) -> bool:
    return any(isinstance(node, ast.Break | ast.Return) for node in ast.walk(branch))
