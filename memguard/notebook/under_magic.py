"""``%%memguard`` below another cell magic, such as ``%%time`` or ``%%capture``."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Awaitable, Callable
from typing import Any

from memguard.errors import MemoryLimitError
from memguard.notebook import drawing
from memguard.notebook.guarded import GuardedCell
from memguard.notebook.header import FlaggedCell, statements_of
from memguard.notebook.patching import patched
from memguard.notebook.state import ExtensionState
from memguard.views import error_message

# For each outer cell that is running, the guarded cells that have ended inside it.
_finished_inside: list[list[GuardedCell]] = []


async def run_outer_cell(
    shell: Any, running: Awaitable[bool], result: Any, state: ExtensionState
) -> bool:
    """Run the other magic's cell, which shows the guarded one's value and figures."""
    earlier = state.report
    finished: list[GuardedCell] = []

    def format_value(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not finished:
            return original(*args, **kwargs)
        later = drawing.Drawing(shell, result, finished[-1])
        formats, stop = later.call(lambda: original(*args, **kwargs))
        if stop:
            raise stop
        return formats

    _finished_inside.append(finished)
    try:
        with patched(shell.display_formatter, "format", format_value):
            failed = await running
    finally:
        _finished_inside.pop()
    if finished and drawing.is_pending(shell):
        drawing.Drawing(shell, result, finished[-1]).guard_next_event()
    # `%%capture`, and `%%time` in IPython 7, show an error and then report success.
    report = state.report
    if failed or report is earlier or not report or report.outcome not in ("refused", "stopped"):
        return failed
    result.error_in_exec = MemoryLimitError(error_message(report), report)
    return True


def run_inside_magic(shell: Any, cell: FlaggedCell, state: ExtensionState) -> Any:
    """Run a cell for the real cell magic, as under ``%%time``, and return its last expression."""
    __tracebackhide__ = True
    guarded = GuardedCell(shell, cell, state)
    # A syntax error comes before any forecast, as it does for a cell of its own.
    nodes, name = statements_of(shell, cell)
    chosen = guarded.prepare()
    if chosen is None:
        return None
    if chosen is not cell:
        nodes, name = statements_of(shell, chosen)
    last = nodes.pop() if nodes and isinstance(nodes[-1], ast.Expr) else None
    statements = [shell.compile(ast.Module([node], []), name, "exec") for node in nodes]
    value: Any = last and shell.compile(ast.Expression(last.value), name, "eval")  # type: ignore[attr-defined]
    try:
        guarded.start(name)
        for statement in statements:
            guarded.before_code(statement)
            exec(statement, shell.user_global_ns, shell.user_ns)
        guarded.before_code(value)
        value = value and eval(value, shell.user_global_ns, shell.user_ns)
        stop = guarded.finish(None)
    except BaseException as error:
        stop = guarded.finish(error)
        if stop is None:
            raise
    finally:
        for finished in _finished_inside[-1:]:
            finished.append(guarded)
    if stop:
        raise stop
    return None if last and _ends_in_semicolon(name, last) else value


def _ends_in_semicolon(filename: str, last: ast.stmt) -> bool:
    line = linecache.getline(filename, last.end_lineno or 0).encode()
    return line[last.end_col_offset :].lstrip().startswith(b";")
