"""What the workers of a connected Dask client hold."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from memguard.host.cluster_usage import ClusterUsage, describe_processes
from memguard.sizes import format_size


def connection() -> Any:
    find = getattr(sys.modules.get("distributed.client"), "default_client", None)
    with suppress(ValueError, RuntimeError):  # There is none.
        if find and (client := find()).status == "running" and not client.asynchronous:
            return client
    return None


def readings() -> Iterator[ClusterUsage]:
    if not (client := connection()):
        return
    workers = client.scheduler_info(n_workers=-1)["workers"]
    # Workers that are threads of one process each report all of it: inproc://host/pid/number.
    processes = {
        address.rpartition("/")[0] if address.startswith("inproc:") else address: worker
        for address, worker in workers.items()
    }
    sizes = [worker["metrics"].get("memory", 0) for worker in processes.values()]
    spilled = sum(w["metrics"].get("spilled_bytes", {}).get("disk", 0) for w in workers.values())
    note = describe_processes(sizes) + f"; {format_size(spilled)} spilled" * bool(spilled)
    limits = [worker["memory_limit"] for worker in workers.values()]
    yield ClusterUsage("Dask workers", sum(sizes), sum(limits) if all(limits) else 0, note)
