"""The numbers and paths in a cell, as far as they can be told without running any of it."""

from __future__ import annotations

import ast
import math
import operator
import os
import pathlib
import types
from collections.abc import Callable
from typing import Any

from memguard.rehearsal.words import names

_TABLE_LIBRARIES = names("numpy pandas polars pyarrow scipy torch")
_SIZED = (list, tuple, dict, set, frozenset, str, bytes)
_OPERATORS: dict[type[ast.operator], Callable[[float, float], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Pow: math.pow,
    ast.LShift: lambda left, right: left * math.pow(2, right),
}
_MOST_ITEMS = 2000


def shape_of(value: Any) -> tuple[int, ...] | None:
    kind = type(value)
    if kind in _SIZED:
        return (len(value),)
    if kind is range:
        return (len(value[: 2**62]),)
    if str(kind.__module__).partition(".")[0] in _TABLE_LIBRARIES and hasattr(kind, "shape"):
        return tuple(value.shape)
    return None


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


class PlainValues:
    """``of`` gives None for what it can't tell, and ``*`` for such a part of a path."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self._namespace = namespace
        self._assigned: dict[str, Any] = {}

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name) and value is not None:
            self._assigned[target.id] = value
        elif isinstance(target, ast.Tuple) and type(value) is tuple:
            for inner, part in zip(target.elts, value, strict=False):
                self.assign(inner, part)

    def of(self, node: ast.AST | None) -> Any:
        try:
            return _plain(self._of(node))
        except (ArithmeticError, LookupError, TypeError, ValueError):
            return None

    def _of(self, node: ast.AST | None) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._assigned.get(name, self._namespace.get(name))
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.of, items[:_MOST_ITEMS]))
            case ast.UnaryOp(ast.USub(), operand):
                return self.of(ast.BinOp(ast.Constant(0), ast.Sub(), operand))
            case ast.BinOp(left, operation, right):
                return _combined(self.of(left), operation, self.of(right))
            case ast.JoinedStr(parts):
                return "".join(_text(self.of(part)) for part in parts)
            case ast.FormattedValue(inner):
                return self.of(inner)
            case ast.Attribute(owner, name):
                return _attribute(self.of(owner), name)
            case ast.Subscript(owner, index):
                items = self.of(owner)
                return items[self.of(index)] if type(items) in (tuple, list, dict) else None
            case ast.Call(_, [_, *_] as arguments):
                return self._result(called_name(node), arguments)
        return None

    def _result(self, name: str, arguments: list[ast.expr]) -> Any:
        if name in ("int", "float", "round", "str", "sorted", "list", "enumerate", "tqdm", "glob"):
            return self.of(arguments[0])
        if name == "len":
            return (shape_of(self.of(arguments[0])) or (None,))[0]
        if name == "range":
            given = list(map(self.of, arguments))
            return range(*map(int, given)) if all(map(is_number, given)) else None
        if name in ("Path", "join"):
            return os.path.join(*(_text(self.of(argument)) for argument in arguments))
        return None


def is_number(value: object) -> bool:
    return type(value) in (int, float)


def _plain(value: Any) -> Any:
    if issubclass(type(value), pathlib.PurePath):
        return str(value)
    is_scalar = type(value).__module__ == "numpy" and shape_of(value) == ()
    return value.item() if is_scalar else value


def _text(value: object) -> str:
    return value if type(value) is str else "*"


def _combined(left: Any, operation: ast.operator, right: Any) -> Any:
    if is_number(left) and is_number(right):
        return _OPERATORS[type(operation)](float(left), float(right))
    if str not in (type(left), type(right)) or is_number(left) or is_number(right):
        return None
    if isinstance(operation, ast.Div):
        return os.path.join(_text(left), _text(right))
    return _text(left) + _text(right) if isinstance(operation, ast.Add) else None


def _attribute(owner: Any, name: str) -> Any:
    if (shape := shape_of(owner)) is not None:
        return {"shape": shape, "size": math.prod(shape)}.get(name)
    if owner is None or type(owner) is types.ModuleType:
        return None
    # Settings, as in `CFG.rows`. A property is left alone.
    try:
        return object.__getattribute__(owner, "__dict__")[name]
    except (AttributeError, KeyError):
        return vars(type(owner)).get(name)
