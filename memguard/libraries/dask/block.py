"""``on_dask``: the settings under which Dask DataFrame keeps to a budget and to pandas' dtypes."""

from __future__ import annotations

import importlib
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from memguard.host.native import release_unused
from memguard.host.scratch import folder_on_disk
from memguard.libraries.dask import compat
from memguard.sizes import MB

# Without any buffer, each of a shuffle's many small pieces would be synced to disk.
BUFFER = 4 * MB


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
            stack.enter_context(compat.small_shuffle_buffer(partd, BUFFER))
            stack.enter_context(compat.in_planned_order())
        elif type(client.cluster).__name__ == "LocalCluster":
            # Workers on this machine share its limit.
            stack.enter_context(compat.small_worker_buffers(client))
        stack.enter_context(config.set(settings))
        yield


def dask_client() -> Any:
    """The client that Dask would compute on, if the user has made one."""
    module = sys.modules.get("distributed.client")
    with suppress(ValueError):
        return module.default_client() if module else None
    return None
