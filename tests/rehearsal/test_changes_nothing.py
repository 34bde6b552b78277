"""Generated cells: a forecast never raises, and leaves everything as it was."""

import contextlib
import decimal
import os
import pickle
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from forecasts import forecast, notebook, without_seccomp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from memguard.cells.parsing import parse_cell
from memguard.rehearsal import Rehearser

SETUP = """
import decimal, os, random, sqlite3
import polars as pl
from pathlib import Path
rng = np.random.default_rng(0)
frame = pd.DataFrame({"key": rng.integers(0, 50, 30_000), "x": rng.random(30_000)})
small = frame.head(20).copy()
array, tiny = rng.random((30_000, 4)), np.zeros(5)
items, table = [1, [2, 3]], {"a": [1]}
nested = pd.Series([[1], [2]])
numbers = iter(range(100))
Path("data.csv").write_text("a,b\\n" + "1,2\\n" * 5000)
handle = open("data.csv")
database = sqlite3.connect("data.db")
database.executescript("create table t(x); insert into t values (1);")
calls = []

def note(value=0, seen=[]):
    calls.append(value)
    seen.append(value)
    return value

class Counter:
    total = 0
    def bump(self):
        Counter.total += 1
        self.mine = 1

counter = Counter()
draw = random.Random(1).random
mapped = np.memmap("mapped.bin", mode="w+", shape=50_000)
polar = pl.DataFrame({"a": np.arange(30_000)})
stream = polar.lazy().collect_batches(chunk_size=100)
noted = pl.col("a").map_elements(note, return_dtype=pl.Int64)
context = pl.SQLContext(t=polar)
"""
STATEMENTS = [
    "frame['y'] = frame.x * 2", "frame.dropna(inplace=True)", "frame = frame.sample(frac=0.5)",
    "frame.loc[5, 'x'] = 9", "small.iloc[0, 1] = 9", "small.drop(columns='x', inplace=True)",
    "frame.columns = ['a', 'b']", "frame.index.name = 'row'", "del frame", "array += 1",
    "array[:100] = 0", "np.random.shuffle(array)", "tiny.fill(3)", "np.add(tiny, 1, out=tiny)",
    "items.append(4)", "items[1].clear()", "table['a'] += [2]", "table.pop('a')",
    "nested[0].append(5)", "nested.map(lambda cell: cell.append(1))", "next(numbers)",
    "kept = [n for n in numbers]", "handle.readline()", "pd.read_csv(handle)", "handle.close()",
    "rng.normal(size=10**6)", "np.random.seed(1)", "np.random.rand(3)", "random.random()",
    "note(1)", "frame.key.map(note)", "sorted([2, 1], key=note)", "counter.bump()",
    "Counter.total = 5", "frame.to_csv('data.csv')", "os.remove('data.csv')", "os.chdir('..')",
    "Path('new').mkdir()", "Path('data.csv').unlink()", "open('data.csv', 'w').write('x')",
    "np.save('array', array)", "frame.to_sql('u', database)", "os.environ['MARK'] = '1'",
    "database.execute('delete from t'); database.commit()", "pd.options.display.width = 7",
    "pd.set_option('display.width', 9)", "os.system('touch touched')", "!touch touched",
    "print(frame)", "1 / 0", "raise SystemExit", "missing + 1", "exec('items.clear()')",
    "globals()['items'].clear()", "getattr(items, 'clear')()", "os.sep = '|'",
    "joined = frame.merge(frame, on='key')", "np.ones((10**5, 10**5))", "draw()",
    "decimal.getcontext().prec = 3", "mapped += 1; mapped.flush()", "frame.to_string('data.csv')",
    "np.memmap('mapped.bin', mode='r+')[:] = 1", "array.tofile('data.csv')",
    "sqlite3.connect('data.db').executescript('drop table t')",
]  # fmt: skip
POLARS_STATEMENTS = [
    "next(stream)", "rows = sum(len(batch) for batch in stream)", "polar.sample(fraction=0.5)",
    "pl.set_random_seed(5)", "polar.with_columns(noted)", "context.execute('DROP TABLE t')",
    "polar.insert_column(0, polar['a'].alias('b'))", "polar.extend(polar)", "polar[0, 'a'] = 9",
    "polar.write_csv('data.csv')", "polar.write_avro('data.csv')", "polar.serialize('data.csv')",
    "list(map(polar.write_ndjson, ['new.json']))", "polar.lazy().sink_parquet('new.parquet')",
    "polar.to_pandas().describe().to_string('data.csv')", "pl.Config.set_tbl_rows(3)",
    "polar['a'].map_elements(note)",
]  # fmt: skip
WRAPPERS = [
    "{}",
    "for _ in range(3):\n    {}",
    "try:\n    {}\nexcept:\n    pass",
    "if len(array) > 10:\n    {}",
    "def step():\n    {}\nstep()",
]


def cells(statements):
    lines = st.builds(str.format, st.sampled_from(WRAPPERS), st.sampled_from(statements))
    return st.lists(lines, min_size=1, max_size=8).map("\n".join)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def state_of(namespace, folder):
    data = ("frame", "small", "array", "tiny", "items", "table", "nested", "calls", "rng", "draw")
    return {
        "names": {name: id(value) for name, value in namespace.items()},
        "values": [pickle.dumps(namespace[name]) for name in data],
        "iterator": namespace["numbers"].__length_hint__(),
        "position": namespace["handle"].tell(),
        "objects": (vars(namespace["counter"]).copy(), namespace["Counter"].total),
        "defaults": repr(namespace["note"].__defaults__),
        "random": (random.getstate(), pickle.dumps(np.random.get_state())),
        "files": {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()},
        "polars": (namespace["polar"].to_dict(as_series=False), namespace["context"].tables()),
        "process": (os.getcwd(), os.environ.get("MARK"), os.sep, tracemalloc.is_tracing()),
        "settings": (
            namespace["pd"].get_option("display.width"),
            pa.default_memory_pool().backend_name,
            decimal.getcontext().prec,
            namespace["pl"].Config.state(),
        ),
    }


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = notebook(SETUP)
    yield namespace
    # On polars 1.35 an unfinished stream keeps Python from exiting.
    list(namespace["stream"])
    namespace["handle"].close()
    namespace["database"].close()


@contextlib.contextmanager
def nothing_changes(namespace, folder, capfd):
    def draw():
        return namespace["polar"].sample(5)["a"].to_list()

    before = state_of(namespace, folder)
    namespace["pl"].set_random_seed(0)
    # polars 1.35 draws from Python's generator.
    python_state = random.getstate()
    drawn = draw()
    random.setstate(python_state)
    namespace["pl"].set_random_seed(0)
    batch = next(namespace["stream"])
    yield
    assert state_of(namespace, folder) == before
    assert draw() == drawn
    assert next(namespace["stream"])["a"][0] == batch["a"][-1] + 1
    assert capfd.readouterr() == ("", "")


def check(code, namespace, folder, capfd, sealed=True):
    with nothing_changes(namespace, folder, capfd):
        result = forecast(f"{code}\nlarge = array * 2", namespace, sealed=sealed, seconds=2)
    assert 0 <= result.low <= result.peak <= result.high


@examples(30)
@given(code=cells(STATEMENTS))
def test_generated_cells(namespace, tmp_path, capfd, code):
    check(code, namespace, tmp_path, capfd)


@pytest.mark.slow
@examples(6)
@given(code=cells(STATEMENTS[::4] + POLARS_STATEMENTS))
def test_generated_cells_with_polars(namespace, tmp_path, capfd, code):
    check(f"len(polar)\n{code}", namespace, tmp_path, capfd)


@pytest.mark.slow
@examples(6)
@given(code=cells(STATEMENTS + POLARS_STATEMENTS))
def test_generated_cells_without_fork_or_seccomp(namespace, tmp_path, capfd, monkeypatch, code):
    monkeypatch.delattr(os, "fork", raising=False)
    check(code, namespace, tmp_path, capfd, sealed=False)


@pytest.mark.slow
@pytest.mark.parametrize("seal", [contextlib.nullcontext, without_seccomp])
def test_every_statement_alone_in_a_spawned_child(namespace, tmp_path, capfd, monkeypatch, seal):
    monkeypatch.delattr(os, "fork")
    statements = [line for line in STATEMENTS + POLARS_STATEMENTS if "os.sep" not in line]
    with seal(), Rehearser(namespace, 2) as rehearser:
        for statement in statements:
            with nothing_changes(namespace, tmp_path, capfd):
                findings = rehearser.rehearse(parse_cell(f"large = array * 2\n{statement}"))
            assert findings.sizings[0].peak.best > 0, (statement, findings)
