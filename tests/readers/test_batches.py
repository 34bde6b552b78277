"""Training batches: every row once, mixed, repeatable, and in little memory."""

import gzip
import os
import pickle
import subprocess
import sys
import tracemalloc
from importlib.util import find_spec
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import memguard

ROWS = 3000
WRITERS = {
    "csv": lambda part, path: part.to_csv(path, index=False),
    "csv.gz": lambda part, path: part.to_csv(path, index=False),
    "parquet": lambda part, path: part.to_parquet(path, index=False),
    "jsonl": lambda part, path: part.to_json(path, orient="records", lines=True),
}


def table(rows=ROWS):
    """Sorted by its label, which is the worst case for a shuffle."""
    ids = np.arange(rows)
    return pd.DataFrame({"id": ids, "x": ids % 97 / 8, "label": ids * 3 // rows})


def shards(folder, frame, kind="csv", edges=(0, 700, 701, 2000, None)):
    for number, (start, stop) in enumerate(pairwise(edges)):
        WRITERS[kind](frame.iloc[start:stop], folder / f"part{number}.{kind}")
    return folder


def ids(epoch):
    return np.concatenate([np.asarray(X)[:, 0] for X, _ in epoch]).astype(int)


@pytest.fixture
def folder(tmp_path):
    return shards(tmp_path, table())


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("buffer", [None, "8kB"])
def test_each_epoch_has_every_row_once_with_its_own_target(tmp_path, kind, buffer):
    data = memguard.batches(
        shards(tmp_path, table(), kind), target="label", batch_size=128, buffer=buffer
    )
    assert (len(data), data.rows, data.columns) == (24, ROWS, ["id", "x"])
    first, second = list(data), list(data)
    for epoch in (first, second):
        assert [len(y) for _, y in epoch] == [128] * 23 + [56]
        assert {(X.dtype.name, y.dtype.name) for X, y in epoch} == {("float32", "int64")}
        rows = np.vstack([np.column_stack(batch) for batch in epoch])
        np.testing.assert_array_equal(rows[rows[:, 0].argsort()], table().to_numpy())
    assert (ids(first) != ids(second)).mean() > 0.95


def test_sorted_files_are_mixed_even_in_a_buffer_far_smaller_than_one(folder):
    data = memguard.batches(folder, target="label", batch_size=100, buffer="12kB")
    epoch = list(data)
    assert all(np.bincount(y, minlength=3).min() > 10 for _, y in epoch)
    assert abs(np.corrcoef(ids(epoch), np.arange(ROWS))[0, 1]) < 0.1


def test_the_seed_and_the_epoch_decide_the_order(folder):
    one, same, other = (memguard.batches(folder, target="label", seed=seed) for seed in (5, 5, 6))
    first, second = ids(one), ids(one)
    assert (ids(same.epoch(1)) == second).all()
    assert (ids(same) == first).all()
    assert (ids(other) != first).any()
    in_order = memguard.batches(folder, target="label", shuffle=False, buffer="8kB")
    assert (ids(in_order) == np.arange(ROWS)).all()


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_frames_have_the_dtypes_of_the_whole(tmp_path, kind):
    frame = table().assign(
        text=[f'line\n"{k}"' for k in range(ROWS)],
        late=lambda f: f["id"].where(f["id"] < ROWS - 3),
        flag=lambda f: f["id"] % 2 == 0,
    )
    if kind == "parquet":
        frame["kind"] = pd.Categorical.from_codes(frame["id"] % 3, ["b", "a", "c"])
        frame["day"] = pd.date_range("2024-01-01", periods=ROWS, freq="h", tz="UTC")
        frame["naive"] = frame["day"].dt.tz_localize(None)
        frame["count"] = frame["late"].astype("Int64")
    whole = pd.concat(memguard.chunks(shards(tmp_path, frame, kind)))
    epoch = list(memguard.batches(tmp_path, batch_size=500, buffer="200kB"))
    assert all(batch.dtypes.equals(whole.dtypes) for batch in epoch)
    pd.testing.assert_frame_equal(pd.concat(epoch).sort_index(), whole)


def test_a_target_that_turns_fractional_late_is_float_throughout(tmp_path):
    (tmp_path / "a.csv").write_text("x,y\n1,1\n2,2\n")
    (tmp_path / "b.csv").write_text("y,x\n2.5,\n")
    epoch = list(memguard.batches(tmp_path, target="y", batch_size=1, shuffle=False, buffer=1))
    assert {y.dtype.name for _, y in epoch} == {"float64"}
    np.testing.assert_equal([(X[0, 0], y[0]) for X, y in epoch], [(1, 1), (2, 2), (np.nan, 2.5)])


def test_text_labels_chosen_columns_and_several_targets(tmp_path):
    shards(tmp_path, table().assign(name=lambda f: f["label"].map({0: "b", 1: "a", 2: "c"})))
    data = memguard.batches(tmp_path.glob("*.csv"), target="name", columns=["x", "id"])
    assert (data.columns, list(data.classes)) == (["x", "id"], ["a", "b", "c"])
    X, y = next(iter(data))
    assert list(y) == ["bac"[int(k) * 3 // ROWS] for k in X[:, 1]]
    X, y = next(iter(memguard.batches(tmp_path, target=["label", "id"], columns=["x"])))
    assert (X.shape, y.shape) == ((256, 1), (256, 2))


def test_a_reader_takes_pandas_options(tmp_path):
    with gzip.open(tmp_path / "rows.gz", "wt") as file:
        file.write("1;0\n2;1\n")
    data = memguard.batches(
        tmp_path / "rows.gz", target=1, reader=pd.read_csv, sep=";", header=None
    )
    assert sorted(ids(data)) == [1, 2]


def test_a_reader_takes_a_glob(folder):
    data = memguard.batches(folder / "*.csv", target="label", reader=pd.read_csv, shuffle=False)
    assert (ids(data) == np.arange(ROWS)).all()


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("x,y\n1,2\n", {"target": "z"}, "no column 'z'"),
        ("x,y\n1,2\n", {"target": "y", "columns": ["w"]}, "'w'"),
        ("x,y\na,2\n", {"target": "y"}, "'x' is .* must be numbers"),
        ("x,y\n1e300,2\n", {"target": "y"}, "too large for float32"),
        ("x,y\n", {}, "no rows"),
        ("y\n1\n", {"target": "y"}, "no column for features"),
        ("x,y\n1,2\n", {"columns": []}, "columns= is empty"),
        ("x,y,d\n1,2,2024-01-01\n", {"target": ["y", "d"], "parse_dates": ["d"]}, "No array holds"),
        ("", {"target": "y"}, r"a\.csv: No columns"),
        ("x,y\n1,2\n", {"batch_size": 0}, "batch_size="),
        ("x,y\n1,2\n", {"seed": None}, "seed="),
        ("x,y\n1,2\n", {"buffer": "lots"}, "not a size"),
        ("x,y\n1,2\n", {"chunksize": 5}, "batch_size= instead"),
    ],
)
def test_bad_input_names_its_cause(tmp_path, text, options, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises((ValueError, TypeError), match=message):
        memguard.batches(tmp_path / "a.csv", **options)


def test_a_shard_that_lacks_a_column_is_named(folder):
    (folder / "part9.csv").write_text("id,label\n1,2\n")
    with pytest.raises(ValueError, match=r"part9\.csv has no column 'x'"):
        memguard.batches(folder, target="label")
    with pytest.raises(TypeError, match="batches takes a file"):
        memguard.batches(table())


def test_batches_refuse_to_be_saved(folder):
    with pytest.raises(TypeError, match="can't be pickled"):
        pickle.dumps(memguard.batches(folder))


@pytest.mark.skipif(sys.platform == "win32", reason="no limit on the size of files")
def test_a_full_disk_is_explained(folder):
    code = (
        "import memguard, resource, sys; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))\n"
        "memguard.batches(sys.argv[1], target='label')"
    )
    run = subprocess.run([sys.executable, "-B", "-c", code, folder], capture_output=True, text=True)
    assert "no room for the parsed rows" in run.stderr


def test_an_epoch_stays_within_the_buffer_and_leaves_no_file(tmp_path, monkeypatch):
    pd.DataFrame(np.ones((100_000, 50))).add_prefix("c").to_parquet(tmp_path / "wide.parquet")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    data = memguard.batches(tmp_path / "wide.parquet", target="c0", buffer="4MB")
    tracemalloc.start()
    rows = sum(len(y) for _, y in data)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rows == 100_000
    assert peak < 5_000_000
    assert sys.platform == "win32" or os.listdir(tmp_path) == ["wide.parquet"]


def test_partial_fit_learns_from_sorted_files(folder):
    bayes = pytest.importorskip("sklearn.naive_bayes")
    data, model = memguard.batches(folder, target="label"), bayes.GaussianNB()
    for X, y in data:
        model.partial_fit(X, y, classes=data.classes)
    assert model.score(table()[["id", "x"]].to_numpy(), table()["label"]) > 0.95


TORCH = """
import sys, memguard, torch
from torch.utils.data import DataLoader

def epochs(data, **options):
    loader = DataLoader(data.torch(), batch_size=None, **options)
    found = [[X[:, 0] for X, _ in loader] for _ in range(2)]
    assert all(len(epoch) == len(loader) == 24 for epoch in found)
    return [torch.cat(epoch).int().tolist() for epoch in found]

data = memguard.batches(sys.argv[1], target="label", batch_size=128, buffer="20kB")
forked = epochs(data, num_workers=3, multiprocessing_context="fork")
kept = epochs(data, num_workers=3, multiprocessing_context="fork", persistent_workers=True)
assert kept == forked
spawned = epochs(data, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
assert spawned == epochs(data)
for first, second in (forked, spawned):
    assert sorted(first) == sorted(second) == list(range(3000)) and first != second
in_order = memguard.batches(sys.argv[1], target="label", batch_size=128, shuffle=False)
assert epochs(in_order, num_workers=2, multiprocessing_context="fork")[0] == list(range(3000))
"""
KERAS = """
import os, sys
os.environ["KERAS_BACKEND"] = "jax"
import keras, memguard

class Total(keras.metrics.Sum):
    def update_state(self, y_true, y_pred, sample_weight=None):
        super().update_state(y_true)

data = memguard.batches(sys.argv[1], target="id", batch_size=128)
model = keras.Sequential([keras.Input((len(data.columns),)), keras.layers.Dense(1)])
model.compile("adam", "mae", metrics=[Total(name="total")])
fitted = model.fit(data.repeat(), steps_per_epoch=len(data), epochs=3, shuffle=False, verbose=0)
assert fitted.history["total"] == [sum(range(3000))] * 3, fitted.history
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it forks")
@pytest.mark.parametrize(
    ("library", "code"), [("torch", TORCH), ("keras", KERAS)], ids=["torch", "keras"]
)
def test_a_framework_sees_every_row_once_an_epoch(folder, library, code):
    # In a process of its own, so that the library's threads stay out of the other tests' forks.
    if find_spec(library) is None:
        pytest.skip(f"{library} isn't installed")
    run = subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-2000:]
