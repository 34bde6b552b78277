"""Reads a mapped function's source for whether it matters how the rows are cut into parts."""

from __future__ import annotations

import ast

from memguard.cells.bindings import binds, in_scope
from memguard.cells.editing import argument
from memguard.cells.flow import free_names
from memguard.cells.functions import definition_of, is_own
from memguard.fixes.script import UNKNOWN, Script
from memguard.fixes.side_effects import Function, changes_nothing

# They give one item for each of their arguments' items, whatever the others are.
_ITEM_BY_ITEM = ("zip", "map", "list", "pipe", "array", "stack")


def _definition(script: Script, node: ast.expr | None) -> Function | None:
    if isinstance(node, ast.Lambda):
        return node
    if not isinstance(node, ast.Name):
        return None
    shown = [n for n in script.parents if isinstance(n, ast.FunctionDef) and n.name == node.id]
    if shown:
        return shown[0] if len(shown) == 1 else None
    value = script.lookup(node)
    return definition_of(value) if is_own(value) else None


def _statements(function: Function) -> list[ast.stmt]:
    return function.body if isinstance(function.body, list) else [ast.Return(function.body)]


def goes_row_by_row(script: Script, node: ast.expr | None) -> bool:
    """Whether a batched function only ever takes its batch's rows one at a time."""
    function = _definition(script, node)
    if node is None or function is None or not function.args.args:
        return False
    # The variables that hold several rows, or something for each of them.
    lists = {function.args.args[0].arg}
    for statement in _statements(function):
        match statement:
            case ast.Assign([ast.Name(name)], value) if _is_by_row(value, lists):
                lists.add(name)
            case ast.Assign([ast.Name(name)], ast.List([])):
                lists.add(name)
            case ast.For(_, source, _, []) if _is_by_row(source, lists):
                if not _only_appends(statement, lists):
                    return False
            case ast.Return(ast.expr() as value):
                return _is_by_row(value, lists) and changes_nothing(script, node)
            case _ if not isinstance(statement, ast.Assign | ast.Expr):
                return False
            case _ if (free_names(statement) | binds(statement)) & lists:
                return False
    return False


def _is_by_row(node: ast.expr, lists: set[str]) -> bool:
    match node:
        case ast.Name(name) | ast.Subscript(ast.Name(name), ast.Constant(str())):
            return name in lists
        case ast.Dict(_, values):
            return all(_is_by_row(value, lists) for value in values)
        case ast.ListComp(item, [first, *others]):
            inside = [item, *first.ifs, *others]
            return _is_by_row(first.iter, lists) and not any(free_names(n) & lists for n in inside)
        case ast.Call(function, given, options):
            called = getattr(function, "attr", None) or getattr(function, "id", "")
            rows = given[1:] if called == "map" else given
            if any(free_names(part) & lists for part in (function, *options)):
                return False
            return called in _ITEM_BY_ITEM and all(_is_by_row(one, lists) for one in rows)
    return False


def _only_appends(loop: ast.For, lists: set[str]) -> bool:
    """Whether all that one round of a loop leaves for the next is what it adds to the lists."""
    assigned, unset = binds(*loop.body), binds(*loop.body) - binds(loop.target)
    for statement in loop.body:
        inner = list(in_scope(statement))
        adding = [n.value for n in inner if getattr(n, "attr", "") in ("append", "extend")]  # type: ignore[attr-defined]
        read = {n.id for n in inner if isinstance(n, ast.Name) and n not in adding}
        own = binds(statement.target) if isinstance(statement, ast.For) else set()
        if read & lists or (free_names(statement) - own) & unset:
            return False
        if any(isinstance(n, ast.Break | ast.Return) for n in inner):
            return False
        if any(getattr(owner, "id", "") not in lists | assigned for owner in adding):
            return False
        unset -= binds(statement) if isinstance(statement, ast.Assign) else set()
    return True


def gives_fixed_fields(script: Script, node: ast.expr | None) -> bool:
    """Whether a function returns, for every row, a Series with the same labels."""
    function = _definition(script, node)
    if function is None:
        return False
    *earlier, last = _statements(function)
    if any(isinstance(n, ast.Return) for statement in earlier for n in in_scope(statement)):
        return False
    match last:
        case ast.Return(ast.Call(maker) as call) if script.function(maker) == "pandas.Series":
            data, labels = argument(call, 0, "data"), argument(call, 1, "index")
        case _:
            return False
    if labels is not None:
        return not free_names(labels) & binds(function.args, *earlier)
    if isinstance(data, ast.Dict):
        return all(script.constant(key) is not UNKNOWN for key in data.keys)
    return isinstance(data, ast.List | ast.Tuple)
