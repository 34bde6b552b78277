"""Follows a value through a cell's variables and functions to every place that uses it."""

from __future__ import annotations

import ast
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterator
from itertools import islice
from typing import Any, Generic, TypeVar

from memguard.cells.bindings import bound_anywhere
from memguard.cells.functions import global_names, own_functions_of
from memguard.cells.parsing import ipython_call
from memguard.fixes.script import Script
from memguard.words import names

Value = TypeVar("Value", bound=Hashable)

_ONLY_LOOK = names("builtins.print builtins.len IPython.display")
_REACH_ANY_VARIABLE = names("eval exec globals locals vars user_ns")
_MOST_ITEMS = 1000


class UseTrace(ABC, Generic[Value]):
    """A subclass lists the uses that it knows to be harmless. Every other use is reported.

    A name counts as holding the value wherever it is read, whatever the order of the statements
    and the scope. That can report too many uses, but not too few.
    """

    def __init__(self, script: Script) -> None:
        self.script = script
        self._followed: set[tuple[ast.AST | str, Value]] = set()
        self._names: dict[str, list[ast.Name]] = defaultdict(list)
        for node in script.nodes():
            if isinstance(node, ast.Name):
                self._names[node.id].append(node)
        self._functions = {
            node.name: node
            for node in script.tree.body
            if isinstance(node, ast.FunctionDef)
            and not node.decorator_list
            and not any(node.name in bound_anywhere(s) for s in script.tree.body if s is not node)
        }

    @abstractmethod
    def step(self, node: ast.expr, parent: ast.AST, value: Value) -> bool:
        """Follow the value on from ``parent``. False if that use isn't known to be harmless."""

    @abstractmethod
    def report(self, use: ast.AST, value: Value) -> None:
        """Note a use that may compute with the value."""

    def follow(self, node: ast.expr, value: Value) -> None:
        """Follow what an expression gives."""
        if (node, value) in self._followed:
            return
        self._followed.add((node, value))
        parent = self.script.parents[node]
        if not (self._passes(node, parent, value) or self.step(node, parent, value)):
            self.report(parent, value)

    def follow_name(self, name: str, value: Value) -> None:
        """Follow what a variable holds."""
        if (name, value) not in self._followed:
            self._followed.add((name, value))
            for use in self._reads_of(name, value):
                self.follow(use, value)

    def stores_of(self, name: str) -> list[ast.AST]:
        """The statements and comprehensions that give a name a value."""
        stores = (use for use in self._names[name] if isinstance(use.ctx, ast.Store))
        return [self.script.parents[use] for use in stores]

    def _passes(self, node: ast.expr, parent: ast.AST, value: Value) -> bool:
        """Follow a use that only shows the value, or hands it on under another name."""
        scope = self.script.flow.scope_of(node)
        match parent:
            case ast.Expr():
                return True
            case ast.Assign([ast.Name(name)]) | ast.AnnAssign(ast.Name(name)):
                self.follow_name(name, value)
                return not isinstance(scope, ast.ClassDef)
            case ast.Return() if scope in self._functions.values():
                for use in self._reads_of(scope.name, value):
                    call = self.script.parents[use]
                    if isinstance(call, ast.Call) and call.func is use:
                        self.follow(call, value)
                    else:
                        self.report(call, value)
                return True
            case ast.Call(function, given) if node in given:
                if self.script.function(function) in _ONLY_LOOK:
                    return True
                own = self._functions.get(function.id) if isinstance(function, ast.Name) else None
                parameters = [*own.args.posonlyargs, *own.args.args] if own else []
                spread = any(isinstance(each, ast.Starred) for each in given)
                if given.index(node) < len(parameters) and not spread:
                    self.follow_name(parameters[given.index(node)].arg, value)
                    return True
        return False

    def _reads_of(self, name: str, value: Value) -> list[ast.Name]:
        """Where the text reads a name. Reads that can't be followed are reported."""
        for use in self._hidden_reads(name):
            self.report(use, value)
        return [use for use in self._names[name] if isinstance(use.ctx, ast.Load)]

    def _hidden_reads(self, name: str) -> Iterator[ast.AST]:
        script = self.script
        word = re.compile(rf"\b{re.escape(name)}\b")
        # A query of pandas or DuckDB names a variable in a string.
        queried = re.compile(rf"(@|\b(?i:from|join)\s+\W?){re.escape(name)}\b")
        for node in script.nodes():
            called = getattr(node, "id", None) or getattr(node, "attr", None)
            if called in _REACH_ANY_VARIABLE:
                yield script.parents[node]
            elif isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) == name:
                yield node
            elif isinstance(node, ast.Constant) and isinstance(node.value, str):
                call = script.parents[node]
                in_magic = isinstance(call, ast.Call) and ipython_call(call)
                if (word if in_magic else queried).search(node.value):
                    yield script.flow.statement_of(node)
            elif isinstance(node, ast.Name) and node.id != name and node.id not in self._functions:
                held = script.namespace.get(node.id)
                in_query = type(held) is str and queried.search(held)
                if in_query or name in script.flow.reads(node) or name in _read_by_items(held):
                    yield script.parents[node]


def _read_by_items(container: Any) -> set[str]:
    """The global names that the functions in a list or dict of them read."""
    if type(container) not in (list, tuple, dict):
        return set()
    items = islice(container.values() if type(container) is dict else container, _MOST_ITEMS)
    functions = [f for item in items if callable(item) for f in own_functions_of(item)]
    return set().union(*(global_names(function.__code__) for function in functions))
