"""Tells from its text what the body of a loop or a branch does."""

from __future__ import annotations

import ast

from memguard.cells.bindings import root_name
from memguard.words import names

_MULTIPLYING = names(
    "concat concatenate crosstab explode get_dummies hstack merge ones outer pivot pivot_table "
    "read_csv read_parquet reindex repeat resample stack tile toarray todense unstack vstack "
    "fit fit_predict fit_transform train"
)


def may_be_large(branch: list[ast.stmt]) -> bool:
    called = (node.func for part in branch for node in ast.walk(part) if isinstance(node, ast.Call))
    return any(getattr(function, "attr", None) in _MULTIPLYING for function in called)


def is_an_append(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(_, "append" | "extend"))):
            return True
    return False


def is_stored_by_name(node: ast.AST) -> bool:
    stored = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
    return stored or any(word.arg == "inplace" for word in getattr(node, "keywords", ()))


def drains(nodes: list[ast.AST]) -> bool:
    """Whether it now and then empties something that it also fills."""
    filling = [node for node in nodes if not _is_a_clear(node)]
    return bool(_emptied_names(nodes) & set(changed_names(filling)))


def _is_a_clear(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(_, "clear"))):
            return True
    return False


def _emptied_names(nodes: list[ast.AST]) -> set[str | None]:
    """Names that are cleared or bound afresh, under a condition."""
    found = set()
    for branch in (node for node in nodes if isinstance(node, ast.If)):
        for node in ast.walk(branch):
            match node:
                case ast.Call(ast.Attribute(changed, "clear" | "pop" | "popleft")):
                    found.add(root_name(changed))
                case ast.Delete([changed]):
                    found.add(root_name(changed))
                case ast.Assign([ast.Name(name)], ast.List([]) | ast.Dict([]) | ast.Subscript()):
                    found.add(name)
    return found


def changed_names(nodes: list[ast.AST]) -> list[str]:
    """Names whose values a loop may grow: receivers, targets, and names that feed themselves."""
    found = []
    for node in nodes:
        match node:
            case ast.Expr(ast.Call(ast.Attribute() as changed)) | ast.AugAssign(changed):
                found.append(root_name(changed))
            case ast.Subscript(ctx=ast.Store()):
                found.append(root_name(node))
            case ast.Assign([ast.Name(name)], value):
                reused = any(getattr(inner, "id", None) == name for inner in ast.walk(value))
                found.append(name if reused else None)
    return [name for name in dict.fromkeys(found) if name]
