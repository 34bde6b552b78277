"""Cells whose meaning depends on the order of their statements, or on sizes that are estimated."""

import pandas as pd
import pytest
from fixes.notebook import trips

from memguard.fixes.rewrites import allocate_once, chunked, floored_time, many_reads

CSV = "df = pd.read_csv('trips.csv')\n"
PARTS = "parts = [pd.read_csv(f) for f in sorted(glob.glob('parts/*.csv'))]\n"


@pytest.mark.parametrize(
    "steps",
    [
        "results.append(df.km.sum())\nn = len(results)\ntop = df.fare.max()",
        "out = df[df.km < 0][['km', 'stops']].max()",
        "out = df.groupby('stops', as_index=False).stops.count()",
        "df['k'] = df[df.id != 29_000].stops\nout = df.k.astype(str).value_counts()",
        "df['k'] = df.stops.where(df.id != 29_000)\nout = df.select_dtypes('float64').sum()",
        "out = pd.cut(df.id, [0, 99, 10**5], labels=False).astype(str).value_counts()",
        # A chunk with no rows would take those of the column that it is given.
        "few = df[df.week == 0].copy()\nfew['y'] = df.km\nout = len(few)\ndel few",
        "out = df[df.week == 0].assign(y=df.km * 2).y.sum()",
        # A merge numbers each chunk's rows from 0.
        "df['n'] = df.merge(small, on='week', how='left')['n']\nout = df.n.sum()",
        "both = df.merge(small, on='week', how='left')\nout = (df.km * both.n).sum()\ndel both",
    ],
)
def test_chunks_give_pandas_answer_or_are_not_offered(notebook, steps):
    notebook.setup = "results = []\nsmall = pd.DataFrame({'week': range(10), 'n': range(10)})"
    cell = f"{CSV}{steps}\ndel df"
    for made in notebook.proposals(chunked.propose, cell):
        notebook.assert_same(cell, made.code)


def test_an_old_value_that_would_pass_for_the_new_one_is_named(notebook):
    notebook.setup = "df = pd.DataFrame({'km': [1]})"
    made = notebook.rewritten(chunked.propose, CSV + "out = df.km.sum()")
    assert made.changes == "`df` is no longer made, so the old `df` stays"


def test_items_may_have_a_length_that_the_forecast_only_estimates(notebook):
    cell = CSV + "v = df[df.fare > 7].km.values\nX = np.stack([v * i for i in range(40)])"
    notebook.assert_exact(allocate_once.propose, cell)


ROW_MAKERS = """
state = np.zeros((2, 90_000))
def refilled(n):
    state[0] = n
    return state[0]
def scaled(n):
    row = np.ones(90_000)
    row *= n
    return np.asarray(row).reshape(2, -1)
"""
APPENDING = "rows = []\nfor n in range(9):\n    {}\nX = np.stack(rows)\ndel rows"


@pytest.mark.parametrize(
    "cell",
    [
        "X = np.stack([refilled(n) for n in range(9)])",
        "X = np.stack([np.ravel(refilled(n)) for n in range(9)])",
        "X = np.stack([np.add(state[1], n, out=state[0]) for n in range(9)])",
        "X = [state[0] for n in range(9)]\nstate += 1\nX = np.stack(X)",
        APPENDING.format("state += 1\n    rows.append(state[0])"),
        APPENDING.format("row = refilled(n)\n    rows.append(row)"),
        APPENDING.format("row = scaled(n)\n    rows.append(row.ravel())\n    row += 1"),
    ],
)
def test_items_that_may_change_after_they_are_listed_are_not_exact(notebook, cell):
    notebook.setup = ROW_MAKERS
    made = notebook.rewritten(allocate_once.propose, cell)
    assert "reused buffer" in made.changes
    assert (notebook.outcome(made.code)[0]["X"] != notebook.outcome(cell)[0]["X"]).any()


@pytest.mark.parametrize(
    "cell",
    [
        "X = np.stack([scaled(n) for n in range(9)])",
        "X = np.stack([refilled(n).copy() for n in range(9)])",
        APPENDING.format("row = refilled(n) / 2\n    if n:\n        rows.append(row)"),
    ],
)
def test_items_that_are_surely_new_are_exact(notebook, cell):
    notebook.setup = ROW_MAKERS
    notebook.assert_exact(allocate_once.propose, cell)


@pytest.mark.parametrize(
    "cell",
    [
        "rng = np.random.default_rng(0)\n"
        "first, X = rng.random(), np.stack([rng.random(90_000) for n in range(9)])",
        "def pair():\n    return np.stack([scaled(n) for n in range(9)]), "
        "np.stack([scaled(-n) for n in range(9)])\nX, Y = pair()",
        "def filled(kind):\n    return np.stack([np.full(90_000, n, kind) for n in range(9)])\n"
        "X = filled('float64')\nY = filled('int32')\nZ = filled('float64')",
    ],
    ids=["after a call", "two in one statement", "in two dtypes"],
)
def test_a_buffer_gives_numpys_answer_or_is_not_offered(notebook, cell):
    notebook.setup = ROW_MAKERS
    for made in notebook.proposals(allocate_once.propose, cell):
        notebook.assert_same(cell, made.code)


def test_masked_arrays_are_not_put_in_a_buffer(notebook):
    cell = "X = np.stack([np.ma.masked_less(np.arange(9000.0), i) for i in range(200)])"
    assert not notebook.proposals(allocate_once.propose, cell)


def test_floored_times_name_the_change_of_dtype_too(notebook):
    notebook.setup = (
        "s = pd.Series(range(20_000), pd.date_range('2020', periods=20_000, freq='37s'))"
    )
    made = notebook.rewritten(floored_time.propose, "out = s.resample('1s').max()")
    assert made.changes == "bins with no rows are left out; whole numbers don't turn into floats"


@pytest.mark.parametrize(
    ("rewrite", "setup", "cell"),
    [
        (chunked, "df = 1", CSV + "out = df.km.sum()\ndel df"),
        (chunked, "", f"df = 1\n{CSV}n = 2\nout = df.km.sum()\ndel df, n"),
        (chunked, "far = 1", CSV + "far = df.km > 9\ndf = df[far].km.sum()\ndel far"),
        (many_reads, "parts = 1", f"{PARTS}df = pd.concat(parts); del parts"),
    ],
)
def test_a_del_still_removes_an_older_value(notebook, rewrite, setup, cell):
    notebook.setup = setup
    code = notebook.assert_exact(rewrite.propose, cell)
    # In a fresh kernel there is no older value.
    notebook.setup = ""
    notebook.assert_same(cell, code)


@pytest.mark.parametrize(
    ("steps", "exact"),
    [
        ("df['k'] = df.day.dt.year * 10**8", False),
        ("df['y'] = df.day.dt.year + 1\ndf['k'] = df.y**3", False),
        ("y = df.day.dt.year\ndf['k'] = y.mul(10**8)\ndel y", False),
        ("df = df.merge(small, on='week', how='left')\ndf['k'] = df['n'] + df['n']", False),
        ("df['k'] = df.day.dt.month * df.nanos", False),
        ("df['k'] = df.nanos.where(df.id != 29_000) % 10", False),
        ("df['n'] = df[df.id != 29_000].nanos\ndf['k'] = df.n % 10", False),
        ("df['k'] = df.day.dt.year * 10_000 + df.day.dt.month * 100 + df.day.dt.day", True),
        ("df['k'] = df.day.dt.year * 1e8", True),
        ("df['m'] = df.day.dt.month\ndf['k'] = df.week * 10**8", True),
    ],
)
def test_integers_that_only_some_chunks_turn_into_floats(notebook, tmp_path, steps, exact):
    path, table = tmp_path / "days.parquet", trips()[["week", "day", "km", "fare", "id", "nanos"]]
    table.assign(day=pd.to_datetime(table.day).where(table.id != 29_000)).to_parquet(path)
    notebook.setup = "small = pd.DataFrame({'week': range(9), 'n': np.int8(100)})"
    cell = f"df = pd.read_parquet({str(path)!r})\n{steps}\ndf = df.groupby('week').k.max()"
    if exact:
        notebook.assert_exact(chunked.propose, cell)
        return
    made = notebook.rewritten(chunked.propose, cell)
    assert "stays integer in a chunk without nulls" in made.changes
    assert not notebook.outcome(made.code)[0]["df"].equals(notebook.outcome(cell)[0]["df"])


@pytest.mark.parametrize(
    ("rewrite", "item", "joining"),
    [
        (allocate_once, "np.full(500_000, n)", "np.stack"),
        (many_reads, "pd.read_csv(f'parts/{n}.csv')", "pd.concat"),
    ],
)
def test_a_list_that_would_stay_is_named(notebook, rewrite, item, joining):
    cell = f"parts = []\nfor n in range(3):\n    parts.append({item})\nout = {joining}(parts)"
    made = notebook.rewritten(rewrite.propose, cell)
    assert made.changes == "`parts` is no longer made"
    notebook.assert_same(cell, made.code, but=["parts"])
