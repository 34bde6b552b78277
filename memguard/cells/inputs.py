"""Finds the variables that a cell reads before it binds them, and those that it replaces."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any


class CellNames:
    """The names and texts in a cell. It reads ``inputs`` as they were, and binds ``outputs``."""

    def __init__(self, tree: ast.Module) -> None:
        # With what the cell has bound by then, for the variables of a function that is called.
        self.inputs: dict[str, frozenset[str]] = {}
        self.outputs: set[str] = set()
        self.texts: dict[str, None] = {}
        # The cell's functions, whose variables are read only once they are used.
        self._functions: dict[str, ast.FunctionDef] = {}
        self._visit_all(tree.body[:-1], self.outputs)
        before_last = set(self.outputs)
        self._visit_all(tree.body[-1:], self.outputs)
        # An old value that the last statement replaces is freed only after the peak.
        ends_in_assignment = bool(tree.body) and isinstance(tree.body[-1], ast.Assign)
        self.early_outputs = before_last if ends_in_assignment else self.outputs

    def _visit_all(self, nodes: Iterable[Any], bound: set[str]) -> None:
        for node in nodes:
            if node is not None:
                self._visit(node, bound)

    def _visit(self, node: ast.AST, bound: set[str]) -> None:
        """Go through a node in the order in which it runs."""
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                bound.add(name)
            case ast.Name(name):
                self._read(name, bound)
            case ast.Constant(value):
                if type(value) is str:
                    self.texts[value] = None
            case ast.Assign(targets, value):
                self._visit_all([value, *targets], bound)
            case ast.AugAssign(ast.Name(name), _, value):
                self._read(name, bound)
                self._visit(value, bound)
            case ast.AnnAssign(target, _, value) | ast.NamedExpr(target, value):
                self._visit_all([value, value and target], bound)
            case ast.For(target, items, body, orelse):
                self._visit_all([items, target, *body, *orelse], bound)
            case ast.comprehension(target, items, conditions):
                self._visit_all([items, target, *conditions], bound)
            case ast.If(test, body, orelse):
                self._visit(test, bound)
                self._visit_branches([body, orelse], bound)
            case ast.alias(name, other_name):
                bound.add((other_name or name).partition(".")[0])
            case ast.FunctionDef(name, decorator_list=[]) if bound is self.outputs:
                self._visit_all([*node.args.defaults, *node.args.kw_defaults], bound)
                self._functions[name] = node
                bound.add(name)
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                bound.add(name)
                self._visit_all(ast.iter_child_nodes(node), set(bound))
            case ast.Lambda():
                self._visit_all(ast.iter_child_nodes(node), set(bound))
            case ast.ListComp() | ast.SetComp() | ast.DictComp() | ast.GeneratorExp():
                results = [n for n in ast.iter_child_nodes(node) if isinstance(n, ast.expr)]
                self._visit_all([*node.generators, *results], set(bound))
            case _ if node._fields:
                self._visit_all(ast.iter_child_nodes(node), bound)

    def _visit_branches(self, branches: list[list[ast.stmt]], bound: set[str]) -> None:
        """Only what every branch binds is sure to be bound after them."""
        after = [set(bound) for _ in branches]
        for branch, names in zip(branches, after, strict=True):
            self._visit_all(branch, names)
        bound |= set.intersection(*after)

    def _read(self, name: str, bound: set[str]) -> None:
        if name not in bound and name not in self.inputs:
            self.inputs[name] = frozenset(bound)
        elif function := self._functions.pop(name, None):
            self._visit_all([function.args, *function.body], set(bound))
