"""Measuring a run, and stopping it before it reaches the limit.

``thresholds`` says at which levels a run is stopped. ``poller`` measures, in the ``watcher``
process if there can be one, and talks to the kernel through ``shared_state``. ``supervisor`` is the
kernel's side, with a ``session`` for each run. ``interrupts`` raises a stop, and ``allocations``
refuses memory to the code on the ``allowlist``. ``trend`` and ``trend_warnings`` say where a run is
heading. ``running_cell`` and ``crash_records`` keep the record for ``%memguard why``.
``rescuer`` is the watcher's part in saving the variables of a kernel that is lost.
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
from memguard.records import Stop
from memguard.watch.archive import Archive
from memguard.watch.link import Link
from memguard.watch.native_interrupts import note_signal_handlers
from memguard.watch.run_history import Live
from memguard.watch.running_cell import RunningCell
from memguard.watch.session import GuardedCode, Session
from memguard.watch.supervisor import GuardSupervisor
from memguard.watch.thresholds import reserve

__all__ = [
    "GuardedCode",
    "Live",
    "Session",
    "add_notes",
    "before_code",
    "begin",
    "end",
    "note_signal_handlers",
    "remove_hooks",
    "reserve",
    "shut_down_when_idle",
    "track_running_cell",
    "unguarded",
    "watcher_link",
    "within_enclosing_guards",
]

# A reading this recent is not worth repeating.
_FRESH_SECONDS = 0.005

_supervisor: GuardSupervisor | None = None
_starting = threading.Lock()
_shutdown_pending = False


def begin(
    limits: host.Limits, cell: GuardedCode, *, watch_only: bool, budget_read_at: float
) -> Session:
    """Start watching, in the thread that will run ``cell``."""
    with _starting:
        supervisor = _usable_supervisor()
        is_fresh = time.monotonic() - budget_read_at < _FRESH_SECONDS
        baseline = limits.budget.used if is_fresh else host.used(search=False)
        outermost = not supervisor.sessions
        session = Session(limits, cell, baseline, enforce=not watch_only, outermost=outermost)
        supervisor.add(session)
    return session


def track_running_cell(archive: Archive) -> RunningCell:
    """Make the tracker of the cell that the watcher records in ``archive``.

    Its first cell starts the watcher.
    """

    def connect() -> Link:
        # Loading the extension doesn't wait for the watcher. The next statement does.
        if _supervisor is not None:
            with _starting:
                _usable_supervisor()
        return watcher_link()

    return RunningCell(archive, connect)


def watcher_link() -> Link:
    """The link to the watcher. If there is none it is started, and not waited for."""
    global _shutdown_pending, _supervisor
    with _starting:
        _shutdown_pending = False
        _supervisor = _supervisor or GuardSupervisor(wait=False)
        return _supervisor.link


def remove_hooks() -> None:
    """Take the guard out of the way of a rescue, whose memory the watcher limits by itself."""
    if _supervisor is not None:
        _supervisor.remove_hooks()


def _usable_supervisor() -> GuardSupervisor:
    global _supervisor
    if _supervisor is None or not _supervisor.is_usable():
        shut_down()
        _supervisor = GuardSupervisor()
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
        if _shutdown_pending:
            shut_down_when_idle()


def within_enclosing_guards(limits: host.Limits) -> host.Limits:
    """``limits``, or those of a tighter guard that this thread is already under."""
    budget, real_limit = limits.budget, limits.real_limit
    for session in _supervisor.sessions if _supervisor else ():
        outer = session.budget
        if (
            session.enforce
            and session.target.includes_current_thread()
            and outer.limit < budget.limit
        ):
            free = max(0, outer.limit - budget.used)
            budget = dataclasses.replace(outer, used=budget.used, free=free)
            real_limit = session.real_limit
    return limits._replace(budget=budget, real_limit=real_limit)


def add_notes(notes: list[str]) -> None:
    """Add to the report of every run that this thread is under."""
    for session in _supervisor.sessions if _supervisor else ():
        if session.target.includes_current_thread():
            session.notes += notes


def unguarded() -> AbstractContextManager[None]:
    """Lift an enclosing run's address-space limit for a block of memguard's own work."""
    return _supervisor.limit.lifted() if _supervisor and _supervisor.sessions else nullcontext()


def shut_down_when_idle() -> None:
    """End the watcher now if it is idle, or else when the last run ends."""
    global _shutdown_pending
    with _starting:
        _shutdown_pending = bool(_supervisor and _supervisor.sessions)
        if not _shutdown_pending:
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
