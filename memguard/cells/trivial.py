"""Decides whether a cell is sure to take next to no memory, and so needs no guard."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Sequence
from typing import Any

from memguard.cells.constants import shape_of
from memguard.cells.walk import walk
from memguard.values.table_types import table_type_of
from memguard.words import names

# So few operations can't make much of small values.
_MOST_NODES = 59
_LONGEST_TEXT = 1000
_SCALARS = (float, bool, type(None))
_SAFE_BUILTINS = names("abs bool float int len max min print repr str")
_HARMLESS = (
    ast.Assign, ast.AugAssign, ast.BinOp, ast.BoolOp, ast.Compare, ast.Delete, ast.Expr, ast.List,
    ast.Pass, ast.Tuple, ast.UnaryOp, ast.Add, ast.Sub, ast.Div, ast.FloorDiv, ast.boolop,
    ast.cmpop, ast.unaryop, ast.expr_context,
)  # fmt: skip


def is_trivial(statements: Sequence[ast.AST], namespace: dict[str, Any]) -> bool:
    """Whether these only define functions, or add up and print numbers and short texts."""
    assigned: set[str] = set()
    return walk(statements, lambda node: _parts_to_check(node, namespace, assigned), _MOST_NODES)


def _parts_to_check(
    node: ast.AST, namespace: dict[str, Any], assigned: set[str]
) -> Iterable[ast.AST] | None:
    """None for a node that may take memory, whatever its parts are."""
    match node:
        case ast.Constant(value) if _is_small(value):
            return ()
        case ast.Name(name, ast.Store() | ast.Del()):
            assigned.add(name)
            return ()
        case ast.Name(name):
            known = _is_small(namespace[name]) if name in namespace else name in assigned
            return () if known else None
        case ast.AugAssign(ast.Name(name), operation, value):
            return value, operation, ast.Name(name, ast.Load())
        case _ if isinstance(node, _HARMLESS):
            return ast.iter_child_nodes(node)
        case ast.Call(ast.Name(name), given, []) if name in _SAFE_BUILTINS:
            return None if name in namespace or name in assigned else given
        case ast.Attribute(ast.Name(name), "shape", ast.Load()) if _is_table(namespace.get(name)):
            return ()
        case ast.FunctionDef(name, arguments, _, [], None):
            assigned.add(name)
            return ast.iter_child_nodes(arguments)
        case ast.arg(_, None):
            return ()
    return None


def _is_small(value: object) -> bool:
    if type(value) is int:
        return value.bit_length() <= 64
    return len(value) <= _LONGEST_TEXT if type(value) is str else type(value) in _SCALARS


def _is_table(value: object) -> bool:
    return table_type_of(type(value)) is not None and bool(shape_of(value))
