"""Polling memory: measure, move the address-space limit, signal the kernel.

The watcher imports this: standard library only.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

from memguard.host import proc
from memguard.watch import thresholds
from memguard.watch.meters import PortableMeter, ProcMeter, send
from memguard.watch.shared_state import MOST_WORKERS, FileLock, SharedState

if sys.platform != "win32":
    import resource

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.001, 0.2
# Each sample takes the GIL from the cell, so few are sent while memory stays level.
_SAMPLE_SECONDS, _LEVEL_SAMPLE_SECONDS = 0.02, 0.18
_LEVEL = 4 * thresholds.MB
_SIGNAL_SECONDS = 0.004
_STALLED_SECONDS = 1.0
_FIRST_POLL_DELAY = 0.005


def update_rlimit(shared: SharedState, pid: int) -> None:
    """Set, move or remove the address-space limit of ``pid``. The caller holds the shared lock."""
    if not shared.may_set_rlimit or shared.lifted:
        return
    own = proc.status(pid)
    soft = thresholds.data_limit(shared, own) if own else None
    if own is None or soft is None:
        return restore_rlimit(shared, pid)
    if not shared.has_rlimit:
        shared.own_soft, shared.own_hard = resource.prlimit(pid, resource.RLIMIT_DATA)
    shared.soft = soft if shared.own_soft < 0 else min(soft, shared.own_soft)
    shared.has_rlimit, shared.mapped = 1, own.data
    resource.prlimit(pid, resource.RLIMIT_DATA, (shared.soft, shared.own_hard))
    # Unlisted code might hide a refusal, so its run ends whether or not there was one.
    shared.breached |= not shared.refusable


def restore_rlimit(shared: SharedState, pid: int) -> None:
    if shared.has_rlimit:
        resource.prlimit(pid, resource.RLIMIT_DATA, (shared.own_soft, shared.own_hard))
        shared.has_rlimit = 0


def sooner(*intervals: float | None) -> float | None:
    """The shortest of these, where None is for ever."""
    return min((interval for interval in intervals if interval is not None), default=None)


def _first_poll(shared: SharedState) -> float:
    """When to take a run's first reading.

    Far from the limit it waits, so that a short cell is over before the poller competes with it.
    """
    roomy = (
        shared.enforce
        and shared.limit - shared.baseline > 10 * _FIRST_POLL_DELAY * thresholds.FILL_RATE
    )
    return time.monotonic() + _FIRST_POLL_DELAY if roomy else 0.0


class MemoryPoller:
    """Measures the kernel's process tree during a run, and acts when it nears the limit."""

    def __init__(
        self,
        pid: int,
        shared: SharedState,
        lock: FileLock,
        emit: Callable[[float, int], None],
        *,
        portable: bool = False,
    ) -> None:
        self._pid, self._shared, self._lock, self._emit = pid, shared, lock, emit
        self._portable = portable
        self._meter: ProcMeter | PortableMeter | None = None
        self._outermost = self._last_anon = self._last_sent = 0
        self._sampled = self._signalled = self._had_room = self._first_poll = 0.0
        self._highest = (0, 0.0)

    def poll(self) -> float | None:
        """Take one reading. Returns the seconds until the next, or None between runs."""
        shared = self._shared
        epoch = shared.epoch
        if self._meter is not None and (not epoch or shared.outermost != self._outermost):
            self._meter.close()
            self._meter, self._highest = None, (0, 0.0)
            return 0.0
        if not epoch:
            return None
        if self._meter is None:
            if shared.outermost != self._outermost:
                self._outermost, self._first_poll = shared.outermost, _first_poll(shared)
            if (early := self._first_poll - time.monotonic()) > 0:
                return early
            self._meter = (PortableMeter if self._portable else ProcMeter)(self._pid, shared)
        now = time.monotonic()
        used = self._meter.read(thresholds.current(shared).stop if shared.enforce else sys.maxsize)
        ceiling = self._meter.ceiling() if shared.enforce else None
        # The kernel may be holding the lock while it waits for the GIL: never wait for it.
        if not self._lock.acquire(blocking=False):
            return _SHORTEST_INTERVAL
        try:
            if shared.epoch != epoch:
                return 0.0
            if ceiling:
                shared.ceiling, shared.has_swap = ceiling, self._meter.has_swap
            self._highest = max(self._highest, (used, now))
            shared.unsent_peak = self._highest[0]
            distance = self._act(self._meter, used)
            urgent = (distance <= 0 or bool(shared.breached)) and self._signal_kernel(now)
        finally:
            self._lock.release()
        self._report(now, urgent=urgent)
        return min(
            _LONGEST_INTERVAL,
            max(_SHORTEST_INTERVAL, (distance - self._meter.unseen) / thresholds.FILL_RATE),
        )

    def _act(self, meter: ProcMeter | PortableMeter, used: int) -> float:
        """Publish a reading and enforce the limit. Returns the distance to the stop threshold."""
        shared, own = self._shared, meter.own()
        shared.used = used
        if own is not None:
            shared.children = used - own.used
            shared.most_file = max(shared.most_file, own.file)
        if not shared.enforce:
            return thresholds.FILL_RATE
        if own is not None:
            self._grant_if_stalled(own, used)
        update_rlimit(shared, self._pid)
        at = thresholds.current(shared)
        if used >= at.stop:
            killed = meter.restrain_children()
            shared.killed += killed
            # So close to that level, something has been refused, even if memory falls again.
            level = thresholds.refusal_level(shared, used) if shared.has_rlimit else None
            was_refused = level is not None and used >= level - thresholds.MB
            shared.breached |= killed > 0 or was_refused or used >= at.limit
        return at.stop - used

    def _grant_if_stalled(self, own: proc.Status, used: int) -> None:
        """Raise the address-space limit a little for a process that has stalled at it.

        It may be retrying for ever, for want of a little more.
        """
        shared, now = self._shared, time.monotonic()
        at = thresholds.current(shared)
        # One that is only slow must not be fed, and a real limit must stay out of reach.
        moving, self._last_anon = own.anon != self._last_anon, own.anon
        at_limit = shared.has_rlimit and own.data > shared.soft - thresholds.MB
        if moving or not at_limit or used > shared.ceiling - (at.limit - at.refusal) * 2 // 3:
            self._had_room = now
        elif now > self._had_room + _STALLED_SECONDS:
            shared.granted, self._had_room = own.data + 2 * thresholds.MB, now

    def _post_workers(self) -> None:
        shared, sizes = self._shared, self._meter.workers() if self._meter else {}
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:MOST_WORKERS]
        shared.worker_pids[: len(largest)] = largest
        shared.worker_sizes[: len(largest)] = [sizes[pid] for pid in largest]
        shared.worker_count = len(largest)

    def _signal_kernel(self, now: float) -> bool:
        """Signal the kernel, unless that was just done. Returns whether it was due.

        The caller holds the lock, so that no signal follows the removal of the kernel's handler.
        """
        if now < self._signalled + _SIGNAL_SECONDS:
            return False
        self._signalled = now
        if self._shared.signal and self._pid != os.getpid():
            send([self._pid], self._shared.signal)
        return True

    def _report(self, now: float, *, urgent: bool) -> None:
        room = self._shared.limit - self._shared.baseline if self._shared.enforce else 0
        level = abs(self._highest[0] - self._last_sent) < max(_LEVEL, room // 10)
        if urgent or now >= self._sampled + (_LEVEL_SAMPLE_SECONDS if level else _SAMPLE_SECONDS):
            self._post_workers()
            self._emit(self._highest[1], self._highest[0])
            self._sampled, self._last_sent, self._highest = now, self._highest[0], (0, 0.0)
