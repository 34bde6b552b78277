"""Whether an expression surely makes a new array, which nothing else can change later."""

from __future__ import annotations

import ast

from memguard.cells.bindings import DEFINITIONS, binds, in_scope
from memguard.cells.editing import keyword
from memguard.cells.flow import COMPREHENSIONS, LOOPS, Fate
from memguard.fixes.script import Script
from memguard.fixes.variables import value_given
from memguard.words import names

# Their functions give new arrays, but for the views.
_LIBRARIES = names("numpy scipy cv2 PIL skimage imageio matplotlib librosa")
_VIEWS = names(
    "asarray asanyarray ascontiguousarray asfortranarray atleast_1d atleast_2d atleast_3d reshape "
    "ravel squeeze expand_dims transpose swapaxes moveaxis rollaxis flip fliplr flipud rot90 diag "
    "diagonal real imag broadcast_to frombuffer split array_split sliding_window_view as_strided"
)
_NEW_FROM_ANY_OWNER = names(
    "copy astype flatten toarray random rand randn randint integers normal uniform standard_normal"
)
_MOST_STEPS = 12


def is_new(script: Script, node: ast.expr | None, steps: int = _MOST_STEPS) -> bool:
    if not steps:
        return False
    match node:
        case ast.BinOp() | ast.UnaryOp() | ast.Compare():
            return True
        case ast.Subscript(whole) | ast.Attribute(whole):
            return is_new(script, whole, steps - 1)
        case ast.Name():
            return is_new(script, _only_value(script, node), steps - 1)
        case ast.Call(function) if not any(keyword(node, n) for n in ("out", "dst", "copy")):
            library, _, name = script.function(function).partition(".")
            if results := results_of(script, function):
                return all(is_new(script, result, steps - 1) for result in results)
            if library in _LIBRARIES:
                viewed = node.args[0] if node.args else None
                return name not in _VIEWS or is_new(script, viewed, steps - 1)
            if isinstance(function, ast.Attribute):
                return function.attr in _NEW_FROM_ANY_OWNER or is_new(script, function, steps - 1)
    return False


def results_of(script: Script, function: ast.expr) -> list[ast.expr | None]:
    """What a function that the cell shows may return. A decorator may keep it, as a cache does."""
    named = getattr(function, "id", None)
    found = [n for n in script.parents if isinstance(n, ast.FunctionDef) and n.name == named]
    inside = [node for one in found for statement in one.body for node in in_scope(statement)]
    results = [node.value for node in inside if isinstance(node, ast.Return)]
    return [None] if any(one.decorator_list for one in found) else results


def _only_value(script: Script, use: ast.Name) -> ast.expr | None:
    """What a variable was given in this very round or call, if this is its last use."""
    flow, name = script.flow, use.id
    statement = flow.statement_of(use)
    ends = isinstance(statement, ast.Return) or name in binds(statement)
    if not ends and flow.fate(name, statement) is Fate.USED:
        return None
    for node in flow.ancestors(use):
        if isinstance(node, (*COMPREHENSIONS, *LOOPS, *DEFINITIONS)):
            break
        earlier = flow.neighbours(node)[0] if isinstance(node, ast.stmt) else []
        for given in reversed(earlier):
            if name in binds(given) and not isinstance(given, ast.AugAssign):
                return value_given(given, name)
    return None
