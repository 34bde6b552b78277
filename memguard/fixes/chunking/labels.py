"""pandas lines rows up by their labels, and a chunk's can't be matched with ones made afresh."""

from __future__ import annotations

import ast

_RELABELLING = ("merge", "set_index")


class Labels:
    """Follows which step gave each variable's rows their labels: at first, the load."""

    def __init__(self, load: ast.Call) -> None:
        self._load = load
        self._given: dict[str, set[ast.AST]] = {}

    def note(self, name: str, value: ast.AST) -> None:
        self._given[name] = self._origins(value)

    def forget(self, names: set[str]) -> None:
        self._given = {name: found for name, found in self._given.items() if name not in names}

    def are_mixed(self, node: ast.AST) -> bool:
        """Whether code combines rows that were labelled by different steps."""
        return len(self._origins(node)) > 1

    def _origins(self, node: ast.AST) -> set[ast.AST]:
        if node is self._load:
            return {node}
        if isinstance(node, ast.Name):
            return self._given.get(node.id, set())
        found: set[ast.AST] = set().union(*map(self._origins, ast.iter_child_nodes(node)))
        relabels = isinstance(node, ast.Call) and getattr(node.func, "attr", "") in _RELABELLING
        return {node} if relabels and len(found) == 1 else found
