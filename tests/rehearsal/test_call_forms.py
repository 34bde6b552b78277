"""Less common forms of the calls that have rules. A rule sizes one, or says that it can't tell."""

import numpy as np
import pandas as pd
import pytest
from forecasts import forecast, notebook

ROWS = 40_000
SIZED = [
    "pd.merge(df.store, stores)",
    "df.merge(df[['id']], left_on=df.id, right_on=df.user)",
    "df.merge(df[['user', 'store']], on=('user', 'store'))",
    "df[df.user.isin(values=df.id)]",
    "np.isin(element=v, test_elements=v)",
    "df[df.groupby('user').value.transform(func='size') > 10]",
    "df.pivot_table(index=df.user.values, columns=df.id.values % 900, values='value')",
    "pd.crosstab(list(df.user), list(df.store))",
    "df.set_axis(range(df.shape[1]), axis=1).drop_duplicates(1)",
    "pairs.value_counts()",
    "df.time.astype('timestamp[us][pyarrow]').unique()",
    "df.time.dt.tz_localize('UTC').dt.tz_convert('Asia/Tokyo').max().isoformat()",
    "df[['time']].max()",
    "df.take(indices=[1, 39_000])",
    "v.reshape(np.array([-1, 2]))",
    "np.array_split(ary=v, indices_or_sections=4)[0]",
    "np.split(v, (10, 20_000))[1]",
    "np.append(arr=v, values=v)",
    "np.tile(v, [1, 2])[0]",
    "np.arange(start=5, stop=100_000)",
    "np.zeros(np.array([50_000, 3]))",
    "np.triu_indices(n=3000)[0]",
    "np.power(v, 2)",
    "pd.RangeIndex(0, 100_000).to_numpy()",
    "np.lib.stride_tricks.sliding_window_view(x=v, window_shape=5)",
    "list(itertools.combinations(iterable=range(50), r=2))",
]
ONLY_MEASURED = [
    "df.set_index(['user', 'store']).join(stores.set_index('store'))",
    "df.groupby(lambda label: label % 7).value.sum()",
    "df.groupby('user', as_index=False).value.apply(np.ptp)",
    "df.set_index(['store', 'time']).resample('min', level='time').value.mean()",
    "df.pivot_table(index=lambda label: label % 5, columns='store', values='value')",
    "df.pivot_table(index='user', columns=[], values='value')",
    "pd.crosstab(df.user, 'count')",
]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    df = pd.DataFrame(
        {
            "id": rng.permutation(ROWS),
            "user": rng.integers(0, 2_000, ROWS),
            "store": rng.integers(0, 20, ROWS),
            "value": rng.random(ROWS),
            "time": pd.Timestamp("2024") + pd.to_timedelta(np.arange(ROWS), "s"),
        }
    )
    stores = pd.DataFrame({"store": range(20), "rate": 0.1})
    pairs = pd.Series([[1, n % 3] for n in range(ROWS)])
    return notebook("import itertools", df=df, stores=stores, pairs=pairs, v=rng.random(ROWS))


@pytest.mark.parametrize("expression", SIZED)
def test_the_length_is_the_real_one(data, expression):
    real = len(eval(expression, dict(data)))
    each = 10**8 // real
    steps = forecast(f"n = len({expression})\nprobe = 'x' * (n * {each})", data).steps
    assert (steps[1].kept - steps[0].kept) / each == pytest.approx(real, rel=0.2)


@pytest.mark.parametrize("code", ONLY_MEASURED)
def test_a_form_that_its_rule_cant_size_is_measured(data, code):
    assert forecast(code, data).verdict == "fits"
