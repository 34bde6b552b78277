"""One round of watching: measure, slide the limit, raise the alarm. Standard library only."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

from memguard.host import proc
from memguard.watch import lines
from memguard.watch.board import MOST_WORKERS, Board, FileLock
from memguard.watch.meters import PortableMeter, ProcMeter, send

if sys.platform != "win32":
    import resource

# The fastest that memory is filled, in bytes a second. It sets how long it is safe to look away.
_FILL_RATE = 20e9
_SHORTEST_NAP, _LONGEST_NAP = 0.001, 0.2
# Each sample takes the GIL from the cell, so few are sent while memory stays level.
_SAMPLE_SECONDS, _LEVEL_SAMPLE_SECONDS = 0.02, 0.18
_LEVEL = 4 * lines.MB
_ALARM_SECONDS = 0.004
_STALLED_SECONDS = 1.0
_HEAD_START = 0.005


def slide(board: Board, pid: int) -> None:
    """Set, move or remove the address-space limit of ``pid``. The caller holds the board's lock."""
    if not board.may_clamp or board.lifted:
        return
    own = proc.status(pid)
    soft = lines.data_limit(board, own) if own else None
    if own is None or soft is None:
        return unclamp(board, pid)
    if not board.clamped:
        board.own_soft, board.own_hard = resource.prlimit(pid, resource.RLIMIT_DATA)
    board.soft = soft if board.own_soft < 0 else min(soft, board.own_soft)
    board.clamped, board.mapped = 1, own.data
    resource.prlimit(pid, resource.RLIMIT_DATA, (board.soft, board.own_hard))
    # Unlisted code might hide a refusal, so its run ends whether or not there was one.
    board.breached |= not board.refusable


def unclamp(board: Board, pid: int) -> None:
    if board.clamped:
        resource.prlimit(pid, resource.RLIMIT_DATA, (board.own_soft, board.own_hard))
        board.clamped = 0


def sooner(*naps: float | None) -> float | None:
    """The shortest of these, where None is for ever."""
    return min((nap for nap in naps if nap is not None), default=None)


def _first_look(board: Board) -> float:
    """Far from the limit, a short cell is over before the sentry has competed with it."""
    roomy = board.enforce and board.limit - board.baseline > 10 * _HEAD_START * _FILL_RATE
    return time.monotonic() + _HEAD_START if roomy else 0.0


class Sentry:
    def __init__(
        self,
        pid: int,
        board: Board,
        lock: FileLock,
        emit: Callable[[float, int], None],
        *,
        portable: bool = False,
    ) -> None:
        self._pid, self._board, self._lock, self._emit = pid, board, lock, emit
        self._portable = portable
        self._meter: ProcMeter | PortableMeter | None = None
        self._outermost = self._last_anon = self._last_sent = 0
        self._sampled = self._alarmed = self._had_room = self._first_look = 0.0
        self._highest = (0, 0.0)

    def poll(self) -> float | None:
        """Take one reading. Returns the seconds until the next, or None between runs."""
        board = self._board
        epoch = board.epoch
        if self._meter is not None and (not epoch or board.outermost != self._outermost):
            self._meter.close()
            self._meter, self._highest = None, (0, 0.0)
            return 0.0
        if not epoch:
            return None
        if self._meter is None:
            if board.outermost != self._outermost:
                self._outermost, self._first_look = board.outermost, _first_look(board)
            if (early := self._first_look - time.monotonic()) > 0:
                return early
            self._meter = PortableMeter() if self._portable else ProcMeter(self._pid, board)
        now = time.monotonic()
        used = self._meter.read(lines.current_lines(board).stop if board.enforce else sys.maxsize)
        ceiling = self._meter.ceiling() if board.enforce else None
        # The kernel may be holding the lock while it waits for the GIL: never wait for it.
        if not self._lock.acquire(blocking=False):
            return _SHORTEST_NAP
        try:
            if board.epoch != epoch:
                return 0.0
            if ceiling:
                board.ceiling, board.has_swap = ceiling, self._meter.has_swap
            self._highest = max(self._highest, (used, now))
            board.unsent_peak = self._highest[0]
            distance = self._act(self._meter, used)
            urgent = (distance <= 0 or bool(board.breached)) and self._raise_alarm(now)
        finally:
            self._lock.release()
        self._report(now, urgent=urgent)
        return min(_LONGEST_NAP, max(_SHORTEST_NAP, (distance - self._meter.unseen) / _FILL_RATE))

    def _act(self, meter: ProcMeter | PortableMeter, used: int) -> float:
        """Returns how far the run is from the stop line."""
        board, own = self._board, meter.own()
        board.used = used
        if own is not None:
            board.children = used - own.used
            board.most_file = max(board.most_file, own.file)
        if not board.enforce:
            return _FILL_RATE
        if own is not None:
            self._relieve(own, used)
        slide(board, self._pid)
        at = lines.current_lines(board)
        if used >= at.stop:
            killed = meter.restrain_children()
            board.killed += killed
            # So close to that level, something has been refused, even if memory falls again.
            level = lines.refusal_level(board, used) if board.clamped else None
            was_refused = level is not None and used >= level - lines.MB
            board.breached |= killed > 0 or was_refused or used >= at.limit
        return at.stop - used

    def _relieve(self, own: proc.Status, used: int) -> None:
        """A process that sits at the limit may be retrying for ever, for want of a little more."""
        board, now = self._board, time.monotonic()
        at = lines.current_lines(board)
        # One that is only slow must not be fed, and a real limit must stay out of reach.
        moving, self._last_anon = own.anon != self._last_anon, own.anon
        at_limit = board.clamped and own.data > board.soft - lines.MB
        if moving or not at_limit or used > board.ceiling - (at.limit - at.wall) * 2 // 3:
            self._had_room = now
        elif now > self._had_room + _STALLED_SECONDS:
            board.granted, self._had_room = own.data + 2 * lines.MB, now

    def _post_workers(self) -> None:
        board, sizes = self._board, self._meter.workers() if self._meter else {}
        largest = sorted(sizes, key=sizes.__getitem__, reverse=True)[:MOST_WORKERS]
        board.worker_pids[: len(largest)] = largest
        board.worker_sizes[: len(largest)] = [sizes[pid] for pid in largest]
        board.worker_count = len(largest)

    def _raise_alarm(self, now: float) -> bool:
        """Unless it just did. Under the lock, so that none follows the kernel's word to stop."""
        if now < self._alarmed + _ALARM_SECONDS:
            return False
        self._alarmed = now
        if self._board.signal and self._pid != os.getpid():
            send([self._pid], self._board.signal)
        return True

    def _report(self, now: float, *, urgent: bool) -> None:
        room = self._board.limit - self._board.baseline if self._board.enforce else 0
        level = abs(self._highest[0] - self._last_sent) < max(_LEVEL, room // 10)
        if urgent or now >= self._sampled + (_LEVEL_SAMPLE_SECONDS if level else _SAMPLE_SECONDS):
            self._post_workers()
            self._emit(self._highest[1], self._highest[0])
            self._sampled, self._last_sent, self._highest = now, self._highest[0], (0, 0.0)
