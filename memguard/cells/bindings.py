"""Finds the names that a statement binds, and those whose values it changes in place."""

from __future__ import annotations

import ast
from collections.abc import Iterator

DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def _binding(node: ast.AST) -> str | None:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return name
        case ast.alias(name, alias):
            return (alias or name).partition(".")[0]
        case ast.ExceptHandler() | ast.MatchAs() | ast.MatchStar():
            return node.name
    return node.name if isinstance(node, DEFINITIONS) else None


def bound_anywhere(node: ast.AST) -> set[str]:
    """Names bound in any scope within a node."""
    return {name for inner in ast.walk(node) if (name := _binding(inner))}


def in_scope(node: ast.AST) -> Iterator[ast.AST]:
    """A node and those under it, without the insides of functions and classes."""
    yield node
    if not isinstance(node, (*DEFINITIONS, ast.Lambda)):
        for child in ast.iter_child_nodes(node):
            yield from in_scope(child)


def binds(*nodes: ast.AST) -> set[str]:
    """Names that statements bind or delete in their own scope."""
    inside = [inner for node in nodes for inner in in_scope(node)]
    targets = [inner.target for inner in inside if isinstance(inner, ast.comprehension)]
    private = {part for target in targets for part in ast.walk(target)}
    return {name for inner in inside if inner not in private and (name := _binding(inner))}


def changes_in_place(node: ast.AST) -> set[str]:
    """Names whose items or attributes a statement sets or deletes: ``df`` for ``df["a"] = 1``."""
    parts = (inner for inner in in_scope(node) if isinstance(inner, ast.Attribute | ast.Subscript))
    changed = (root_name(part) for part in parts if not isinstance(part.ctx, ast.Load))
    return set(filter(None, changed))


def binds_or_changes(node: ast.AST) -> set[str]:
    """Names that a statement binds, deletes or changes in place."""
    return binds(node) | changes_in_place(node)


def root_name(node: ast.AST) -> str | None:
    """``df`` for ``df.loc[mask].sum()``."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else None
