"""A process tree's memory, cheap enough to read every millisecond. Standard library only.

Counting shared pages once takes a walk over every page. So the tree adds up each process's plain
figure, less an overlap that a thread measures now and then.
"""

from __future__ import annotations

import mmap
import os
import threading
import time
from typing import NamedTuple

from memguard.host import proc

_RESCAN_SECONDS = 1.0
# A walk is followed by this many times its length of rest.
_REST = 150
_WORTH_A_WALK = 8 * 10**6


class Member:
    """One process of a tree, as it was last read."""

    def __init__(self, parent: int, status: proc.Status, stat: proc.Stat) -> None:
        self.parent, self.status, self.start_time = parent, status, stat.start_time
        self.forked, self.faults, self.first_used = stat.forked, stat.faults, status.used
        # Its anonymous memory that is already counted for the process it was forked from.
        self.shared = 0


class _TreeWalk(NamedTuple):
    """What one walk over the pages of the processes that share some has found."""

    shares: dict[int, proc.ProportionalSizes]
    largest_shmem: int


class Tree:
    """Follows a process and its descendants, and adds up their memory."""

    def __init__(self, root: int) -> None:
        self.root = root
        self.members: dict[int, Member] = {}
        self._newest_pid, self._scanned = b"", 0.0
        self._correction = self._more_shmem = 0
        # Page faults that didn't grow a process: copies of shared pages, or only churn.
        self._faulted = 0
        # Those of them that the walk in progress may or may not see.
        self._faulted_before = 0
        # The share of them that were copies, at the last walk.
        self._copied_share = 1.0
        self._elsewhere = 0
        self._stale = False
        self._next_walk = 0.0
        self._walker: threading.Thread | None = None
        self._walked: _TreeWalk | None = None
        self.read()
        self.measure_now()

    def read(self) -> int:
        """Refresh ``members`` and return what they hold together."""
        self._discover()
        sharing = any(member.shared for member in self.members.values())
        for pid in list(self.members):
            if pid == self.root or pid != os.getpid():  # The watcher itself hardly changes.
                self._refresh(pid, sharing)
        if self._walker is not None and not self._walker.is_alive():
            self._walker = None
            self._apply(self._walked)
        due = self._stale or self._faulted > _WORTH_A_WALK
        if due and self._walker is None and time.monotonic() >= self._next_walk:
            self._walker = threading.Thread(target=self._walk, args=[self._begin()], daemon=True)
            self._walker.start()
        return self.used()

    def used(self) -> int:
        members = self.members.values()
        anon = sum(member.status.anon - member.shared for member in members)
        shmem = [member.status.shmem for member in members] or [0]
        correction = self._correction if any(member.shared for member in members) else 0
        return anon + correction + min(sum(shmem), max(shmem) + self._more_shmem)

    def unseen(self) -> int:
        """How far the tree may have grown by copying pages, since the last walk."""
        faulted = self._faulted + self._faulted_before
        if faulted < _WORTH_A_WALK:
            return 0
        machine_grew = proc.system_anon() - self.used() - self._elsewhere
        return max(int(faulted * self._copied_share), min(faulted, machine_grew))

    def measure_now(self) -> int:
        if self._walker is not None:
            self._walker.join()
            self._walker = None
        self._walk(self._begin())
        self._apply(self._walked)
        return self.used()

    def _discover(self) -> None:
        now, newest = time.monotonic(), proc.newest_pid()
        if newest and newest == self._newest_pid and now < self._scanned + _RESCAN_SECONDS:
            return
        self._newest_pid, self._scanned = newest, now
        # Members that lost their parent are still this tree's.
        orphans = [p for p, m in self.members.items() if m.parent not in self.members]
        found = {self.root: 0} | proc.descendants(*{self.root, *orphans})
        for pid, parent in found.items():
            if pid not in self.members:
                self._admit(pid, parent)

    def _admit(self, pid: int, parent: int) -> None:
        stat, status = proc.stat(pid), proc.status(pid)
        if stat and status:
            member = self.members[pid] = Member(parent, status, stat)
            if stat.forked and parent in self.members:
                source = proc.status(parent) or self.members[parent].status
                member.shared = min(status.anon, max(source.anon, self.members[parent].status.anon))
                self._stale, member.faults = True, 0

    def _refresh(self, pid: int, sharing: bool) -> None:
        member, status = self.members[pid], proc.status(pid)
        stat = proc.stat(pid) if sharing or pid != self.root else None
        if status is None or (stat and stat.start_time != member.start_time):
            self._stale |= bool(member.shared)
            del self.members[pid]
            return
        if stat and sharing:
            grown = max(0, status.anon - member.status.anon)
            self._faulted += max(0, (stat.faults - member.faults) * mmap.PAGESIZE - grown)
        elif len(self.members) > 2:
            self._faulted += abs(status.shmem - member.status.shmem)
        if stat:
            member.faults, member.forked = stat.faults, stat.forked
        member.shared = min(member.shared, status.anon) if member.forked else 0
        member.status = status

    def _begin(self) -> set[int]:
        self._faulted_before += self._faulted
        self._stale, self._faulted = False, 0
        return self._sharers()

    def _sharers(self) -> set[int]:
        return proc.sharers({pid: member.status for pid, member in self.members.items()})

    def _walk(self, pids: set[int]) -> None:
        began = time.thread_time()
        shares = {pid: found for pid in pids if (found := proc.shares(pid))}
        shmem = [status.shmem for pid in pids if (status := proc.status(pid))]
        self._walked = _TreeWalk(shares, max(shmem, default=0))
        self._next_walk = time.monotonic() + _REST * (time.thread_time() - began)

    def _apply(self, walk: _TreeWalk | None) -> None:
        if walk is None or walk.shares.keys() != self._sharers():
            # A process came or went, so the shares don't add up.
            self._stale = True
            return
        before, self._correction = self.used(), 0
        for pid, shares in walk.shares.items():
            member = self.members[pid]
            member.shared = shares.shared if member.forked and member.parent in self.members else 0
            self._correction += member.shared - shares.overlap
        self._more_shmem = max(0, sum(s.shmem for s in walk.shares.values()) - walk.largest_shmem)
        self._elsewhere = proc.system_anon() - self.used()
        if self._faulted_before > 4 * _WORTH_A_WALK:
            self._copied_share = min(1.0, max(0, self.used() - before) * 2 / self._faulted_before)
        self._faulted_before = 0
