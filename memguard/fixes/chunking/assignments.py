"""Tells which statements change a chunk's frame in place as they would change the whole."""

from __future__ import annotations

import ast

from memguard.cells.bindings import root_name
from memguard.fixes.chunking.state import RowState


def changes_row_by_row(rows: RowState, statement: ast.stmt) -> bool:
    match statement:
        case ast.Assign([target], value) | ast.AugAssign(target, _, value):
            rows.wavering |= isinstance(getattr(statement, "op", None), ast.FloorDiv | ast.Mod)
            return _can_assign(rows, target, value)
        case ast.Delete([ast.Subscript(ast.Name(name), key)]):
            return name in rows.names and rows.is_labels(key)
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method)) as call):
            in_place = any(option.arg == "inplace" for option in call.keywords)
            return name in rows.names and in_place and rows.method(call, method)
    return False


def _can_assign(rows: RowState, target: ast.expr, value: ast.expr) -> bool:
    size = rows.sizes.get(root_name(target) or "")
    if root_name(target) not in rows.names or size is None or size.kind != "pandas.DataFrame":
        return False
    match target:
        case ast.Subscript(ast.Name() as table, key):
            return rows.is_labels(key) and rows.fills(table, value)
        case ast.Subscript(ast.Attribute(ast.Name(), "loc"), ast.Tuple([_, label]) as key):
            # pandas can't add a column this way to a chunk with no rows.
            located = rows.script.constant(label) in size.columns and rows.locates(key)
            rows.wavering = True
            return located and rows.is_value(value)
    return False
