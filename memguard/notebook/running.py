"""The cell that IPython is running, read from its frames, since it tells nobody until the end."""

from __future__ import annotations

import ast
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any

from memguard.watch import frames

_LOOP_VARIABLES = {"cell_name", "compiler", "node", "result", "to_run"}


@dataclass(frozen=True)
class Position:
    """Where ``run_ast_nodes`` is in its loop over a cell's statements."""

    result: Any
    cell_name: str
    compiler: Any
    statement: ast.stmt
    # The loop's own list of statements, each with the mode that it is compiled in.
    _queue: list[tuple[ast.stmt, str]]

    @property
    def later_statements(self) -> list[ast.stmt]:
        nodes = [node for node, _ in self._queue]
        return nodes[nodes.index(self.statement) + 1 :]

    def skip_later_statements(self) -> None:
        """Have the loop run one ``pass`` in their place."""
        done = len(self._queue) - len(self.later_statements)
        self._queue[done:] = [(ast.copy_location(ast.Pass(), self.statement), "exec")]


def outermost_result() -> Any:
    """The ``ExecutionResult`` of the cell that the user ran, or None between cells."""
    calls = _calls_of("run_cell_async")
    return calls[-1].f_locals.get("result") if calls else None


def position() -> Position | None:
    """The innermost position in the cell that the user ran."""
    result = outermost_result()
    for frame in _calls_of("run_ast_nodes") if result else ():
        found = frame.f_locals
        if _LOOP_VARIABLES.issubset(found) and found["result"] is result:
            return Position(
                result, found["cell_name"], found["compiler"], found["node"], found["to_run"]
            )
    return None


def is_synchronous() -> bool:
    """Whether ``run_cell`` drives the innermost cell, and goes straight on to its events."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != "run_cell_async":
        frame = frame.f_back
    callers = [caller.f_code.co_name for caller in frames.stack(frame)[1:4]]
    return callers == ["_pseudo_sync_runner", "_run_cell", "run_cell"]


def is_reloading() -> bool:
    return bool(_calls_of("reload_extension"))


def _calls_of(name: str) -> list[FrameType]:
    """The frames on this stack of functions with this name, innermost first."""
    return [frame for frame in frames.stack(sys._getframe()) if frame.f_code.co_name == name]
