"""The hand-off's fix in a real kernel: within its limit on threads, and on the user's cluster."""

import importlib.util

import numpy as np
import pandas as pd
import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("distributed"), reason="needs Dask")

ROOM = "+220MB"
CELL = """\
orders = pd.read_parquet({orders!r})
customers = pd.read_parquet({customers!r})
joined = orders.merge(customers, on="customer", how="outer")
by_region = joined.groupby("region")[{amounts!r}].sum()
"""


@pytest.fixture(scope="module")
def job(cluster_kernel, tmp_path_factory):
    """The fix for a join of several times the room, with a cluster there, and pandas' answer."""
    folder, rows = tmp_path_factory.mktemp("tables"), np.arange(1_200_000)
    amounts = {f"amount_{n}": rows % (n + 2) + 0.1 for n in range(30)}
    orders = pd.DataFrame({"customer": rows * 7919 % 600_000, **amounts})
    ids = rows[:600_000]
    customers = pd.DataFrame({"customer": ids, "region": ids % 500, "since": 0.1, "rank": 0.1})
    paths = {name: str(folder / f"{name}.parquet") for name in ("orders", "customers")}
    orders.to_parquet(paths["orders"], row_group_size=10_000)
    customers.to_parquet(paths["customers"], row_group_size=50_000)
    cluster_kernel.must("import pandas as pd, dask.dataframe as dd")
    cluster_kernel.must("client = local_cluster.start_dask(workers=2)")
    cell = CELL.format(**paths, amounts=list(amounts))
    refused = cluster_kernel.run(f"%%memguard --limit {ROOM} --rehearse 60\n{cell}", timeout=300)
    assert refused.error == "MemoryLimitError", refused
    fixes = cluster_kernel.report()["forecast"]["fixes"]
    [fix] = [each for each in fixes if each["title"] == "Hand it to Dask"]
    return fix["code"], orders.groupby(orders.customer % 500)[list(amounts)].sum().to_numpy()


def test_it_uses_the_client_that_is_there(cluster_kernel, job):
    code, wanted = job
    try:
        assert cluster_kernel.run(code, timeout=300).ok
        limit = "lambda dask_worker: dask_worker.plugins['shuffle'].memory_limiter_comms.limit"
        cluster_kernel.must(f"with memguard.on_dask():\n    inside = client.run({limit})")
        assert cluster_kernel.value("max(inside.values())") == 16_000_000
        assert cluster_kernel.value(f"min(client.run({limit}).values())") > 16_000_000
        ran = "client.run(lambda dask_worker: dask_worker.state.executed_count)"
        assert [count > 0 for count in cluster_kernel.value(ran).values()] == [True, True]
        np.testing.assert_allclose(cluster_kernel.value("by_region.values.tolist()"), wanted)
    finally:
        cluster_kernel.must("client.shutdown()")


def test_on_threads_it_stays_within_the_limit(cluster_kernel, job):
    code, wanted = job
    cluster_kernel.must("client.shutdown()\nby_region = None")
    result = cluster_kernel.run(f"%%memguard --limit {ROOM} --rehearse 0\n{code}", timeout=300)
    assert result.ok, result
    np.testing.assert_allclose(cluster_kernel.value("by_region.values.tolist()"), wanted)
