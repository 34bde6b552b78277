"""Evidence of how a process ended. The watcher imports this: standard library only."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from memguard.host import ceilings, proc

_EXITING = 0x4
_PATIENCE = 2.0


class Exit(NamedTuple):
    """One of the two is known, unless the process's parent had already collected it."""

    signal: int | None
    status: int | None


def exit_of(pid: int) -> Exit | None:
    """How a process that is ending, or has just ended, did so. None if it goes on after all."""
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        fields = proc.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        if len(fields) < 50:
            return Exit(None, None)
        code = int(fields[49])
        if fields[0] in (b"Z", b"X") or (code and int(fields[6]) & _EXITING):
            return Exit(code & 0x7F, None) if code & 0x7F else Exit(None, code >> 8)
        time.sleep(0.001)
    return None


def oom_kills(cgroups: list[ceilings.Cgroup]) -> int | None:
    """How many processes were killed for memory: in the innermost of these, or on the machine."""
    names = ("memory.events", "memory.oom_control")
    paths = [f"{cgroup.folder}/{name}" for cgroup in cgroups[:1] for name in names]
    counts = (proc.field(proc.read(path), b"oom_kill ") for path in [*paths, "/proc/vmstat"])
    return next((count for count in counts if count is not None), None)


def boot() -> str:
    """Changes when the machine restarts; empty where that can't be told."""
    return proc.read("/proc/sys/kernel/random/boot_id").decode().strip()


def start_of(pid: int) -> int | None:
    """A number that tells a live process from a later one with its id; None if it has ended."""
    if os.path.exists("/proc/self/stat"):
        facts = proc.stat(pid)
        is_zombie = b"State:\tZ" in proc.read(f"/proc/{pid}/status")
        return facts.start_time if facts and not is_zombie else None
    from memguard.host import portable

    return portable.start_of(pid)


def is_inherited(variable: str, launcher: int) -> bool:
    """Whether ``launcher`` had this variable itself, and did not set it for this process."""
    return proc.variable(launcher, variable) == os.environ.get(variable)
