"""A downcast leaves the cell's own results as they were, however the cell is written."""

import numpy as np
import pandas as pd
import pytest

from memguard.fixes.rewrites import categories, downcast, float32, narrow_first

SETUP = """
rng = np.random.default_rng(0)
df = pd.DataFrame({c: rng.integers(100_000, 300_000, 20_000) for c in 'abcdefg'})
df['x'] = rng.integers(0, 4000, len(df)) / 4
df['k'] = np.arange(len(df)) % 5
df['t'] = pd.Series(rng.choice(['north', 'south', 'east'], len(df)), dtype=object)
rates = pd.DataFrame({'k': range(5), 'a': 10**6})
def area(table):
    return table.a * table.b
def area_of_df():
    return df.a * df.b
steps = {'area': lambda: df.a * df.b}
class Model:
    def score(self, table):
        return (table.a.values ** 2).sum()
"""
# Each cell, and the columns that it needs in 64 bits. With "*" it gets no fix.
CELLS = {
    "out = df.a * df['b']": "ab",
    "out = df.a * 24 * 1000": "a",
    "out = df.a.values @ df.b.to_numpy()": "ab",
    "out = np.multiply(df.a, df.b)": "ab",
    "out = (df.x * 1001).cumsum()": "x",
    "out = df.x.sum()": "x",
    "out = df[df.x > 0.24999999999].shape": "x",
    "out = df[(df.x > 0.25) & (df.a < 200_000)].dropna().b ** 2": "b",
    "out = df.loc[df.a > 5, ['b', 'c']].prod(axis=1)": "bc",
    "df.loc[df.a > 5, 'b'] *= 10**6\nout = df.b": "b",
    "df['a'] *= 10**6\nout = df['a']": "a",
    "df['z'] = df.a\nout = df.z ** 2": "a",
    "out = df.groupby('k').a.sum() * 1000": "ak",
    "out = df.groupby('k').agg(n=('a', 'sum'), m=('x', 'mean'))": "akx",
    "out = df.groupby('a').size().index * 10**6": "a",
    "out = df.sort_values('k').a.tolist()": "k",
    "out = df.a.mean() * df.b.std() + df.x.mean()": "x",
    "out = df.query('a * b > 2e10').shape": "ab",
    "out = df.assign(z=lambda d: d.a * d.b).z": "ab",
    "both = df.merge(rates, on='k')\nout = both.a_x * both.a_x": "ak",
    "both = pd.concat([df, df])\nout = both.a ** 2": "a",
    "out = [df[c] ** 2 for c in ['a', 'b']][1]": "ab",
    "out = area(df)": "ab",
    "out = area_of_df() + len(df)": "ab",
    "def pick(t):\n    return t[['a', 'b']]\nout = pick(df) ** 2": "ab",
    "print(df.dtypes)\ndf.info()\nout = df.copy().shape": "",
    "out = df.select_dtypes('number') ** 2": "*",
    "out = df.select_dtypes('int64').shape": "*",
    "out = [c for c in df if df[c].dtype == 'int64']": "*",
    "out = df.drop(columns='t').values ** 2": "*",
    "out = df.rename(columns={'a': 'z'}).z ** 2": "*",
    "df.columns = list('bacdefgxkt')\nout = df.b ** 2": "*",
    "out = df[lambda d: d.a * d.b > 2e10].shape": "*",
    "out = df.head(50).apply(lambda row: row.a * row.b, axis=1)": "*",
    "out = df.eval('a * b')": "*",
    "out = Model().score(df)": "*",
    "out = steps['area']() + len(df)": "*",
    "out = globals()['df'].a ** 2 + len(df)": "*",
    "tables = [df]\nout = tables[0].a ** 2": "*",
    "same = df\nsame *= 2\nout = same.a": "*",
}


def assert_same_result(notebook, cell, code):
    wanted, got = (notebook.outcome(text)[0]["out"] for text in (cell, code))
    if isinstance(wanted, pd.DataFrame | pd.Series):
        pd.testing.assert_frame_equal(pd.DataFrame(got), pd.DataFrame(wanted), check_exact=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize(("cell", "wide"), CELLS.items())
def test_a_frame_in_memory(notebook, cell, wide):
    notebook.setup = SETUP
    made = notebook.proposals(narrow_first.propose, cell)
    assert bool(made) == (wide != "*")
    for fix in made:
        assert {c for c in "abcdefgxk" if f'"{c}": ' not in fix.code} == set(wide)
        assert_same_result(notebook, cell, fix.code)


@pytest.mark.parametrize(("cell", "wide"), list(CELLS.items())[::4])
def test_a_read(notebook, tmp_path, cell, wide):
    notebook.setup = SETUP
    notebook.variables()["df"].to_parquet(path := tmp_path / "table.parquet")
    cell = f"df = pd.read_parquet({str(path)!r})\n{cell}"
    made = notebook.proposals(downcast.propose, cell)
    assert bool(made) == (wide != "*")
    for fix in made:
        assert_same_result(notebook, cell, fix.code)


@pytest.mark.parametrize("holder", ["same = df", "same = {'train': df}"])
def test_a_frame_that_the_cell_also_reaches_otherwise_is_left(notebook, holder):
    notebook.setup = SETUP + holder
    assert not notebook.proposals(narrow_first.propose, "print(len(same))\nout = df.copy()")


@pytest.mark.parametrize(
    ("cell", "offered"),
    [
        ("out = df[df.t != 'east'].a.sum()", True),
        ("out = df[df.t != 'east'].t.value_counts().mean()", False),
        ("out = pd.get_dummies(df[df.t != 'east']).shape", False),
        ("out = df.select_dtypes(object).shape", False),
    ],
)
def test_categories(notebook, cell, offered):
    notebook.setup = SETUP
    made = notebook.proposals(categories.propose, cell)
    assert bool(made) == offered
    for fix in made:
        assert_same_result(notebook, cell, fix.code)


@pytest.mark.parametrize(
    ("cell", "offered"),
    [
        ("x = pixels / 255\nout = (x.reshape(len(x), -1) - 0.5) * 2", True),
        ("x = pixels / 255\nout = x.cumsum()", False),
        ("x = pixels.astype(float)\nout = x.sum(axis=0)", False),
        ("x = pixels / 255 + 1e6", False),
        ("x = times.astype(float)", False),
    ],
)
def test_float32_is_only_for_values_that_the_cell_does_not_compute_with(notebook, cell, offered):
    notebook.setup = "pixels = np.ones((2000, 16, 16), 'uint8')\ntimes = pixels + np.int64(2**40)"
    assert bool(notebook.proposals(float32.propose, cell)) == offered
