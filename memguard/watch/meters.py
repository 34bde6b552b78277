"""What the sentry measures with, and how it ends the processes that a run started."""

from __future__ import annotations

import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

from memguard.host import ceilings, proc
from memguard.host.cluster_processes import belongs_to_cluster
from memguard.host.tree import Tree
from memguard.watch.board import Board

if sys.platform != "win32":
    import resource

# How fast other processes are expected to take memory, in bytes a second.
_NEIGHBOURS_RATE = 10e9
_GROWING = 32 * 10**6
_SOME_SWAP = 200 * 10**6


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

    def __init__(self, root: int, board: Board) -> None:
        self._root, self._board = root, board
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
                self._ceiling, self.has_swap = before + free, proc.free_swap() > _SOME_SWAP
                self._ceiling_due = time.monotonic() + min(1.0, max(0.04, free / _NEIGHBOURS_RATE))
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
        if theirs < _GROWING and not self._board.breached:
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

    def _own(self) -> list[int]:
        older = set(self._board.spared[: self._board.spared_count])
        own = started_since(self._parents, self._root, older, proc.command)
        return [pid for pid in own if pid in self._tree.members]

    def _free_from_inherited_limit(self, pid: int) -> None:
        """A process that a listed library starts inherits the kernel's limit."""
        board = self._board
        if board.clamped and pid != self._root and pid not in board.spared[: board.spared_count]:
            with suppress(OSError, ValueError):
                soft, hard = resource.prlimit(pid, resource.RLIMIT_DATA)
                if soft > 0 and hard == board.own_hard and abs(soft - board.soft) < soft // 2:
                    resource.prlimit(pid, resource.RLIMIT_DATA, (board.own_soft, hard))


class PortableMeter:
    """Reads this process's tree through psutil. The kernel ends the run's processes itself."""

    unseen, has_swap = 0, False

    def __init__(self) -> None:
        self._sizes: dict[int, int] = {}

    def read(self, stop: int) -> int:
        from memguard.host import portable

        self._sizes = portable.used_by_each()
        return sum(self._sizes.values())

    def workers(self) -> dict[int, int]:
        return {pid: size for pid, size in self._sizes.items() if pid != os.getpid()}

    def own(self) -> proc.Status | None:
        return None

    def ceiling(self) -> int | None:
        return None

    def restrain_children(self) -> int:
        return 0

    def close(self) -> None:
        """Nothing was changed."""
