"""The kernel's hand on its own address-space limit: setting, lifting and restoring it."""

from __future__ import annotations

import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from memguard.host import proc
from memguard.watch import frames
from memguard.watch.lines import account
from memguard.watch.link import Link
from memguard.watch.sentry import slide

if sys.platform != "win32":
    # By name, since the module's own are wrapped during a run.
    from resource import RLIMIT_DATA, RLIMIT_STACK, getrlimit, setrlimit

_DEFAULT_STACK = 8 * 2**20
_CRUMB = 3 * 2**19
# After this many calls in a row that each took less than that, the watcher puts the limit back.
_QUICK_CALLS, _QUICK_SECONDS = 30, 0.002


class Clamp:
    def __init__(self, link: Link) -> None:
        self._link, self._board = link, link.board
        self._threads = threading.RLock()
        self._depth = 0
        self._elbowed = False
        self._lifts: list[None] = []
        self._quick, self._last_lift = 0, 0.0
        self.lift_unnoticed: Callable[[], object] = int

    @contextmanager
    def locked(self) -> Iterator[None]:
        with self._threads:
            self._depth += 1
            try:
                if self._depth == 1:
                    self._link.lock.acquire()
                yield
            finally:
                self._depth -= 1
                if not self._depth:
                    self._link.lock.release()

    def engage(self) -> None:
        board = self._board
        with self.locked():
            if not board.may_clamp:
                self._note_own_limit()
                stack = getrlimit(RLIMIT_STACK)[0]
                board.stack = stack if stack > 0 else _DEFAULT_STACK
                board.unstarted_threads = len(os.sched_getaffinity(0))
                board.last_threads, board.may_clamp = sys.maxsize, 1
            self._restore()
            board.pending = board.granted = 0
            self._elbowed = False
            board.lifted = bool(self._lifts)
            self.slide()

    def disengage(self) -> None:
        with self.locked():
            self._restore()
            self._board.may_clamp = 0

    def slide(self) -> None:
        with self.locked():
            slide(self._board, os.getpid())

    def is_exhausted(self) -> bool:
        """Whether Python may be unable to make even small objects."""
        try:
            return self._board.clamped != 0 and self._board.last_data > self._board.soft - _CRUMB
        except MemoryError:  # Not even a number.
            return True

    def find_elbow_room(self) -> None:
        """Once in a run, make sure that the guard's own code can work."""
        if not self._elbowed and self.is_exhausted():
            # Not as one statement: unpacking a pair makes an iterator.
            self._elbowed = True
            self._board.lifted = 1
            self.lift_unnoticed()
            self.leave_room(3 * _CRUMB)

    def leave_room(self, size: int) -> None:
        """After ``lift_unnoticed``, put the limit back at least ``size`` above what is mapped."""
        with self.locked():
            if own := proc.status(os.getpid()):
                self._board.granted = own.data + size
            self._board.lifted = bool(self._lifts)
            self.slide()

    def restore_in_fork(self) -> None:
        """The board is the parent's, and must only be read."""
        if self._board.may_clamp or self._board.soft == getrlimit(RLIMIT_DATA)[0]:
            setrlimit(RLIMIT_DATA, (self._board.own_soft, self._board.own_hard))

    def lift(self) -> None:
        self._lifts.append(None)
        self._board.lifted = 1
        if self._board.clamped:
            with self.locked():
                self._restore()

    def lower(self) -> None:
        self._lifts.pop()
        if self._lifts:
            return
        self._board.lifted = 0
        now = time.monotonic()
        self._quick = self._quick + 1 if now - self._last_lift < _QUICK_SECONDS else 0
        self._last_lift = now
        if self._quick < _QUICK_CALLS and self._board.may_clamp:
            self.slide()

    def exempt(
        self,
        function: Callable[..., Any],
        before: Callable[[], object] = int,
        after: Callable[[], object] = int,
    ) -> Callable[..., Any]:
        """``function``, with no limit while it runs and no charge for what it only reserves."""

        @functools.wraps(function)
        def exempted(*args: Any, **kwargs: Any) -> Any:
            if self._link.forgotten:
                return function(*args, **kwargs)
            before()
            self.lift()
            try:
                return function(*args, **kwargs)
            except BaseException as error:
                frames.hide_from(error)
                raise
            finally:
                self.lower()
                after()

        return exempted

    def at_own_limit(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """``getrlimit`` or ``setrlimit``, for the limit that the process has without the guard."""

        @functools.wraps(function)
        def call(kind: int, /, *limits: Any) -> Any:
            if kind != RLIMIT_DATA or self._link.forgotten or not self._board.may_clamp:
                return function(kind, *limits)
            with self.locked():
                self._restore()
                try:
                    return function(kind, *limits)
                finally:
                    self._note_own_limit()
                    self.slide()

        return call

    @contextmanager
    def no_new_mappings(self, but_for: int) -> Iterator[None]:
        with self.locked():
            own, before = proc.status(os.getpid()), getrlimit(RLIMIT_DATA)
            assert own is not None
            soft = own.data + but_for if before[0] < 0 else min(own.data + but_for, before[0])
            setrlimit(RLIMIT_DATA, (soft, before[1]))
            try:
                yield
            finally:
                setrlimit(RLIMIT_DATA, before)

    def _note_own_limit(self) -> None:
        own = self._board.own_soft, self._board.own_hard = getrlimit(RLIMIT_DATA)
        self.lift_unnoticed = functools.partial(setrlimit, RLIMIT_DATA, own)

    def _restore(self) -> None:
        board = self._board
        if board.clamped:
            setrlimit(RLIMIT_DATA, (board.own_soft, board.own_hard))
            if own := proc.status(os.getpid()):
                account(board, own, guarded=True)
            board.clamped = 0
