"""Narrower types keep every stored value, and are never called exact."""

import pandas as pd
import pytest

from memguard.fixes.rewrites import categories, downcast, narrow_first

NUMBERS = "['id', 'week', 'stops', 'km', 'fare']"
WIDE = "df = pd.DataFrame({c: np.arange(50_000) * 7 for c in 'abcd'}).assign(e=0.1)"


def frames(notebook, rewrite, cell, name="df"):
    made = notebook.rewritten(rewrite, cell)
    assert made.changes
    before, after = notebook.outcome(cell)[0][name], notebook.outcome(made.code)[0][name]
    pd.testing.assert_frame_equal(after.astype(before.dtypes), before, check_exact=True)
    return made, {label: str(dtype) for label, dtype in after.dtypes.items()}


@pytest.mark.parametrize(
    "reader", ["pd.read_csv, usecols=", "pd.read_parquet, columns="], ids=["csv", "parquet"]
)
def test_a_map_holds_for_every_file(notebook, reader):
    files = f"sorted(glob.glob('parts/*.{reader[8:].partition(',')[0]}'))"
    cell = f"import memguard\ndf = memguard.read_many({files}, {reader}{NUMBERS})"
    _, dtypes = frames(notebook, downcast.propose, cell)
    assert dtypes == {
        "id": "int64",
        "week": "int32",
        "stops": "float32",
        "km": "float32",
        "fare": "float64",
    }


def test_the_users_own_dtypes_still_hold(notebook):
    cell = f"df = pd.read_csv('trips.csv', usecols={NUMBERS}, dtype={{'km': 'float64'}})"
    _, dtypes = frames(notebook, downcast.propose, cell)
    assert (dtypes["id"], dtypes["km"]) == ("int32", "float64")


def test_columns_that_the_cell_multiplies_stay_wide(notebook):
    cell = (
        f"df = pd.read_csv('trips.csv', usecols={NUMBERS})\nn = df['id'] + 1\n"
        "df['key'] = n * 10**6 + 1\ndf['minutes'] = df.week * 24"
    )
    made, dtypes = frames(notebook, downcast.propose, cell)
    assert "`id` and `week` keep their types, or `df['id'] + 1` could give" in made.changes
    assert [dtypes[label] for label in ("id", "week", "stops")] == ["int64", "int64", "int32"]


@pytest.mark.parametrize(
    "cell",
    [
        "df = pd.read_csv('trips.csv', usecols=['fare', 'nanos'])",
        f"for f in glob.glob('parts/*.csv'):\n    df = pd.read_csv(f, usecols={NUMBERS})",
    ],
)
def test_nothing_is_narrowed_without_proof(notebook, cell):
    assert not notebook.proposals(downcast.propose, cell)


@pytest.mark.parametrize("kind", ["int", "'integer'", "include=[int, 'object']"])
def test_a_frame_is_shrunk_and_still_selected(notebook, kind):
    notebook.setup = WIDE
    _, dtypes = frames(
        notebook, narrow_first.propose, f"out = df.select_dtypes({kind}).copy()", "out"
    )
    assert dtypes == dict.fromkeys("abcd", "int32")


def test_a_shrunk_frame_keeps_the_columns_of_a_product_wide(notebook):
    notebook.setup = WIDE
    made, dtypes = frames(notebook, narrow_first.propose, "df['f'] = df.a * df['b']")
    assert made.code.startswith('df = df.astype({"c": "int32", "d": "int32"})')
    assert [dtypes[label] for label in "abcf"] == ["int64", "int64", "int32", "int64"]


@pytest.mark.parametrize("change", ["add(cols)", "add_to_cols()", "same = cols\nsame += ['b']"])
def test_a_list_of_columns_that_may_have_changed_is_not_trusted(notebook, change):
    notebook.setup = (
        f"{WIDE}\ncols = ['a']\ndef add(names): names.append('b')\n"
        "def add_to_cols(): cols.append('b')"
    )
    assert not notebook.proposals(narrow_first.propose, f"{change}\nout = df[cols] ** 2")


def test_a_long_list_in_the_cell_does_not_cost_the_fix(notebook):
    notebook.setup = WIDE
    _, dtypes = frames(
        notebook, narrow_first.propose, "ids = df.a.tolist()\nout = df.copy()", "out"
    )
    assert dtypes["b"] == "int32"


def test_another_name_for_a_shrunk_frame_is_warned_of(notebook):
    notebook.setup = WIDE + "\ntrain = df"
    made = notebook.rewritten(narrow_first.propose, "df['f'] = df.a")
    assert "`train` will no longer be the same frame as `df`" in made.changes


def test_a_narrow_frame_is_not_shrunk(notebook):
    notebook.setup = WIDE + ".astype('float32')"
    assert not notebook.proposals(narrow_first.propose, "out = df.copy()")


def test_repeated_text_becomes_categories(notebook):
    _, dtypes = frames(notebook, categories.propose, "df = pd.read_csv('trips.csv')")
    assert (dtypes["zone"], dtypes["id"]) == ("category", "int64")


def test_text_that_the_cell_groups_by_stays_text(notebook):
    cell = "df = pd.read_csv('trips.csv')\nout = df.groupby('zone').km.sum().cumsum()"
    _, dtypes = frames(notebook, categories.propose, cell)
    assert dtypes["kind"] == "category" != dtypes["zone"]


def test_distinct_text_does_not(notebook):
    notebook.setup = "df = pd.DataFrame({'a': np.arange(50_000).astype(str)})"
    assert not notebook.proposals(categories.propose, "out = df.copy()")
