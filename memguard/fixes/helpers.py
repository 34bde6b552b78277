"""Functions from earlier cells, copied above a cell so that a rewrite can edit them too."""

from __future__ import annotations

import ast
import builtins
import os
import types
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memguard.cells.bindings import bound_anywhere
from memguard.cells.flow import names_in
from memguard.cells.functions import definition_of, is_own, source_of

_MOST_HELPERS = 20
_MISSING = object()


@dataclass(frozen=True)
class Helper:
    """The source of a function from an earlier cell, which a rewrite may copy and edit."""

    name: str
    text: str
    # Where its definition begins in the cell or file that it came from.
    line: int


def helpers_of(tree: ast.Module, namespace: dict[str, Any]) -> list[Helper]:
    """The functions that a cell reaches, and that would behave the same if it defined them."""
    found: dict[str, Helper] = {}
    waiting, taken = sorted(names_in(tree)), bound_anywhere(tree)
    while waiting and len(found) < _MOST_HELPERS:
        name = waiting.pop()
        function: Any = namespace.get(name)
        if name in found or name in taken or not is_own(function):
            continue
        definition = definition_of(function)
        if not isinstance(definition, ast.FunctionDef) or definition.name != name:
            continue
        if definition.col_offset or not _is_portable(function, definition, namespace):
            continue
        lines = source_of(function).split("\n")[definition.lineno - 1 : definition.end_lineno]
        found[name] = Helper(name, "\n".join(lines) + "\n", definition.lineno)
        waiting += sorted(names_in(definition))
        taken |= set().union(*map(bound_anywhere, [definition.args, *definition.body]))
    return [helper for helper in found.values() if helper.name not in taken]


def _is_portable(
    function: types.FunctionType, definition: ast.FunctionDef, namespace: dict[str, Any]
) -> bool:
    if definition.decorator_list or function.__closure__ or vars(function):
        return False
    if function.__globals__ is not namespace:
        sets_globals = any(isinstance(node, ast.Global) for node in ast.walk(definition))
        if sets_globals or not _is_as_written(function):
            return False
        theirs = function.__globals__
        for name in names_in(definition) - bound_anywhere(definition):
            default = getattr(builtins, name, _MISSING)
            if theirs.get(name, default) is not namespace.get(name, default):
                return False
    return all(_still_gives(*pair, namespace) for pair in _defaults(function, definition))


def _is_as_written(function: types.FunctionType) -> bool:
    """Its file may have been edited since it was imported."""
    if not os.path.isfile(function.__code__.co_filename):
        return True
    with warnings.catch_warnings(), suppress(SyntaxError):
        warnings.simplefilter("ignore")
        module = compile(source_of(function), "<helper>", "exec", dont_inherit=True)
        return function.__code__ in module.co_consts
    return False


def _defaults(
    function: types.FunctionType, definition: ast.FunctionDef
) -> Iterator[tuple[ast.expr, object]]:
    yield from zip(definition.args.defaults, function.__defaults__ or (), strict=False)
    given = [node for node in definition.args.kw_defaults if node is not None]
    yield from zip(given, (function.__kwdefaults__ or {}).values(), strict=False)


def _still_gives(node: ast.expr, value: object, namespace: dict[str, Any]) -> bool:
    """Whether a default would have the same value if it were worked out again."""
    if isinstance(node, ast.Name):
        return namespace.get(node.id, _MISSING) is value
    try:
        again = ast.literal_eval(node)
    except ValueError:
        return False
    return type(again) is type(value) and not isinstance(value, list | dict | set)
