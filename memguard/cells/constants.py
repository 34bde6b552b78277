"""Works out the numbers and paths in a cell, as far as that can be done without running it."""

from __future__ import annotations

import ast
import math
import os
import pathlib
import types
from typing import Any

from memguard.cells.evaluator import OPAQUE, Evaluator
from memguard.cells.parsing import called_name
from memguard.values.table_types import table_type_of
from memguard.words import names

_SIZED = (list, tuple, dict, set, frozenset, str, bytes)
# Calls whose result names the same files, or has the same size, as their first argument.
_PASSING_ON = names("enumerate float glob int list round sorted str tqdm")
_MOST_ITEMS = 2000


def shape_of(value: Any) -> tuple[int, ...] | None:
    kind = type(value)
    if kind in _SIZED:
        return (len(value),)
    if kind is range:
        return (len(value[: 2**62]),)
    table = table_type_of(kind)
    return table.shape(value) if table else None


class PlainValues(Evaluator):
    """Evaluates sizes and paths, roughly. A part of a path that can't be told becomes ``*``."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._assigned: dict[str, Any] = {}

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name) and value is not None and value is not OPAQUE:
            self._assigned[target.id] = value
        elif isinstance(target, ast.Tuple) and type(value) is tuple:
            for inner, part in zip(target.elts, value, strict=False):
                self.assign(inner, part)

    def evaluate(self, node: ast.AST | None) -> Any:
        value = super().evaluate(node)
        if issubclass(type(value), pathlib.PurePath):
            return str(value)
        is_scalar = type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()
        return value.item() if is_scalar else value

    def named(self, name: str) -> Any:
        return self._assigned.get(name, self._namespace.get(name, OPAQUE))

    def attribute(self, owner: Any, name: str) -> Any:
        if (shape := shape_of(owner)) is not None:
            return {"shape": shape, "size": math.prod(shape)}[name]
        if owner is OPAQUE or type(owner) is types.ModuleType:
            return OPAQUE
        # Settings, as in `CFG.rows`. A property is left alone.
        try:
            return object.__getattribute__(owner, "__dict__")[name]
        except (AttributeError, KeyError):
            return vars(type(owner))[name]

    def call(self, node: ast.Call) -> Any:
        match called_name(node), node.args:
            case name, [first, *_] if name in _PASSING_ON:
                return self.value(first)
            case "len", [first]:
                return (shape_of(self.value(first)) or (OPAQUE,))[0]
            case "range", arguments:
                given = list(map(self.value, arguments))
                return range(*map(int, given)) if all(map(is_number, given)) else OPAQUE
            case "Path" | "join", [_, *_] as arguments:
                return os.path.join(*(_text(self.value(argument)) for argument in arguments))
        return OPAQUE

    def combine(self, operation: ast.operator, left: Any, right: Any) -> Any:
        if is_number(left) and is_number(right):
            # As floats, which are quick to work out however large they are.
            return super().combine(operation, float(left), float(right))
        if str not in (type(left), type(right)) or is_number(left) or is_number(right):
            return OPAQUE
        if isinstance(operation, ast.Div):
            return os.path.join(_text(left), _text(right))
        return super().combine(operation, _text(left), _text(right))

    def other(self, node: ast.AST | None) -> Any:
        match node:
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.value, items[:_MOST_ITEMS]))
            case ast.JoinedStr(parts):
                return "".join(_text(self.value(part)) for part in parts)
            case ast.FormattedValue(inner):
                return self.value(inner)
        return OPAQUE


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def _text(value: object) -> str:
    return value if type(value) is str else "*"
