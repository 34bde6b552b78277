"""``on_dask``: the settings under which Dask DataFrame keeps to a budget and to pandas' dtypes."""

from __future__ import annotations

import functools
import importlib
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from memguard.host.native import release_unused
from memguard.host.scratch import folder_on_disk
from memguard.sizes import MB

# Without any buffer, each of a shuffle's many small pieces would be synced to disk.
BUFFER = 4 * MB
_WORKER_BUFFER = 16 * MB


@contextmanager
def on_dask(*, threads: int = 2) -> Iterator[None]:
    """Run a block's Dask computations on your client, or else on ``threads`` threads here.

    Here, joins and sorts go through files that are deleted when the block ends. Text keeps pandas'
    dtypes. No cluster is started, and Dask's settings are as before afterwards.
    """
    if isinstance(threads, bool) or not hasattr(threads, "__index__") or threads < 1:
        raise ValueError(f"threads= takes a positive whole number, not {threads!r}.")
    try:
        config, partd = (importlib.import_module(name) for name in ("dask.config", "partd"))
    except ImportError as error:
        raise ImportError('on_dask needs Dask: pip install "dask[dataframe]"') from error
    # Dask's own strings have another null, so that `!=` would drop the rows that pandas keeps.
    settings: dict[str, Any] = {"dataframe.convert-string": False}
    with ExitStack() as stack:
        client = dask_client()
        if client is None:
            stack.callback(release_unused)
            home = config.get("temporary-directory", None) or folder_on_disk()
            folder = tempfile.TemporaryDirectory(prefix="memguard-dask-", dir=home)
            settings |= {
                "scheduler": "threads",
                "num_workers": int(threads),
                "dataframe.shuffle.method": "disk",
                "temporary-directory": stack.enter_context(folder),
            }
            # Each shuffle "on disk" would first fill a gigabyte of memory, which no setting limits.
            stack.callback(setattr, partd, "Buffer", partd.Buffer)
            vars(partd)["Buffer"] = functools.partial(partd.Buffer, available_memory=BUFFER)
            stack.enter_context(_in_planned_order())
        elif type(client.cluster).__name__ == "LocalCluster":
            stack.enter_context(_with_small_buffers(client))
        stack.enter_context(config.set(settings))
        yield


def _in_planned_order() -> Any:
    """Have Dask's threads take the tasks in the order that it planned to save memory.

    Left alone they take the newest, and so read one side of a join back whole before the other.
    """
    order = importlib.import_module("dask.order").order

    def plan(graph: Any, state: dict[str, Any]) -> None:
        state["places"] = order(graph)

    def sort(_key: Any, _value: Any, _graph: Any, state: dict[str, Any], _thread: Any) -> None:
        state["ready"].sort(key=state["places"].get, reverse=True)

    return importlib.import_module("dask.callbacks").Callback(start_state=plan, posttask=sort)


@contextmanager
def _with_small_buffers(client: Any) -> Iterator[None]:
    """Workers on this machine share its limit, and each may queue a gigabyte of a shuffle."""
    before = client.run(_limit_buffers, on_error="ignore")
    try:
        yield
    finally:
        with suppress(OSError, RuntimeError):  # The block may have closed the client.
            client.run(_limit_buffers, before, on_error="ignore")


def _limit_buffers(before: dict[str, list[int]] | None = None, *, dask_worker: Any) -> list[int]:
    """Runs on a worker, and gives the limits that it had."""
    shuffles = dask_worker.plugins["shuffle"]
    limiters = [shuffles.memory_limiter_comms, shuffles.memory_limiter_disk]
    had = [limiter.limit for limiter in limiters]
    small = [min(limit or _WORKER_BUFFER, _WORKER_BUFFER) for limit in had]
    wanted = small if before is None else before.get(dask_worker.address, had)
    for limiter, limit in zip(limiters, wanted, strict=True):
        limiter.limit = limit
    return had


def dask_client() -> Any:
    """The client that Dask would compute on, if the user has made one."""
    module = sys.modules.get("distributed.client")
    with suppress(ValueError):
        return module.default_client() if module else None
    return None
