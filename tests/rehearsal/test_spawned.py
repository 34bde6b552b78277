"""A rehearsal in a spawned child: what is sent to it, what it may do, and what it may take."""

import os
import sqlite3
import sys
import threading
import tracemalloc
from contextlib import closing

import numpy as np
import psutil
import pytest
from forecasts import (
    MB,
    ROOMY,
    assert_kept,
    assert_peak,
    forecast,
    notebook,
    unknown_steps,
    without_seccomp,
)

from memguard import forecasting
from memguard.cells.parsing import parse_cell
from memguard.records import Budget
from memguard.rehearsal import Rehearser

SETUP = """
import dataclasses, functools, os, pathlib, socket, sqlite3, subprocess, threading
import polars as pl, pyarrow as pa, scipy.sparse
rng = np.random.default_rng(0)
X = np.ones((250_000, 50))
sales = pd.DataFrame({"store": rng.integers(0, 1000, 2_000_000), "value": 1.0})
sales.loc[1_000_000:1_000_999, "store"] = -1
offers = pd.DataFrame({"store": [*range(1000), *[-1] * 20_000]})
grouped = sales.groupby("store")
entries = scipy.sparse.coo_matrix(np.ones((600_000, 2)))
parts = {"train": [X]}
TIMES = 3

def repeated(array, times=None):
    return np.tile(array, times or TIMES)

def make_scaler(times):
    return lambda array: repeated(array, times)

steps = [make_scaler(2), functools.lru_cache(lambda: TIMES)]

@dataclasses.dataclass
class Model:
    data: np.ndarray
    def fit(self):
        self.weights = repeated(self.data)

model = alias = Model(X)
asked = []

class Watched:
    def __getstate__(self):
        asked.append(True)

watched, lock, numbers = Watched(), threading.Lock(), (n for n in range(9))
lookup = {number: number for number in range(1_000_000)}
small = pl.DataFrame({"a": [1]})
lazy, table = small.lazy(), pa.table({"a": [1]})
"""


@pytest.fixture(scope="module")
def namespace():
    return notebook(SETUP)


@pytest.fixture(scope="module")
def rehearse(namespace):
    """Gives each statement's sizing, from one unsealed child for all the tests."""

    def run(code):
        with without_seccomp():
            return list(rehearser.rehearse(parse_cell(code)).sizings.values())

    with Rehearser(namespace, 6) as rehearser:
        yield run


@pytest.mark.parametrize(
    ("code", "megabytes"),
    [
        ("a = repeated(X)", 300),
        ("a = repeated(parts['train'][0])", 300),
        ("a = steps[0](X)", 200),
        ("a = np.tile(X, steps[1]())", 300),
        ("model.fit()\na = alias.weights + 1", 600),
        ("a = np.tile(grouped.value.cumsum(), 40)", 640),
        ("a = np.tile(sales.query('store >= @TIMES').value, 30)", 480),
        ("a = np.tile(entries.toarray(), 20)", 192),
        # Only a pass over the kernel's whole column finds the key that repeats on both sides.
        ("a = sales.merge(offers, on='store')", 352),
    ],
)
def test_variables_and_functions_are_sent(rehearse, code, megabytes):
    sizings = rehearse(code)
    assert not any(sizing.unknown for sizing in sizings), sizings
    assert sizings[-1].kept / MB == pytest.approx(megabytes, rel=0.15)


@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("watched", "a `Watched`"),
        ("lock", "can't be pickled"),
        ("numbers", "can't be pickled"),
        ("lookup", "too many objects"),
        ("lazy", "a `LazyFrame`"),
    ],
)
def test_what_cannot_be_sent_is_unknown_and_the_rest_is_sized(namespace, rehearse, name, why):
    first, second = rehearse(f"a = [{name}]\nb = X + 1")
    assert first.unknown.startswith(f"`{name}` can't be sent") and why in first.unknown
    assert second.kept / MB == pytest.approx(100, rel=0.15)
    assert not namespace["asked"]


def test_deleting_a_variable_frees_its_memory():
    namespace = notebook("frame = pd.DataFrame({'a': np.ones(10**7), 'b': 'some text'})")
    code = "del frame\nlarge = np.ones(10**8)"
    assert_kept(forecast(code, namespace, sealed=False), forecast(code, namespace).kept / MB, 0.02)


MODULE = """
import numpy as np, threading
ROWS, lock, cache = 10, threading.Lock(), {}

class Config:
    rows = 10

def rows():
    return ROWS * Config.rows // 10

def ones():
    if not cache:
        cache["all"] = np.ones(50_000_000)
    return cache["all"]
"""


@pytest.fixture
def own_modules(tmp_path, monkeypatch):
    (tmp_path / "inner.py").write_text(MODULE)
    (tmp_path / "outer.py").write_text("from inner import rows\ndef same(): return rows()")
    (tmp_path / "frames.py").write_text("import polars\ndef of(x): return polars.Series(x).sort()")
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for name in ("inner", "outer", "frames"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("earlier", "rows"),
    [
        ("inner.ROWS = 50_000_000", "inner.ROWS"),
        ("inner.ROWS = 50_000_000", "outer.same()"),
        ("inner.Config.rows = 50_000_000; steps = [inner.rows]", "steps[0]()"),
        ("inner.rows = lambda: 50_000_000", "inner.rows()"),
    ],
)
def test_the_users_modules_are_as_earlier_cells_left_them(own_modules, earlier, rows):
    namespace = notebook(f"import inner, outer\n{earlier}")
    (own_modules / "inner.py").write_text("raise RuntimeError('edited since')")
    assert_peak(forecast(f"a = np.ones({rows})", namespace, sealed=False), 400)


def test_a_modules_cache_starts_afresh_in_each_run(own_modules):
    with without_seccomp(), Rehearser(notebook(), 6) as rehearser:
        for _ in range(2):
            findings = rehearser.rehearse(parse_cell("import inner\na = inner.ones() + 1"))
            assert findings.sizings[1].kept / MB == pytest.approx(800, rel=0.1)


def test_polars_is_found_in_the_users_module(own_modules):
    namespace = notebook("import frames\nx = np.ones(10**7)\nframes.of(x)")
    assert forecast("a = frames.of(x)", namespace, seconds=2).verdict == "fits"


def test_what_the_child_lacks_is_not_put_down_to_the_cell(rehearse, namespace, monkeypatch):
    monkeypatch.setattr(namespace["pd"].Series, "twice", lambda self: self * 2, raising=False)
    patched, looked_up = rehearse("a = sales.value.twice()\nb = np.ones(globals().get('TIMES', 1))")
    assert patched.unknown.startswith("in the rehearsal's own process it raised AttributeError")
    assert "`globals()`" in looked_up.unknown


def test_a_polars_frame_in_a_container_is_sized():
    namespace = notebook("import polars\nframes = {'a': polars.DataFrame({'a': np.ones(10**7)})}")
    del namespace["polars"]
    assert forecast("doubled = frames['a'] * 2", namespace).kept / MB == pytest.approx(80, rel=0.2)


WRITES = [
    "import io; io.FileIO('old.txt', 'w')",
    "import posix; posix.remove('old.txt')",
    "import posix; posix.open('old.txt', os.O_WRONLY | os.O_TRUNC)",
    "m = np.memmap('old.txt', mode='r+'); m += 1; m.flush()",
    "os.system('touch new')",
    "list(map(subprocess.run, [['touch', 'new']]))",
    "sqlite3.connect('new')",
    "sqlite3.connect('data.db').executescript('drop table t')",
    "sqlite3.Connection('data.db').executescript('drop table t')",
    "sqlite3.connect('data.db').executescript(\"vacuum into 'new'\")",
    "import dbm; dbm.open('new', 'c')['a'] = 'b'",
    "import ctypes; ctypes.CDLL(None).unlink(b'old.txt')",
    "small.write_avro('new')",
    "small.write_parquet(file='old.txt')",
    "small.lazy().sink_csv('new')",
    "pa.ipc.new_file('new', table.schema)",
    "pa.output_stream('old.txt')",
    "pa.OSFile('old.txt', 'r+b').write(b'x')",
    "pa.memory_map('old.txt', 'r+').write(b'x')",
    "import pyarrow.csv; pyarrow.csv.CSVWriter('new', table.schema)",
    "import pyarrow.fs; pyarrow.fs.LocalFileSystem().delete_file('old.txt')",
    "import pyarrow.orc; pyarrow.orc.write_table(table, 'new')",
    "import scipy.io; scipy.io.mmwrite('new', np.eye(2))",
    "import lightgbm; lightgbm.Dataset(np.eye(30), np.ones(30)).save_binary('new')",
]


@pytest.mark.parametrize("statement", WRITES)
def test_without_seccomp_no_file_changes(tmp_path, rehearse, statement):
    (tmp_path / "old.txt").write_text("precious")
    with closing(sqlite3.connect(tmp_path / "data.db")) as database:
        database.executescript("pragma journal_mode=wal; create table t as select 1 as a")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    # This code is out of the hook's sight, as a library's is.
    cell = (
        f"os.chdir({str(tmp_path)!r})\n"
        "a = len(X), len(small), len(table), sqlite3, subprocess, pa, np\n"
        f"import builtins; getattr(builtins, 'exec')({statement!r}, globals())"
    )
    sizings = rehearse(cell)
    assert len(sizings) == 4 and "NameError" not in sizings[-1].unknown, sizings
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_without_seccomp_a_database_is_still_read(tmp_path, rehearse):
    path = tmp_path / "sales #1.db"
    with closing(sqlite3.connect(path)) as database:
        database.executescript("create table t as select 1 as a union select 2")
    code = f"rows = pd.read_sql('select * from t', sqlite3.connect({str(path)!r}))\n"
    sizings = rehearse(code + "a = np.tile(X, len(rows))")
    assert sizings[-1].kept / MB == pytest.approx(200, rel=0.15), sizings


def test_only_a_time_for_the_cell_itself_lets_unlisted_native_code_run(monkeypatch):
    code, namespace = "import zmq\na = np.ones(10**8)", notebook()
    monkeypatch.setenv("MEMGUARD_REHEARSE", "6")
    with without_seccomp():
        by_setting = forecasting.forecast(code, namespace, limit="+100GB")
        budget = Budget(2000 * MB, 0, 2000 * MB, "a test")
        always_on = forecasting.forecast_if_near(code, namespace, budget, rehearse=6)
        asked = forecasting.forecast_cell(code, namespace, ROOMY, rehearse=6)
    for result in (by_setting, always_on):
        assert "`zmq` is native code" in unknown_steps(result)[0].basis
        assert not result.notes
    assert_peak(asked, 800)
    assert "can't be sealed" in asked.notes[0]


def peak_of(work):
    """The most that this process and those that the work starts add, and the work's result."""
    own, done, sizes = psutil.Process(), threading.Event(), [0]
    before, start = own.children(recursive=True), own.memory_info().rss

    def watch():
        while not done.wait(0.002):
            total = own.memory_info().rss - start
            for child in set(own.children(recursive=True)) - set(before):
                try:
                    # Until it has started its own program, it shows this process's memory.
                    if child.cmdline() == own.cmdline():
                        continue
                    memory = child.memory_info()
                except psutil.Error:
                    continue
                total += memory.rss - memory.shared
            sizes.append(total)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = work()
    finally:
        done.set()
        watcher.join()
    assert set(own.children(recursive=True)) <= set(before)
    return max(sizes), result


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [
        "z = []\nwhile True:\n    z.append(b'1' * 200_000)",
        "a = np.kron(np.ones((90, 90)), np.ones((100, 100)))",
        "a = np.pad(np.ones((10, 10)), 4500, constant_values=1)",
        "import polars as pl\na = pl.int_range(10**8, eager=True) + 1",
    ],
)
@pytest.mark.parametrize("refusals", [True, False])
def test_the_child_keeps_to_its_memory(code, refusals, tmp_path, monkeypatch):
    if not refusals:
        # As on macOS, where only the parent's readings hold the child.
        (tmp_path / "sitecustomize.py").write_text(
            "import resource; resource.setrlimit = lambda *_: None; print('starting', flush=True)"
        )
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with without_seccomp(), Rehearser(notebook(), 1) as rehearser:
        peak, findings = peak_of(lambda: (rehearser.rehearse(parse_cell(code)), rehearser.close()))
    last = max(findings[0].sizings.items())[1]
    assert "memory" in last.unknown or 600 * MB < last.peak.best < 1700 * MB, findings
    assert peak < 420 * MB


@pytest.mark.slow
@pytest.mark.parametrize(
    "value",
    [
        "np.zeros(10**9, bool)",
        "np.zeros((20_000, 20_000))",
        "np.zeros((8, 30_000_000))[:, ::2]",
        "np.zeros((3, 3, 999, 999, 20))",
        "scipy.sparse.csc_matrix(np.ones((4_000_000, 3)))",
        "scipy.sparse.coo_matrix(np.ones((4_000_000, 3)))",
        "scipy.sparse.eye(10**7)",
        "'é' * 10**8",
        "pd.DataFrame({'k': np.arange(10**7) % 999, 'text': 'some words'})",
    ],
)
def test_the_kernel_copies_little(value):
    namespace = notebook(f"import scipy.sparse\nvalue = {value}")
    code = "kept = [value]\nif False:\n    value.groupby('k')"
    tracemalloc.start()
    try:
        forecast(code, namespace, sealed=False)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 40 * MB


def test_the_kernel_leaves_the_chunks_of_a_polars_frame_apart():
    namespace = notebook("""
        import polars as pl
        part = pl.DataFrame({"a": np.ones((100_000, 10)).tolist()})
        frame = pl.concat([part] * 100, rechunk=False)
    """)
    peak, result = peak_of(lambda: forecast("rows = frame.explode('a')", namespace))
    assert result.verdict == "fits", result
    assert peak < 300 * MB


def test_a_child_that_cannot_start_leaves_the_cell_unknown(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    (step,) = forecast("a = X + 1", notebook(X=np.ones(10**6)), sealed=False).steps
    assert "could not be started" in step.basis
