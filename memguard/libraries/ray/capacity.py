"""What a connected Ray cluster has."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from memguard.host.cluster_processes import started_ray_node


@dataclass(frozen=True)
class ClusterNode:
    """The CPUs, memory and object store of one node."""

    cpus: float
    # What Ray lets tasks ask for: the node's memory less its object store.
    memory: int
    store: int


@dataclass(frozen=True)
class Capacity:
    """The resources of a cluster's live nodes."""

    nodes: tuple[ClusterNode, ...]
    gpus: float = 0
    # This process started it, so that its memory counts against the kernel's limit.
    is_ours: bool = False

    @property
    def cpus(self) -> float:
        return sum(node.cpus for node in self.nodes)

    @property
    def memory(self) -> int:
        return sum(node.memory for node in self.nodes)

    @property
    def store(self) -> int:
        return sum(node.store for node in self.nodes)

    def within(self, free: int) -> Capacity:
        """Less, for a cluster that shares the kernel's limit, under which this much is free."""
        if not self.is_ours:
            return self
        each = free // len(self.nodes)
        nodes = (replace(n, memory=min(n.memory, max(0, each - n.store))) for n in self.nodes)
        return replace(self, nodes=tuple(nodes))


def capacity_of(ray: Any) -> Capacity:
    alive = [node for node in ray.nodes() if node["Alive"]]
    resources = [node["Resources"] for node in alive]
    nodes = tuple(
        ClusterNode(
            has.get("CPU", 0), int(has.get("memory", 0)), int(has.get("object_store_memory", 0))
        )
        for has in resources
    )
    is_ours = all(started_ray_node(node["RayletSocketName"]) for node in alive)
    return Capacity(nodes, sum(has.get("GPU", 0) for has in resources), is_ours)
