"""Evidence of how a process ended. The watcher imports this: standard library only."""

from __future__ import annotations

import os
import signal
import sys
import time
from typing import NamedTuple

from memguard.host import ceilings, portable, proc

_EXITING = 0x4
_TIMEOUT = 2.0

# Windows has no signals, only an exit code. Python, psutil and PowerShell kill with these.
_WINDOWS_KILLS = {1: "exit code 1", 15: "exit code 15", 0xFFFFFFFF: "exit code -1"}
_WINDOWS_FAULTS = {
    3: "an abort",
    0xC0000005: "an access violation",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}
_WINDOWS_FAULT, _FIRST_FAULT, _CONTROL_C = "a fault", 0xC0000000, 0xC000013A
KILLS = ("SIGKILL", *_WINDOWS_KILLS.values())
CRASHES = (
    *("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE"),
    *(_WINDOWS_FAULT, *_WINDOWS_FAULTS.values()),
)


class Exit(NamedTuple):
    """What ended a process, or the status that it chose. Neither is known once it is reaped."""

    signal: str | None
    status: int | None


def exit_notice(pid: int) -> int:
    """A descriptor that is ready once a process has ended. Raises where there is no such thing."""
    if sys.platform == "darwin":
        from memguard.host import macos

        return int(macos.exit_events(pid).fileno())
    return os.pidfd_open(pid)


def exit_of(pid: int) -> Exit | None:
    """How a process that is ending, or has just ended, did so. None if it goes on after all.

    On macOS it needs an earlier ``exit_notice``, and on Windows an open handle of the process.
    """
    try:
        if sys.platform == "win32":
            from memguard.host import windows

            code = windows.exit_code(pid, _TIMEOUT)
            return None if code is None else from_exit_code(code)
        if sys.platform == "darwin":
            from memguard.host import macos

            events = macos.exit_events(pid).control(None, 1, _TIMEOUT)
            return _from_wait_status(events[0].data) if events else None
    except OSError:
        return Exit(None, None)
    deadline = time.monotonic() + _TIMEOUT
    while time.monotonic() < deadline:
        fields = proc.read(f"/proc/{pid}/stat").rpartition(b")")[2].split()
        if len(fields) < 50:
            return Exit(None, None)
        code = int(fields[49])
        if fields[0] in (b"Z", b"X") or (code and int(fields[6]) & _EXITING):
            return _from_wait_status(code)
        time.sleep(0.001)
    return None


def _from_wait_status(status: int) -> Exit:
    if not (number := status & 0x7F):
        return Exit(None, status >> 8)
    names = {int(known): known.name for known in signal.Signals}
    return Exit(names.get(number, f"signal {number}"), None)


def from_exit_code(code: int) -> Exit:
    """What a Windows exit code points to."""
    name = {**_WINDOWS_KILLS, **_WINDOWS_FAULTS, _CONTROL_C: "SIGINT"}.get(code)
    if name or code >= _FIRST_FAULT:
        return Exit(name or _WINDOWS_FAULT, None)
    return Exit(None, code)


def oom_kills(cgroups: list[ceilings.Cgroup]) -> int | None:
    """How many processes were killed for memory: in the innermost of these, or on the machine."""
    names = ("memory.events", "memory.oom_control")
    paths = [f"{cgroup.folder}/{name}" for cgroup in cgroups[:1] for name in names]
    counts = (proc.field(proc.read(path), b"oom_kill ") for path in [*paths, "/proc/vmstat"])
    return next((count for count in counts if count is not None), None)


def boot() -> str:
    """An id that changes when the machine restarts; empty where that can't be told."""
    return proc.read("/proc/sys/kernel/random/boot_id").decode().strip()


def start_of(pid: int) -> int | None:
    """A number that tells a live process from a later one with its id; None if it has ended."""
    if sys.platform == "linux":
        facts = proc.stat(pid)
        is_zombie = b"State:\tZ" in proc.read(f"/proc/{pid}/status")
        return facts.start_time if facts and not is_zombie else None
    return portable.start_of(pid)


def own_start_time() -> float:
    """When this process started, in seconds since 1970."""
    import psutil

    return psutil.Process().create_time()


def is_inherited(variable: str, launcher: int) -> bool:
    """Whether ``launcher`` had this variable itself, and did not set it for this process."""
    return proc.variable(launcher, variable) == os.environ.get(variable)
