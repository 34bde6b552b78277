"""What the connected clusters hold, for the gauge and the dashboard."""

from __future__ import annotations

import _thread
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from memguard.host.cluster_processes import ray_workers
from memguard.sizes import format_size

_REFRESH_SECONDS = 1.0
# An older reading is of an earlier cell, or of a cluster that has stopped answering.
_STALE_SECONDS = 10.0


@dataclass(frozen=True)
class Meter:
    """One bar. No two count the same memory. ``total`` is 0 where there is no limit."""

    label: str
    used: int
    total: int
    note: str = ""

    def __str__(self) -> str:
        share = f" of {format_size(self.total)}" if self.total else ""
        note = f" ({self.note})" if self.note else ""
        return f"{self.label} {format_size(self.used)}{share}{note}"


_latest: tuple[Meter, ...] = ()
_taken = -_STALE_SECONDS
_asking = _thread.allocate_lock()


def meters() -> tuple[Meter, ...]:
    """The latest readings, at once. A thread of its own asks the clusters for the next."""
    global _latest
    if not connected_ray() and not _dask_client():
        _latest = ()
        return ()
    age = time.monotonic() - _taken
    if age > _REFRESH_SECONDS and _asking.acquire(blocking=False):
        try:
            # Not a threading.Thread, which a guard would take for one of its cell's.
            _thread.start_new_thread(_refresh, ())
        except (RuntimeError, MemoryError):
            _asking.release()
    return _latest if age < _STALE_SECONDS else ()


def connected_ray() -> Any:
    """The `ray` module, if it is connected. Otherwise most of its functions start a cluster."""
    ray = sys.modules.get("ray")
    # Another thread may be halfway through importing it.
    with suppress(AttributeError, ImportError):
        if ray and "init" in vars(ray) and ray.is_initialized():
            return ray
    return None


def _refresh() -> None:
    global _latest, _taken
    try:
        found: list[Meter] = []
        for read in (_of_ray, _of_dask):
            with suppress(Exception):  # The cluster may be shutting down.
                found += read()
        _latest, _taken = tuple(found), time.monotonic()
    finally:
        _asking.release()


def _of_ray() -> Iterator[Meter]:
    if not (ray := connected_ray()):
        return
    nodes = [node for node in ray.nodes() if node["Alive"]]
    store = int(sum(node["Resources"].get("object_store_memory", 0) for node in nodes))
    used = store - int(ray.available_resources().get("object_store_memory", 0))
    yield Meter("Ray object store", max(0, used), store)
    here = [(n, sizes) for n in nodes if (sizes := ray_workers(n["RayletSocketName"])) is not None]
    if here:
        workers = [size for _, sizes in here for size in sizes]
        total = int(sum(node["Resources"].get("memory", 0) for node, _ in here))
        others = f"; on {len(here)} of {len(nodes)} nodes" * (len(here) < len(nodes))
        yield Meter("Ray workers", sum(workers), total, _spread(workers) + others)


def _dask_client() -> Any:
    find = getattr(sys.modules.get("distributed.client"), "default_client", None)
    with suppress(ValueError, RuntimeError):  # There is none.
        if find and (client := find()).status == "running" and not client.asynchronous:
            return client
    return None


def _of_dask() -> Iterator[Meter]:
    if not (client := _dask_client()):
        return
    workers = client.scheduler_info(n_workers=-1)["workers"]
    # Workers that are threads of one process each report all of it: inproc://host/pid/number.
    processes = {
        address.rpartition("/")[0] if address.startswith("inproc:") else address: worker
        for address, worker in workers.items()
    }
    sizes = [worker["metrics"].get("memory", 0) for worker in processes.values()]
    spilled = sum(w["metrics"].get("spilled_bytes", {}).get("disk", 0) for w in workers.values())
    note = _spread(sizes) + f"; {format_size(spilled)} spilled" * bool(spilled)
    limits = [worker["memory_limit"] for worker in workers.values()]
    yield Meter("Dask workers", sum(sizes), sum(limits) if all(limits) else 0, note)


def _spread(sizes: list[int]) -> str:
    if len(sizes) < 2:
        return "1 process" if sizes else "none running"
    return f"{len(sizes)} processes, the largest {format_size(max(sizes))}"
