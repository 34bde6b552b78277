"""Running a guarded cell, so that it ends as it would have, or in one ``MemoryLimitError``."""

from __future__ import annotations

import ast
import sys
import threading
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

from IPython.core.error import UsageError

from memguard.notebook import drawing, running
from memguard.notebook.failing import error_of, fail
from memguard.notebook.guarded import GuardedCell
from memguard.notebook.header import statements_of
from memguard.notebook.parts import CellPart, is_only_a_switch, last_line, parts_of
from memguard.notebook.patching import patched
from memguard.notebook.state import ExtensionState

RunNodes = Callable[..., Awaitable[bool]]

# The cells that are running. A cell that one of them runs, as `%%capture` does, is a part of it.
_executions: list[Execution] = []


def is_inside() -> bool:
    """Whether this thread is already running a cell."""
    return any(execution.thread == threading.get_ident() for execution in _executions)


def execution_of(result: Any) -> Execution | None:
    return next((execution for execution in _executions if execution.result is result), None)


class Execution:
    """Runs one cell's statements under the guard, in place of ``run_ast_nodes``.

    Like that method, ``run`` says whether the cell failed.
    """

    def __init__(self, shell: Any, state: ExtensionState, result: Any, name: str) -> None:
        self._shell, self._state, self.result, self._name = shell, state, result, name
        self.thread = threading.get_ident()
        # The latest part that was guarded.
        self._guarded: GuardedCell | None = None
        self._has_own_flags = False
        # The top-level statements that are running: more than one under `%%capture`.
        self._statements: list[Any] = []

    async def run(self, parts: list[CellPart], run: RunNodes) -> bool:
        failed = False
        for part in parts:
            if failed := await self._run_part(part, run, is_last=part is parts[-1]):
                break
        self._guard_drawing()
        return failed

    def switch(self, state: ExtensionState, position: running.Position) -> None:
        """Change the mode in the middle of a statement, whose rest can't be forecast."""
        self._state = state
        if stop := self._finish(None):
            raise stop
        if state.always and not is_only_a_switch(position.statement):
            self._guarded = GuardedCell(
                self._shell, self._parts([position.statement])[0].cell, state
            )
            self._guarded.start(position.cell_name)
            self._guarded.before_code(None)

    def take_over(self, position: running.Position) -> None:
        """Run the rest of a cell that IPython has begun by itself."""
        shell, result = self._shell, self.result
        parts = self._parts(position.later_statements, last_line(position.statement))
        options = {"interactivity": shell.ast_node_interactivity, "compiler": position.compiler}
        run = partial(type(shell).run_ast_nodes, shell, result=result, **options)

        async def run_the_rest() -> bool:
            undo.close()
            stopped = self._end(None)
            return await self.run([] if stopped else parts, run) or stopped

        def run_code(original: RunNodes, code: Any, *args: Any, **kwargs: Any) -> Any:
            is_next = any(argument is result for argument in args)
            return run_the_rest() if is_next else original(code, *args, **kwargs)

        def trigger(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if self._error is None or threading.get_ident() != self.thread:
                return original(*args, **kwargs)
            # The statement has failed, so there will be no next one.
            undo.close()
            self._end(self._error)
            self._guard_drawing()
            shell.events.trigger(*args, **kwargs)

        position.skip_later_statements()
        undo = self._patches()
        undo.enter_context(patched(shell, "run_code", run_code))
        undo.enter_context(patched(shell.events, "trigger", trigger))

    def _parts(self, nodes: list[ast.stmt], after_line: int = 0) -> list[CellPart]:
        return parts_of(self._shell, self.result.info.raw_cell, nodes, after_line)

    async def _run_part(self, part: CellPart, run: RunNodes, *, is_last: bool) -> bool:
        nodes, name, to_start = part.nodes, self._name, None
        self._has_own_flags = part.cell.flags is not None
        try:
            if self._has_own_flags or (self._state.covers_every_cell and not part.is_only_commands):
                cell = part.cell
                if cell.flags is not None:
                    cell = replace(cell, flags=self._shell.var_expand(cell.flags))
                trivial = cell.flags is None and self._is_surely_trivial(nodes)
                # It needs no guard, but the dashboard shows what it frees, as `del frame` does.
                is_listed = trivial and bool(self._state.journal.listeners)
                guarded = GuardedCell(self._shell, cell, self._state, is_trivial=is_listed)
                chosen = cell if trivial or part.switches else guarded.prepare()
                if chosen is None:
                    return False
                if chosen is not cell:
                    nodes, name = statements_of(self._shell, chosen)
                self._guarded, to_start = guarded, None if trivial and not is_listed else guarded
        except UsageError as error:
            if self._has_own_flags:
                return self._fail(error)
            # A bad setting must not keep the cell that mends it from running.
            print(f"memguard is not guarding this cell: {error}", file=sys.stderr)
        except BaseException as error:  # a refusal or an interrupt
            return self._fail(error)

        shows_values = is_last or self._shell.ast_node_interactivity == "all"
        with self._patches():
            try:
                if to_start:
                    to_start.start(name)
                failed = await run(nodes, name, **{} if shows_values else {"interactivity": "none"})
                # The run goes on through the drawing, if that follows at once and in this task.
                goes_on = is_last and not failed and self._goes_on_to_drawing()
                stop = None if goes_on else self._finish(self._error)
            except BaseException as error:  # an interrupt or a stop that fell between two steps
                stop = self._finish(error) or error
        return self._fail(stop) if stop else failed

    def _patches(self) -> ExitStack:
        undo, shell = ExitStack(), self._shell
        undo.enter_context(patched(shell, "showtraceback", self._show_unless_stop))
        undo.enter_context(patched(shell, "run_code", self._run_statement))
        undo.enter_context(patched(shell.display_formatter, "format", self._format))
        _executions.append(self)
        undo.callback(_executions.remove, self)
        return undo

    def _goes_on_to_drawing(self) -> bool:
        guarded = self._guarded
        if not (guarded and drawing.is_pending(self._shell)) or guarded.is_stop(None):
            return False
        return running.is_synchronous()

    def _guard_drawing(self) -> None:
        guarded = self._guarded
        if guarded is None:
            return
        applies = self._has_own_flags or self._state.always is not None
        if not guarded.is_finished or (applies and drawing.is_pending(self._shell)):
            drawing.Drawing(self._shell, self.result, guarded).guard_next_event()

    def _is_surely_trivial(self, nodes: list[ast.stmt]) -> bool:
        from memguard.cells.trivial import is_trivial

        try:
            return is_trivial(nodes, self._shell.user_ns) and not drawing.is_pending(self._shell)
        except Exception:  # A variable is half built, or its class can't be compared.
            return False

    @property
    def _error(self) -> BaseException | None:
        return error_of(self.result)

    async def _run_statement(self, run: RunNodes, code: Any, *args: Any, **kwargs: Any) -> bool:
        if self._guarded:
            self._guarded.before_code(code)
        self._statements.append(code)
        try:
            failed = await run(code, *args, **kwargs)
        finally:
            self._statements.pop()
        self._resume_statement()
        return failed

    def _resume_statement(self) -> None:
        if self._guarded and self._statements:
            self._guarded.before_code(self._statements[-1])

    def _format(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Make a value's display, as for the cell's last expression."""
        __tracebackhide__ = True
        guarded = self._guarded
        if guarded is None or threading.get_ident() != self.thread:
            return original(*args, **kwargs)
        guarded.before_code(None)
        with patched(self._shell, "showtraceback", partial(drawing.raise_if_stop, guarded.is_stop)):
            formatted = original(*args, **kwargs)
        self._resume_statement()
        return formatted

    def _show_unless_stop(self, show: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """Show an error as IPython would, unless it is what a library made of a stop."""
        error = sys.exc_info()[1]
        if error is None or self._guarded is None:
            stopped = False
        elif error is self._error:
            # Formatting a traceback takes memory, so the guard is lifted first.
            stopped = self._guarded.finish(error) is not None
        else:  # the cell goes on, as after an error under an inner %%capture
            stopped = self._guarded.is_stop(error)
        if not stopped:
            show(*args, **kwargs)

    def _finish(self, error: BaseException | None) -> BaseException | None:
        return self._guarded.finish(error) if self._guarded else None

    def _end(self, error: BaseException | None) -> bool:
        """Finish the run, and fail the cell if it was stopped."""
        stop = self._finish(error)
        return self._fail(stop) if stop else False

    def _fail(self, error: BaseException) -> bool:
        fail(self._shell, self.result, error)
        return True
