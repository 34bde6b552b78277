"""Rewrites that spare Python objects: of Arrow's values, of nested JSON, and of figures."""

import json

import numpy as np
import pytest
from forecasts import assert_peak

from memguard.fixes.rewrites import flattened_files
from memguard.libraries.arrow import rewrites as arrow
from memguard.libraries.matplotlib import rewrites as figures

TABLES = """
import pyarrow as pa
n = 20_000
plain = pa.table({
    "id": [*range(n - 1), None], "x": np.arange(n) / 7, "ok": [True, None] * (n // 2),
    "name": ["a", None] * (n // 2),
})
indexed = pa.Table.from_pandas(pd.DataFrame({"x": np.ones(n)}, index=np.arange(n)[::-1] ** 2))
twice = plain.rename_columns(["a", "a", "b", "c"])
lists = pa.array([[0.5, 1.5]] * n, pa.list_(pa.float32()))
narrow = pa.table({"small": np.ones(n, "int8"), "vector": lists})
"""
LOGS = """
import json
files = sorted(glob.glob("logs/*.jsonl"))
def read(path):
    with open(path) as lines:
        return [json.loads(line) for line in lines]
"""
FRAMES = "raw = pd.concat([pd.read_json(f, lines=True) for f in files], ignore_index=True)\n"
PLOTS = "import matplotlib.pyplot as plt"
LOOP = "for k in range(2):\n    fig, axes = plt.subplots(figsize=(1, 1))\n    axes.axis('off')\n"


@pytest.mark.parametrize(
    "cell",
    [
        "df = pd.DataFrame(plain.to_pydict())",
        "df = pd.DataFrame.from_records(indexed.to_pylist())",
        "ids = np.array(plain['id'].to_pylist(), dtype=float)\nids[0] = 1",
        "X = np.array(narrow['vector'].to_pylist(), dtype='float32')",
    ],
)
def test_arrow_is_converted_directly(notebook, cell):
    notebook.setup = TABLES
    assert "to_py" not in notebook.assert_exact(arrow.propose, cell)


def test_what_arrow_converts_differently_is_said(notebook):
    notebook.setup = TABLES
    cell = "df = pd.DataFrame(narrow.to_pydict())\nX = np.array(narrow['vector'].to_pylist())"
    changes = notebook.rewritten(arrow.propose, cell).changes
    assert "`small` and `vector` keep their types" in changes and "is float32" in changes
    others = (
        "a = pd.DataFrame(plain.to_pydict(), columns=['x'])\n"
        "b = pd.DataFrame.from_records(plain.to_pydict())\n"
        "c = np.array(plain['x'].to_pylist(), dtype=int)\n"
        "d = np.array(plain['name'].to_pylist())\n"
        "e = pd.DataFrame(twice.to_pydict())"
    )
    assert not notebook.proposals(arrow.propose, others)


@pytest.fixture
def logs(notebook, folder):
    (folder / "logs").mkdir(exist_ok=True)
    for number in range(2):
        extra = {"late": 1.5} if number else {}
        rows = ({"n": n, "user": {"id": f"u{n}", **extra}} for n in range(100 + number))
        (folder / "logs" / f"{number}.jsonl").write_text("\n".join(map(json.dumps, rows)))
    notebook.setup = LOGS
    return notebook


@pytest.mark.parametrize(
    ("cell", "gone"),
    [
        (
            "rows = []\nfor p in files:\n    rows.extend(read(p))\n"
            "df = pd.json_normalize(rows, sep='_')",
            ["rows"],
        ),
        (
            "rows = []\nfor p in files:\n    for row in read(p):\n        rows.append(row)\n"
            "df = pd.json_normalize(rows)\ndel rows",
            [],
        ),
        ("rows = [r for p in files for r in read(p)]\nrows = pd.json_normalize(rows)", []),
        (
            FRAMES + "users = pd.json_normalize(raw['user'].tolist()).add_prefix('user_')\n"
            "df = pd.concat([raw.drop(columns='user'), users], axis=1)\ndel raw",
            ["users"],
        ),
    ],
)
def test_json_is_flattened_file_by_file(logs, cell, gone):
    made = logs.rewritten(flattened_files.propose, cell)
    assert "types are found for each file" in made.changes
    assert all(f"`{name}` is no longer made" in made.changes for name in gone)
    logs.assert_same(cell, made.code, but=gone)


@pytest.mark.parametrize(
    "cell",
    [
        "rows = []\nfor p in files:\n    rows += read(p)\ndf = pd.json_normalize(rows)\nrows[0]",
        "rows = []\nfor p in files:\n    rows += read(p)[len(rows):]\ndf = pd.json_normalize(rows)",
        "rows = []\nfor row in read(files[0]):\n    rows.append(row)\ndf = pd.json_normalize(rows)",
        FRAMES + "df = pd.json_normalize(raw['user'].head(5))",
        FRAMES + "df = pd.json_normalize(raw['user'])\ntotal = raw['n'].sum()",
    ],
)
def test_json_that_is_needed_whole_is_left_alone(logs, cell):
    assert not logs.proposals(flattened_files.propose, cell)


@pytest.fixture
def pyplot(notebook):
    pytest.importorskip("matplotlib").use("agg")
    from matplotlib import pyplot

    notebook.setup = PLOTS
    yield pyplot
    pyplot.close("all")


def test_saved_figures_are_closed(notebook, pyplot, monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)
    cell = LOOP + "    fig.savefig(f'{k}.png')"
    code = notebook.assert_exact(figures.close_figures, cell)
    pyplot.close("all")
    notebook.outcome(code)
    assert "plt.close(fig)" in code and not pyplot.get_fignums()
    assert not notebook.proposals(figures.show_figures, cell)


def test_figures_that_would_be_shown_are_not_closed_silently(notebook, pyplot, monkeypatch):
    monkeypatch.setattr(figures, "backend", lambda: "module://matplotlib_inline.backend_inline")
    cell = LOOP + "    fig.savefig(f'{k}.png')"
    assert "no longer shown" in notebook.rewritten(figures.close_figures, cell).changes
    shown = notebook.rewritten(figures.show_figures, LOOP)
    assert "    plt.show()\n" in shown.code and not shown.changes
    released = notebook.rewritten(figures.close_figures, cell + "\n    plt.close(fig)")
    assert "plt.close(fig)\n    plt.show()" in released.code and not released.changes
    summary = f"_, overall = plt.subplots()\n{LOOP}    overall.plot([k])"
    assert not notebook.proposals(figures.show_figures, summary)


@pytest.mark.parametrize(
    "rest", ["", "    fig.savefig('a.png')\nplt.title('last')", "    fig.savefig('a.png')\nfig"]
)
def test_a_figure_that_is_unsaved_or_used_later_stays_open(notebook, pyplot, rest):
    assert not notebook.proposals(figures.close_figures, LOOP + rest)


def test_undrawn_figures_count_until_they_are_closed(notebook, pyplot, monkeypatch):
    # Without a second run, the figures are never drawn.
    monkeypatch.setattr("memguard.rehearsal.runs.sample_sizes._steps", lambda *_: [])
    namespace = {**notebook.variables(), "image": np.ones((600, 600))}
    cell = (
        "for k in range(25):\n    fig, axes = plt.subplots(figsize=(12, 8))\n"
        "    axes.imshow(image)\n    fig.savefig('a.png')\n"
    )
    closed = cell + "    plt.close(fig)\n"
    for code, peak in ((cell, 233), (closed, 127), (closed + "    gc.collect()", 63)):
        assert_peak(notebook.forecast(code, namespace, 10**10)[0], peak, within=0.3)
    # The inline backend holds closed figures until `show`.
    monkeypatch.setattr("memguard.rehearsal.rules.figures.backend", lambda: "inline")
    for code, peak in ((closed, 233), (closed + "    plt.show()\n    gc.collect()", 63)):
        assert_peak(notebook.forecast(code, namespace, 10**10)[0], peak, within=0.3)
