"""What is said about Ray and Modin where no cluster is asked. Ray need not be installed."""

import subprocess
import sys
import types

import pandas as pd
import pytest

import memguard
from memguard import settings
from memguard.cells.editing import CellText
from memguard.cells.parsing import parse_cell
from memguard.host.cluster_processes import belongs_to_cluster
from memguard.host.cluster_usage import cluster_usage
from memguard.libraries.ray import compat
from memguard.libraries.ray.cluster_rewrites import with_training_function
from memguard.libraries.ray.findings import outlook_of
from memguard.libraries.ray.pipelines import read_cell
from memguard.rehearsal.model.findings import Findings

SOURCE = "import ray\nds = ray.data.read_parquet('train').map(clean)\n"


def reasons(code, namespace=None, seconds=None):
    outlook = outlook_of(parse_cell(code), namespace or {}, Findings(), seconds, 10**10)
    return outlook and [sizing.unknown for _, sizing in sorted(outlook.findings.sizings.items())]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("ds = ds.materialize()", "`materialize` holds the whole dataset"),
        ("a, b = ds.train_test_split(0.2)", "`streaming_train_test_split` doesn't"),
        ("n = ds.random_shuffle(seed=1).count()", "`local_shuffle_buffer_size=` doesn't"),
        ("print(ds.limit(5).to_pandas().head())", "brings the whole dataset into this process"),
        ("x = [f(b) for b in ds.sort('a').iter_batches()]", "`sort` holds the whole dataset"),
    ],
)
def test_steps_that_hold_everything_are_named(line, words):
    reason = reasons(SOURCE + line)[-1]
    assert words in reason
    assert "--rehearse" in reason and "memguard.stages" in reason


def test_any_spelling_of_ray_is_followed():
    code = "from ray.data import read_csv as load\nparts = load('x').split(4)"
    assert "`split` holds the whole dataset" in reasons(code)[-1]


def test_a_frame_that_is_put_in_the_store_is_sized_without_the_cluster():
    frame = pd.DataFrame({"a": range(3_000_000)})
    cell = parse_cell("import ray.data as rd\nds = rd.from_pandas(frame)")
    (use,) = read_cell(cell, {"frame": frame}, "not allowed").uses
    assert use.size == pytest.approx(24_000_000, rel=0.01)


def test_methods_of_other_objects_are_not_taken_for_rays():
    assert reasons("import ray\ndf = table.to_pandas()\nview.materialize()", {"table": 1}) is None


def test_reading_a_cell_calls_nothing_and_changes_no_variable():
    calls, numbers = [], iter(range(5))
    namespace = {"calls": calls, "numbers": numbers, "note": calls.append}
    reasons(SOURCE + "note(1)\nx = list(numbers)\nds.count()", namespace, seconds=5)
    assert (calls, next(numbers), len(namespace)) == ([], 0, 3)


def test_no_cluster_is_started_for_a_forecast():
    code = (
        "import memguard, sys\n"
        f"forecast = memguard.forecast({SOURCE + 'ds.materialize()'!r}, {{'clean': str}})\n"
        "assert forecast.verdict == 'unknown' and 'ray' not in sys.modules\n"
        "assert 'holds the whole dataset' in forecast.steps[-1].basis"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_with_no_cluster_a_rehearsal_says_how_to_connect():
    assert "ray.init()" in reasons(SOURCE + "ds.count()", seconds=5)[-1]
    assert cluster_usage() == ()


def test_a_default_rehearsal_time_allows_no_probe(monkeypatch):
    monkeypatch.setenv("MEMGUARD_REHEARSE", "30")
    assert "--rehearse" in reasons(SOURCE + "ds.count()", seconds=settings.rehearse())[-1]


def test_stages_takes_only_a_dataset():
    with pytest.raises(TypeError, match=r"takes a ray\.data\.Dataset, not DataFrame"):
        memguard.stages(pd.DataFrame())


def test_what_comes_from_modin_is_named_as_unknown(monkeypatch):
    monkeypatch.setitem(sys.modules, "modin", types.ModuleType("modin"))
    frame = type("DataFrame", (), {"__module__": "modin.pandas.dataframe"})()
    found = reasons("big = frame[frame.a > 0]\nn = 1\nsums = big.sum()", {"frame": frame})
    assert len(found) == 2 and all("Modin" in reason for reason in found)
    assert "Modin" in reasons("import modin.pandas as pd\ndf = pd.read_csv('x')")[-1]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (b"ray::IDLE\0", True),
        (b"/env/site-packages/ray/core/src/ray/gcs/gcs_server\0--port=1\0", True),
        (b"python -u /env/site-packages/ray/_private/log_monitor.py", True),
        (b"/env/bin/python\0/env/bin/dask\0worker\0tcp://127.0.0.1:1\0", True),
        (b"python\0/home/ray/train.py\0", False),
        (b"python\0-c\0from multiprocessing.spawn import spawn_main\0", False),
    ],
)
def test_a_clusters_processes_are_told_from_others(command, expected):
    assert belongs_to_cluster(0, command) is expected


WITHOUT_FUNCTION = """
from ray.train.lightgbm import LightGBMTrainer
trainer = LightGBMTrainer(
    label_column="label", params={"objective": "binary"}, datasets={"train": rows}
)
trainer.fit()
"""


@pytest.mark.parametrize("second_version", [True, False])
def test_a_trainer_without_a_function_gets_one_where_ray_needs_it(second_version, monkeypatch):
    monkeypatch.setattr(compat, "needs_function", lambda _: second_version)
    outlook = outlook_of(parse_cell(WITHOUT_FUNCTION), {}, Findings(), None, 10**10)
    assert any("would raise" in note for note in outlook.findings.notes) == second_version
    text = CellText(WITHOUT_FUNCTION)
    fixed = text.edited(with_training_function(text, outlook).edits)
    assert ('train_on_shard, train_loop_config={"objective": "binary"}' in fixed) == second_version
    assert ("label_column" in fixed) != second_version
