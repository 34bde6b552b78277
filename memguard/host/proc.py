"""What Linux's /proc says about one process. The watcher imports this: standard library only."""

from __future__ import annotations

import os
import re
import sys
import time
from typing import NamedTuple

_FORKED_WITHOUT_EXEC = 0x40
_STATUS_FIELDS = (b"VmHWM", b"RssAnon", b"RssFile", b"RssShmem", b"VmData", b"Threads")
_STATUS = re.compile(rb"(?:\n.*)*?".join(rb"\n%s:\s*(\d+).*" % name for name in _STATUS_FIELDS))

_last_search: tuple[object, dict[int, int]] = None, {}


class Status(NamedTuple):
    """A process's memory in bytes. ``data`` is the address space that RLIMIT_DATA counts."""

    anon: int
    shmem: int
    file: int
    data: int
    high_water: int
    threads: int

    @property
    def used(self) -> int:
        return self.anon + self.shmem


class Stat(NamedTuple):
    """The fields of /proc/PID/stat that memguard uses."""

    parent: int
    # A fork that has not started another program may share pages with its parent.
    forked: bool
    faults: int
    start_time: int


class ProportionalSizes(NamedTuple):
    """A process's memory, with each page divided among the processes that map it."""

    anon: int
    shmem: int
    # How far the plain anonymous figure overstates that, and how much of it others map too.
    overlap: int
    shared: int


def read(path: str) -> bytes:
    """The whole of a small file, or nothing if it can't be read."""
    if sys.platform == "win32" and path.startswith("/proc/"):
        return b""  # It would be a folder on the current drive.
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(descriptor, 8192), b""))
        finally:
            os.close(descriptor)
    except TimeoutError:  # It is the user's, from a signal's handler.
        raise
    except OSError:
        return b""


def field(text: bytes, name: bytes) -> int | None:
    """The number after ``name`` at the start of a line."""
    start = 0 if text.startswith(name) else text.find(b"\n" + name) + 1
    if not text.startswith(name, start):
        return None
    start += len(name)
    return int(text[start : start + 40].split(None, 1)[0])


def _kilobytes(text: bytes, name: bytes) -> int:
    return (field(text, name) or 0) * 1024


def status(pid: int) -> Status | None:
    """A process's memory. None if it is gone or a zombie, or if this system doesn't split it."""
    found = _STATUS.search(read(f"/proc/{pid}/status"))
    if found is None:
        return None
    high_water, anon, file, shmem, data, threads = map(int, found.groups())
    return Status(anon * 1024, shmem * 1024, file * 1024, data * 1024, high_water * 1024, threads)


def stat(pid: int) -> Stat | None:
    fields = read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    if len(fields) < 20:
        return None
    forked = bool(int(fields[6]) & _FORKED_WITHOUT_EXEC)
    return Stat(int(fields[1]), forked, int(fields[7]), int(fields[19]))


def shares(pid: int) -> ProportionalSizes | None:
    """A process's proportional sizes. This walks its pages, which takes about 17 ms a GB."""
    text = read(f"/proc/{pid}/smaps_rollup")
    if b"Pss:" not in text:
        return None
    anon = _kilobytes(text, b"Anonymous:")
    # Linux doesn't split the proportional figure before 5.3.
    share = min(anon, _kilobytes(text, b"Pss_Anon:" if b"Pss_Anon:" in text else b"Pss:"))
    private = min(anon, _kilobytes(text, b"Private_Dirty:"))
    return ProportionalSizes(share, _kilobytes(text, b"Pss_Shmem:"), anon - share, anon - private)


def command(pid: int) -> bytes:
    return read(f"/proc/{pid}/cmdline")


def variable(pid: int, name: str) -> str | None:
    """An environment variable, as it was when the process started."""
    prefix = os.fsencode(name) + b"="
    for entry in read(f"/proc/{pid}/environ").split(b"\0"):
        if entry.startswith(prefix):
            return os.fsdecode(entry[len(prefix) :])
    return None


def newest_pid() -> bytes:
    """The latest id given to any process or thread; empty if that can't be told."""
    pid = read("/proc/loadavg").rpartition(b" ")[2].strip()
    return b"" if pid == b"0" else pid


def descendants(*roots: int) -> dict[int, int]:
    """Each descendant of the roots with its parent. Parents come first."""
    global _last_search
    # The search reads a file for every thread. Its answer holds until a process starts or ends,
    # but only for a second, since a process has its number just before it is listed.
    question = roots, newest_pid(), int(time.monotonic())
    asked, found = _last_search
    if not (question[1] and question == asked and all(map(_is_child, found, found.values()))):
        _last_search = question, (found := _search(roots))
    return dict(found)


def _is_child(pid: int, parent: int) -> bool:
    facts = stat(pid)
    return facts is not None and facts.parent == parent


def _search(roots: tuple[int, ...]) -> dict[int, int]:
    lists_children = os.path.exists("/proc/thread-self/children")
    by_parent = {} if lists_children else _every_process_by_parent()
    found: dict[int, int] = {}
    queue = list(roots)
    for parent in queue:
        for child in _children(parent) if lists_children else by_parent.get(parent, ()):
            if child not in found:
                found[child] = parent
                queue.append(child)
    return found


def _children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [
        int(c) for thread in threads for c in read(f"/proc/{pid}/task/{thread}/children").split()
    ]


def _every_process_by_parent() -> dict[int, list[int]]:
    by_parent: dict[int, list[int]] = {}
    for name in os.listdir("/proc"):
        if name.isdigit() and (facts := stat(int(name))):
            by_parent.setdefault(facts.parent, []).append(int(name))
    return by_parent


def system_anon() -> int:
    """Anonymous and shared memory of the whole machine."""
    text = read("/proc/meminfo")
    return _kilobytes(text, b"AnonPages:") + _kilobytes(text, b"Shmem:")


def own_bytes(address: int, count: int) -> bytes:
    """This process's memory at ``address``, or nothing where a pointer would crash."""
    try:
        with open("/proc/self/mem", "rb", buffering=0) as file:
            return os.pread(file.fileno(), count, address)
    except (OSError, OverflowError):
        return b""


def reset_high_water() -> bool:
    """Start this process's ``high_water`` afresh, where the system allows it."""
    try:
        with open("/proc/self/clear_refs", "wb", buffering=0) as file:
            file.write(b"5")
    except OSError:
        return False
    return True


def used_by(pids: list[int]) -> int:
    """What these processes hold together, with shared pages counted once."""
    return sum(used_by_each(pids).values())


def used_by_each(pids: list[int]) -> dict[int, int]:
    """What each of these processes holds. A page that several map is divided among them."""
    found = {pid: memory for pid in pids if (memory := status(pid))}
    sharing = sharers(found)
    sizes = {}
    for pid, memory in found.items():
        exact = shares(pid) if pid in sharing else None
        sizes[pid] = exact.anon + exact.shmem if exact else memory.used
    return sizes


def sharers(processes: dict[int, Status]) -> set[int]:
    """Those that may share pages with each other, and so need the slow measure."""
    if len(processes) < 2:
        return set()
    with_shmem = {pid for pid, memory in processes.items() if memory.shmem > 2**20}
    sharing = with_shmem if len(with_shmem) > 1 else set()
    for pid in processes.keys() - {os.getpid()}:  # No caller counts its own parent.
        facts = stat(pid)
        if facts and facts.forked and facts.parent in processes:
            sharing |= {pid, facts.parent}
    return sharing
