"""The parts of Dask's internals that memguard uses: its plans, its scheduler and its buffers."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from memguard.sizes import MB

_WORKER_BUFFER = 16 * MB


@dataclass(frozen=True)
class RowwiseRead:
    """A frame that is one read of Parquet, followed only by steps that go row by row."""

    frame: Any
    read: Any
    path: Any
    columns: list[Any]
    filters: Any

    def computed_on(self, table: Any) -> Any:
        """The frame's value, with a pandas frame in place of what it reads."""
        given = sys.modules["dask.dataframe"].from_pandas(table, npartitions=1, sort=False)
        small = self.frame.expr.substitute(self.read, given.expr)
        return type(self.frame)(small).compute(scheduler="sync")


def parquet_plan(frame: Any) -> RowwiseRead | None:
    """None for a frame with any other plan, or with one that memguard can't read."""
    try:
        steps = list(frame.expr.walk())
        reads = [step for step in steps if not step.dependencies()]
        kinds = [{kind.__name__ for kind in type(step).__mro__} for step in steps]
        by_rows = all(kind & {"Blockwise", "ReadParquet"} for kind in kinds)
        opaque = any(kind & {"MapPartitions", "Apply", "Map"} for kind in kinds)
        if len(reads) != 1 or "ReadParquet" not in type(reads[0]).__name__ or not by_rows or opaque:
            return None
        (read,) = reads
        path, filters = read.operand("path"), read.operand("filters")
        return RowwiseRead(frame, read, path, list(read.columns), filters)
    except (AttributeError, ValueError):
        return None


def known_scheduler_info(client: Any) -> Any:
    """What a client last heard of its scheduler, without asking it. Empty if that isn't kept."""
    return getattr(client, "_scheduler_identity", {})


@contextlib.contextmanager
def small_shuffle_buffer(partd: Any, size: int) -> Iterator[None]:
    """Limit what a local shuffle "on disk" first keeps in memory: a gigabyte, with no setting."""
    original = partd.Buffer
    partd.Buffer = functools.partial(original, available_memory=size)
    try:
        yield
    finally:
        partd.Buffer = original


def in_planned_order() -> Any:
    """Have Dask's threads take the tasks in the order that it planned to save memory.

    Left alone they take the newest, and so read one side of a join back whole before the other.
    """
    order = importlib.import_module("dask.order").order

    def plan(graph: Any, state: dict[str, Any]) -> None:
        state["places"] = order(graph)

    def sort(_key: Any, _value: Any, _graph: Any, state: dict[str, Any], _thread: Any) -> None:
        if isinstance(ready := state.get("ready"), list):
            ready.sort(key=state["places"].get, reverse=True)

    return importlib.import_module("dask.callbacks").Callback(start_state=plan, posttask=sort)


@contextlib.contextmanager
def small_worker_buffers(client: Any) -> Iterator[None]:
    """Limit what each worker queues of a shuffle, which may be a gigabyte.

    A worker whose shuffle plugin is built otherwise is left as it is.
    """
    before = client.run(_limit_buffers, on_error="ignore")
    try:
        yield
    finally:
        with contextlib.suppress(OSError, RuntimeError):  # The block may have closed the client.
            client.run(_limit_buffers, before, on_error="ignore")


def _limit_buffers(before: dict[str, list[int]] | None = None, *, dask_worker: Any) -> list[int]:
    """Lower or restore the limits of the worker that this runs on. Returns those that it had."""
    shuffles = dask_worker.plugins["shuffle"]
    limiters = [shuffles.memory_limiter_comms, shuffles.memory_limiter_disk]
    had = [limiter.limit for limiter in limiters]
    small = [min(limit or _WORKER_BUFFER, _WORKER_BUFFER) for limit in had]
    wanted = small if before is None else before.get(dask_worker.address, had)
    for limiter, limit in zip(limiters, wanted, strict=True):
        limiter.limit = limit
    return had
