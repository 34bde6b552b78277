"""Cells that are sure to take no memory to speak of, and so need no guard."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any

from memguard.rehearsal.plain_values import shape_of
from memguard.rehearsal.words import names

# So few operations can't make much of small values.
_MOST_NODES = 60
_LONGEST_TEXT = 1000
_SCALARS = (float, bool, type(None))
_SAFE_BUILTINS = names("abs bool float int len max min print repr str")
_HARMLESS = (
    ast.Assign, ast.AugAssign, ast.BinOp, ast.BoolOp, ast.Compare, ast.Delete, ast.Expr, ast.List,
    ast.Pass, ast.Tuple, ast.UnaryOp, ast.Add, ast.Sub, ast.Div, ast.FloorDiv, ast.boolop,
    ast.cmpop, ast.unaryop, ast.expr_context,
)  # fmt: skip


def is_inert(statements: Sequence[ast.AST], namespace: dict[str, Any]) -> bool:
    """Whether these only define functions, or add up and print numbers and short texts."""
    pending, assigned = list(reversed(statements)), set()
    for _ in range(_MOST_NODES):
        if not pending:
            return True
        match node := pending.pop():
            case ast.Constant(value) if _is_small(value):
                pass
            case ast.Name(name, ast.Store() | ast.Del()):
                assigned.add(name)
            case ast.Name(name) if name in namespace and _is_small(namespace[name]):
                pass
            case ast.Name(name) if name in assigned and name not in namespace:
                pass
            case ast.AugAssign(ast.Name(name), operation, value):
                pending += [ast.Name(name, ast.Load()), operation, value]
            case ast.Call(ast.Name(name), given, []) if name in _SAFE_BUILTINS:
                if name in namespace or name in assigned:
                    return False
                pending += given
            case ast.Attribute(ast.Name(name), "shape", ast.Load()) if _is_table(
                namespace.get(name)
            ):
                pass
            case ast.FunctionDef(name, arguments, _, [], None):
                assigned.add(name)
                pending += ast.iter_child_nodes(arguments)
            case ast.arg(_, None):
                pass
            case _ if isinstance(node, _HARMLESS):
                pending += reversed(list(ast.iter_child_nodes(node)))
            case _:
                return False
    return False


def _is_small(value: object) -> bool:
    if type(value) is int:
        return value.bit_length() <= 64
    return len(value) <= _LONGEST_TEXT if type(value) is str else type(value) in _SCALARS


def _is_table(value: object) -> bool:
    return type(value).__name__ in ("DataFrame", "Series", "ndarray") and bool(shape_of(value))
