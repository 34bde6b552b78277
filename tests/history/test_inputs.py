"""Which inputs count as the same as those of an earlier run."""

import ast
from pathlib import Path

import pytest
from forecasts import MB, ROOMY, notebook

from memguard.cells.inputs import CellNames
from memguard.history import CellHistory, store
from memguard.records import Forecast, Report, Step

UNKNOWN = Forecast(0, 0, 0, 0, "unknown", (Step(1, "", None, None, ""),), (), ROOMY)


@pytest.fixture(autouse=True)
def no_earlier_runs(monkeypatch, tmp_path):
    monkeypatch.setattr(store, "_runs", {})
    monkeypatch.chdir(tmp_path)


def record(cell, namespace, megabytes=100, outcome="finished"):
    report = Report(outcome, None, megabytes * MB, 0, 1, (), ROOMY)
    CellHistory(cell, namespace).record(report, namespace)


def recall(cell, namespace):
    return CellHistory(cell, namespace).revise(UNKNOWN, lambda: 0)


@pytest.mark.parametrize(
    ("cell", "inputs"),
    [
        ("a = b\nc = a", "b"),
        ("a = a + 1\nb += 1\nc[0] = 1\ndel d", "a b c d"),
        ("for i in a:\n    b = i\n    c = b", "a"),
        ("if a:\n    b = 1\nc = b", "a b"),
        ("a = [i for i in b]\nc = i", "b i"),
        ("def f(x):\n    return x + a + b\na = 1\nf(1)", "b"),
        ("import a.b\nwith a.c() as d:\n    d.e", ""),
    ],
)
def test_inputs_are_read_before_they_are_bound(cell, inputs):
    assert sorted(CellNames(ast.parse(cell)).inputs) == inputs.split()


@pytest.mark.parametrize(
    ("before", "same", "other"),
    [
        ("x = np.ones(100)", "x = np.zeros(100)", "x = np.ones(100, 'f4')"),
        ("x = np.array([5, 5])", "x = np.array([5, 5])", "x = np.array([5, 500])"),
        ("x = np.int64(5)", "x = np.int64(5)", "x = np.int64(6)"),
        ("x = pd.DataFrame({'a': [1]})", "x.a += 1", "x['a'] = 1.5"),
        ("x = {'n': 5}", "x = {'n': 5}", "x['n'] = 6"),
        ("x = [1.5] * 100", "x = [2.5] * 100", "x.append(1.5)"),
        ("class x: rows = 5", "class x: rows = 5", "x.rows = 6"),
        ("class C: pass\nx = C()\nx.n = 5", "x = C()\nx.n = 5", "x.n = 6"),
        ("def x(a): return a + 1", "\ndef x(a): return a + 1", "def x(a): return a * 1"),
        ("n = 5\ndef x(): return n", "m = 6", "n = 6"),
        ("n = 5\ndef f(): return n\nx = [f]", "m = 6", "n = 6"),
        ("x = (lambda n: lambda: n)(5)", "m = 6", "x = (lambda n: lambda: n)(6)"),
        ("x = 'select * from t'\nt = np.ones(99)", "t = np.zeros(99)", "t = np.ones(100)"),
    ],
)
def test_a_record_holds_for_variables_of_the_same_size(before, same, other):
    namespace = notebook(before)
    record("y = use(x)", namespace)
    exec(f"y = 1\n{same}", namespace)
    assert recall("y = use(x)", namespace).from_earlier_run
    exec(other, namespace)
    assert recall("y = use(x)", namespace) == UNKNOWN


@pytest.mark.parametrize(
    "source",
    [
        "'data/part_1.csv'",
        "'data'",
        "glob('data/*.csv')",
        "glob('data/**/*.csv', recursive=True)",
        "f'data/part_{1}.csv'",
        "'data/part_%d.csv' % 1",
        "\"select * from 'data/part_1.csv'\"",
        "path",
        "paths",
        "load()",
    ],
)
def test_a_record_holds_for_files_of_the_same_size(source):
    file = Path("data/part_1.csv")
    file.parent.mkdir()
    file.write_text("a\n1")
    namespace = notebook("def load(): return 'data/part_1.csv'", path=file, paths=[file] * 100)
    record(f"use({source})", namespace)
    file.write_text("a\n2")
    assert recall(f"use({source})", namespace).from_earlier_run
    file.write_text("a\n1\n2")
    assert recall(f"use({source})", namespace) == UNKNOWN


def test_an_iterator_has_no_size():
    assert CellHistory.of("list(x)", {"x": iter([1])}) is None


def test_a_run_that_ended_early_does_not_replace_a_whole_one():
    record("use()", {})
    record("use()", {}, 20, "failed")
    assert recall("use()", {}).peak == 100 * MB


def test_only_the_latest_cells_are_kept(monkeypatch):
    monkeypatch.setattr(store, "MOST_CELLS", 2)
    for cell in "abac":
        record(cell, {})
    assert [recall(cell, {}).from_earlier_run for cell in "abc"] == [True, False, True]
