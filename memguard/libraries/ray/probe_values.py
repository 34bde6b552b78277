"""Works out the paths, numbers and functions that a Ray probe needs, without running the cell."""

from __future__ import annotations
import __future__

import ast
import glob
import inspect
import operator
import os
import pkgutil
import sys
import types
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any

from memguard.cells.evaluator import OPAQUE, Evaluator
from memguard.cells.functions import global_names, own_functions_of
from memguard.words import names

_MOST_ITEMS = 200_000
_PLAIN = (str, bytes, int, float, type(None), list, tuple, dict, range, PurePath)
_PURE = (
    *(dict, float, int, len, list, max, min, range, round, sorted, str, tuple),
    *(Path, glob.glob, os.listdir, os.fspath, os.path.join, os.path.abspath, os.path.expanduser),
)
_PURE_METHODS = names("absolute as_posix expanduser format glob iterdir joinpath resolve rglob")
_HARMLESS_DECORATORS = names("classmethod property staticmethod")


@dataclass(frozen=True)
class Import:
    """A module or member that isn't loaded here. A worker that is sent one imports it."""

    path: str

    def __reduce__(self) -> tuple[Any, tuple[str]]:
        return pkgutil.resolve_name, (self.path,)


def path_of(value: Any) -> str:
    """The dotted name of a module, function or class; empty for anything else."""
    if isinstance(value, Import):
        return value.path
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType | type):
        return f"{value.__module__}.{value.__name__}"
    return ""


class ProbeValues(Evaluator):
    """Evaluates the arguments of a cell's calls, exactly or not at all.

    Unless ``trusted``, it imports nothing, defines nothing and doesn't look at the disk.
    """

    def __init__(self, namespace: dict[str, Any], *, trusted: bool) -> None:
        self.scope = dict(namespace)
        self.trusted = trusted
        self.unknown_names: set[str] = set()
        # The cell's own functions and classes, by name.
        self.definitions: dict[str, ast.stmt] = {}

    def bind(self, name: str, value: Any) -> None:
        self.definitions.pop(name, None)
        if value is OPAQUE:
            self.scope.pop(name, None)
            self.unknown_names.add(name)
        else:
            self.scope[name] = value
            self.unknown_names.discard(name)

    def bind_imports(self, statement: ast.Import | ast.ImportFrom) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                self.bind(
                    alias.asname or alias.name, self._load(f"{statement.module}.{alias.name}")
                )
            else:
                top, loaded = alias.name.partition(".")[0], self._load(alias.name)
                self.bind(alias.asname or top, loaded if alias.asname else self._load(top))

    def define(self, statement: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> None:
        self.bind(statement.name, OPAQUE)
        if self.trusted and _runs_no_code(statement):
            try:
                exec(_compiled(ast.Module([statement], []), "exec"), self.scope)
                self.unknown_names.discard(statement.name)
            except Exception:
                pass
        self.definitions[statement.name] = statement

    def missing_from(self, value: Any) -> str:
        """A name that the user's function or class needs, and that the cell has yet to make."""
        pending = [value]
        seen: set[str] = set()
        while pending:
            for function in own_functions_of(pending.pop()):
                for name in global_names(function.__code__) - seen:
                    seen.add(name)
                    if name in self.unknown_names and function.__globals__ is self.scope:
                        return name
                    pending.append(self.scope.get(name))
        return ""

    def combine(self, operation: ast.operator, left: Any, right: Any) -> Any:
        plain = _is_plain(left) and _is_plain(right)
        return super().combine(operation, left, right) if plain else OPAQUE

    def item(self, items: Any, index: Any) -> Any:
        if not (_is_plain(items) and _is_plain(index)):
            return OPAQUE
        return items[index] if type(items) is str else super().item(items, index)

    def other(self, node: Any) -> Any:
        """Every part of the expression is visited, even if the whole is opaque."""
        match node:
            case ast.Lambda() if self.trusted and _runs_no_code(node):
                return eval(_compiled(ast.Expression(node), "eval"), self.scope)
            case ast.Lambda():
                return OPAQUE
            case ast.ListComp(item, [ast.comprehension(ast.Name(name), source, [])]):
                return self._each(item, name, self.value(source))
            case ast.Dict(keys, items) if None not in keys:
                return {self.value(k): self.value(v) for k, v in zip(keys, items, strict=True) if k}
        inner = (ast.expr, ast.comprehension, ast.keyword)
        parts = [self.value(n) for n in ast.iter_child_nodes(node) if isinstance(n, inner)]
        if isinstance(node, ast.List | ast.Tuple):
            return parts if isinstance(node, ast.List) else tuple(parts)
        match node:
            case ast.JoinedStr():
                return "".join(parts)
            case ast.FormattedValue(_, -1) if all(map(_is_plain, parts)):
                return format(*parts)
        return OPAQUE

    def named(self, name: str) -> Any:
        if name in self.scope or name in self.unknown_names:
            return self.scope.get(name, OPAQUE)
        return vars(sys.modules["builtins"]).get(name, OPAQUE)

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Import | types.ModuleType):
            if isinstance(owner, types.ModuleType) and name in vars(owner):
                return vars(owner)[name]
            return self._load(f"{path_of(owner)}.{name}")
        if isinstance(owner, str | PurePath):
            return getattr(owner, name)
        found = inspect.getattr_static(owner, name)
        return OPAQUE if owner is OPAQUE or hasattr(type(found), "__get__") else found

    def call(self, node: ast.Call) -> Any:
        return self.apply(self.value(node.func), *self.arguments(node))

    def arguments(self, node: ast.Call) -> tuple[list[Any], dict[str, Any]]:
        args = [self.value(argument) for argument in node.args]
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.value(keyword.value)
            kwargs |= (
                value if not keyword.arg and type(value) is dict else {str(keyword.arg): value}
            )
        return args, kwargs

    def apply(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if not self.trusted or is_opaque([args, kwargs]):
            return OPAQUE
        if path_of(function) == "functools.partial":
            return function(*args, **kwargs)
        if not all(map(_is_plain, [*args, *kwargs.values()])):
            return OPAQUE
        owner = getattr(function, "__self__", None) if inspect.isroutine(function) else None
        is_method = isinstance(owner, str | PurePath) and function.__name__ in _PURE_METHODS
        if not is_method and not any(function is pure for pure in _PURE):
            return OPAQUE
        result = function(*args, **kwargs)
        return result if isinstance(result, _PLAIN) else list(result)

    def _each(self, item: ast.expr, name: str, source: Any) -> Any:
        before = self.named(name)
        values = []
        for each in source if _is_plain(source) and self.trusted else [OPAQUE]:
            self.bind(name, each)
            values.append(self.value(item))
            if values[-1] is OPAQUE:
                break
        self.bind(name, before)
        return OPAQUE if is_opaque(values) else values

    def _load(self, path: str) -> Any:
        module, _, name = path.rpartition(".")
        if path in sys.modules:
            return sys.modules[path]
        if name in getattr(sys.modules.get(module), "__dict__", ()):
            return vars(sys.modules[module])[name]
        if self.trusted and path.startswith(("ray.data", "ray.train")):
            try:
                return pkgutil.resolve_name(path)
            except Exception:
                return OPAQUE
        return Import(path)


def is_opaque(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return any(map(is_opaque, value.values() if type(value) is dict else value))
    return value is OPAQUE


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) and operator.length_hint(value) <= _MOST_ITEMS


def _runs_no_code(node: ast.AST) -> bool:
    """Whether making a function or class runs none of the user's code."""
    decorators = getattr(node, "decorator_list", ())
    if any(getattr(each, "id", "") not in _HARMLESS_DECORATORS for each in decorators):
        return False
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        given = [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        return all(map(_runs_no_code, given))
    stores = isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load)
    acts = stores or isinstance(node, ast.Call | ast.AugAssign | ast.For | ast.comprehension)
    return not acts and all(map(_runs_no_code, ast.iter_child_nodes(node)))


def _compiled(tree: Any, mode: str) -> Any:
    return compile(tree, "<memguard probe>", mode, __future__.annotations.compiler_flag)
