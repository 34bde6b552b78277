"""The guard and the gauge beside a real Dask cluster."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("distributed"), reason="needs Dask")

WORKERS = "sorted(client.run(os.getpid).values())"


@pytest.fixture(scope="module")
def kernel(cluster_kernel):
    """The cluster is started by a cell that is then stopped, which must not end it."""
    cluster_kernel.must("import os, time, numpy as np, distributed")
    stopped = cluster_kernel.run(
        "%%memguard --limit +900MB --rehearse 0\n"
        "client = local_cluster.start_dask(memory='600MB')\n"
        f"first = {WORKERS}\n"
        "held = []\n"
        "while True:\n"
        "    held.append(np.ones(2_000_000))"
    )
    assert stopped.error == "MemoryLimitError", stopped
    cluster_kernel.must("del held")
    yield cluster_kernel
    cluster_kernel.run("client.shutdown()")


def test_a_stop_leaves_the_workers_alive(kernel):
    assert kernel.value(WORKERS) == kernel.value("first")


def test_a_pool_that_is_started_later_is_not_taken_for_the_clusters(kernel):
    kernel.must(
        "import multiprocessing\n"
        "from memguard.host import cluster_processes, proc\n"
        "with multiprocessing.get_context('spawn').Pool(1) as pool:\n"
        "    pid = pool.apply(os.getpid)\n"
        "    assert not cluster_processes.belongs_to_cluster(pid, proc.command(pid))"
    )


def test_the_meter_shows_the_workers_against_their_limits(kernel):
    kernel.must(
        "from memguard.host.cluster_usage import cluster_usage\n"
        "block = client.submit(np.ones, 20_000_000)\n"
        "for _ in range(300):\n"
        "    time.sleep(0.1)\n"
        "    if cluster_usage() and cluster_usage()[0].used > 250_000_000:\n"
        "        break\n"
        "(meter,) = cluster_usage()\n"
        "del block"
    )
    label, used, total = kernel.value("[meter.label, meter.used, meter.total]")
    assert (label, total) == ("Dask workers", 1_200_000_000)
    assert 250_000_000 < used < total


def test_a_guarded_task_is_stopped_before_its_nanny_kills_it(kernel):
    kernel.must(
        "@memguard.guard()\n"
        "def fill(count):\n"
        "    return len([np.ones(1_000_000) for _ in range(count)])\n"
        "error = client.submit(fill, 1000).exception()\n"
        "assert isinstance(error, memguard.MemoryLimitError), repr(error)"
    )
    assert kernel.value("error.report.budget.source") == "the Dask worker"
    assert kernel.value("client.submit(fill, 3).result()") == 3
    assert kernel.value(WORKERS) == kernel.value("first")
