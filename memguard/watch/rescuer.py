"""The watcher's side of a rescue: halting the kernel, and keeping the saving within its limits.

The watcher imports this: standard library only.
"""

from __future__ import annotations

import os
import signal
import sys
import time
from contextlib import suppress

from memguard.host import ceilings, proc, threads
from memguard.watch.halted_threads import HaltedThreads
from memguard.watch.meters import FOR_CODE, send
from memguard.watch.rescue_state import Interruption
from memguard.watch.rescue_trigger import RescueTrigger, kill_level
from memguard.watch.shared_state import SharedState
from memguard.watch.thresholds import FILL_RATE, GRACE, MB

if sys.platform != "win32":
    import resource

_INTERVALS = (0.0003, 0.005)
_CEILING_SECONDS = 0.02
# A saver that has waited this long may need a lock that a halted thread holds.
_STALLED_SECONDS = 0.05
# Address space beyond the room, for what allocators reserve when a new thread first uses them.
_RESERVED = 8 * MB
# A step may take the room but for this share, since what it took stays lost if it is given up.
_LEFT_FOR_LATER = 0.2
_NOISE = MB // 2
# The saver is given up after this many interruptions that it didn't answer.
_MOST_UNANSWERED = 2


class Rescuer:
    """Starts a rescue when the kernel has crashed or is about to be killed, and sees it through."""

    def __init__(self, pid: int, shared: SharedState) -> None:
        self._pid, self._shared, self._state = pid, shared, shared.rescue
        self._trigger = RescueTrigger(pid, shared)
        self._threads = HaltedThreads(pid, shared.rescue)

    def poll(self) -> float | None:
        """Rescue if that is due. Returns the seconds until the next look, or None for any time."""
        state = self._state
        if not state.saver or state.fatal_signal:
            return None
        if not (state.crash_signal or self._trigger.is_due()):
            return self._trigger.interval
        workers: list[int] = []
        try:
            self._threads.halt()
            send(workers := self._workers(), signal.SIGSTOP)
            state.fatal_signal = state.crash_signal or signal.SIGKILL
            state.fatal_errno, state.crash_signal = state.crash_errno, 0
            _Saving(self._pid, self._shared, self._threads).supervise()
        finally:
            if proc.status(self._pid):
                send([self._pid], signal.SIGKILL)
            send(workers, signal.SIGCONT)
        return 0.0

    def _workers(self) -> list[int]:
        """The processes that could take the last of the memory, and that a restart will end."""
        found = []
        for pid in proc.descendants(self._pid):
            with suppress(OSError):
                found += [pid] * (os.getpgid(pid) == self._pid)
        return found


class _Saving:
    """The time and the memory that the saving thread takes."""

    def __init__(self, pid: int, shared: SharedState, halted: HaltedThreads) -> None:
        self._pid, self._state, self._halted = pid, shared.rescue, halted
        self._cgroups = ceilings.limited_cgroups()
        own = proc.status(pid)
        self._used = self._state.used = own.used if own else 0
        self._state.began = time.monotonic_ns()
        is_declared = 0 < self._state.declared_limit == kill_level(shared)
        declared = self._state.declared_limit - shared.children if is_declared else sys.maxsize
        # It may be just past that limit, and evidently not killed yet.
        self._declared = declared if declared > self._used + _NOISE else self._used + GRACE
        self._ceiling, self._ceiling_due = sys.maxsize, 0.0
        self._unanswered = 0
        self._steps, self._writes = -1, 0
        self._step_began = self._wrote = self._was_awake = time.monotonic()
        self._room_at_step, self._waited = 0, 0.0

    def supervise(self) -> None:
        """Start the saver, and return when the kernel has ended or must be ended."""
        state, deadline = self._state, time.monotonic() + self._state.total_seconds
        if not self._measure():
            return
        room_at_start = state.room
        self._resume_saver(Interruption.NONE)
        while self._measure() and time.monotonic() < deadline:
            if state.is_finished:
                # A core dump may take that long.
                deadline = min(deadline, time.monotonic() + state.silent_seconds)
            # The last message, and another's crash handler, may wait for a lock or crash too.
            if reason := self._reason_to_interrupt():
                if self._unanswered > _MOST_UNANSWERED or state.room <= 0:
                    return
                self._resume_saver(reason)
            elif self._waited > _STALLED_SECONDS:
                self._halted.resume_one(self._used, may_grow=state.room > room_at_start * 2 // 3)
            time.sleep(min(max(state.room / FILL_RATE, _INTERVALS[0]), _INTERVALS[1]))

    def _measure(self) -> bool:
        """Publish the room, and have the system refuse more. False if the kernel has ended."""
        own, state, now = proc.status(self._pid), self._state, time.monotonic()
        if own is None:
            return False
        self._used = own.used
        if now > self._ceiling_due:
            self._ceiling_due = now + _CEILING_SECONDS
            free = min((each.free for each in ceilings.read_all(self._cgroups)), default=MB**3)
            free -= min(FOR_CODE, free) // 2
            self._ceiling = own.used + free + ceilings.free_swap(self._cgroups)
        state.room = max(min(self._declared, self._ceiling) - own.used, 0)
        if state.steps != self._steps:
            self._unanswered = 0
            self._begin_step()
            self._limit_data(own.data + state.room + _RESERVED)
        saver = threads.status(self._pid, state.saver)
        is_asleep, has_written = bool(saver and saver.is_asleep), state.writes != self._writes
        # A slow disk is no fault of the step's.
        if has_written or (state.is_writing and not is_asleep):
            self._writes, self._wrote = state.writes, now
        if has_written or not is_asleep:
            self._was_awake = now
        self._waited = now - self._was_awake
        return True

    def _limit_data(self, size: int) -> None:
        hard = resource.prlimit(self._pid, resource.RLIMIT_DATA)[1]
        soft = size if hard < 0 else min(size, hard)
        resource.prlimit(self._pid, resource.RLIMIT_DATA, (soft, hard))

    def _begin_step(self) -> None:
        self._steps, self._room_at_step = self._state.steps, self._state.room
        self._step_began = self._wrote = self._was_awake = time.monotonic()
        self._waited = 0.0

    def _reason_to_interrupt(self) -> Interruption:
        state, now = self._state, time.monotonic()
        if state.crash_signal:
            state.crash_signal = 0
            if state.crash_thread == state.saver:
                return Interruption.CRASH
        if state.room < min(self._room_at_step * _LEFT_FOR_LATER, self._room_at_step - _NOISE):
            return Interruption.MEMORY
        is_late = (
            (self._waited > state.waiting_seconds and not state.is_writing)
            or now > self._wrote + state.silent_seconds
            or now > self._step_began + state.step_seconds
        )
        return Interruption.TIME if is_late else Interruption.NONE

    def _resume_saver(self, reason: Interruption) -> None:
        self._unanswered += 1
        self._state.interruption, self._state.is_writing = reason, 0
        self._begin_step()
        threads.send(self._pid, self._state.saver, self._state.resume_signal)
