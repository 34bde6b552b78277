"""The parent's side of a fork: start it, collect its messages, hold it to its caps and reap it."""

from __future__ import annotations

import contextlib
import math
import os
import select
import signal
import time
from collections.abc import Iterator
from typing import NoReturn

from memguard.host.forks import ForkMemory, is_asleep
from memguard.sandbox import child, cutoff, forking, refusals, seccomp
from memguard.sandbox.channel import Kind, Receiver
from memguard.sandbox.outcomes import ChildEnding, How, Work
from memguard.sizes import format_size

_POLL_SECONDS = 0.005
_GRACE_SECONDS = 2.0
# After the cutoff has ended a nested child, for its parent to hand on what it had found.
_REPORTING_SECONDS = 0.15


def run_contained(work: Work, *, seconds: float, memory: int) -> ChildEnding:
    """Call ``work(send)`` in a forked child that may take ``seconds`` and add ``memory`` bytes.

    What was sent before a timeout or a crash still arrives. An exception that leaves ``work``
    ends it as "crashed", or as "memory" for a ``MemoryError``.
    """
    if not hasattr(os, "fork"):
        return ChildEnding([], "crashed", "this platform can't fork")
    if not seccomp.available():
        return ChildEnding([], "crashed", "this platform has no seccomp filter")
    return _Supervisor(child.ChildPlan(work, memory, nested=False), seconds).run()


def run_nested(
    work: Work, *, seconds: float, memory: int, idle_seconds: float = math.inf
) -> ChildEnding:
    """From a contained child, run ``work`` in a throwaway copy. The outer caps still hold.

    It ends as "stalled" once it has done nothing but wait for ``idle_seconds``.
    """
    outer = child.current()
    if outer.plan.nested:
        raise RuntimeError("a nested child can't have one of its own")
    with _exit_after_cleanup_on_sigterm():
        plan = child.ChildPlan(work, memory, nested=True)
        return _Supervisor(plan, seconds, idle_seconds).run()


@contextlib.contextmanager
def _exit_after_cleanup_on_sigterm() -> Iterator[None]:
    """Reap the nested child before dying: many containers have no init that reaps orphans."""
    terminated = []

    def unwind(*_: object) -> NoReturn:
        terminated.append(True)
        raise SystemExit

    previous = signal.signal(signal.SIGTERM, unwind)
    try:
        yield
    finally:
        if terminated:
            os._exit(1)
        signal.signal(signal.SIGTERM, previous)


class _Supervisor:
    """Runs one fork to its end."""

    def __init__(
        self, plan: child.ChildPlan, seconds: float, idle_seconds: float = math.inf
    ) -> None:
        self._plan = plan
        self._room = plan.memory
        self._idle_seconds, self._last_awake = idle_seconds, time.monotonic()
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds
        self._messages: list[object] = []
        self._descriptors: list[int] = []
        self._pid = 0
        self._told_end = False
        self._reaped = False
        self._status: int | None = None
        self._nested_memory: ForkMemory | None = None

    def run(self) -> ChildEnding:
        try:
            try:
                self._start()
            except (OSError, MemoryError, RuntimeError) as error:
                return ChildEnding([], "crashed", f"it could not be started: {error}")
            outcome = self._watch(Receiver(self._descriptors[0]))
        finally:
            try:
                with forking.signals_deferred():
                    self._stop()
            finally:
                self._stop()  # In case an interrupt came before it could be deferred.
        return ChildEnding(self._messages, *(outcome or self._cause_of_death()))

    def _start(self) -> None:
        parent = os.getpid()
        # After the fork, this child's pages look like inherited ones.
        taken = child.taken_if_near(1 / 4) if self._plan.nested else 0
        with forking.signals_deferred():
            self._descriptors += os.pipe()
            with refusals.own_act() if self._plan.nested else forking.child_errors_dropped():
                self._pid = forking.fork()
            if self._pid == 0:
                child.live(self._plan, self._descriptors[1], parent)
            os.close(self._descriptors.pop())
            self._memory = ForkMemory(self._pid)
        if self._plan.nested:
            child.current().sender.send(Kind.NESTED, (self._pid, taken))

    def _watch(self, receiver: Receiver) -> tuple[How, str] | None:
        """Wait for the ending. None if the child died without telling why."""
        pipe = select.poll()
        pipe.register(receiver.descriptor, select.POLLIN)
        next_check = time.monotonic() + _POLL_SECONDS
        while not receiver.closed:
            if pipe.poll(_POLL_SECONDS * 1000):
                if outcome := self._receive(receiver):
                    return outcome
            # Another thread's fork may hold the pipe open after the child's death.
            elif self._reap(os.WNOHANG) and not pipe.poll(0):
                break
            if (now := time.monotonic()) < next_check:
                continue
            next_check = now + _POLL_SECONDS
            if self._exceeds(self._room - receiver.received):
                return "memory", f"it used more than {format_size(self._plan.memory)}"
            if self._idle_seconds == math.inf or not is_asleep(self._pid):
                self._last_awake = now
            elif now > self._last_awake + self._idle_seconds:
                return "stalled", "it was waiting for something that didn't happen"
            reporting = 0 if self._plan.nested else _REPORTING_SECONDS
            if now > min(self._deadline, cutoff.moment() + reporting):
                return self._last_words(receiver, pipe)
        return None

    def _last_words(self, receiver: Receiver, pipe: select.poll) -> tuple[How, str]:
        """Take what was sent in time but not yet read: one read empties the pipe."""
        outcome = self._receive(receiver) if pipe.poll(0) else None
        return outcome or ("time", f"it took more than {self._seconds:g} s")

    def _receive(self, receiver: Receiver) -> tuple[How, str] | None:
        try:
            for kind, value in receiver.read():
                if kind is Kind.END:
                    self._told_end = True
                    return value[0], value[1]
                if kind is Kind.MESSAGE:
                    self._messages.append(value)
                elif kind is Kind.NESTED:
                    pid, taken = value or (0, 0)
                    self._nested_memory = ForkMemory(pid) if pid else None
                    self._memory.held_at_least(taken)
                elif kind is Kind.MORE_MEMORY:
                    self._room += value
                elif kind is Kind.IMPORT_TIME:
                    self._deadline += value
                    if self._plan.nested:
                        child.extend_import_time(value)
                    else:
                        cutoff.allow_for_imports(value)
                else:
                    self._deadline += value
                    if self._plan.nested:
                        child.extend_time(value)
        except Exception as error:
            return "crashed", f"its message could not be read: {child.describe(error)}"
        return None

    def _exceeds(self, room: int) -> bool:
        own, nested = self._memory, self._nested_memory
        meters = [own, nested] if nested else [own]
        if sum(meter.ceiling() for meter in meters) <= room and not meters[-1].is_stale():
            return False
        return own.measure(has_forked=bool(nested)) + (nested.measure() if nested else 0) > room

    def _stop(self) -> None:
        while self._descriptors:  # First, so that a full pipe can't hold up the child's cleanup.
            os.close(self._descriptors.pop())
        if self._pid:
            if self._plan.nested:
                self._kill_nested()
            else:
                self._kill_tree()
            self._reap(0)
        started, self._pid = self._pid, 0
        if started and self._plan.nested:
            child.current().sender.send(Kind.NESTED, None)

    def _kill_tree(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if not self._told_end and not self._reaped:
                # It may have a child of its own to reap first.
                os.kill(self._pid, signal.SIGTERM)
                patience = time.monotonic() + _GRACE_SECONDS
                while not self._reap(os.WNOHANG) and time.monotonic() < patience:
                    time.sleep(0.001)
            if not self._reaped:  # It may not have made its group yet.
                os.kill(self._pid, signal.SIGKILL)
            os.killpg(self._pid, signal.SIGKILL)

    def _kill_nested(self) -> None:
        # The filter was fixed before this pid was known, so it lets through only signals to the
        # whole group. This one is fatal to every member that doesn't ignore it.
        previous = signal.signal(signal.SIGVTALRM, signal.SIG_IGN)
        with refusals.own_act():
            os.kill(0, signal.SIGVTALRM)
        signal.signal(signal.SIGVTALRM, previous)

    def _reap(self, options: int) -> bool:
        if not self._reaped:
            try:
                pid, status = os.waitpid(self._pid, options)
            except ChildProcessError:  # SIGCHLD is ignored, or someone else's wait() took it.
                self._reaped = True
            else:
                self._reaped, self._status = bool(pid), status if pid else None
        return self._reaped

    def _cause_of_death(self) -> tuple[How, str]:
        if self._status is None:
            return "crashed", "it ended without a word"
        return child.cause_of_exit(os.waitstatus_to_exitcode(self._status))
