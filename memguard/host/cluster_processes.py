"""Telling the processes of a Ray or Dask cluster from others. Standard library only."""

from __future__ import annotations

import os
import re
import sys
from contextlib import suppress

from memguard.host import portable, proc

# Arguments are parted by NUL in /proc, and by a space elsewhere.
_RAY = re.compile(
    rb"\Aray::|[/\\]ray[/\\](?:core[/\\]src[/\\]ray[/\\]|(?:_private|autoscaler|dashboard)[/\\])"
    rb"|ray\.util\.client\.server"
)
_DASK = re.compile(rb"\b(?:dask[-\0 ](?:worker|scheduler|spec)|distributed\.cli\.dask_\w+)[\0 ]")


def belongs_to_cluster(pid: int, command: bytes) -> bool:
    """Whether a process, whose command line is given, is one that a cluster needs."""
    if _RAY.search(command) or _DASK.search(command):
        return True
    if b"multiprocessing" not in command:
        return False
    # Dask's nannies start workers through multiprocessing. The variable that they set reaches any
    # pool started later too, but a pool's worker runs no event loop.
    return pid in _nannied() or bool(proc.variable(pid, "__DASK_PARENT_PID") and _has_loop(pid))


def ray_workers(socket: str) -> list[int] | None:
    """The private memory of each worker of the Ray node with this socket; None if not here.

    Pages of the object store, which every worker maps, are left out.
    """
    with suppress(OSError):
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            if _is_ray_node(proc.command(pid), socket):
                found = (p for p in proc.descendants(pid) if proc.command(p).startswith(b"ray::"))
                return [status.anon for worker in found if (status := proc.status(worker))]
    return None


def started_ray_node(socket: str) -> bool:
    """Whether the Ray node with this socket is among this process's descendants."""
    if sys.platform == "linux":
        return any(_is_ray_node(proc.command(pid), socket) for pid in proc.descendants(os.getpid()))
    return any(_is_ray_node(portable.command(pid), socket) for pid in portable.descendants())


def _is_ray_node(command: bytes, socket: str) -> bool:
    return b"--raylet_socket_name=" + os.fsencode(socket) in command


def dask_worker_limit() -> int:
    """What the Dask worker that runs this thread may hold before its nanny kills it; else 0."""
    state = getattr(sys.modules.get("distributed.worker"), "thread_state", None)
    worker = getattr(state, "execution_state", {}).get("worker")
    # Without a nanny the worker may be a thread of the user's own process, and nothing kills it.
    if worker is None or not worker.nanny:
        return 0
    share = sys.modules["dask.config"].get("distributed.worker.memory.terminate", None)
    return int((worker.memory_manager.memory_limit or 0) * (share or 0))


def _nannied() -> set[int]:
    """The workers that this process looks after. The watcher, a process apart, knows of none."""
    nanny = getattr(sys.modules.get("distributed.nanny"), "Nanny", None)
    with suppress(AttributeError, RuntimeError):
        return {each.pid for each in list(nanny._instances)} if nanny else set()
    return set()


def _has_loop(pid: int) -> bool:
    with suppress(OSError), os.scandir(f"/proc/{pid}/fd") as descriptors:
        for descriptor in descriptors:
            with suppress(OSError):
                if os.readlink(descriptor) == "anon_inode:[eventpoll]":
                    return True
    return False
