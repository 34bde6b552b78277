"""The process's one guard. Runs may nest or overlap in threads; the tightest limit governs."""

from __future__ import annotations

import _thread
import functools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CodeType, FrameType
from typing import Any

from memguard import host
from memguard.host import facilities, proc
from memguard.records import Stop
from memguard.watch import board as boards
from memguard.watch import frames, lines, refusals, signals, tracing
from memguard.watch.allocations import Allocations
from memguard.watch.data_limit import DataLimit
from memguard.watch.interrupts import Urgency
from memguard.watch.link import Link, ProcessLink, ThreadLink, WatcherGone
from memguard.watch.patches import Patches
from memguard.watch.polars_interrupt import PolarsInterrupt
from memguard.watch.session import Session

# Ignored by default, so that one which arrives late does no harm. SIGINT stays the user's own.
SIGNAL = getattr(signal, "SIGURG", 0)

_TICK_WHILE_STOPPING, _TICK_WITH_NUMPY = 0.01, 0.025
# A refusal that hasn't ended the run by then was swallowed.
_SWALLOWED_SECONDS = 0.05
_NO_LIMIT = 2**60

NO_WATCHER = (
    "No watcher process can run here: a call that holds the GIL is not seen until it returns."
)
NO_DATA_LIMIT = (
    "This system can't refuse an allocation other than NumPy's: a large one can end the process."
)
WATCHER_DIED = "The watcher process ended, so a thread watched the rest, and refused only arrays."


class Supervisor:
    def __init__(self, *, wait: bool = True) -> None:
        self.sessions: tuple[Session, ...] = ()
        self._lock = threading.RLock()
        self._patches = Patches()
        self._polars = PolarsInterrupt()
        self._restore_handler: Callable[[], None] | None = None
        self._epoch = 0
        self._trimmed = 0.0
        self._facilities = facilities.available()
        link: Link | None = None
        if self._facilities.proc:
            with suppress(OSError, WatcherGone, NotImplementedError):
                link = ProcessLink(wait=wait)
        self._connect(link or ThreadLink(portable=not self._facilities.proc))
        # Not a threading.Thread: code that joins every thread would wait for it forever.
        started = threading.Event()
        _thread.start_new_thread(self._mind, (started,))
        # Until it runs, it would get an exception that is sent to this thread.
        started.wait()

    @property
    def link(self) -> Link:
        return self._link

    def is_usable(self) -> bool:
        """Whether another run should use this supervisor, or get a fresh one."""
        self._link.await_start()
        self.collect()
        return bool(self.sessions) or (
            not self._lost and self._facilities == facilities.available()
        )

    def add(self, session: Session) -> None:
        with self._lock:
            self._take_peaks()
            if self._facilities.high_water:
                proc.reset_high_water()
            was_enforcing = self._enforcing()
            self.sessions += (session,)
            try:
                self._give_orders(fresh=len(self.sessions) == 1)
                if session.enforce:
                    self._enforce(session, first=not was_enforcing)
            except BaseException:
                self._remove(session)
                raise
        self._link.wake()

    def before_code(
        self, session: Session, code: CodeType | None, variables: Mapping[str, Any]
    ) -> None:
        """Prepare for what the run does next. Raises its stop, if one is due before a statement."""
        self.limit.ensure_headroom()
        if self._board.breached:
            self._mark_stopping()
        # At the very start, nobody would yet catch it and finish the run.
        if code and session.has_run_code and (session.stopping or session.refused_at):
            raise refusals.Stopped
        session.has_run_code = True
        with self._lock:
            self._polars.prepare()
            self._allocations.before_code(code, variables)

    def finish(self, session: Session, error: BaseException | None) -> Stop | None:
        stopped = False
        try:
            self.limit.ensure_headroom()
            tracing.stop()
            if session.enforce and (self._board.breached or self._is_past_limit()):
                self._mark_stopping()
            # The user's own interrupt stays what it is.
            interrupted = (
                isinstance(error, KeyboardInterrupt) and not session.target.was_interrupted
            )
            if stopped := session.is_stop(error) and not interrupted:
                session.killed_by_watcher = self._board.killed
                session.note_ceiling(self._board.ceiling)
                session.stopping = True
                session.wait_for_helpers(self._urgency())
        finally:
            with self._lock:
                self._remove(session)
        try:
            return session.clear_up(error) if stopped else None
        finally:
            session.close(stopped=stopped)

    def collect(self) -> None:
        """Pass the sentry's samples on to the runs."""
        with self._lock:
            try:
                samples = self._link.take()
            except WatcherGone:
                self._carry_on_alone()
                return
            for session in self.sessions:
                for sample in samples:
                    session.record.add(*sample)

    def close(self) -> None:
        self._closed = True
        self._link.close()

    def abandon(self) -> None:
        """In a fork: undo everything, and leave the parent's watcher alone."""
        self.limit.restore_in_fork()
        self._link.forget()
        self._allocations.end(in_fork=True)
        self._stop_enforcing()
        tracing.stop()
        self.sessions = ()

    def _connect(self, link: Link) -> None:
        self._link, self._board, self.limit = link, link.board, DataLimit(link)
        on_load = functools.partial(self._polars.prepare, is_loading=True)
        self._allocations = Allocations(
            link.board, self.limit, self._room, self._enforcing, on_load
        )
        self._lost = self._closed = False

    def _carry_on_alone(self) -> None:
        self._allocations.end()
        self._link.close()
        self._connect(ThreadLink(portable=False))
        self._lost = True
        for session in self.sessions:
            session.notes.append(WATCHER_DIED)
        self._give_orders(fresh=True)
        if self._enforcing():
            self._allocations.start(may_limit=False)
        self._link.wake()

    def _enforcing(self) -> list[Session]:
        return [session for session in self.sessions if session.enforce]

    def _give_orders(self, *, fresh: bool = False) -> None:
        board, enforcing = self._board, self._enforcing()
        with self.limit.locked():
            self._epoch += 1
            if fresh:
                board.outermost, board.ceiling = self._epoch, _NO_LIMIT
                board.most_file = board.unsent_peak = board.worker_count = 0
            if not any(session.stopping for session in enforcing):
                board.breached = board.killed = 0
            board.enforce = bool(enforcing)
            if enforcing:
                tightest = min(reversed(enforcing), key=lambda session: session.lines.stop)
                board.limit, board.baseline = tightest.budget.limit, tightest.record.baseline
                board.real_limit = min(session.real_limit for session in enforcing)
                spared = [self._link.pid, *enforcing[-1].older][: boards.MOST_SPARED]
                board.spared[: len(spared)], board.spared_count = spared, len(spared)
            if fresh and self.sessions:
                record = self.sessions[0].record
                board.used, board.children = record.baseline, record.children
            board.epoch = self._epoch if self.sessions else 0

    def _enforce(self, session: Session, *, first: bool) -> None:
        if signals.on_main_thread() and self._facilities.signals and not self._board.signal:
            self._install_handler()
        if first:
            self._patches.wrap(threading.Thread, "start", self._starting)
            self._patches.wrap(threading, "excepthook", self._excepthook)
        if not self._link.pid:
            session.notes.append(NO_WATCHER)
        may_limit = bool(self._link.pid) and self._facilities.data_limit
        if not may_limit:
            session.notes.append(NO_DATA_LIMIT)
        self._allocations.start(may_limit=may_limit)

    def _install_handler(self) -> None:
        # None is for a handler from before Python started, which it refuses to put back.
        if signal.getsignal(SIGNAL) is not None:
            self._restore_handler = signals.replace(SIGNAL, self._on_signal)
            self._board.signal = SIGNAL

    def _remove(self, session: Session) -> None:
        if session.enforce and self._enforcing() == [session]:
            self._allocations.end()
            self._stop_enforcing()
        self._take_peaks()
        self.sessions = tuple(other for other in self.sessions if other is not session)
        self._give_orders()
        if session.enforce and self._enforcing():
            self._allocations.before_code(None, {})
        self._link.wake()

    def _stop_enforcing(self) -> None:
        self._patches.undo()
        self._polars.close()
        # Only the main thread may put the handler back. It is idle till then.
        if self._restore_handler is None or not signals.on_main_thread():
            return
        if not self._link.forgotten:
            # First, since Python prints an error for a signal that meets a change of handler.
            with self.limit.locked():
                self._board.signal = 0
        self._restore_handler()
        self._restore_handler = None

    def _take_peaks(self) -> None:
        self.collect()
        for session in self.sessions:
            session.record.add_high_water(self._board.most_file, self._board.children)
            if session.record.has_sample or len(self.sessions) == 1:
                session.record.add_spike(self._board.unsent_peak)

    def _used(self) -> int:
        own = proc.status(os.getpid()) if self._facilities.proc else None
        return own.used + self._board.children if own else host.used()

    def _room(self) -> int:
        return lines.current_lines(self._board).wall - self._used()

    def _urgency(self) -> Urgency:
        board, used = self._board, self._used()
        if used >= lines.lines(board.ceiling, board.baseline).wall and not board.has_swap:
            return Urgency.LAST_CHANCE
        return Urgency(used >= lines.current_lines(board).wall)

    def _is_past_limit(self) -> bool:
        """A last call may have returned before the watcher looked."""
        return self._facilities.proc and self._used() >= lines.current_lines(self._board).limit

    def _is_over(self) -> bool:
        stop = lines.current_lines(self._board).stop
        if self._board.breached or self._used() < stop:
            return bool(self._board.breached)
        # What the allocators keep for reuse is no reason to stop.
        if time.monotonic() > self._trimmed + 0.25:
            self.limit.release_unused()
            self._trimmed = time.monotonic()
        return self._used() >= stop

    def _mark_stopping(self) -> None:
        """In each thread and task that is at its limit, the innermost run takes the stop."""
        enforcing, board = self._enforcing(), self._board
        level = board.limit if board.ceiling >= board.limit else _NO_LIMIT
        at_limit = [s for s in enforcing if s.budget.limit <= level + 16 * lines.MB]
        innermost = {(s.target.thread, s.target.task): s for s in enforcing}
        for session in {innermost[s.target.thread, s.target.task] for s in at_limit}:
            session.stopping = True

    def _session_of_this_thread(self) -> Session | None:
        enforcing = self._enforcing()[::-1]
        return next((s for s in enforcing if s.target.includes_current_thread()), None)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.limit.ensure_headroom()
        if frame is None or not self._enforcing() or frames.in_the_guard(frame):
            return
        if self._is_over():
            self._mark_stopping()
        mine = [s for s in self._enforcing() if s.target.thread == threading.get_ident()]
        for session in reversed(mine):
            if not session.stopping:
                continue
            session.note_place(frame)
            session.target.cancel_task()
            if session.target.may_raise(frame, sys.exc_info()[1], self._urgency()):
                self._make_way(session)
                session.target.raise_here(frame)
        with suppress(Exception):  # It would surface in the user's code.
            if self._wants_ballast():
                self._allocations.take_ballast()

    def _wants_ballast(self) -> bool:
        alone = not any(s.stopping or s.target.helpers for s in self.sessions)
        return alone and self._allocations.needs_ballast()

    def _make_way(self, session: Session) -> None:
        if not self._board.granted:
            self.limit.grant(lines.GRACE)
        session.end_processes()

    def _mind(self, started: threading.Event) -> None:
        """The kernel's own thread. It sleeps until the sentry has something to say."""
        started.set()
        while not self._closed:
            try:
                stopping = any(session.stopping or session.refused_at for session in self.sessions)
                usual = _TICK_WITH_NUMPY if self._allocations.watches_numpy else None
                self._link.wait(_TICK_WHILE_STOPPING if stopping else usual)
                with self._lock:
                    if not self._closed:
                        self.collect()
                        self._tick()
                self._look_ahead()
            except Exception:  # Memory is short, or the interpreter is shutting down.
                time.sleep(_TICK_WHILE_STOPPING)

    def _look_ahead(self) -> None:
        board, count = self._board, self._board.worker_count
        if self.sessions and not self.limit.is_exhausted():
            workers = tuple(zip(board.worker_pids[:count], board.worker_sizes[:count], strict=True))
            for session in self.sessions:
                session.record.workers = workers
                session.refit(board.ceiling)

    def _tick(self) -> None:
        enforcing, main = self._enforcing(), threading.main_thread().ident
        if not enforcing or self.limit.is_exhausted():
            return
        signalled = [s for s in enforcing if self._board.signal and s.target.thread == main]
        alarm = self._board.used >= lines.current_lines(self._board).stop or self._board.breached
        # The main thread decides once its C call is over, when a spike may have passed.
        if alarm and (signalled != enforcing or self._polars.is_running()) and self._is_over():
            self._mark_stopping()
        self._allocations.tick()
        for session in enforcing:
            if session.refused_at and time.monotonic() > session.refused_at + _SWALLOWED_SECONDS:
                session.stopping = True
            if session.stopping:
                if session.target.thread == main and self._polars.is_running():
                    session.target.was_interrupted = True
                    self._polars.send()
                session.target.stop_helpers(self._urgency())
                if session not in signalled:
                    self._stop_from_afar(session)
        wanted = alarm or self._wants_ballast() or any(s.stopping for s in signalled)
        if signalled and wanted and main is not None:
            signal.pthread_kill(main, SIGNAL)

    def _stop_from_afar(self, session: Session) -> None:
        session.note_place(sys._current_frames().get(session.target.thread))
        session.target.cancel_task()
        self._make_way(session)
        session.target.raise_there(self._urgency())

    def _starting(self, start: Callable[[threading.Thread], None]) -> Callable[..., None]:
        @functools.wraps(start)
        def call(thread: threading.Thread) -> None:
            if session := self._session_of_this_thread():
                session.target.helpers.add(thread)
            start(thread)

        return call

    def _excepthook(self, previous: Callable[[Any], None]) -> Callable[[Any], None]:
        def on_error(details: Any) -> None:
            error, session = details.exc_value, self._session_of_this_thread()
            if session and error and refusals.is_refusal(error):
                session.note_uncaught(error)
            elif not isinstance(error, refusals.Stopped):
                previous(details)

        return on_error
