"""The kernel's side of its address-space limit, RLIMIT_DATA: setting, lifting and restoring it."""

from __future__ import annotations

import functools
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from memguard.host import native, proc
from memguard.watch.link import Link
from memguard.watch.poller import restore_rlimit, update_rlimit
from memguard.watch.shared_state import Refusable

if sys.platform != "win32":
    from resource import RLIM_INFINITY, RLIMIT_DATA, RLIMIT_STACK, getrlimit, setrlimit

_DEFAULT_STACK = 8 * 2**20
# With less than this left, Python can't count on a new arena for its small objects.
_ARENA = 3 * 2**19
_HEADROOM = 3 * _ARENA


class DataLimit:
    """Sets, lifts and restores the kernel's RLIMIT_DATA, in step with the watcher."""

    def __init__(self, link: Link) -> None:
        self._link, self._shared = link, link.shared
        self._threads = threading.RLock()
        self._depth = self._lifts = 0
        self._gave_headroom = False
        self._set_own_limit: Callable[[], object] = int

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

    def apply(self, refusable: Refusable, slack: int) -> None:
        """Set the limit for the next code, plus ``slack``. The watcher moves it from then on."""
        shared = self._shared
        self.ensure_headroom()
        with self.locked():
            if not shared.may_set_rlimit:
                stack = getrlimit(RLIMIT_STACK)[0]
                cores = len(os.sched_getaffinity(0))
                shared.stacks = 2 * cores * (_DEFAULT_STACK if stack == RLIM_INFINITY else stack)
            restore_rlimit(shared, 0)
            self._set_own_limit = functools.partial(setrlimit, RLIMIT_DATA, getrlimit(RLIMIT_DATA))
            shared.may_set_rlimit, shared.refusable, shared.granted = 1, refusable, 0
            shared.slack, self._gave_headroom = slack, False
            if refusable:
                self._resume()

    def remove(self) -> None:
        with self.locked():
            restore_rlimit(self._shared, 0)
            self._shared.may_set_rlimit = self._shared.refusable = 0

    def is_exhausted(self) -> bool:
        """Whether Python may be unable to make even small objects."""
        try:
            return self._shared.has_rlimit != 0 and self._shared.mapped > self._shared.soft - _ARENA
        except MemoryError:  # Not even a number.
            return True

    def ensure_headroom(self) -> None:
        """Once in a statement, make sure that the guard's own code can work."""
        if not self._gave_headroom and self.is_exhausted():
            self._gave_headroom = True
            self.grant(_HEADROOM)

    def ensure_room_for(self, size: int) -> None:
        """Make sure that this thread can reserve ``size`` bytes, even at the limit."""
        if self._shared.has_rlimit and not self._link.detached:
            try:
                # A reading would let another thread run, and be out of date by then.
                bytes(size)
            except MemoryError:
                self.grant(size)

    def grant(self, size: int) -> None:
        """Keep the limit at least ``size`` above what is mapped now, until the next statement."""
        shared = self._shared
        if not shared.has_rlimit:
            return
        # Not even a number can be made until the limit is off. These two lines make none.
        shared.lifted = 1
        self._set_own_limit()
        # The watcher takes over at once, since the lock may hand the GIL to a runaway call.
        granted = shared.granted
        shared.granted = max(granted, max(shared.soft, shared.mapped) + size)
        shared.lifted = self._lifts
        with self.locked():
            if own := proc.status(os.getpid()):
                shared.granted = max(granted, own.data + size)
            update_rlimit(shared, os.getpid())

    def restore_in_fork(self) -> None:
        """Give a fork the kernel's original limit back.

        The shared state is the parent's, and may have changed since the fork.
        """
        if self._shared.may_set_rlimit or self._shared.soft == getrlimit(RLIMIT_DATA)[0]:
            self._set_own_limit()
        self._set_own_limit = int

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Remove the limit for a block. What it only reserves isn't held against the run."""
        if self._link.detached:
            yield
            return
        with self.locked():
            self._shared.lifted = self._lifts = self._lifts + 1
            restore_rlimit(self._shared, 0)
        try:
            yield
        finally:
            # A fork leaves the block too.
            if not self._link.detached:
                with self.locked():
                    self._shared.lifted = self._lifts = self._lifts - 1
                    self._resume()

    def release_unused(self) -> None:
        """Have the allocators return their spare pages, which then don't count as reserved."""
        native.release_unused()
        with self.locked():
            self._resume()

    def system_refuses(self, size: int) -> bool:
        """Whether an allocation of this size fails without the guard too."""
        with self.lifted():
            try:
                mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE).close()
            except (OSError, OverflowError):
                return True
        return False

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
                native.clear_errno()

    def _resume(self) -> None:
        self._shared.older_reservations = sys.maxsize
        update_rlimit(self._shared, os.getpid())
