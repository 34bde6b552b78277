"""pandas cells whose size depends on whole key columns."""

import numpy as np
import pandas as pd
import pytest
from forecasts import assert_kept, assert_peak, forecast, notebook
from traced import traced_peak

ROWS = 400_000


@pytest.fixture(scope="module")
def frames():
    rng = np.random.default_rng(1)
    sales = pd.DataFrame(
        {
            "id": rng.permutation(ROWS),
            "user": rng.integers(0, 20_000, ROWS),
            "item": rng.integers(0, 5_000, ROWS),
            "store": rng.integers(0, 100, ROWS),
            "value": rng.random(ROWS),
            "time": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(ROWS), "s"),
        }
    )
    sales["epoch"] = 1_700_000_000 + np.arange(ROWS)
    sales.loc[123_457, "epoch"] = 0
    # One key holds a twentieth of the rows, and another twentieth has none.
    sales["hot"] = np.where(sales["store"] < 5, -1.0, sales["id"])
    sales["gaps"] = np.where(sales["store"] < 5, np.nan, sales["id"])
    wide = pd.DataFrame(rng.random((ROWS // 2, 50))).add_prefix("w")
    wide["id"] = np.arange(ROWS // 2)
    offers = pd.DataFrame({"store": np.arange(10_000) % 100, "rate": 0.1})
    return notebook(sales=sales, wide=wide, offers=offers)


def rows_of(expression, namespace, **options):
    """The forecast length of a result, read from what 400 bytes a row would take."""
    result = forecast(f"n = len({expression})\nprobe = 'x' * (n * 400)", namespace, **options)
    assert result.verdict == "fits", result
    return (result.steps[1].kept - result.steps[0].kept) / 400


LENGTHS = [
    ("sales.merge(offers, on='store')", ROWS * 100),
    ("pd.merge(sales, offers, how='cross')", ROWS * 10_000),
    ("sales.merge(wide, on='id')", ROWS / 2),
    ("sales.merge(wide, on='id', how='left')", ROWS),
    ("sales.join(wide.set_index('id'), on='id', how='inner')", ROWS / 2),
    ("sales[['hot']].merge(sales[['hot']], on='hot')", 20_000**2),
    ("sales[['gaps']].merge(sales[['gaps']], on='gaps')", 20_000**2),
    ("sales.merge(sales, on='user')", ROWS * 21),
    ("sales.groupby('user')['value'].mean()", 20_000),
    ("sales.groupby(['user', 'store']).size()", 362_500),
    ("sales.drop_duplicates(['item', 'store'])", 275_300),
    ("sales['id'].unique()", ROWS),
    ("sales[sales.value > 0.75]", ROWS / 4),
    ("sales.query('value < 0.5')", ROWS / 2),
    ("sales.dropna()", ROWS * 0.95),
    ("sales.iloc[100_000:300_000]", 200_000),
    ("sales.sample(50_000)", 50_000),
    ("sales.head(300_000)", 300_000),
    ("sales[sales.groupby('user')['value'].transform('size') >= 10]", ROWS),
    (
        "(f := sales[sales.groupby('user').id.transform('count') > 5]).merge(f, on='user')",
        ROWS * 21,
    ),
    ("pd.concat([sales[sales.user == user] for user in sales.user.unique()])", ROWS),
    ("sales.groupby('user').filter(lambda group: len(group) > 5)['user'].unique()", 20_000),
    ("sales.groupby('store')['value'].shift(400).dropna()", ROWS * 0.9),
    ("sales.melt(id_vars='id', value_vars=['user', 'item'], value_name='v')", ROWS * 2),
    ("pd.concat([sales, wide])", ROWS * 1.5),
    ("sales.assign(x=[[1, 2, 3]] * len(sales)).explode('x')", ROWS * 3),
    ("sales.set_index('time').resample('100ms')['value'].mean()", ROWS * 10),
    ("sales.set_index(pd.to_datetime(sales.epoch, unit='s')).resample('min').size()", 28_340_000),
    ("sales.set_index('time').reindex(pd.date_range('2000', '2030', freq='min'))", 15_780_000),
    ("pd.MultiIndex.from_product([sales.user.unique(), sales.item.unique()])", 10**8),
    ("sales.groupby(['user', sales.item % 10]).size()", 172_900),
    ("sales.set_index('time').groupby('store').value.resample('10s').mean()", ROWS * 10),
    # The times are in order, so each run of a sample's rows meets one of these 1,334 values.
    ("sales.groupby(['store', sales.time.dt.floor('5min')]).size().unstack().columns", 1_334),
    ("pd.crosstab(sales.set_index('time').index.floor('min'), sales.store.values)", 6_667),
    (
        "sales.groupby([pd.Grouper(key='time', freq='min'), 'store']).value.sum().unstack()",
        6_667,
    ),
    (
        "pd.Series([pd.date_range('2020', periods=n % 9 + 1) for n in range(90)] * 999).explode()",
        449_550,
    ),
]


@pytest.mark.parametrize(("expression", "rows"), LENGTHS)
def test_the_number_of_rows(frames, expression, rows):
    assert rows_of(expression, frames) == pytest.approx(rows, rel=0.15)


@pytest.mark.slow
@pytest.mark.parametrize(("expression", "rows"), LENGTHS[::5])
def test_the_number_of_rows_without_seccomp(frames, expression, rows):
    assert rows_of(expression, frames, sealed=False) == pytest.approx(rows, rel=0.25)


@pytest.mark.parametrize(
    ("expression", "megabytes"),
    [
        ("sales.pivot_table(index='user', columns='item', values='value')", 800),
        ("sales.groupby(['user', 'item'])['value'].sum().unstack()", 800),
        ("pd.crosstab(sales.user, sales.item)", 800),
        ("pd.get_dummies(sales['item'])", 2000),
        ("pd.get_dummies(sales[['store', 'value']], columns=['store'], dtype=float)", 323),
        ("sales.astype({'user': 'category', 'item': 'category'})"
         ".groupby(['user', 'item'], observed=False)['value'].sum()", 1200),
    ],
)  # fmt: skip
def test_a_result_with_a_cell_for_every_combination(frames, expression, megabytes):
    assert_kept(forecast(f"result = {expression}", frames), megabytes, within=0.15)


def test_a_join_that_multiplies_is_named_in_the_users_terms(frames):
    (step,) = forecast("joined = sales.merge(offers, on='store')", frames).steps
    assert step.cause == "`store` repeats on both sides: 400,000 x 10,000 rows give 40.0 million"


def test_a_filter_that_empties_the_sample_widens_the_range_and_goes_on(frames):
    result = forecast("few = wide[wide.w0 > 0.999999]\nfirst = few.iloc[0]", frames)
    assert result.verdict == "fits"
    assert result.peak < 10**7


def test_a_function_from_an_earlier_cell_is_followed(frames):
    namespace = notebook(
        """
        def widen(frame):
            return pd.get_dummies(frame["item"])

        class Pipeline:
            def __init__(self, frame):
                self.wide = frame.pipe(widen)
        """,
        sales=frames["sales"],
    )
    assert_kept(forecast("pipeline = Pipeline(sales)", namespace), 2000)


def test_the_counts_of_a_text_column_are_those_of_all_its_rows():
    rng = np.random.default_rng(2)
    visits = pd.DataFrame({"page": [f"p{n}" for n in rng.integers(0, 500, ROWS)]})
    code = "visits['page'].value_counts().loc[lambda counts: counts > 100]"
    assert rows_of(code, notebook(visits=visits)) == pytest.approx(500, rel=0.2)


def test_a_frame_with_text_in_one_chunk_and_in_several():
    text = pd.Series(["north", "south"] * 100_000, dtype="string[pyarrow]")
    frame = pd.concat([text, text], ignore_index=True).to_frame("joined")
    frame["whole"] = pd.array(["a"] * len(frame), "string[pyarrow]")
    frame["count"] = pd.array(np.arange(len(frame)), "Int64")
    frame["kind"] = frame["whole"].astype("category")
    assert rows_of("frame.copy()", notebook(frame=frame)) == pytest.approx(ROWS, rel=0.01)


@pytest.mark.parametrize(
    "code",
    [
        "wide.resample('D', on='day')['w0'].mean()",
        "wide.groupby(pd.Grouper(key='day', freq='D'))['w0'].mean()",
    ],
)
def test_a_resample_sorts_a_copy_of_a_frame_whose_times_are_out_of_order(frames, code):
    wide = frames["wide"]
    wide = wide.assign(day=pd.Timestamp("2024") + pd.to_timedelta(wide["id"] % 365, "D"))
    result = forecast(code, notebook(wide=wide))
    assert_peak(result, traced_peak(code, notebook(wide=wide)), within=0.2)
    assert "aren't in order" in result.steps[0].cause


def test_the_sums_of_empty_bins_take_no_memory(frames):
    code = "sales.set_index(pd.to_datetime(sales.epoch, unit='s'))['value'].resample('min').mean()"
    bytes_a_bin = 32 if pd.__version__ >= "3" else 40
    assert_peak(forecast(code, frames), 28.34 * bytes_a_bin, within=0.15)


def test_wide_dummies_are_mostly_untouched_until_they_are_copied(frames):
    result = forecast("pd.get_dummies(sales[['user', 'value']], columns=['user'])", frames)
    written = 0.19 if np.lib.NumpyVersion(np.__version__) < "2.2.0" else 1
    assert_peak(result, 8000 * (1 + written), within=0.15)
    assert result.high > 16e9


def test_a_cause_is_given_only_for_what_takes_the_memory(frames):
    code = "import matplotlib.pyplot as plt\nplt.subplots(1, 3)\nwide.corr()"
    pytest.importorskip("matplotlib")
    _, empty_figure, correlations = forecast(code, frames).steps
    assert empty_figure.cause == ""
    assert correlations.peak > 50e6 and correlations.cause == ""


@pytest.mark.parametrize(
    "columns",
    [
        "{'k': [1, 2, 3] * 10_000}",
        "{'k': list('abc') * 10_000, 'v': range(30_000)}",
        "{'k': [1, 2, 3] * 10_000, 'v': [0, 1, 2, 3, 4, 5] * 5_000, 'w': [0.5] * 30_000}",
        "dict(k=[n % 3 for n in range(30_000)], v=np.ones(30_000))",
    ],
)
def test_a_frame_has_the_real_length_of_the_lists_that_it_is_made_from(columns):
    steps = forecast(f"made = pd.DataFrame({columns})\nmade.merge(made, on='k')").steps
    assert steps[1].cause.endswith("30,000 x 30,000 rows give 300.0 million")


def test_one_run_does_not_extend_the_work_on_a_whole_lookup_table(frames, monkeypatch):
    monkeypatch.setattr("memguard.rehearsal.runs.sample_sizes._steps", lambda *_: [])
    keys = ["user", "item", "store"]
    namespace = notebook(sales=frames["sales"], rates=frames["sales"][keys].head(40_000))
    code = f"joined = sales.merge(rates, on={keys}, how='left')"
    assert forecast(code, namespace).peak / 1e6 < 2.5 * traced_peak(code, namespace)


def test_a_loop_over_groups_holds_a_sorted_copy_of_the_text_too():
    text = pd.array(["x" * 96] * 2_000_000, "string[pyarrow]")
    namespace = notebook(notes=pd.DataFrame({"shop": np.arange(2_000_000) % 40, "text": text}))
    result = forecast("parts = [part for _, part in notes.groupby('shop')]", namespace)
    assert_kept(result, 240, within=0.2)


def test_csv_text_is_formatted_a_block_at_a_time(frames):
    result = forecast("text = wide.to_csv()", frames)
    assert_kept(result, 195)
    assert result.peak < 3 * result.kept


def test_a_join_of_the_first_rows_of_a_sorted_key():
    keys = np.sort(np.random.default_rng(0).integers(0, 30_000, 1_500_000))
    namespace = notebook(visits=pd.DataFrame({"patient": keys, "cost": 1.5}))
    joined = "visits.head(150_000).merge(visits.head(150_000), on='patient')"
    assert rows_of(joined, namespace) == pytest.approx(150_000 * 51, rel=0.3)
