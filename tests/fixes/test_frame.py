"""What holds for every fix: the text around an edit, the names it brings, and the ranking."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from memguard.cells.editing import CellText, Edit, literal
from memguard.failures import InternalFailure
from memguard.fixes import search
from memguard.fixes.proposal import Proposal, Ranked
from memguard.fixes.rewrites import chunked, fewer_columns, lean_reads
from memguard.records import Step
from memguard.rehearsal.model.clock import OUT_OF_TIME
from memguard.sizes import MB

READ = "df = pd.read_csv('trips.csv')"
LEAN = "df = memguard.read_csv('trips.csv')"


@pytest.fixture(autouse=True)
def no_disk(monkeypatch):
    """The place of "Run it on disk" among the fixes is tested with spilling."""
    monkeypatch.setattr("memguard.spilling.disk_room", lambda: None)


def searched(original, namespace, keeping, changing, on_disk=(), forecaster=None):
    ranked = ([Ranked(0, each, each in on_disk) for each in some] for some in (keeping, changing))
    return search.Search(original, namespace, forecaster, 60).run(*ranked)


@pytest.mark.parametrize(
    ("cell", "wanted"),
    [
        (f"%%time\n{READ}\n", f"%%time\nimport memguard\n{LEAN}\n"),
        (f"%time {READ}", f"import memguard\n%time {LEAN}"),
        (
            f"import os\n\n%matplotlib inline\né = 'ü'; {READ}   # naïve\ndf.head();",
            f"import os\nimport memguard\n\n%matplotlib inline\n"
            f"é = 'ü'; {LEAN}   # naïve\ndf.head();",
        ),
        (
            f"import memguard as mg\n{READ}",
            "import memguard as mg\ndf = mg.read_csv('trips.csv')",
        ),
        (
            f"memguard = 1\n{READ}",
            "import memguard as memguard_2\nmemguard = 1\ndf = memguard_2.read_csv('trips.csv')",
        ),
    ],
)
def test_the_rest_of_the_cell_is_untouched(notebook, cell, wanted):
    assert notebook.rewritten(lean_reads.propose, cell).code == wanted


@pytest.mark.parametrize(
    ("call", "wanted"),
    [
        ("f()", "f(k=1)"),
        ("f(a, k=2)", "f(a, k=1)"),
        ("f((a + b))", "f((a + b), k=1)"),
        ("f(x for x in y)", "f((x for x in y), k=1)"),
        ("f(\n    a,  # first (of two)\n)", "f(\n    a,\n    k=1,  # first (of two)\n)"),
        ("f(\n    a  # (only)\n)", "f(\n    a,\n    k=1  # (only)\n)"),
    ],
)
def test_a_keyword_is_added_to_any_call(call, wanted):
    text = CellText(call)
    assert text.edited([text.with_keyword(text.tree.body[0].value, "k", "1")]) == wanted


@pytest.mark.parametrize("label", ['a"b', "it's\\", "x\ny", '"]); import os #', "😀{0}", "\ud800"])
def test_user_text_stays_text(label):
    assert eval(literal([label])) == [label]


def test_odd_column_names_survive_a_rewrite(notebook, tmp_path):
    path = tmp_path / "odd.csv"
    pd.DataFrame({label: np.arange(30_000) for label in ['a"); 1/0 #', "b", "c"]}).to_csv(path)
    notebook.setup = f"path, wanted = {str(path)!r}, ['a\"); 1/0 #']"
    notebook.assert_exact(fewer_columns.propose, "df = pd.read_csv(path)[wanted]")


def test_names_in_the_notebook_are_not_clobbered(notebook):
    notebook.setup = "chunk = sums = 'mine'"
    cell = "out = pd.read_csv('trips.csv').groupby('zone').km.sum()"
    notebook.assert_exact(chunked.propose, cell)


def test_fixes_that_fit_come_first(notebook):
    notebook.setup = "import scipy.sparse\nwords = scipy.sparse.eye(20_000, 5_000, format='csr')"
    fixes = notebook.fixes("X = words.toarray()", free=300 * MB)
    assert [(fix.title, fix.fits) for fix in fixes] == [
        ("Keep it sparse", True),
        ("Make it dense as float32", False),
    ]
    assert all(fix.caveat and not fix.exact for fix in fixes)


def proposing(title, **facts):
    return lambda script: [Proposal(title, [Edit(0, 0, f"# {title}\n")], **facts)]


@pytest.mark.parametrize(("peak", "first"), [(99 * MB, "Narrow"), (90 * MB, "Exact")])
def test_an_exact_fix_that_needs_all_the_memory_follows_one_that_fits(notebook, peak, first):
    namespace = notebook.variables()
    original = search.Candidate(*notebook.forecast("x = np.ones(10**8)", namespace, 100 * MB))
    changing = [proposing("Narrow", peak=50 * MB, changes="32 bits"), proposing("Last", peak=1)]
    fixes = searched(original, namespace, [proposing("Exact", peak=peak)], changing)
    assert (len(fixes), fixes[0].title) == (2, first)


def test_tries_that_lead_nowhere_leave_a_turn_for_the_last_rewrite(notebook):
    namespace = notebook.variables()
    original = search.Candidate(*notebook.forecast("x = np.ones(10**8)", namespace, 100 * MB))
    useless = [proposing(f"Number {n}", peak=790 * MB) for n in range(12)]
    last = proposing("Last", peak=MB, changes="fewer rows")
    (fix,) = searched(original, namespace, useless, [last])
    assert fix.title == "Last"


def test_a_rewrite_that_uses_the_disk_is_tried_however_late(notebook, monkeypatch):
    monkeypatch.setattr(search, "_MOST_SECONDS", -1)
    namespace = notebook.variables()
    original = search.Candidate(*notebook.forecast("x = np.ones(10**8)", namespace, 100 * MB))
    other, disk = (proposing(title, peak=MB, changes="order") for title in ("Other", "Disk"))
    (fix,) = searched(original, namespace, [], [other, disk, other], [disk])
    assert fix.title == "Disk"


def test_a_rewrite_whose_rehearsal_runs_late_gets_more_time(notebook):
    def forecaster(text, patience):
        forecast, findings = notebook.forecast("x = np.ones(10**6)", namespace, 100 * MB)
        late = (Step(1, "x", None, None, OUT_OF_TIME),)
        return replace(forecast, steps=forecast.steps if patience > 1 else late), findings

    namespace = notebook.variables()
    original = search.Candidate(*notebook.forecast("x = np.ones(10**8)", namespace, 100 * MB))
    slow = proposing("Slow")
    assert [f.title for f in searched(original, namespace, [slow], [slow], (), forecaster)] == [
        "Slow"
    ]


def test_fixes_combine_when_one_is_not_enough(notebook):
    notebook.setup = "pred, y = np.ones((12_000, 1)), np.ones(12_000)\n" + (
        "import scipy.sparse\nwords = scipy.sparse.eye(20_000, 7_000, format='csr')"
    )
    first = notebook.fixes("error = (pred - y).mean()\nX = words.toarray()", free=300 * MB)[0]
    assert first.title == "Match the shapes, and keep it sparse"
    assert first.fits
    assert "probably a bug" in first.caveat
    assert "sparse matrix" in first.caveat


def test_a_rewrite_that_saves_little_is_not_offered(notebook):
    cell = f"{READ}\nbig = np.ones(10**8)"
    assert not notebook.fixes(cell, free=300 * MB)


def test_a_step_that_cannot_be_sized_is_named_beside_the_figure(notebook):
    notebook.setup = "pred, y = np.ones((12_000, 1)), np.ones(12_000)"
    (fix,) = notebook.fixes("!ls\nerror = (pred - y).mean()", free=300 * MB)
    assert fix.code == "!ls\nerror = (pred.ravel() - y).mean()"
    assert fix.caveat.endswith("the figure leaves out `!ls`, which can't be sized")


def test_a_rewrite_that_fails_does_not_cost_the_forecast(notebook, monkeypatch, caplog):
    def broken(script):
        raise KeyError("odd cell")

    namespace = notebook.variables()
    original = search.Candidate(*notebook.forecast(READ, namespace, MB))
    with pytest.raises(InternalFailure, match="odd cell"):
        searched(original, namespace, [broken], [broken])
    monkeypatch.delenv("MEMGUARD_RAISE_FAILURES")
    original.proposals.clear()
    with caplog.at_level("INFO", "memguard.failures"):
        assert searched(original, namespace, [broken], [broken]) == ()
    assert "KeyError: 'odd cell'" in caplog.text


@pytest.mark.slow
def test_a_groupby_over_ten_times_the_limit_finishes_under_fix(kernel, tmp_path):
    room, rng = 60 * MB, np.random.default_rng(0)
    rows = pd.DataFrame({"shop": rng.integers(0, 50, 20_000), "sold": rng.integers(0, 99, 20_000)})
    rows["note"] = [f"{number:0200d}x" for number in range(len(rows))]
    header, _, body = rows.to_csv(index=False).partition("\n")
    repeats = 10 * room // len(body) + 1
    path = tmp_path / "sales.csv"
    with path.open("w") as file:
        file.writelines([header, "\n", *[body] * repeats])
    kernel.must("import pandas as pd")
    cell = "sales = pd.read_csv('sales.csv')\n"
    cell += "sales = sales.groupby('shop').agg({'sold': 'sum', 'note': 'count'})"
    result = kernel.run(
        f"%%memguard --fix --rehearse 60 --limit +{room // MB}MB\n{cell}", timeout=900
    )
    path.unlink()
    assert result.ok, result
    assert "memguard.chunks" in result.card
    wanted = rows.groupby("shop").agg({"sold": "sum", "note": "count"}) * repeats
    assert (
        kernel.value("sales.reset_index().values.tolist()") == wanted.reset_index().values.tolist()
    )
