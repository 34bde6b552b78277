"""What a connected Ray cluster holds."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from memguard.host.cluster_processes import ray_workers
from memguard.host.cluster_usage import ClusterUsage, describe_processes


def connection() -> Any:
    """The `ray` module, if it is connected. Otherwise most of its functions start a cluster."""
    ray = sys.modules.get("ray")
    # Another thread may be halfway through importing it.
    with suppress(AttributeError, ImportError):
        if ray and "init" in vars(ray) and ray.is_initialized():
            return ray
    return None


def readings() -> Iterator[ClusterUsage]:
    if not (ray := connection()):
        return
    nodes = [node for node in ray.nodes() if node["Alive"]]
    store = int(sum(node["Resources"].get("object_store_memory", 0) for node in nodes))
    used = store - int(ray.available_resources().get("object_store_memory", 0))
    yield ClusterUsage("Ray object store", max(0, used), store)
    here = [(n, sizes) for n in nodes if (sizes := ray_workers(n["RayletSocketName"])) is not None]
    if here:
        workers = [size for _, sizes in here for size in sizes]
        total = int(sum(node["Resources"].get("memory", 0) for node, _ in here))
        others = f"; on {len(here)} of {len(nodes)} nodes" * (len(here) < len(nodes))
        yield ClusterUsage("Ray workers", sum(workers), total, describe_processes(workers) + others)
