"""Memory and processes on systems without Linux's /proc, by what each system goes by.

The watcher imports this. On macOS and Windows it then needs only the standard library.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import time
from collections.abc import Collection
from typing import Any, NamedTuple

from memguard.host import ceilings
from memguard.host.usage import Usage

# Windows charges a process for memory as it allocates it, and the others as it writes to it.
CHARGES_RESERVATIONS = sys.platform == "win32"

# A search for descendants is followed by this many times its length of rest, within these bounds.
_REST, _LEAST_REST, _MOST_REST = 20, 0.02, 0.25


class _Member(NamedTuple):
    parent: int
    start: int


class Tree:
    """A process and its descendants, as they were at the last search."""

    def __init__(self, root: int) -> None:
        self.root, self._start = root, start_of(root) or 0
        self.search()

    def search(self) -> None:
        began, members = time.perf_counter(), {}
        starts = {self.root: self._start}
        for pid, parent in _system().descendants(self.root).items():
            start = start_of(pid)
            # Windows goes on naming a parent that has ended, whose id another process may get.
            if start is not None and parent in starts and start >= starts[parent]:
                members[pid], starts[pid] = _Member(parent, start), start
        self.members, now = members, time.perf_counter()
        self._due = now + min(max(_REST * (now - began), _LEAST_REST), _MOST_REST)

    def search_if_due(self) -> None:
        if time.perf_counter() >= self._due:
            self.search()

    def missed(self, known: Collection[int], moment: int) -> set[int]:
        """The members that aren't ``known``, though they were there at a moment of ``clock``."""
        older = (pid for pid, member in self.members.items() if member.start < moment)
        return {pid for pid in older if pid not in known}

    def sizes(self, without: Collection[int] = ()) -> dict[int, int]:
        """What the root, and each member that is still there, holds now."""
        sizes = {self.root: own.now} if (own := usage(self.root)) else {}
        unshared = getattr(_system(), "less_shared_pages", None)
        for pid, (parent, start) in self.members.items():
            if pid not in without and (found := usage(pid)) and found.start == start:
                sizes[pid] = unshared(found.now, pid, parent) if unshared else found.now
        return sizes


@functools.cache
def followed(root: int) -> Tree:
    """The watcher's one tree of a process, so that a row of short cells doesn't search for each."""
    return Tree(root)


_own_tree: Tree | None = None


def own_tree(*, search: bool = True) -> Tree:
    """This process's tree. Without ``search``, Windows, where that is slow, gives the last one."""
    global _own_tree
    if _own_tree is None or _own_tree.root != os.getpid():
        _own_tree = Tree(os.getpid())
    elif search or not clock():
        _own_tree.search()
    return _own_tree


def descendants(*, search: bool = True) -> dict[int, int]:
    """Each descendant of this process with its parent. Parents come first."""
    return {pid: member.parent for pid, member in own_tree(search=search).members.items()}


def clock() -> int:
    """The present, for ``Tree.missed``. It is 0 where every tree is fresh, and so misses none."""
    return int(getattr(_system(), "clock", int)())


def usage(pid: int) -> Usage | None:
    """A process's memory; None once it has ended."""
    found: Usage | None = _system().usage(pid)
    return found


def held_by(pid: int) -> int:
    """What one process holds; 0 once it has ended."""
    return found.now if (found := usage(pid)) else 0


def start_of(pid: int) -> int | None:
    return found.start if (found := usage(pid)) else None


def ram(held: int) -> ceilings.Ceiling:
    """The machine's memory, and the room in it for a process tree that holds ``held``."""
    found: ceilings.Ceiling = _system().ram(held)
    return found


def all_ceilings(held: int) -> list[ceilings.Ceiling]:
    """gVisor has no usable figures for a process, but has those of RAM and cgroups."""
    return ceilings.read_all(ceilings.limited_cgroups()) or [ram(held)]


def most_at_once() -> int:
    """Where reservations are charged: the largest allocation that the system would grant."""
    return int(_system().committable(_system().memory_status()))


def command(pid: int) -> bytes:
    from memguard.host import other_systems

    return other_systems.command(pid)


def kill(pids: Collection[int]) -> None:
    from memguard.host import other_systems

    for pid in pids:
        other_systems.kill(pid)


def import_folder() -> str:
    """The folder in which the watcher, which reads no site-packages, finds what this needs."""
    psutil = getattr(_system(), "psutil", None)
    return os.path.dirname(os.path.dirname(psutil.__file__)) if psutil else ""


@functools.cache
def _system() -> Any:
    """The module with this system's ``usage``, ``descendants`` and ``ram``."""
    name = {"darwin": "macos", "win32": "windows"}.get(sys.platform, "other_systems")
    return importlib.import_module(f"memguard.host.{name}")
