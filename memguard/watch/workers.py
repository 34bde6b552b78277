"""Ending the processes that a run started."""

from __future__ import annotations

import os
import queue
import signal
import sys
import time
import traceback
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import FrameType
from typing import Any

from memguard import host
from memguard.host import facilities, portable, proc
from memguard.watch.meters import send, started_since

# `multiprocess` is the copy that Hugging Face's datasets uses.
_PACKAGES = ("multiprocessing", "multiprocess")
_POOL_PARTS = (
    *("taskqueue", "inqueue", "outqueue", "pool", "change_notifier"),
    *("worker_handler", "task_handler", "result_handler", "cache"),
)
_TIMEOUT = 2.0

# Python 3.15 imports megabytes for the first error that it formats. A forked worker that is refused
# memory would then die in reporting that.
traceback.format_exception(MemoryError())


def descendants(*, search: bool = True) -> dict[int, int]:
    if facilities.available().proc:
        return proc.descendants(os.getpid())
    return portable.descendants(search=search)


def used(older: Collection[int], began: int, *, search: bool) -> int:
    """What is used, but for older processes that a run didn't know of when it ``began``."""
    if facilities.available().proc:
        return host.used()
    tree = portable.own_tree(search=search)
    return sum(tree.sizes(tree.missed(older, began)).values())


def end_all(older: Collection[int], began: int) -> set[int]:
    """Kill the descendants that a run started. Returns those it found.

    The others are ``older``, any more that were there when it ``began``, and theirs.
    """
    if not (has_proc := facilities.available().proc):
        older = {*older, *portable.own_tree().missed(older, began)}
    for parts in _pools():
        if _has_processes(parts) and not any(worker.pid in older for worker in parts["pool"]):
            _shut_down_pool(parts)
    if not has_proc:
        own = started_since(descendants(), os.getpid(), older, portable.command)
        portable.kill(own)
        return set(own)
    own = started_since(descendants(), os.getpid(), older, proc.command)
    send(own, signal.SIGKILL)
    return set(own)


def reap(pids: Collection[int]) -> None:
    """Wait until killed processes have released their memory, and have their owners reap them."""
    deadline = time.monotonic() + _TIMEOUT
    memory = proc.status if facilities.available().proc else portable.usage
    while any(map(memory, pids)) and time.monotonic() < deadline:
        time.sleep(0.002)
    for package in _PACKAGES:
        if pids and (module := sys.modules.get(package)):
            module.active_children()


def unblock_pools(stack: Iterable[FrameType]) -> bool:
    """Free a pool whose ``terminate`` waits for a lock that a killed worker held."""
    stuck = [frame for frame in stack if frame.f_code.co_name == "_terminate_pool"]
    for frame in stuck:
        _shut_down_pool(dict(frame.f_locals))
    return bool(stuck)


def fail_thread_pool(thread: int) -> None:
    """End the jobs of the ``ThreadPool`` of a thread that was stopped, and so won't report back."""
    for parts in _pools():
        if not _has_processes(parts) and any(worker.ident == thread for worker in parts["pool"]):
            for tasks in (parts["taskqueue"], parts["inqueue"]):
                with suppress(queue.Empty):
                    while tasks.get_nowait() is not None:
                        continue
                    tasks.put(None)  # It tells a worker to end.
            _fail_jobs(parts["cache"])


def _pools() -> Iterable[dict[str, Any]]:
    """The parts of each pool."""
    for package in _PACKAGES:
        registry = getattr(sys.modules.get(f"{package}.util"), "_finalizer_registry", {})
        for finalizer in list(registry.values()):
            if getattr(finalizer._callback, "__name__", "") == "_terminate_pool":
                parts = dict(zip(_POOL_PARTS, finalizer._args, strict=False))
                yield parts | {"finalizer": finalizer}


def _has_processes(parts: dict[str, Any]) -> bool:
    return hasattr(parts["inqueue"], "_reader")


def _fail_jobs(cache: dict[int, Any]) -> None:
    """Wake whoever waits for a result. Off the main thread and on Windows, no stop can."""
    for key, job in list(cache.items()):
        error = MemoryError("The pool's workers were stopped for lack of memory.")
        with suppress(KeyError, AttributeError):
            if hasattr(job, "_event"):
                job._success, job._value = False, error
                job._event.set()
            else:  # An iterator, from `imap`.
                with job._cond:
                    job._items.append((False, error))
                    job._length = job._index
                    job._cond.notify_all()
            del cache[key]


def _shut_down_pool(parts: dict[str, Any]) -> None:
    """End a process pool. Its own way to end hangs if a worker died in mid-message."""
    with suppress(KeyError, AttributeError, OSError):
        if "finalizer" in parts:
            parts["finalizer"].cancel()
        for name in ("worker_handler", "task_handler", "result_handler"):
            parts[name]._state = "TERMINATE"
        parts["change_notifier"].put(None)
        parts["worker_handler"].join(_TIMEOUT)
        for worker in parts["pool"]:
            worker.kill()
        for worker in parts["pool"]:
            worker.join(_TIMEOUT)
        # With the far ends gone, the threads that write tasks and read results come unstuck.
        parts["inqueue"]._reader.close()
        with suppress(ValueError, AttributeError):  # On Windows there is no such lock.
            parts["outqueue"]._wlock.release()
        parts["task_handler"].join(_TIMEOUT)
        parts["outqueue"]._writer.close()
        parts["result_handler"].join(_TIMEOUT)
    _fail_jobs(parts.get("cache", {}))
