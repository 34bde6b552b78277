"""Which cells, or rests of cells, run under the guard.

What runs them is imported on first use, which keeps ``%load_ext`` quick.
"""

from __future__ import annotations

import ast
from collections.abc import Awaitable, Callable
from typing import Any

from memguard.notebook import running
from memguard.notebook.header import has_the_magic, is_under_another_magic, marked_cell
from memguard.notebook.state import ExtensionState


def cell_runner(shell: Any, state: ExtensionState) -> Callable[..., Awaitable[bool]]:
    """Make the wrapper of the shell's ``run_ast_nodes``, which sends cells to the guard.

    That method is the one place that spans exactly a cell's statements, awaits included, and can
    still change its result before history, other extensions and the reply see it.
    """

    def run_ast_nodes(
        original: Callable[..., Awaitable[bool]],
        nodelist: list[ast.stmt],
        cell_name: str,
        *args: Any,
        **kwargs: Any,
    ) -> Awaitable[bool]:
        def run(nodes: list[ast.stmt], name: str, **changes: Any) -> Awaitable[bool]:
            return original(nodes, name, *args, **kwargs | changes)

        result = kwargs.get("result")
        raw_cell = result.info.raw_cell if result else ""
        marked = marked_cell(cell_name, raw_cell)
        if marked or (state.covers_every_cell and _is_ordinary(shell, result)):
            from memguard.notebook.execution import Execution, is_inside
            from memguard.notebook.parts import CellPart, parts_of

            if marked or not is_inside():
                parts = (
                    [CellPart(nodelist, marked)] if marked else parts_of(shell, raw_cell, nodelist)
                )
                return Execution(shell, state, result, cell_name).run(parts, run)
        elif is_under_another_magic(raw_cell):
            from memguard.notebook.under_magic import run_outer_cell

            return run_outer_cell(shell, run(nodelist, cell_name), result, state)
        return run(nodelist, cell_name)

    return run_ast_nodes


def follow_mode(shell: Any, state: ExtensionState) -> bool:
    """Put the rest of the running cell under the mode as it now is, and say if that was done.

    A cell with its own ``%%memguard`` keeps to that.
    """
    from memguard.notebook.execution import Execution, execution_of

    position = running.position()
    if position is None or not _is_ordinary(shell, position.result):
        return False
    execution = execution_of(position.result)
    if execution is None and state.always:
        execution = Execution(shell, state, position.result, position.cell_name)
        execution.take_over(position)
    if execution:
        execution.switch(state, position)
    return execution is not None


def _is_ordinary(shell: Any, result: Any) -> bool:
    """Whether it is a cell without the magic. A front end's own requests have no history."""
    if not result or result.info.silent or has_the_magic(result.info.raw_cell):
        return False
    # Voilà keeps no history for any cell.
    return bool(result.info.store_history or shell.execution_count == 1)
