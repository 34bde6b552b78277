"""Measuring a run, and stopping it before it reaches the limit.

``lines`` says where a run is stopped. ``sentry`` measures, in the ``watcher`` process if there can
be one. ``supervisor`` is the kernel's side, with a ``session`` for each run. ``interrupts`` raises
a stop, and ``allocations`` refuses memory to the code on the ``allowlist``. ``trend`` and
``outlook`` say where a run is heading. ``diary`` and ``diarist`` keep the record of a death.
"""

from __future__ import annotations

import atexit
import dataclasses
import os
import threading
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from types import CodeType
from typing import Any

from memguard import host
from memguard.records import Budget, Stop
from memguard.watch.archive import Archive
from memguard.watch.diary import Diary
from memguard.watch.lines import reserve
from memguard.watch.link import Link
from memguard.watch.polars_interrupt import remember_handler as remember_polars_handler
from memguard.watch.record import Live
from memguard.watch.session import Cell, Session
from memguard.watch.supervisor import Supervisor

__all__ = [
    "Cell",
    "Live",
    "Session",
    "before_code",
    "begin",
    "end",
    "open_diary",
    "remember_polars_handler",
    "reserve",
    "retire",
    "unguarded",
    "within_enclosing_guards",
]

# A reading this recent is not worth repeating.
_FRESH_SECONDS = 0.001

_supervisor: Supervisor | None = None
_starting = threading.Lock()
_retiring = False


def begin(budget: Budget, cell: Cell, *, watch_only: bool, budget_read_at: float) -> Session:
    """Start watching, in the thread that will run ``cell``."""
    with _starting:
        supervisor = _usable_supervisor()
        is_fresh = time.monotonic() - budget_read_at < _FRESH_SECONDS
        baseline = budget.used if is_fresh else host.used()
        outermost = not supervisor.sessions
        session = Session(budget, cell, baseline, enforce=not watch_only, outermost=outermost)
        supervisor.add(session)
    return session


def open_diary(archive: Archive) -> Diary:
    """A diary that the watcher keeps in ``archive``. Its first cell starts the watcher."""

    def connect() -> Link:
        global _retiring, _supervisor
        with _starting:
            _retiring = False
            if _supervisor is None:
                # Loading the extension doesn't wait for it. The next statement does.
                _supervisor = Supervisor(wait=False)
                return _supervisor.link
            return _usable_supervisor().link

    return Diary(archive, connect)


def _usable_supervisor() -> Supervisor:
    global _supervisor
    if _supervisor is None or not _supervisor.is_usable():
        shut_down()
        _supervisor = Supervisor()
    return _supervisor


def before_code(session: Session, code: CodeType | None, variables: Mapping[str, Any]) -> None:
    """Prepare for the code that the run's thread runs next. None is for code that can't be seen."""
    if _supervisor is not None and session.enforce and session in _supervisor.sessions:
        _supervisor.before_code(session, code, variables)


def end(session: Session, error: BaseException | None) -> Stop | None:
    """Stop watching. If the run was stopped, clear up after it and say where."""
    if _supervisor is None or session not in _supervisor.sessions:
        return None  # This is a fork of the process in which it began.
    try:
        return _supervisor.finish(session, error)
    finally:
        if _retiring:
            retire()


def within_enclosing_guards(budget: Budget) -> Budget:
    """``budget``, or less if this thread is already under a tighter guard."""
    for session in _supervisor.sessions if _supervisor else ():
        outer = session.budget
        if (
            session.enforce
            and session.target.includes_current_thread()
            and outer.limit < budget.limit
        ):
            free = max(0, outer.limit - budget.used)
            budget = dataclasses.replace(outer, used=budget.used, free=free)
    return budget


def unguarded() -> AbstractContextManager[None]:
    """Meanwhile an enclosing run refuses no allocation, for work of memguard's own."""
    return _supervisor.limit.lifted() if _supervisor and _supervisor.sessions else nullcontext()


def retire() -> None:
    """End the watcher now if it is idle, or else when the last run ends."""
    global _retiring
    with _starting:
        _retiring = bool(_supervisor and _supervisor.sessions)
        if not _retiring:
            shut_down()


@atexit.register
def shut_down() -> None:
    """End the watcher. The next run starts another."""
    global _supervisor
    if _supervisor is not None:
        _supervisor.close()
        _supervisor = None


def _start_afresh_in_fork() -> None:
    global _supervisor, _starting
    inherited, _supervisor, _starting = _supervisor, None, threading.Lock()
    if inherited is not None:
        inherited.abandon()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_start_afresh_in_fork)
