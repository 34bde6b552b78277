"""Guarding what is drawn after a cell's last line.

Libraries draw in ``post_execute`` callbacks. IPython still calls each of them, once and at the
usual time, and the cell's result can be changed until they are done.
"""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from memguard.errors import MemoryLimitError
from memguard.notebook import figures
from memguard.notebook.failing import error_of, fail
from memguard.notebook.guarded import GuardedCell
from memguard.notebook.live import show
from memguard.notebook.patching import patched
from memguard.views import card as cards

EVENT = "post_execute"

_MATPLOTLIB = ("matplotlib", "matplotlib_inline", "ipympl")


def is_pending(shell: Any) -> bool:
    """Whether a callback may draw when the cell has ended."""
    return any(map(_may_draw, shell.events.callbacks[EVENT]))


def _may_draw(callback: Callable[[], object]) -> bool:
    package = str(getattr(callback, "__module__", "")).partition(".")[0]
    return bool(figures.open_figures()) if package in _MATPLOTLIB else package != "IPython"


def raise_if_stop(
    is_stop: Callable[[BaseException], bool], show: Callable[..., None], *args: Any, **kwargs: Any
) -> None:
    """Replace ``showtraceback``, with which formatters swallow errors, so that a stop is raised."""
    error = sys.exc_info()[1]
    if error is not None and is_stop(error):
        raise error
    show(*args, **kwargs)


class Drawing:
    """Guards the drawing that follows one cell, and finishes the cell's run if it is still open."""

    def __init__(self, shell: Any, result: Any, guarded: GuardedCell) -> None:
        self._shell, self._result, self._guarded = shell, result, guarded
        self._thread = threading.get_ident()
        self._undo = ExitStack()
        self._stopped = False

    def guard_next_event(self) -> None:
        self._undo.enter_context(patched(self._shell.events, "trigger", self._trigger))

    def call(self, work: Callable[[], Any]) -> tuple[Any, BaseException | None]:
        """Do ``work`` under the guard. Returns its value, or else the error for its stop."""
        __tracebackhide__ = True
        guarded, is_extra = self._guarded, self._guarded.is_finished
        if is_extra:
            guarded = guarded.resumed()
        try:
            with patched(self._shell, "showtraceback", partial(raise_if_stop, guarded.is_stop)):
                value = guarded.draw(work)
        except BaseException as error:
            if (is_extra or guarded.is_stop(error)) and (stop := self._finish(guarded, error)):
                return None, stop
            raise
        return value, self._finish(guarded, None) if is_extra or guarded.is_stop(None) else None

    def _finish(self, guarded: GuardedCell, error: BaseException | None) -> BaseException | None:
        unfinished = []
        # First, since finishing clears the error's frames. Memory may be short until then.
        with suppress(MemoryError):
            unfinished = figures.being_drawn(error)
        if stop := guarded.finish_drawing(error, is_outcome=self._takes_a_stop()):
            figures.close(unfinished)
        return stop

    def _trigger(self, trigger: Callable[..., None], event: str, *args: Any, **kwargs: Any) -> None:
        if threading.get_ident() != self._thread:
            return trigger(event, *args, **kwargs)
        # Whoever calls `run_cell_async` may leave the event out. Any other one then ends the wait.
        self._undo.close()
        callbacks = self._shell.events.callbacks
        registered = callbacks[EVENT]

        def put_back() -> None:
            callbacks[EVENT] = registered

        try:
            if event == EVENT:
                # IPython copies the list first, so that callbacks find the real one in its place.
                callbacks[EVENT] = [put_back, *(_Callback(each, self._run) for each in registered)]
            trigger(event, *args, **kwargs)
        finally:
            put_back()
            if not self._guarded.is_finished and (stop := self._finish(self._guarded, None)):
                self._report(stop)
            if self._stopped:
                figures.mark_as_drawn()
                gc.collect()  # A closed figure is a cycle, and may hold a copy of its data.

    def _run(self, callback: Callable[[], object]) -> None:
        __tracebackhide__ = True
        if not _may_draw(callback):
            callback()
        elif stop := self.call(callback)[1]:
            self._report(stop)

    def _takes_a_stop(self) -> bool:
        """Whether a stop may become the cell's error.

        A cell ends in one ``MemoryLimitError``, and an interrupt stays an interrupt.
        """
        error = error_of(self._result)
        return isinstance(error, Exception | None) and not isinstance(error, MemoryLimitError)

    def _report(self, stop: BaseException) -> None:
        if self._takes_a_stop():
            fail(self._shell, self._result, stop)
        elif not self._stopped:
            show(self._shell, cards.NOT_DRAWN)
        self._stopped = True


class _Callback:
    """Passes a callback to ``run``, and has its name in IPython's report of an error."""

    def __init__(self, callback: Callable[[], object], run: Callable[[Any], None]) -> None:
        self._callback, self._run = callback, run

    def __call__(self) -> None:
        __tracebackhide__ = True
        self._run(self._callback)

    def __repr__(self) -> str:
        return str(self._callback)
