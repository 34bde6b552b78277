"""Generated cells: a forecast never raises, and leaves everything as it was."""

import os
import pickle
import random
import tracemalloc

import numpy as np
import pyarrow as pa
import pytest
from forecasts import forecast, notebook
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

SETUP = """
import os, random, sqlite3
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
    "joined = frame.merge(frame, on='key')", "np.ones((10**5, 10**5))",
]  # fmt: skip
WRAPPERS = [
    "{}",
    "for _ in range(3):\n    {}",
    "try:\n    {}\nexcept:\n    pass",
    "if len(array) > 10:\n    {}",
    "def step():\n    {}\nstep()",
]
cells = st.lists(
    st.builds(str.format, st.sampled_from(WRAPPERS), st.sampled_from(STATEMENTS)),
    min_size=1,
    max_size=8,
).map("\n".join)


def state_of(namespace, folder):
    data = ("frame", "small", "array", "tiny", "items", "table", "nested", "calls", "rng")
    return {
        "names": {name: id(value) for name, value in namespace.items()},
        "values": [pickle.dumps(namespace[name]) for name in data],
        "iterator": namespace["numbers"].__length_hint__(),
        "position": namespace["handle"].tell(),
        "objects": (vars(namespace["counter"]).copy(), namespace["Counter"].total),
        "defaults": repr(namespace["note"].__defaults__),
        "random": (random.getstate(), pickle.dumps(np.random.get_state())),
        "files": {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()},
        "process": (os.getcwd(), os.environ.get("MARK"), os.sep, tracemalloc.is_tracing()),
        "settings": (
            namespace["pd"].get_option("display.width"),
            pa.default_memory_pool().backend_name,
        ),
    }


@pytest.fixture
def namespace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = notebook(SETUP)
    yield namespace
    namespace["handle"].close()
    namespace["database"].close()


def check(code, namespace, folder, capfd, contained):
    before = state_of(namespace, folder)
    result = forecast(f"{code}\nlarge = array * 2", namespace, contained=contained, seconds=2)
    assert 0 <= result.low <= result.peak <= result.high
    assert state_of(namespace, folder) == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("contained", [True, False])
@settings(
    max_examples=30,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(code=cells)
def test_generated_cells(namespace, tmp_path, capfd, contained, code):
    check(code, namespace, tmp_path, capfd, contained)


def test_every_statement_alone_without_containment(namespace, tmp_path, capfd):
    for statement in STATEMENTS:
        check(statement, namespace, tmp_path, capfd, contained=False)
