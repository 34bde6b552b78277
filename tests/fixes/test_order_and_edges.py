"""Cells whose meaning depends on the order of their statements, or on sizes that are estimated."""

import pytest

from memguard.fixes.rewrites import allocate_once, chunked, floored_time

CSV = "df = pd.read_csv('trips.csv')\n"


@pytest.mark.parametrize(
    "steps",
    [
        "os.makedirs('made', exist_ok=True)\ndf[df.week > 2].to_csv('made.csv')",
        "if os.path.exists('o.csv'):\n    os.remove('o.csv')\ndf[df.week > 2].to_csv('o.csv')",
        "df[df.week > 2].to_csv('o.csv')\ndf[df.week > 5].to_csv('./o.csv')",
        "df = df.merge(names, on='week')\nout = df.query('index < 20_000').km.sum()",
        "out = df[df.zone.isin(lazy)].km.sum()",
        "zones = (z for z in ['north'])\nout = df[df.zone.isin(zones)].km.sum()",
    ],
)
def test_steps_that_would_go_wrong_in_a_loop_are_not_chunked(notebook, steps):
    notebook.setup = "names = pd.DataFrame({'week': range(8)})\nlazy = map(str.lower, ['North'])"
    assert not notebook.proposals(chunked.propose, f"{CSV}{steps}\ndel df")


@pytest.mark.parametrize(
    "steps",
    [
        "results.append(df.km.sum())\nn = len(results)\ntop = df.fare.max()",
        "out = df[df.km < 0][['km', 'stops']].max()",
        "out = df.groupby('stops', as_index=False).stops.count()",
    ],
)
def test_chunks_give_pandas_answer_or_are_not_offered(notebook, steps):
    notebook.setup = "results = []"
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


def test_masked_arrays_are_not_put_in_a_buffer(notebook):
    cell = "X = np.stack([np.ma.masked_less(np.arange(9000.0), i) for i in range(200)])"
    assert not notebook.proposals(allocate_once.propose, cell)


def test_floored_times_name_the_change_of_dtype_too(notebook):
    notebook.setup = (
        "s = pd.Series(range(20_000), pd.date_range('2020', periods=20_000, freq='37s'))"
    )
    made = notebook.rewritten(floored_time.propose, "out = s.resample('1s').max()")
    assert made.changes == "bins with no rows are left out; whole numbers don't turn into floats"
