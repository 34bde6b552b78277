"""Feather, pickles and NumPy's files."""

import os
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import feather
from sources.reads import assert_rows_are_real, assert_stands_for, describe, trips, whole_column

from memguard.sources import Unsized
from memguard.sources.runs import positions


@pytest.mark.parametrize("compression", ["uncompressed", "lz4", "zstd"])
def test_feather(tmp_path, compression):
    frame, path = trips(20_500).astype({"city": "category"}), str(tmp_path / "t.feather")
    frame.to_feather(path, compression=compression, chunksize=300)
    load = describe(pd.read_feather, path)
    assert (load.rows, load.rows_error) == (20_500, 0)
    assert_rows_are_real(assert_stands_for(load, frame), frame)
    assert whole_column(load, "note") == frame["note"].tolist()
    for reader in (pd.read_feather, feather.read_feather, feather.read_table):
        columns = ["note", "id"]
        assert_stands_for(describe(reader, path, columns=columns), reader(path, columns=columns))


def test_feather_with_text_as_views(tmp_path):
    text = pa.array([f"{k:030d}" for k in range(9_000)], pa.string_view())
    feather.write_feather(pa.table({"text": text}), str(tmp_path / "t"))
    load = describe(feather.read_table, tmp_path / "t")
    sample = load.sample(64)
    assert load.result_bytes(sample) == pytest.approx(9_000 * (16 + 30), rel=0.05)
    assert sample["text"].type == text.type
    assert list(map(int, sample["text"].to_pylist())) == positions(9_000, 64).tolist()


@pytest.mark.parametrize(("compression", "size"), [("uncompressed", 0), ("lz4", 80_000)])
def test_a_mapped_arrow_file_is_free_unless_compressed(tmp_path, compression, size):
    path = str(tmp_path / "t.arrow")
    feather.write_feather(pa.table({"a": np.arange(10_000)}), path, compression)
    for load, expected in [
        (describe(feather.read_table, path, memory_map=True), size),
        (describe(pa.ipc.open_file(pa.memory_map(path)).read_all), size),
        (describe(pa.ipc.open_file(pa.OSFile(path)).read_all), 80_000),
    ]:
        assert load.result_bytes(load.sample(100)) == pytest.approx(expected, rel=0.02)


def test_describing_a_pickle_does_not_unpickle_it(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (tmp_path / "t.pkl").write_bytes(pickle.dumps(MakesFolder()))
    load = describe(pd.read_pickle, tmp_path / "t.pkl")
    assert not load.has_sample
    assert load.cost(None, load.result_bytes(None)).working < 10_000
    with pytest.raises(Unsized, match="runs its code"):
        load.sample(1)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize("protocol", [2, 4, 5])
@pytest.mark.parametrize(
    "make",
    [
        lambda: np.random.default_rng(0).integers(0, 99, 10**6),
        lambda: [k / 3 for k in range(100_000)],
        lambda: {f"key {k}": k for k in range(80_000)},
        lambda: trips(20_000).to_dict("records"),
        lambda: [[f"word {k}" for k in range(60_000)], np.zeros(10**6)],
    ],
    ids=["array", "floats", "dict", "records", "mixed"],
)
def test_a_pickle_is_sized_from_its_opcodes(tmp_path, make, protocol):
    (tmp_path / "t.pkl").write_bytes(pickle.dumps(make(), protocol))
    with open(tmp_path / "t.pkl", "rb") as file:
        load = describe(pickle.load, file)
        tracemalloc.start()
        _value, real = pickle.load(file), tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    size = load.result_bytes(None)
    assert abs(size - real) <= (load.rows_error + 0.03) * size
    assert protocol < 4 or load.rows_error < 0.3


def test_a_compressed_pickle(tmp_path):
    pd.DataFrame(np.zeros((200_000, 5))).to_pickle(tmp_path / "t.pkl.gz")
    load = describe(pd.read_pickle, tmp_path / "t.pkl.gz")
    assert load.result_bytes(None) == pytest.approx(8 * 10**6, rel=0.02)


@pytest.mark.parametrize("compress", [0, 3])
def test_joblib(tmp_path, compress):
    joblib = pytest.importorskip("joblib")
    joblib.dump({"x": np.random.default_rng(0).random(10**6)}, tmp_path / "t", compress)
    load = describe(joblib.load, tmp_path / "t")
    assert load.result_bytes(None) == pytest.approx(8 * 10**6, rel=0.1)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("mmap_mode", [None, "r"])
def test_npy(tmp_path, order, mmap_mode):
    array = np.arange(30_000, dtype="float32").reshape((5_000, 3, 2), order=order)
    np.save(tmp_path / "t.npy", array)
    load = describe(np.load, tmp_path / "t.npy", mmap_mode=mmap_mode)
    sample = load.sample(100)
    np.testing.assert_array_equal(sample, array[positions(5_000, 100)], strict=True)
    assert sample.flags.f_contiguous == (order == "F")
    assert isinstance(sample, np.memmap) == bool(mmap_mode)
    assert load.result_bytes(sample) == (0 if mmap_mode else array.nbytes)


def test_an_array_of_few_long_rows_is_sampled_along_them(tmp_path):
    np.save(tmp_path / "t.npy", np.zeros((2, 300_000)))
    assert describe(np.load, tmp_path / "t.npy").sample(100).shape == (2, 100)


def test_an_array_of_objects_is_a_pickle(tmp_path):
    np.save(tmp_path / "t.npy", np.array([{"a": 1}]))
    assert not describe(np.load, tmp_path / "t.npy", allow_pickle=True).has_sample
    with pytest.raises(ValueError, match="allow_pickle"):
        describe(np.load, tmp_path / "t.npy")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz_members(tmp_path, save):
    save(tmp_path / "t.npz", x=np.ones((200_000, 4)), rate=0.5)
    with describe(np.load, tmp_path / "t.npz").sample(1) as archive:
        load = describe(archive.__getitem__, "x")
        np.testing.assert_array_equal(load.sample(50), np.ones((50, 4)), strict=True)
        assert (load.rows, load.result_bytes(None)) == (200_000, 6_400_000)
        assert describe(archive.__getitem__, "rate").sample(1) == 0.5


def test_fromfile(tmp_path):
    np.arange(9_000, dtype="int16").tofile(tmp_path / "t")
    load = describe(np.fromfile, tmp_path / "t", "int16", offset=2_000)
    assert load.sample(64).tolist() == (1_000 + positions(8_000, 64)).tolist()


@pytest.mark.filterwarnings("ignore:Input line")
@pytest.mark.parametrize(
    ("reader", "options"),
    [
        (np.loadtxt, {"skiprows": 1, "usecols": (0, 2), "dtype": "float32"}),
        (np.loadtxt, {"skiprows": 1, "max_rows": 700, "unpack": True}),
        (np.genfromtxt, {"names": True}),
        (np.genfromtxt, {"skip_header": 1, "skip_footer": 5}),
    ],
)
def test_arrays_from_text(tmp_path, reader, options):
    (tmp_path / "t").write_text("a b c\n" + "1 2.5 3\n# remark\n" * 2_000)
    load, real = describe(reader, tmp_path / "t", **options), reader(tmp_path / "t", **options)
    sample = load.sample(100)
    assert (sample.dtype, sample.size * load.rows) == (real.dtype, real.size * 100)
    assert load.result_bytes(sample) == real.nbytes
    assert (load.cost(sample, real.nbytes).working > real.nbytes) == (reader is np.genfromtxt)


@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs a list of mappings")
@pytest.mark.parametrize("compression", ["uncompressed", "lz4"])
def test_a_feather_file_is_not_left_mapped(compression, tmp_path):
    frame = pd.DataFrame({"n": range(900), "word": ["a", "b", "c"] * 300})
    frame["kind"] = frame["word"].astype("category")
    frame.to_feather(path := tmp_path / "t.feather", compression=compression)
    load = describe(feather.read_table, path)
    sample = load.sample(50)
    with open("/proc/self/maps") as mappings:
        assert str(path) not in mappings.read()
    assert len(sample) == 50
