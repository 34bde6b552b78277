"""Libraries that memguard has no rule for. Each figure is the cell's measured peak."""

import os
import sys
from unittest import mock

import numpy as np
import pytest
from forecasts import MB, assert_peak, forecast, notebook

# A library written tomorrow: it keeps its data in memory that only the system counts.
LIBRARY = """
import ctypes, mmap
from concurrent.futures import ThreadPoolExecutor

_pool = ThreadPoolExecutor(1)

def in_pool(rows):
    return _pool.submit(Index, rows).result()

def _filled(size):
    block = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    ctypes.memset(ctypes.addressof(ctypes.c_char.from_buffer(block)), 1, size)
    return block

class Index:
    def __init__(self, rows, scratch=0):
        self.block = _filled(len(rows) * 400)
        if scratch:
            _filled(len(rows) * scratch).close()

class Grid:
    def __init__(self, height, width, seed=0):
        self.block = _filled(height * width * 4)

def in_blocks(rows):
    _filled(min(len(rows) * 400, 6_000_000)).close()
"""


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "tomorrow.py").write_text(LIBRARY)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.delitem(sys.modules, "tomorrow", raising=False)
    return notebook("import tomorrow", rows=np.arange(2_000_000))


@pytest.mark.parametrize(
    ("code", "peak", "kept"),
    [
        ("index = tomorrow.Index(rows)", 800, 800),
        ("index = tomorrow.Index(rows, scratch=600)", 2000, 800),
        ("index = tomorrow.Index(rows)\ndel index\nindex = tomorrow.Index(rows)", 800, 800),
        ("grid = tomorrow.Grid(20_000, 10_000, seed=123_456_789)", 800, 800),
        ("grids = [tomorrow.Grid(500, 500) for _ in range(900)]", 900, 900),
        ("for _ in range(900):\n    grid = tomorrow.Grid(500, 500)", 2, 1),
        ("tomorrow.in_blocks(rows)", 6, 0),
    ],
)
def test_native_memory_is_measured(namespace, code, peak, kept):
    result = forecast(code, namespace)
    assert_peak(result, peak, within=0.15)
    assert result.kept / MB == pytest.approx(kept, rel=0.15, abs=15)


def test_a_library_whose_threads_a_fork_would_lack(namespace):
    namespace["tomorrow"].in_pool([1])
    with mock.patch.dict("os.environ", PYTHONPATH=os.pathsep.join(sys.path)):
        assert_peak(forecast("index = tomorrow.in_pool(rows)", namespace), 800, within=0.15)


@pytest.mark.parametrize(
    ("code", "peak"),
    [
        ("a, b, c = np.meshgrid(side, side, side)", 527),
        ("big = np.kron(np.ones((90, 90)), np.ones((100, 100)))", 648),
        ("big = np.pad(np.ones((10, 10)), 4500, constant_values=1)", 649),
    ],
)
def test_a_step_that_reaches_the_cap_is_tried_at_smaller_sizes(code, peak):
    assert_peak(forecast(code, notebook(side=np.arange(280))), peak)


def test_describing_and_pickling_are_not_free(tmp_path):
    setup = "import pickle\npanel = pd.DataFrame(np.ones((1_000_000, 100), np.int8))"
    namespace = notebook(setup, path=tmp_path / "panel.pkl")
    assert_peak(forecast("panel.info(show_counts=True, verbose=True)", namespace), 200, 0.2)
    dump = "with open(path, 'wb') as file:\n    pickle.dump(panel, file, protocol={})"
    assert_peak(forecast(dump.format(4), namespace), 100)
    assert_peak(forecast(dump.format(5), namespace), 0)
    assert not namespace["path"].exists()


def test_figures_count_until_they_are_closed():
    pytest.importorskip("matplotlib").use("agg")
    namespace = notebook("import matplotlib.pyplot as plt", image=np.ones((600, 600)))
    loop = "for _ in range(200):\n    fig, axes = plt.subplots()\n    axes.imshow(image)\n"
    assert_peak(forecast(loop, namespace), 650, within=0.25)
    assert forecast(f"{loop}    plt.close(fig)", namespace).peak < 150 * MB
    assert namespace["plt"].get_fignums() == []


@pytest.mark.parametrize(
    ("read", "peak"),
    [("file['frames'][:1500]", 750), ("file['frames'][..., :250]", 500), ("np.array(data)", 1000)],
)
def test_a_slice_of_a_stored_array(tmp_path, read, peak):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "run.h5", "w") as file:
        file.create_dataset("frames", (2000, 500, 500), "uint16", chunks=(1, 500, 500))
    with h5py.File(tmp_path / "run.h5") as file:
        assert_peak(forecast(f"x = {read}", notebook(file=file, data=file["frames"])), peak)


@pytest.mark.parametrize(
    "query",
    [
        "db.sql('SELECT i, i * 2 AS j FROM range(20000000) t(i)').fetchnumpy()",
        "db.execute('SELECT a, a * 2 FROM numbers').fetchnumpy()",
        "db.sql('SELECT a, a * 2 FROM registered').fetchnumpy()",
    ],
)
def test_a_duckdb_result(query):
    pytest.importorskip("duckdb")
    namespace = notebook(
        """
        import duckdb
        db, numbers = duckdb.connect(), pd.DataFrame({'a': np.arange(20_000_000)})
        db.register('registered', numbers)
        """
    )
    result = forecast(f"result = {query}", namespace)
    assert result.verdict == "fits", result
    assert result.kept / MB == pytest.approx(320, rel=0.25)


def test_a_catboost_fit(tmp_path, monkeypatch):
    pytest.importorskip("catboost")
    monkeypatch.chdir(tmp_path)
    setup = "import catboost\nX = np.random.default_rng(0).random((600_000, 60))\ny = X[:, 0] > 0.5"
    result = forecast("model = catboost.CatBoostClassifier().fit(X, y * 1)", notebook(setup))
    assert_peak(result, 300, within=0.35)
    assert not list(tmp_path.iterdir())
