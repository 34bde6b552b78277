"""Chunking through arithmetic, NumPy's functions and the user's own, against pandas' answer."""

import pytest

from memguard.fixes.rewrites import chunked

LOAD = "df = pd.read_csv('trips.csv', usecols=['zone', 'week', 'stops', 'fare', 'km', 'day'])\n"
TOTAL = "out = df.groupby('zone').sum(numeric_only=True)\ndel df"
ARITHMETIC = """
df['a'] = (1 - df.km) * RATE + 2 ** df.stops.abs() + np.cos(np.radians(40.7)) * np.tanh(df.km)
df['b'] = np.where(df.km > 9, 1, np.where(df.km > 5, df.fare, 3)) * 2
df['c'] = np.select([df.km > 50, df.fare > 9], [df.km, 2], default=0)
df['d'] = df.km.clip(lower=RATE, upper=df.fare) + np.clip(df.km, a_min=1, a_max=5)
df['e'] = df.km.values * df.stops.to_numpy() + df.km.add(df.fare, fill_value=0)
df['f'] = (df.fare / df.km).replace([np.inf, -np.inf], np.nan) * df.week.map(prices)
"""
FUNCTIONS = '''
RATE, prices = np.float64(0.2), pd.Series([1.5, 2.5, 4.0])

def distance(lat, lon, to_lat, to_lon=-73.9):
    """In kilometres."""
    radius = 6371
    lat, lon, to_lat, to_lon = map(np.radians, [lat, lon, to_lat, to_lon])
    a = np.sin((to_lat - lat) / 2) ** 2 + np.cos(lat) * np.cos(to_lat) * np.sin(to_lon - lon) ** 2
    return 2 * radius * np.sqrt(a.clip(0, 1))

def is_paid(df):
    return (df.fare > 0) & (df.week != 3)

def clean(df, column='day'):
    df = df[is_paid(df)].copy()
    df[column] = pd.to_datetime(df[column])
    df['far'] = distance(df.km.values, df.fare.values, 40.6)
    return df.reset_index(drop=True)

def double(table):
    table['km'] *= 2
    return table

def centred(column):
    return column - column.mean()

def share(column):
    return column / df.km

def in_week(table, week):
    return table[table.week == week]

def label(km):
    if km > 50:
        return 'far'
    return 'near'
'''


@pytest.fixture(autouse=True)
def with_functions(notebook):
    notebook.setup = FUNCTIONS


@pytest.mark.parametrize(
    "steps",
    [
        ARITHMETIC,
        "df = df.pipe(clean).pipe(double)\n",
        "df['a'] = distance(df.km, df.fare, 40.6)\ndf['b'] = distance(df.km, df.fare, 41.2)\n"
        "def halve(rows):  # in place\n    rows['fare'] /= 2\nhalve(df)\n",
    ],
    ids=["arithmetic", "functions", "defined late"],
)
def test_row_wise_steps_give_pandas_answer(notebook, steps):
    code = notebook.assert_exact(chunked.propose, LOAD + steps + TOTAL)
    assert ".append(" not in code


def test_an_array_that_stays_is_made_from_its_gathered_column(notebook):
    notebook.assert_exact(chunked.propose, f"{LOAD}y = df['km'].values\n{TOTAL}")


@pytest.mark.parametrize(
    ("steps", "caveat"),
    [
        ("df['a'] = df.km.apply(label)\n", "another dtype"),
        ("def big(n):\n    return 10**17 * n\ndf['a'] = big(df.day.str.len())\n", "may overflow"),
    ],
)
def test_a_dtype_that_may_differ_is_mentioned(notebook, steps, caveat):
    assert caveat in notebook.rewritten(chunked.propose, LOAD + steps + TOTAL).changes


@pytest.mark.parametrize(
    "steps",
    [
        "df['a'] = centred(df.km)\n",
        "df['a'] = share(df.fare)\n",
        # Its sum and its count would each double the column.
        "mean = double(df).groupby('zone').km.mean()\n",
        "a = df[df.week == 0]\nb = df[df.week < 1]\ngap = (a.km - b.km.values).sum()\ndel a, b\n",
        "df['a'] = distance(df.km, df.fare, 40.6) + distance(df.km, df.fare, np.ones(30_000))\n",
    ],
)
def test_steps_that_need_other_rows_are_not_chunked(notebook, steps):
    assert not notebook.proposals(chunked.propose, LOAD + steps + TOTAL)
