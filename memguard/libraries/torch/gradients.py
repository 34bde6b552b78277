"""Follows autograd graphs through a cell's variables, to see whether `backward` may need them."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator

from memguard.cells.bindings import binds_or_changes, in_scope, root_name
from memguard.cells.parsing import called_name
from memguard.fixes.script import Script
from memguard.libraries.torch.details import InGraph
from memguard.words import names

_TRAINING = names(
    "backward grad autograd step requires_grad_ retain_grad register_hook enable_grad "
    "set_grad_enabled manual_backward"
)
# What these give has no graph.
_DETACHING = names(
    "item detach numpy tolist argmax argmin argsort long int bool float len size numel print format"
)
_GRAPHLESS_ATTRIBUTES = names("data shape indices")


class Gradients:
    """Where a cell makes graphs, and which of its variables come to hold them."""

    def __init__(self, script: Script) -> None:
        self._script = script
        self._functions = {n.name: n for n in script.nodes() if isinstance(n, ast.FunctionDef)}

    def graph_at(self, node: ast.AST) -> InGraph | None:
        seen = self._script.seen(node)
        return seen.detail(InGraph) if seen else None

    def reached_from(self, node: ast.AST) -> Iterator[ast.AST]:
        """The nodes of some code, and of the functions in the cell's text that it may call."""
        called = self._script.flow.reads(node) & self._functions.keys()
        for code in (node, *map(self._functions.__getitem__, called)):
            yield from ast.walk(code)

    def makes_graphs(self, node: ast.AST) -> bool:
        return any(map(self.graph_at, self.reached_from(node)))

    def trains(self, node: ast.AST) -> bool:
        """Whether code may compute gradients, itself or in one of the user's functions."""
        words = {getattr(inner, "attr", "") for inner in self.reached_from(node)}
        # For a function that isn't in the text, `reads` has its attributes too.
        hidden = self._script.flow.reads(node) - {n.id for n in self._names(node)}
        classes = (n for n in self._script.nodes() if isinstance(n, ast.ClassDef))
        for each in (c for c in classes if c.name in self._script.flow.reads(node)):
            words.update(getattr(inner, "attr", "") for inner in ast.walk(each))
        calls = (n for n in self.reached_from(node) if isinstance(n, ast.Call))
        words.update(called_name(call) for call in calls)
        return bool((words | hidden) & _TRAINING)

    def _names(self, node: ast.AST) -> Iterator[ast.Name]:
        return (inner for inner in self.reached_from(node) if isinstance(inner, ast.Name))

    def carries(self, node: ast.AST, holders: Collection[str], *, anew: bool) -> bool:
        """Whether a value may keep a graph: one of the holders', or with ``anew`` its own."""
        match node:
            case ast.Compare() | ast.JoinedStr():
                return False
            case ast.Attribute(_, name) if name in _GRAPHLESS_ATTRIBUTES:
                return False
            # `float(x)` is a number, but `x.float()` is a tensor.
            case ast.Call(ast.Attribute(_, "float")):
                pass
            case ast.Call() if called_name(node) in _DETACHING:
                return False
            case ast.Name(name):
                return name in holders or (
                    anew and name in self._functions and self.makes_graphs(node)
                )
        if anew and self.graph_at(node):
            return True
        return any(self.carries(part, holders, anew=anew) for part in ast.iter_child_nodes(node))

    def may_have_graph(self, value: ast.expr) -> bool:
        holders = self._spread(set(), list(self._script.nodes()), anew=True)
        return self.carries(value, holders, anew=True)

    def holders_in(self, statement: ast.stmt) -> set[str]:
        """The variables that a statement may leave with a graph that it has made."""
        return self._spread(set(), list(in_scope(statement)), anew=True)

    def reach_training(self, holders: set[str], apart_from: ast.stmt) -> bool:
        """Whether the graphs in these variables may be differentiated, outside of one statement."""
        inside = set(ast.walk(apart_from))
        others = [node for node in self._script.nodes() if node not in inside]
        holders = self._spread(holders, list(others), anew=False)
        calls = (node for node in others if isinstance(node, ast.Call))
        return any(self.carries(call, holders, anew=False) and self.trains(call) for call in calls)

    def _spread(self, holders: set[str], nodes: list[ast.AST], *, anew: bool) -> set[str]:
        """Add the variables that are given such a graph in turn, in whatever order."""
        while True:
            given = (self._given(node, holders, anew) for node in nodes)
            if (more := holders.union(*given)) == holders:
                return holders
            holders = more

    def _given(self, node: ast.AST, holders: set[str], anew: bool) -> set[str]:
        match node:
            case ast.Assign(_, value) | ast.AugAssign(_, _, value) | ast.NamedExpr(_, value):
                takers = binds_or_changes(node)
            case ast.AnnAssign(_, _, ast.expr() as value):
                takers = binds_or_changes(node)
            case ast.For(target, value):
                takers = binds_or_changes(target)
            case ast.Expr(ast.Call(ast.Attribute() as method, arguments, options)):
                kept = any(self.carries(a, holders, anew=anew) for a in (*arguments, *options))
                return {root_name(method) or ""} if kept else set()
            case ast.Return(ast.expr() as value):
                takers = {self._script.flow.scope_of(node).name}
            case _:
                return set()
        return takers if self.carries(value, holders, anew=anew) else set()
