"""The process's one guard. Runs may nest or overlap in threads; the tightest limit governs."""

from __future__ import annotations

import _thread
import functools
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
from memguard.watch import frames, refusals, shared_state, signals, thresholds, tracing
from memguard.watch.allocations import Allocations
from memguard.watch.data_limit import DataLimit
from memguard.watch.interrupts import Urgency
from memguard.watch.link import Link, ThreadLink, WatcherGone, start_watcher
from memguard.watch.native_interrupts import NativeInterrupts
from memguard.watch.patches import Patches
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


class GuardSupervisor:
    """Connects the runs to the watcher, handles its signal, and stops a run at its limit."""

    def __init__(self, *, wait: bool = True) -> None:
        self.sessions: tuple[Session, ...] = ()
        self._lock = threading.RLock()
        self._patches = Patches()
        self._native = NativeInterrupts()
        self._restore_handler: Callable[[], None] | None = None
        self._epoch = 0
        self._trimmed = 0.0
        self._facilities = facilities.available()
        self._connect(start_watcher(wait=wait, portable=not self._facilities.proc))
        # Not a threading.Thread: code that joins every thread would wait for it forever.
        started = threading.Event()
        _thread.start_new_thread(self._event_loop, (started,))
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
                self._publish_limits(fresh=len(self.sessions) == 1)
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
        if self._shared.breached:
            self._mark_stopping()
        # At the very start, nobody would yet catch it and finish the run.
        if code and session.has_run_code and (session.stopping or session.refused_at):
            raise refusals.Stopped
        session.has_run_code = True
        with self._lock:
            self._native.prepare()
            self._allocations.before_code(code, variables)

    def finish(self, session: Session, error: BaseException | None) -> Stop | None:
        stopped = False
        try:
            self.limit.ensure_headroom()
            tracing.stop()
            if session.enforce and (self._shared.breached or self._is_past_limit()):
                self._mark_stopping()
            # The user's own interrupt stays what it is.
            interrupted = (
                isinstance(error, KeyboardInterrupt) and not session.target.was_interrupted
            )
            if stopped := session.is_stop(error) and not interrupted:
                session.killed_by_watcher = self._shared.killed
                session.note_ceiling(self._shared.ceiling)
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
        """Pass the poller's samples on to the runs."""
        with self._lock:
            try:
                samples = self._link.take()
            except WatcherGone:
                self._fall_back_to_thread()
                return
            for session in self.sessions:
                for sample in samples:
                    session.history.add(*sample)

    def close(self) -> None:
        self._closed = True
        self._link.close()

    def remove_hooks(self) -> None:
        """Stop refusing memory, without waiting for any lock."""
        self._allocations.end(in_fork=True)

    def abandon(self) -> None:
        """In a fork: undo everything, and leave the parent's watcher alone."""
        self.limit.restore_in_fork()
        self._link.detach()
        self._allocations.end(in_fork=True)
        self._stop_enforcing()
        tracing.stop()
        self.sessions = ()

    def _connect(self, link: Link) -> None:
        self._link, self._shared, self.limit = link, link.shared, DataLimit(link)
        on_load = functools.partial(self._native.prepare, is_loading=True)
        self._allocations = Allocations(
            link.shared, self.limit, self._room, self._enforcing, on_load
        )
        self._lost = self._closed = False

    def _fall_back_to_thread(self) -> None:
        self._allocations.end()
        self._link.close()
        self._connect(ThreadLink(portable=not self._facilities.proc))
        self._lost = True
        for session in self.sessions:
            session.notes.append(WATCHER_DIED)
        self._publish_limits(fresh=True)
        if self._enforcing():
            self._allocations.start(may_limit=False)
        self._link.wake()

    def _enforcing(self) -> list[Session]:
        return [session for session in self.sessions if session.enforce]

    def _publish_limits(self, *, fresh: bool = False) -> None:
        shared, enforcing = self._shared, self._enforcing()
        with self.limit.locked():
            self._epoch += 1
            if fresh:
                shared.outermost, shared.ceiling = self._epoch, _NO_LIMIT
                shared.most_file = shared.unsent_peak = shared.worker_count = 0
            if not any(session.stopping for session in enforcing):
                shared.breached = shared.killed = shared.has_refused = 0
            shared.enforce = bool(enforcing)
            if enforcing:
                tightest = min(reversed(enforcing), key=lambda session: session.thresholds.stop)
                shared.limit, shared.baseline = tightest.budget.limit, tightest.history.baseline
                shared.real_limit = min(session.real_limit for session in enforcing)
                shared.rescue.declared_limit = enforcing[0].declared_limit
                exempt = [self._link.pid, *enforcing[-1].older][: shared_state.MOST_EXEMPT]
                shared.exempt[: len(exempt)], shared.exempt_count = exempt, len(exempt)
                shared.began = enforcing[-1].began
            if fresh and self.sessions:
                history = self.sessions[0].history
                shared.used, shared.children = history.baseline, history.children
            shared.epoch = self._epoch if self.sessions else 0

    def _enforce(self, session: Session, *, first: bool) -> None:
        if signals.on_main_thread() and self._facilities.signals and not self._shared.signal:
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
            self._shared.signal = SIGNAL

    def _remove(self, session: Session) -> None:
        if session.enforce and self._enforcing() == [session]:
            self._allocations.end()
            self._stop_enforcing()
        self._take_peaks()
        self.sessions = tuple(other for other in self.sessions if other is not session)
        self._publish_limits()
        if session.enforce and self._enforcing():
            self._allocations.before_code(None, {})
        self._link.wake()

    def _stop_enforcing(self) -> None:
        self._patches.undo()
        self._native.close()
        # Only the main thread may put the handler back. It is idle till then.
        if self._restore_handler is None or not signals.on_main_thread():
            return
        if not self._link.detached:
            # First, since Python prints an error for a signal that meets a change of handler.
            with self.limit.locked():
                self._shared.signal = 0
        self._restore_handler()
        self._restore_handler = None

    def _take_peaks(self) -> None:
        self.collect()
        for session in self.sessions:
            session.history.add_high_water(self._shared.most_file, self._shared.children)
            if session.history.has_sample or len(self.sessions) == 1:
                session.history.add_spike(self._shared.unsent_peak)

    def _used(self) -> int:
        return host.used_by_this_process() + self._shared.children

    def _room(self) -> int:
        return thresholds.current(self._shared).refusal - self._used()

    def _urgency(self) -> Urgency:
        shared, used = self._shared, self._used()
        if (
            used >= thresholds.for_limit(shared.ceiling, shared.baseline).refusal
            and not shared.has_swap
        ):
            return Urgency.LAST_CHANCE
        return Urgency(used >= thresholds.current(shared).refusal)

    def _is_past_limit(self) -> bool:
        """Whether the limit is passed now. A last call may return before the watcher looked."""
        return self._used() >= thresholds.current(self._shared).limit

    def _is_over(self) -> bool:
        stop = thresholds.current(self._shared).stop
        if self._shared.breached or self._used() < stop:
            return bool(self._shared.breached)
        # What the allocators keep for reuse is no reason to stop.
        if time.monotonic() > self._trimmed + 0.25:
            self.limit.release_unused()
            self._trimmed = time.monotonic()
        return self._used() >= stop

    def _mark_stopping(self) -> None:
        """Mark the innermost run of each thread and task that is at its limit as stopping."""
        enforcing, shared = self._enforcing(), self._shared
        level = shared.limit if shared.ceiling >= shared.limit else _NO_LIMIT
        at_limit = [s for s in enforcing if s.budget.limit <= level + 16 * thresholds.MB]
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
                self._prepare_to_stop(session)
                session.target.raise_here(frame)
        with suppress(Exception):  # It would surface in the user's code.
            if self._should_refill():
                self._allocations.fill_spare_addresses()

    def _should_refill(self) -> bool:
        alone = not any(s.stopping or s.target.helpers for s in self.sessions)
        return alone and self._allocations.needs_refill()

    def _prepare_to_stop(self, session: Session) -> None:
        if not self._shared.granted:
            self.limit.grant(thresholds.GRACE)
        session.end_processes()

    def _event_loop(self, started: threading.Event) -> None:
        """Take samples and stop runs, on a thread that sleeps until the poller reports."""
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
                self._update_trends()
            except Exception:  # Memory is short, or the interpreter is shutting down.
                time.sleep(_TICK_WHILE_STOPPING)

    def _update_trends(self) -> None:
        shared, count = self._shared, self._shared.worker_count
        if self.sessions and not self.limit.is_exhausted():
            workers = tuple(
                zip(shared.worker_pids[:count], shared.worker_sizes[:count], strict=True)
            )
            for session in self.sessions:
                session.history.workers = workers
                session.refit(shared.ceiling)

    def _tick(self) -> None:
        enforcing, main = self._enforcing(), threading.main_thread().ident
        if not enforcing or self.limit.is_exhausted():
            return
        signalled = [s for s in enforcing if self._shared.signal and s.target.thread == main]
        at_threshold = (
            self._shared.used >= thresholds.current(self._shared).stop or self._shared.breached
        )
        # The main thread decides once its C call is over, when a spike may have passed.
        if (
            at_threshold
            and (signalled != enforcing or self._native.is_running())
            and self._is_over()
        ):
            self._mark_stopping()
        self._allocations.tick()
        for session in enforcing:
            if session.refused_at and time.monotonic() > session.refused_at + _SWALLOWED_SECONDS:
                session.stopping = True
            if session.stopping:
                if session.target.thread == main and self._native.is_running():
                    session.target.was_interrupted = True
                    self._native.send()
                session.target.stop_helpers(self._urgency())
                if session not in signalled:
                    self._stop_asynchronously(session)
        wanted = at_threshold or self._should_refill() or any(s.stopping for s in signalled)
        if signalled and wanted and main is not None:
            signal.pthread_kill(main, SIGNAL)

    def _stop_asynchronously(self, session: Session) -> None:
        session.note_place(sys._current_frames().get(session.target.thread))
        session.target.cancel_task()
        self._prepare_to_stop(session)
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
