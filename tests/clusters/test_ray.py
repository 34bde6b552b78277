"""One real local Ray cluster, in a real kernel. All tests that need it are here, to share it."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")

MB = 10**6
SETUP = """
import os, time
import numpy as np
import pandas as pd
import ray.train
from ray.data import Datasource, ReadTask
from ray.data.block import BlockMetadata

here = os.getcwd()

class Scans(Datasource):
    '''Images of 4 MB, ten to a task. Each one that is read leaves a mark.'''

    def __init__(self, count):
        self.count = count

    def estimate_inmemory_data_size(self):
        return None

    def get_read_tasks(self, parallelism, **options):
        def read(first):
            import pyarrow as pa
            for number in range(first, first + 10):
                open(f"{here}/{number}.mark", "w").close()
                yield pa.table({"id": [number], "pixels": [bytes(4_000_000)]})

        facts = BlockMetadata(num_rows=10, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(lambda n=n: read(n), facts) for n in range(0, self.count, 10)]

def marks():
    return sum(os.remove(name) is None for name in os.listdir() if name.endswith(".mark"))

def double(row):
    return {"id": row["id"], "pixels": row["pixels"] * 2}
"""
LOOP = """\
ds = ray.data.read_datasource(Scans(100)).map(double)
seen = []
for batch in ds.materialize().iter_batches(batch_size=1, prefetch_batches=20):
    seen += batch["id"].tolist()
"""


@pytest.fixture(scope="module")
def kernel(cluster_kernel):
    """The cluster is started by a cell that is then stopped, which must not end it."""
    stopped = cluster_kernel.run(
        "%%memguard --limit +1500MB --rehearse 0\n"
        "local_cluster.start_ray()\n"
        "import ray\n"
        "node = ray.nodes()[0]['NodeID']\n"
        "held = b'x' * 2_000_000_000",
        timeout=300,
    )
    assert stopped.error == "MemoryLimitError", stopped
    cluster_kernel.must(SETUP)
    yield cluster_kernel
    cluster_kernel.run("ray.shutdown()")


def test_a_stop_leaves_the_cluster_alive(kernel):
    assert kernel.value("[n['NodeID'] for n in ray.nodes() if n['Alive']] == [node]")
    assert kernel.value("ray.get(ray.remote(lambda: 7).remote(), timeout=100)") == 7


def test_a_guarded_task_is_stopped_and_its_worker_lives(kernel):
    kernel.must(
        "@ray.remote(max_retries=0)\n"
        "@memguard.guard('+200MB')\n"
        "def fill(count):\n"
        "    return len([np.ones(1_000_000) for _ in range(count)])\n"
        "try:\n"
        "    ray.get(fill.remote(100))\n"
        "except memguard.MemoryLimitError as error:\n"
        "    outcome = error.report.outcome"
    )
    assert kernel.value("outcome") in ("stopped", "refused")
    assert kernel.value("ray.get(fill.remote(3))") == 3


def test_the_meters_count_a_shared_object_once(kernel):
    kernel.must(
        "from memguard.host.cluster_usage import cluster_usage\n"
        "def settled(least):\n"
        "    for _ in range(300):\n"
        "        time.sleep(0.1)\n"
        "        if cluster_usage() and cluster_usage()[0].used >= least:\n"
        "            return [(meter.label, meter.used, meter.total) for meter in cluster_usage()]\n"
        "shared = ray.put(np.ones(12_500_000))\n"
        "@ray.remote\n"
        "class Reader:\n"
        "    def keep(self, array):\n"
        "        self.kept = array, array.sum()\n"
        "reader = Reader.remote()\n"
        "ray.get(reader.keep.remote(np.ones(1)))\n"
        "time.sleep(1.5), cluster_usage(), time.sleep(1.5)\n"
        "before = settled(100_000_000)\n"
        "ray.get(reader.keep.remote(shared))\n"
        "time.sleep(1.5), cluster_usage(), time.sleep(1.5)\n"
        "after = settled(100_000_000)\n"
        "del shared, reader"
    )
    (_, workers_before), (store, workers) = kernel.value("[before, after]")
    assert store == ["Ray object store", pytest.approx(100 * MB, rel=0.05), 200 * MB]
    assert 0 < workers[1] < workers_before[1] + 50 * MB


def test_stages_of_a_custom_source_come_from_a_few_inputs(kernel):
    result = kernel.must(
        "class Widen:\n"
        "    def __call__(self, batch):\n"
        "        scratch = np.ones(40_000_000)\n"
        "        return {'id': batch['id'] * scratch[0]}\n"
        "ds = ray.data.read_datasource(Scans(100), override_num_blocks=10).map(double)\n"
        "ds = ds.map_batches(Widen, num_cpus=0.5)\n"
        "found = memguard.stages(ds)\n"
        "found"
    )
    read, widen = kernel.value("[stage.to_dict() for stage in found]")
    assert read["name"] == "ReadScans->Map(double)"
    assert read["output"] == pytest.approx(80 * MB, rel=0.01)
    assert read["total"] == pytest.approx(800 * MB, rel=0.01)
    assert widen["output"] < 1000 and 320 * MB < widen["heap"] < 800 * MB
    assert kernel.value("marks()") == 30
    assert "object store's 200 MB" in result.shown


def test_a_function_that_fails_is_named(kernel):
    kernel.must("found = memguard.stages(ray.data.range(60).map(lambda row: row['absent']))")
    stage = kernel.value("found[-1].to_dict()")
    assert stage["heap"] is None and "KeyError: 'absent'" in stage["basis"]


def test_stages_are_unknown_without_time_or_on_another_version(kernel):
    assert "time ran out" in kernel.value("memguard.stages(ray.data.range(9), seconds=0)[0].basis")
    kernel.must(
        "from unittest import mock\n"
        "with mock.patch.object(ray, '__version__', '9.0.0'):\n"
        "    (stage,) = memguard.stages(ray.data.range(9))"
    )
    assert kernel.value("[stage.heap, stage.output, stage.store]") == [None] * 3
    assert "this is Ray 9.0.0" in kernel.value("stage.basis")


def test_without_rehearse_nothing_reaches_the_cluster(kernel):
    kernel.must("marks()\nlazy = ray.data.read_datasource(Scans(20))")
    code = f"{LOOP}rows = [row for row in lazy.iter_rows()]\nlazy.write_parquet('out')"
    card = kernel.must(f"%%memguard --dry-run\n{code}").card
    assert "`materialize` holds the whole dataset" in card and "--rehearse" in card
    assert kernel.value("[marks(), os.path.exists('out'), 'seen' in globals()]") == [
        0,
        False,
        False,
    ]


def test_a_pipeline_that_would_spill_is_held_back(kernel):
    code = f"{LOOP}ds.write_parquet('out')"
    kernel.run(f"%%memguard --dry-run --rehearse 100\n{code}", timeout=400)
    forecast = kernel.report()["forecast"]
    assert forecast["verdict"] == "tight" and "will spill" in forecast["notes"][0]
    assert forecast["constraint"] == forecast["notes"][0]
    assert not kernel.value("os.path.exists('out')")
    assert kernel.value("ray.data.DataContext.get_current().target_max_block_size") == 128 * 2**20
    (fix,) = forecast["fixes"]
    assert "materialize" not in fix["code"] and "prefetch_batches=1" in fix["code"]
    assert not fix["exact"] and "spill" not in fix["caveat"]
    kernel.must(fix["code"].replace("ds.write_parquet('out')", ""))
    assert sorted(kernel.value("seen")) == list(range(100))


def test_each_training_worker_gets_its_share(kernel):
    kernel.must(
        "os.mkdir('parts')\n"
        "for n in range(4):\n"
        "    table = pd.DataFrame(np.ones((100_000, 25))).add_prefix('x')\n"
        "    table.to_parquet(f'parts/{n}.parquet')\n"
        "def fit(config):\n"
        "    import lightgbm as lgb\n"
        "    table = ray.train.get_dataset_shard('train').materialize().to_pandas()\n"
        "    lgb.train({}, lgb.Dataset(table.drop(columns='x0'), table.x0))\n"
    )
    kernel.run(
        "%%memguard --dry-run --rehearse 100\n"
        "from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer\n"
        "table = ray.data.read_parquet(os.path.join(here, 'parts'))\n"
        "scaling = ray.train.ScalingConfig(num_workers=8)\n"
        "DataParallelTrainer(fit, scaling_config=scaling, datasets={'train': table}).fit()",
        timeout=400,
    )
    forecast = kernel.report()["forecast"]
    step = forecast["steps"][-1]
    assert "each of 8 workers gets 1/8 of `train` (10 MB)" in step["cause"], step["basis"]
    assert "too little for 8 workers" in forecast["notes"][0]
    assert 'num_workers=1, resources_per_worker={"memory": ' in forecast["fixes"][0]["code"]


def test_a_streaming_split_has_every_row_on_one_side(kernel):
    code = (
        "ds = ray.data.read_datasource(Scans(60), override_num_blocks=6).random_shuffle()\n"
        "train, test = ds.train_test_split(0.25)\n"
        "seen = [n for b in train.iter_batches(batch_size=1) for n in b['id'].tolist()]\n"
    )
    kernel.run(f"%%memguard --dry-run --rehearse 100\n{code}", timeout=400)
    (fix,) = kernel.report()["forecast"]["fixes"]
    assert "random_shuffle" not in fix["code"] and "local_shuffle_buffer_size" in fix["code"]
    kernel.must(fix["code"])
    held_out = kernel.value("[row['id'] for row in test.iter_rows()]")
    assert held_out and sorted(kernel.value("seen") + held_out) == list(range(60))
