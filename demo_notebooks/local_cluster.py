"""Small Ray and Dask clusters that stay on this machine, for the demos, tests and benchmarks."""

from __future__ import annotations

import atexit
import os
import shutil
import site
import tempfile
from pathlib import Path
from typing import Any

# No usage reports, no look-ups of cloud metadata, and addresses on the loopback interface only.
SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "AWS_EC2_METADATA_DISABLED": "true",
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
}


def start_ray(*, cpus: int = 2, store: int = 200_000_000, **options: Any) -> None:
    """Call this before `ray` is imported, since that is when it reads some of the switches."""
    home = tempfile.mkdtemp(prefix="ray")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # Without this file Ray asks the cloud's metadata services, even with usage reports off.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ.update(SWITCHES, HOME=home, RAY_TMPDIR=home, PYTHONUSERBASE=site.getuserbase())

    import ray
    import ray.data

    ray.init(
        address="local",
        include_dashboard=False,
        num_gpus=0,
        resources={"TPU": 0, "neuron_cores": 0},
        _node_ip_address="127.0.0.1",
        num_cpus=cpus,
        object_store_memory=store,
        logging_level="ERROR",
        log_to_driver=False,
        **options,
    )
    ray.data.DataContext.get_current().enable_progress_bars = False


def start_dask(*, workers: int = 2, memory: str = "1GB") -> Any:
    """A client of a new cluster. Closing it with `shutdown()` ends the cluster too."""
    os.environ.update(SWITCHES)

    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        host="127.0.0.1",
        processes=True,
        n_workers=workers,
        threads_per_worker=1,
        memory_limit=memory,
        dashboard_address=None,
    )
    return Client(cluster)
