"""Walks a cell and the user's functions, for the decisions that are made before it runs.

There are three. ``trivial`` tells whether a cell needs a guard, ``static_estimate`` whether the
always-on mode should rehearse it, and ``small`` whether a forecast can do without a rehearsal.
"""

from __future__ import annotations

import ast
import sys
import types
from collections.abc import Callable, Iterable

from memguard.cells.functions import own_functions_of

_MOST_FUNCTIONS = 200


def walk(
    roots: Iterable[ast.AST],
    visit: Callable[[ast.AST], Iterable[ast.AST] | None],
    most_nodes: int = sys.maxsize,
) -> bool:
    """Visit nodes depth first. ``visit`` gives the nodes to go into, or None to end the walk.

    If it is a generator, it resumes once the node that it yielded has been walked. The result is
    False if the walk was ended, or has more than ``most_nodes``.
    """
    pending = [iter(roots)]
    while pending:
        for node in pending[-1]:
            most_nodes -= 1
            if most_nodes < 0 or (parts := visit(node)) is None:
                return False
            if parts:
                pending.append(iter(parts))
                break
        else:
            pending.pop()
    return True


def word_of(node: ast.AST) -> str | None:
    """The identifier of a name, an attribute, a keyword argument or an import."""
    match node:
        case ast.Name(word) | ast.keyword(word):
            return word
        # `", ".join` and `os.path.join` are no table join.
        case ast.Attribute(ast.Constant() | ast.Attribute(_, "path")):
            return None
        case ast.Attribute(_, word):
            return word
        case ast.alias(path):
            return path.rpartition(".")[2]
    return None


class FunctionFollower:
    """Gives each of the user's functions once, so that a walk through them ends."""

    def __init__(self) -> None:
        self._seen: set[types.CodeType] = set()

    def new_in(self, value: object) -> list[types.FunctionType]:
        """The functions that a function, class or instance brings, but for those given before."""
        found = []
        for function in own_functions_of(value):
            if function.__code__ not in self._seen and len(self._seen) <= _MOST_FUNCTIONS:
                self._seen.add(function.__code__)
                found.append(function)
        return found
