"""Whether a cell writes to an array, so that a view could be told from a copy."""

from __future__ import annotations

import ast

from memguard.cells.bindings import binds, changes_in_place
from memguard.cells.parsing import called_name
from memguard.fixes.script import Script
from memguard.fixes.uses import UseTrace


def is_written_to(script: Script, array: ast.expr) -> bool:
    """Whether the cell writes to what an expression gives."""
    trace = _WriteTrace(script)
    trace.follow(array, None)
    return trace.writes


class _WriteTrace(UseTrace[None]):
    """Looks for the writes that are in plain sight. Any other fails in the fix's rehearsal."""

    writes = False

    def report(self, use: ast.AST, value: None) -> None:
        self.writes |= isinstance(use, ast.AugAssign)

    def step(self, node: ast.expr, parent: ast.AST, value: None) -> bool:
        match parent:
            case ast.Subscript(whole, _, context) if whole is node:
                self.writes |= not isinstance(context, ast.Load)
            case ast.Call():
                self.writes |= called_name(parent) == "shuffle" and len(parent.args) == 1
            case ast.Tuple(items, ast.Load()):
                self._follow_item(parent, items.index(node))
        return True

    def _follow_item(self, items: ast.expr, place: int) -> None:
        match self.script.parents[items]:
            case ast.Assign([ast.Tuple(targets)]) if place < len(targets):
                self.follow_name(ast.unparse(targets[place]), None)
            case ast.Return():
                function = self.script.flow.scope_of(items).name
                for call in self.script.nodes():
                    is_taken = isinstance(self.script.parents[call], ast.Assign)
                    if is_taken and isinstance(call, ast.Call) and called_name(call) == function:
                        self._follow_item(call, place)


def is_changed_later(script: Script, name: str | None, call: ast.Call) -> bool:
    """Whether a variable is written to after a call, or in a later round of a loop around it."""
    loops = [n for n in script.flow.ancestors(call) if isinstance(n, ast.For | ast.While)]
    since = script.start(loops[-1] if loops else call)
    later = (n for n in script.nodes() if isinstance(n, ast.stmt) and script.start(n) > since)
    return any(
        name in changes_in_place(statement)
        or (isinstance(statement, ast.AugAssign) and name in binds(statement))
        for statement in later
    )
