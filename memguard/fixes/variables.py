"""Edits that do away with one of the cell's variables."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable

from memguard.cells.bindings import binds
from memguard.cells.editing import Edit
from memguard.cells.flow import free_names, straight
from memguard.fixes.script import Script


def assigned_name(statement: ast.AST | None) -> str | None:
    """``df`` for ``df = ...``."""
    match statement:
        case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name), _, ast.expr()):
            return name
    return None


def value_given(statement: ast.stmt, name: str) -> ast.expr | None:
    """The expression that a statement assigns to a name, alone or as in ``a, b = [], []``."""
    match statement:
        case ast.Assign(_, value) | ast.AnnAssign(_, _, value) if assigned_name(statement) == name:
            return value
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = zip(targets, values, strict=True)
            return next((v for target, v in pairs if getattr(target, "id", "") == name), None)
    return None


def last_mention(script: Script, name: str, before: ast.stmt) -> ast.stmt | None:
    earlier = reversed(script.flow.neighbours(before)[0])
    return next((s for s in earlier if script.flow.mentions([s], name)), None)


def without_statement(script: Script, statement: ast.stmt) -> Edit:
    if script.stands_alone(statement) and len(script.flow.block_of(statement)) > 1:
        return script.in_place_of(statement)
    rest = script.text[script.end(statement) :]
    if rest.startswith("; ") and rest[2:3].strip() not in ("", "#"):
        return Edit(script.start(statement), script.end(statement) + 2, "")
    return script.replace(statement, "pass")


def without_names(script: Script, statement: ast.stmt, names: Collection[str]) -> Edit:
    """Take names out of an assignment or a `del`, and the statement too if that empties it."""

    def others(nodes: Iterable[ast.expr], targets: Iterable[ast.expr]) -> str:
        pairs = zip(nodes, targets, strict=True)
        return ", ".join(script.of(n) for n, t in pairs if getattr(t, "id", "") not in names)

    match statement:
        case ast.Delete([ast.Tuple(targets) | ast.List(targets)]) | ast.Delete(targets):
            # The `del` would have removed an older value too, and must not fail if there is none.
            older = sorted(
                n for n in binds(statement) if n in names and _is_old(script, n, statement)
            )
            names = set(names) - set(older)
            gap = f"\n{script.indent(statement)}" if script.stands_alone(statement) else "; "
            emptied = f"{' = '.join(older)} = None{gap}" if older else ""
            if rest := others(targets, targets):
                return script.replace(statement, f"{emptied}del {rest}")
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
            if rest := others(targets, targets):
                return script.replace(statement, f"{rest} = {others(values, targets)}")
    return without_statement(script, statement)


def _is_old(script: Script, name: str, deletion: ast.stmt) -> bool:
    """Whether a name may have a value other than the one that a rewrite does away with."""
    scope = script.flow.scope_of(deletion)
    if name in (script.namespace if isinstance(scope, ast.Module) else _parameters(scope)):
        return True
    earlier = (s for s in straight(scope.body) if script.start(s) < script.start(deletion))
    return sum(name in binds(s) and name not in free_names(s) for s in earlier) > 1


def has_value(script: Script, name: str, before: ast.stmt) -> bool:
    """Whether a name may hold a value before a statement, which a failure there would leave."""
    scope = script.flow.scope_of(before)
    if not isinstance(scope, ast.Module):
        return any(isinstance(n, ast.Global) and name in n.names for n in ast.walk(scope))
    earlier = (s for s in script.nodes() if script.end(s) <= script.start(before))
    return name in script.namespace or any(name in binds(s) for s in earlier)


def _parameters(scope: ast.AST) -> set[str]:
    return {node.arg for node in ast.walk(scope) if isinstance(node, ast.arg)}


def without_deletions(script: Script, names: Collection[str], after: ast.stmt) -> list[Edit]:
    """A `del` of a variable that is no longer made would fail."""
    found = {node for name in names for node in script.flow.deletions(name, after)}
    return [without_names(script, node, names) for node in found]


def is_empty_list(script: Script, node: ast.expr | None) -> bool:
    match node:
        case ast.List([]):
            return True
        case ast.Call(function, [], []):
            return script.function(function) == "builtins.list"
    return False


def appended(statement: ast.stmt, name: str) -> ast.expr | None:
    """``item`` for ``name.append(item)`` and ``name += [item]``."""
    match statement:
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(owner), "append"), [item], [])):
            return item if owner == name and not isinstance(item, ast.Starred) else None
        case ast.AugAssign(ast.Name(owner), ast.Add(), ast.List([item])):
            return item if owner == name and not isinstance(item, ast.Starred) else None
    return None


def count_mentions(script: Script, node: ast.AST, name: str) -> int:
    """How often code names a variable. A mention that isn't in plain sight counts as many."""
    plain = [n for n in ast.walk(node) if isinstance(n, ast.Name)]
    hidden = any(n.id != name and script.flow.may_read(n, name) for n in plain)
    return sum(n.id == name for n in plain) + 100 * hidden
