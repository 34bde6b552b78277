"""Reads a mapped function's source for what a trial on a few items can't show.

A trial shows what the function does to those items. A later one may take another branch, or be
changed by an assignment that left the first as it was.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from memguard.cells.bindings import binds, in_scope, root_name
from memguard.cells.editing import keyword
from memguard.cells.flow import COMPREHENSIONS
from memguard.cells.functions import definition_of, own_functions_of
from memguard.cells.parsing import called_name
from memguard.fixes.expressions import TEXT_METHODS, is_steady
from memguard.fixes.script import Script
from memguard.fixes.variables import value_given
from memguard.words import names

Function = ast.FunctionDef | ast.Lambda

# Calls that give an object of the function's own, which it may then change.
_MAKING = names(
    "list dict set bytearray Counter defaultdict sorted copy deepcopy split zeros ones empty full "
    "array arange zeros_like ones_like empty_like default_rng RandomState Random clone"
)
_READING = TEXT_METHODS | _MAKING | names(
    "print isinstance bool any all enumerate get items values count astype isna notna isnan "
    "ValueError TypeError KeyError Series"
)  # fmt: skip
_BRANCHING = (ast.If, ast.IfExp, ast.BoolOp, ast.While, ast.Try, ast.Match)
_JUMPS = (ast.Return, ast.Continue, ast.Break)


def _functions_reached(script: Script, node: ast.AST) -> list[Function] | None:
    """The user's functions that code may call. None if the source of one is gone."""
    found: list[Function] = []
    reached: set[str] = set()
    shown: set[str] = set()
    waiting = [node]
    while waiting:
        code = waiting.pop()
        found += [inner for inner in ast.walk(code) if isinstance(inner, ast.Lambda)]
        new = script.flow.reads(code) - reached
        reached |= new
        for inner in script.nodes():
            match inner:
                case ast.FunctionDef(name) | ast.ClassDef(name) if name in new:
                    members = inner.body if isinstance(inner, ast.ClassDef) else [inner]
                    found += [member for member in members if isinstance(member, ast.FunctionDef)]
                    shown.add(name)
                # A `partial` or an instance that the cell makes brings its functions with it.
                case ast.Assign([ast.Name(name)], value) if name in new:
                    waiting.append(value)
    for name in sorted(reached - shown):
        for function in own_functions_of(script.namespace.get(name)):
            if (definition := definition_of(function)) is None:
                return None
            found.append(definition)
    return found


def changes_nothing(script: Script, node: ast.AST) -> bool:
    """Whether the user's functions that code reaches write only to objects that they made."""
    functions = _functions_reached(script, node)
    if functions is None:
        return False
    own = {function.name for function in functions if isinstance(function, ast.FunctionDef)}
    untried = {
        called_name(call) for function in functions for call in _untried_calls(function)
    } & own
    return not any(
        _may_change(function, own, is_tried=getattr(function, "name", "") not in untried)
        for function in functions
    )


def _may_change(function: Function, own: set[str], *, is_tried: bool) -> bool:
    if getattr(function, "name", "") == "__init__":
        return False
    made = _own_objects(function)
    unsure = set(_untried_calls(function))
    for node in ast.walk(function):
        match node:
            case ast.Global() | ast.Nonlocal():
                return True
            case ast.Subscript(_, _, ast.Store() | ast.Del()) | ast.Attribute(_, _, ast.Store()):
                if root_name(node) not in made:
                    return True
            case ast.AugAssign(ast.Name(name)) if name not in made:
                return True
            # A call whose result is dropped is there for what it changes.
            case ast.Expr(ast.Call() as call) if called_name(call) not in ("print", "sleep", *own):
                if root_name(call.func) not in made:
                    return True
            case ast.Call(func) if root_name(func) not in made:
                if keyword(node, "inplace") or keyword(node, "out"):
                    return True
                known = called_name(node) in _READING | own or is_steady(ast.Call(func, [], []))
                if not known and (node in unsure or not is_tried):
                    return True
    return False


def _own_objects(function: Function) -> set[str]:
    """The variables that only ever hold something that the function has just made."""
    body = function.body if isinstance(function.body, list) else []
    statements = [n for top in body for n in in_scope(top) if isinstance(n, ast.stmt)]
    foreign = binds(function.args)
    given: set[str] = set()
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign):
            for name in binds(statement):
                (given if _is_new(value_given(statement, name)) else foreign).add(name)
        elif not isinstance(statement, ast.AugAssign):
            parts = [getattr(statement, "target", None), *getattr(statement, "items", ())]
            foreign |= binds(*filter(None, parts))
    return given - foreign


def _is_new(node: ast.expr | None) -> bool:
    if isinstance(node, ast.Call):
        return called_name(node) in _MAKING or called_name(node)[:1].isupper()
    literal = ast.Constant | ast.JoinedStr | ast.List | ast.Dict | ast.Set | ast.BinOp
    return isinstance(node, literal | ast.UnaryOp | ast.ListComp | ast.DictComp | ast.SetComp)


def _untried_calls(node: ast.AST, *, is_sure: bool = True) -> Iterator[ast.Call]:
    """The calls that only some items reach."""
    if isinstance(node, ast.Call) and not is_sure:
        yield node
    filtered = isinstance(node, COMPREHENSIONS) and any(part.ifs for part in node.generators)
    has_jumped = False
    for child in ast.iter_child_nodes(node):
        heads = child is getattr(node, "test", None) or isinstance(child, ast.comprehension)
        branches = (isinstance(node, _BRANCHING) or filtered) and not heads
        skipped = has_jumped and isinstance(child, ast.stmt)
        yield from _untried_calls(child, is_sure=is_sure and not branches and not skipped)
        has_jumped |= any(isinstance(inner, _JUMPS) for inner in in_scope(child))
