"""Halting the kernel's threads from the watcher. Standard library only.

A halted thread waits in a signal handler (``rescue/handlers.py``). It may hold a lock that the
saving needs, such as malloc's, so it can be resumed. It then halts itself again within a moment.
"""

from __future__ import annotations

import signal
import time
from collections import deque

from memguard.host import threads
from memguard.watch.meters import send
from memguard.watch.rescue_state import RescueState

_HALTING_SECONDS = 1.0
_RESUMED_SECONDS = 0.05
# A thread that takes more than this in its moment is one of those that fill the memory.
_GROWING = 2**16


class HaltedThreads:
    """Every thread of the kernel but the one that saves."""

    def __init__(self, pid: int, state: RescueState) -> None:
        self._pid, self._state = pid, state
        # A shell would take a stopped job for one that the user has suspended.
        self._may_stop = not threads.has_terminal(pid)
        self._turns: deque[int] = deque()
        self._growing: set[int] = set()
        self._resumed: tuple[int, float, int] | None = None

    def halt(self) -> None:
        """Halt them all, and wait until they have."""
        # One signal stops the growth at once, however many threads there are to tell.
        send([self._pid] * self._may_stop, signal.SIGSTOP)
        try:
            self._turns.extend(set(threads.of(self._pid)) - {self._state.saver})
            for thread in self._turns:
                threads.send(self._pid, thread, self._state.halt_signal)
        finally:
            send([self._pid] * self._may_stop, signal.SIGCONT)
        deadline = time.monotonic() + _HALTING_SECONDS
        for thread in self._turns:
            while self._is_running(thread) and time.monotonic() < deadline:
                time.sleep(0.0005)

    def resume_one(self, used: int, *, may_grow: bool) -> None:
        """Give the next thread its moment, once the last one has had its own."""
        if self._resumed:
            thread, since, before = self._resumed
            if self._is_running(thread):
                if time.monotonic() < since + _RESUMED_SECONDS:
                    return
                threads.send(self._pid, thread, self._state.halt_signal)
            if used > before + _GROWING:
                self._growing.add(thread)
            self._resumed = None
        for _ in range(len(self._turns)):
            self._turns.rotate(-1)
            thread = self._turns[0]
            if (may_grow or thread not in self._growing) and self._awaits_resuming(thread):
                self._resumed = thread, time.monotonic(), used
                threads.send(self._pid, thread, self._state.resume_signal)
                return

    def _is_running(self, thread: int) -> bool:
        found = threads.status(self._pid, thread)
        if found is None:
            return False
        is_halted = found.is_asleep and found.blocks(self._state.halt_signal)
        return not is_halted or found.has_pending(self._state.resume_signal)

    def _awaits_resuming(self, thread: int) -> bool:
        """A thread that held the GIL doesn't, nor does one that blocks every signal."""
        found, state = threads.status(self._pid, thread), self._state
        if found is None or not found.is_asleep:
            return False
        return found.blocks(state.halt_signal) and not found.blocks(state.resume_signal)
