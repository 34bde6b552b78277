"""Tells whether the rows that a step combines line up in each chunk as they do in the whole.

pandas lines rows up by their labels, and a chunk's can't be matched with ones made afresh. NumPy
goes by position, which only the same selection of rows shares.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Mapping

from memguard.words import names

RELABELLING = names("merge set_index reset_index")
SELECTING = names("merge query dropna")


class Origins:
    """Follows which step each variable's rows last came from: at first, the load.

    The steps that count are calls of ``methods``, and with ``masks`` also filters by a mask.
    """

    def __init__(self, load: ast.Call, methods: frozenset[str], *, masks: bool = False) -> None:
        self._methods, self._masks = methods, masks
        self._given: dict[str, set[ast.AST]] = {}
        # Of the load, and of the calls of the user's functions.
        self._results: dict[ast.AST, set[ast.AST]] = {load: {load}}

    def note(self, name: str, value: ast.AST) -> None:
        self._given[name] = self._of(value)

    def renew(self, name: ast.Name) -> None:
        self._given[name.id] = {name}

    def forget(self, names: set[str]) -> None:
        self._given = {name: found for name, found in self._given.items() if name not in names}

    def are_mixed(self, node: ast.AST) -> bool:
        """Whether code combines rows that come from different steps."""
        return len(self._of(node)) > 1

    def inside(self, arguments: Mapping[str, ast.expr]) -> Origins:
        """The same for the body of a function that is given these."""
        inner = copy.copy(self)
        inner._given = {name: self._of(value) for name, value in arguments.items()}
        return inner

    def note_call(self, call: ast.Call, inner: Origins, result: ast.expr | None) -> None:
        """Take over what a function's body, which ``inner`` has followed, returns."""
        self._results.pop(call, None)
        kept = result is None or inner._of(result) == self._of(call)
        self._results[call] = self._of(call) if kept else {call}

    def _of(self, node: ast.AST) -> set[ast.AST]:
        if node in self._results:
            return self._results[node]
        if isinstance(node, ast.Name):
            return self._given.get(node.id, set())
        found: set[ast.AST] = set().union(*map(self._of, ast.iter_child_nodes(node)))
        return {node} if len(found) == 1 and self._is_a_step(node) else found

    def _is_a_step(self, node: ast.AST) -> bool:
        if isinstance(node, ast.Subscript):
            return self._masks and bool(self._of(node.slice))
        return isinstance(node, ast.Call) and getattr(node.func, "attr", "") in self._methods
