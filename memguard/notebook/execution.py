"""Running a guarded cell, so that it ends as it would have, or in one ``MemoryLimitError``."""

from __future__ import annotations

import ast
import linecache
import sys
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from IPython.core.error import UsageError

from memguard.errors import MemoryLimitError
from memguard.notebook.guarded import GuardedCell
from memguard.notebook.header import Cell, is_under_another_magic, marked_cell, python_of
from memguard.notebook.patching import patched
from memguard.notebook.state import State
from memguard.views import error_message

RunNodes = Callable[..., Awaitable[bool]]

# The threads in which a cell is under the guard. A cell that it runs, as `%%capture` does, is too.
_guarding: list[int] = []


def cell_runner(shell: Any, state: State) -> RunNodes:
    """What stands in front of the shell's ``run_ast_nodes``.

    That method is the one place that spans exactly a cell's execution, awaits included, and can
    still change its result before history, other extensions and the reply see it.
    """

    def run_ast_nodes(
        original: RunNodes, nodelist: list[ast.stmt], cell_name: str, *args: Any, **kwargs: Any
    ) -> Awaitable[bool]:
        result = kwargs.get("result")
        cell = marked_cell(cell_name, result.info.raw_cell) if result else None
        if cell is None and result and not result.info.silent:
            inside = threading.get_ident() in _guarding
            cell = None if inside else state.unmarked_cell(result.info.raw_cell)
        if cell is None:
            running = original(nodelist, cell_name, *args, **kwargs)
            nested = result and is_under_another_magic(result.info.raw_cell)
            return _keep_error_status(running, result, state) if nested else running

        def run(nodes: list[ast.stmt], name: str) -> Awaitable[bool]:
            return original(nodes, name, *args, **kwargs)

        return _Execution(shell, result).run(cell, state, run, nodelist, cell_name)

    return run_ast_nodes


async def _keep_error_status(running: Awaitable[bool], result: Any, state: State) -> bool:
    """``%%capture``, and ``%%time`` in IPython 7, show an error and then report success."""
    earlier = state.report
    failed = await running
    report = state.report
    if failed or report is earlier or not report or report.outcome not in ("refused", "stopped"):
        return failed
    result.error_in_exec = MemoryLimitError(error_message(report), report)
    return True


def run_inside_magic(shell: Any, cell: Cell, state: State) -> Any:
    """Run a cell for the real cell magic, as under ``%%time``, and return its last expression."""
    __tracebackhide__ = True
    guarded = GuardedCell(shell, cell, state)
    # A syntax error comes before any forecast, as it does for a cell of its own.
    nodes, name = _parse(shell, cell)
    chosen = guarded.prepare()
    if chosen is None:
        return None
    if chosen is not cell:
        nodes, name = _parse(shell, chosen)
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
    if stop:
        raise stop
    return None if last and _ends_in_semicolon(name, last) else value


class _Execution:
    """One cell's way through ``run_ast_nodes``. Like that method, ``run`` says if it failed."""

    def __init__(self, shell: Any, result: Any) -> None:
        self._shell, self._result = shell, result
        self._show = shell.showtraceback

    async def run(
        self, cell: Cell, state: State, run: RunNodes, nodes: list[ast.stmt], name: str
    ) -> bool:
        try:
            if cell.flags is not None:
                cell = replace(cell, flags=self._shell.var_expand(cell.flags))
            self._guarded = GuardedCell(self._shell, cell, state)
            inert = cell.flags is None and _is_surely_inert(nodes, self._shell.user_ns)
            chosen = cell if inert else self._guarded.prepare()
            if chosen is None:
                return False
            if chosen is not cell:
                nodes, name = _parse(self._shell, chosen)
        except UsageError as error:
            if cell.flags is not None:
                return self._fail(error)
            # A bad setting must not keep the cell that mends it from running.
            print(f"memguard is not guarding this cell: {error}", file=sys.stderr)
            return await run(nodes, name)
        except BaseException as error:  # a refusal or an interrupt
            return self._fail(error)

        with (
            patched(self._shell, "showtraceback", self._hold_back_stops),
            patched(self._shell, "run_code", self._run_statement),
            _in_guarded_cell(),
        ):
            try:
                if not inert:
                    self._guarded.start(name)
                failed = await run(nodes, name)
                stop = self._guarded.finish(self._error)
            except BaseException as error:  # an interrupt or a stop that fell between two steps
                stop = self._guarded.finish(error) or error
        return self._fail(stop) if stop else failed

    @property
    def _error(self) -> BaseException | None:
        before = self._result.error_before_exec
        return self._result.error_in_exec if before is None else before  # type: ignore[no-any-return]

    def _run_statement(self, run: Callable[..., Any], code: Any, *args: Any, **kwargs: Any) -> Any:
        self._guarded.before_code(code)
        return run(code, *args, **kwargs)

    def _hold_back_stops(self, show: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Show an error as IPython would, unless it is what a library made of a stop."""
        error = sys.exc_info()[1]
        if error is not None and error is self._error:
            # Formatting a traceback takes memory, so the guard is lifted first.
            stopped = self._guarded.finish(error) is not None
        else:  # the cell goes on, as after an error under an inner %%capture
            stopped = error is not None and self._guarded.is_stop(error)
        if not stopped:
            show(*args, **kwargs)

    def _fail(self, error: BaseException) -> bool:
        self._result.error_before_exec, self._result.error_in_exec = None, error
        if not isinstance(error, MemoryLimitError):
            self._show((type(error), error, error.__traceback__))
            return True
        # With no traceback, neither `sys.last_traceback` nor the result holds a frame, and there
        # is nothing for %pdb to open.
        error.__traceback__ = error.__context__ = None
        call_pdb, self._shell.call_pdb = self._shell.call_pdb, False
        try:
            self._show((type(error), error, None))
        finally:
            self._shell.call_pdb = call_pdb
        return True


def _is_surely_inert(nodes: list[ast.stmt], namespace: dict[str, Any]) -> bool:
    from memguard.rehearsal.inert import is_inert

    try:
        return is_inert(nodes, namespace)
    except Exception:  # A variable is half built, or its class can't be compared.
        return False


@contextmanager
def _in_guarded_cell() -> Iterator[None]:
    _guarding.append(thread := threading.get_ident())
    try:
        yield
    finally:
        _guarding.remove(thread)


def _parse(shell: Any, cell: Cell) -> tuple[list[ast.stmt], str]:
    """The statements of a cell that IPython hasn't seen, and its name in tracebacks."""
    lines = python_of(shell, cell).splitlines(keepends=True)
    for transform in shell.input_transformers_post:
        lines = transform(lines)
    python = "".join(lines)
    number = shell.displayhook.prompt_count
    name = shell.compile.cache(python, number, raw_code=python)
    return shell.transform_ast(shell.compile.ast_parse(python, filename=name)).body, name


def _ends_in_semicolon(filename: str, last: ast.stmt) -> bool:
    line = linecache.getline(filename, last.end_lineno or 0).encode()
    return line[last.end_col_offset :].lstrip().startswith(b";")
