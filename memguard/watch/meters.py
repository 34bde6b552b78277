"""Measuring a run's processes for the poller, and ending those that the run started."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from memguard.host import ceilings, portable, proc
from memguard.host.cluster_processes import belongs_to_cluster
from memguard.host.tree import Tree
from memguard.watch import thresholds
from memguard.watch.shared_state import SharedState

if sys.platform != "win32":
    import resource

# How fast other processes are expected to take memory, in bytes a second.
_OTHERS_FILL_RATE = 10e9
_GROWING = 32 * 10**6
_SOME_SWAP = 200 * 10**6
# A container counts the pages of running code too. With no room for them, even the watcher stalls.
FOR_CODE = 25 * 10**6


def started_since(
    parents: Mapping[int, int], root: int, older: Collection[int], command: Callable[[int], bytes]
) -> list[int]:
    """The run's own processes, among descendants of ``root`` that are given parents first.

    New children of older processes are theirs. The helpers that multiprocessing starts on first
    use serve the whole session, though the fork server's children belong to whoever asked. A Ray or
    Dask cluster serves the whole session too.
    """

    def is_fork_server(pid: int) -> bool:
        return parents.get(pid) == root and b"multiprocessing.forkserver" in command(pid)

    own: list[int] = []
    for pid, parent in parents.items():
        if pid == root or pid in older or is_fork_server(pid):
            continue
        theirs = parent != root and parent not in own and not is_fork_server(parent)
        if not theirs and not serves_the_session(pid, command(pid)):
            own.append(pid)
    return own


def serves_the_session(pid: int, command: bytes) -> bool:
    return b"resource_tracker import main" in command or belongs_to_cluster(pid, command)


def send(pids: Collection[int], number: int) -> None:
    for pid in pids:
        with suppress(OSError):
            os.kill(pid, number)


class ProcMeter:
    """Reads a process tree from /proc. Made afresh for every run."""

    def __init__(self, root: int, shared: SharedState) -> None:
        self._root, self._shared = root, shared
        self._tree = Tree(root)
        self._cgroups = ceilings.limited_cgroups()
        self._ceiling, self._ceiling_due = 0, 0.0
        self._parents: dict[int, int] = {}
        self._ended: set[int] = set()
        self.unseen, self.has_swap = 0, False
        self._held: dict[int, tuple[int, int]] = {}

    def read(self, stop: int) -> int:
        used = self._tree.read()
        for pid in self._tree.members.keys() - self._parents.keys():
            self._free_from_inherited_limit(pid)
        if self._tree.members.keys() - self._parents.keys():
            self._parents |= {pid: member.parent for pid, member in self._tree.members.items()}
        self.unseen = self._tree.unseen()
        if used < stop <= used + self.unseen:
            # The walk that settles it is slow, so the suspects wait for it.
            paused = self._own()
            send(paused, signal.SIGSTOP)
            try:
                used, self.unseen = self._tree.measure_now(), 0
            finally:
                send(paused, signal.SIGCONT)
        return used

    def own(self) -> proc.Status | None:
        member = self._tree.members.get(self._root)
        return member.status if member else None

    def workers(self) -> dict[int, int]:
        members = self._tree.members
        others = members.keys() - {self._root, os.getpid()}
        return {pid: members[pid].status.anon - members[pid].shared for pid in others}

    def ceiling(self) -> int | None:
        """What RAM and the cgroups allow now, as other processes come and go. Follows ``read``."""
        if time.monotonic() > self._ceiling_due:
            before = self._tree.used()
            found = ceilings.read_all(self._cgroups)
            free = min((ceiling.free for ceiling in found), default=0)
            # The two sides of the sum must be of one moment.
            if found and abs(self._tree.read() - before) < _GROWING // 2:
                self._ceiling = before + free - self._kept_for_code(before + free)
                self.has_swap = ceilings.free_swap(self._cgroups) > _SOME_SWAP
                self._ceiling_due = time.monotonic() + min(1.0, max(0.04, free / _OTHERS_FILL_RATE))
        return self._ceiling or None

    def restrain_children(self) -> int:
        """Kill the run's processes if they hold much, and stop older ones from growing further.

        Returns how many were killed.
        """
        members, own = self._tree.members, self._own()
        for pid, member in members.items():
            grew = member.status.used - member.first_used > _GROWING
            if grew and pid != self._root and pid not in own and pid not in self._held:
                if serves_the_session(pid, proc.command(pid)):
                    continue  # It would abort if it were refused memory.
                with suppress(OSError, ValueError):
                    before = self._held[pid] = resource.prlimit(pid, resource.RLIMIT_DATA)
                    soft = member.status.data + _GROWING // 8
                    resource.prlimit(pid, resource.RLIMIT_DATA, (soft, before[1]))
        theirs = sum(members[pid].status.used - members[pid].shared for pid in own)
        if theirs < _GROWING and not self._shared.breached:
            return 0
        send(own, signal.SIGKILL)
        fresh = set(own) - self._ended
        self._ended |= fresh
        return len(fresh)

    def close(self) -> None:
        if self._held:
            time.sleep(0.3)  # Long enough for their next allocation to fail.
        for pid, before in self._held.items():
            with suppress(OSError, ValueError):
                resource.prlimit(pid, resource.RLIMIT_DATA, before)

    def _kept_for_code(self, ceiling: int) -> int:
        """Where there is much room, the last tenth of the reserve is enough."""
        spare = thresholds.reserve(ceiling - self._shared.baseline) // 10
        return max(FOR_CODE - spare, 0) if self._cgroups else 0

    def _own(self) -> list[int]:
        older = set(self._shared.exempt[: self._shared.exempt_count])
        own = started_since(self._parents, self._root, older, proc.command)
        return [pid for pid in own if pid in self._tree.members]

    def _free_from_inherited_limit(self, pid: int) -> None:
        """Give a new process the kernel's original RLIMIT_DATA in place of the guard's.

        A process that a listed library starts inherits the kernel's limit.
        """
        shared = self._shared
        if (
            shared.has_rlimit
            and pid != self._root
            and pid not in shared.exempt[: shared.exempt_count]
        ):
            with suppress(OSError, ValueError):
                soft, hard = resource.prlimit(pid, resource.RLIMIT_DATA)
                if soft > 0 and hard == shared.own_hard and abs(soft - shared.soft) < soft // 2:
                    resource.prlimit(pid, resource.RLIMIT_DATA, (shared.own_soft, hard))


class PortableMeter:
    """Reads a process tree where there is no /proc. Made afresh for every run.

    The kernel ends the run's processes itself, since only it can tell them from a cluster's.
    """

    # These systems do swap, but their ceiling is where swapping no longer helps.
    unseen, has_swap = 0, False

    def __init__(self, root: int, shared: SharedState) -> None:
        self._root, self._shared = root, shared
        self._tree = portable.followed(root)
        self._sizes: dict[int, int] = {}
        self._ceiling, self._ceiling_due = 0, 0.0

    def read(self, stop: int) -> int:
        shared, tree = self._shared, self._tree
        tree.search_if_due()
        # What the kernel didn't know of is not in its baseline, and must not pass for growth.
        known = shared.exempt[: shared.exempt_count]
        self._sizes = tree.sizes(tree.missed(known, shared.began) if shared.enforce else ())
        return sum(self._sizes.values())

    def own(self) -> proc.Status | None:
        size = self._sizes.get(self._root)
        return None if size is None else proc.Status(size, 0, 0, 0, 0, 0)

    def workers(self) -> dict[int, int]:
        others = self._sizes.keys() - {self._root, os.getpid()}
        return {pid: self._sizes[pid] for pid in others}

    def ceiling(self) -> int | None:
        """What the machine allows now, as other processes come and go. Follows ``read``."""
        if time.monotonic() > self._ceiling_due:
            before = sum(self._sizes.values())
            free = min(ceiling.free for ceiling in portable.all_ceilings(before))
            # The two sides of the sum must be of one moment.
            if abs(self.read(0) - before) < _GROWING // 2:
                self._ceiling = before + free
                self._ceiling_due = time.monotonic() + min(1.0, max(0.04, free / _OTHERS_FILL_RATE))
        return self._ceiling or None

    def restrain_children(self) -> int:
        return 0

    def close(self) -> None:
        """Do nothing: this meter changes no limit."""
