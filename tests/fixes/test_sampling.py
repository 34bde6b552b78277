"""A sample of the rows is offered only where their order is known not to matter."""

import pytest

from memguard.fixes.rewrites import sampled

SETUP = """
signal = np.random.default_rng(0).standard_normal((30_000, 16))
def windows(a, width):
    return np.array([a[i : i + width] for i in range(len(a) - width)])
def lagged(frame):
    return frame.assign(before=frame.km.shift())
def tidied(frame):
    frame = frame.dropna(subset=['fare'])
    return frame[frame.km > 0]
def load():
    return pd.read_csv('trips.csv')
class Smoother:
    def apply_to(self, frame):
        return frame.km.rolling(3).mean()
last = [0]
def since_last(km):
    step, last[0] = km - last[0], km
    return step
"""
CSV = "df = pd.read_csv('trips.csv')\n"


def is_offered(notebook, cell):
    notebook.setup = SETUP
    return bool(notebook.proposals(sampled.propose, cell, free=500_000))


@pytest.mark.parametrize(
    "cell",
    [
        "out = windows(signal, 4)",
        "out = signal[1:] - signal[:-1]",
        "out = np.diff(signal, axis=0)",
        "out = np.add.accumulate(signal)",
        "out = np.fft.rfft(signal, axis=0)",
        "out = (signal * 2).reshape(-1, 10, 16).mean(axis=1)",
        "out = (signal * 2).T[:, 1:]",
        "out = (signal * 2)[np.arange(30_000) % 2 == 0]",
        "twice = signal * 2\nout = twice.cumsum(axis=0)",
        CSV + "out = lagged(df)",
        CSV + "out = df.pipe(lagged)",
        CSV + "out = Smoother().apply_to(df)",
        CSV + "out = df.km.map(since_last)",
        CSV + "out = df.assign(d=lambda d: d.km.diff())",
        CSV + "out = df.groupby('zone').km.transform('cumsum')",
        CSV + "out = df.groupby('zone').km.transform(lambda s: s.rolling(3).mean())",
        CSV + "out = df.groupby('zone').agg(start=('km', 'first'))",
        CSV + "out = df.pivot_table('km', 'zone', aggfunc='last')",
        CSV + "out = df.ffill()",
        CSV + "out = df.drop_duplicates('week')",
        CSV + "df['t'] = np.arange(len(df))",
        CSV + "df['block'] = df.index // 100",
        CSV + "train, test = df.iloc[:20_000], df.iloc[20_000:]",
        CSV + "train = df.head(20_000)",
        CSV + "out = df.merge(df.assign(id=df.id + 1), on='id')",
        CSV + "total = 0\nfor km in df.km:\n    total = total / 2 + km",
        CSV + "df.dropna().to_csv('trips.tsv')",
        "out = load().km.pct_change()",
    ],
)
def test_rows_whose_order_may_matter_are_not_sampled(notebook, cell):
    assert not is_offered(notebook, cell)


@pytest.mark.parametrize(
    "cell",
    [
        "out = np.log1p(np.abs(signal - signal.mean(axis=0)))[:, :8]",
        "out = (signal * 2)[signal[:, 0] > 0].T @ signal[signal[:, 0] > 0]",
        CSV + "print(len(df), df.shape, df.head())",
        CSV + "out = tidied(df).groupby('zone').agg(n=('id', 'size'), mid=('km', 'median'))",
        CSV + "df['share'] = df.km / df.groupby('zone').km.transform('sum')",
        CSV + "far = df.km > 9\nout = df.loc[far & df.zone.notna()].sort_values('km').head(9)",
        CSV + "df['day'] = pd.to_datetime(df.day).dt.month\nout = pd.get_dummies(df)",
        CSV + "df['k'] = df.km.apply(lambda km: round(km / 2))",
        "out = load().assign(rate=lambda d: d.fare / d.km).rate.describe()",
    ],
)
def test_rows_that_are_taken_as_a_set_are_sampled(notebook, cell):
    assert is_offered(notebook, cell)


@pytest.mark.parametrize("shuffle", [True, False])
def test_a_model_gets_a_sample_unless_its_rows_are_split_in_order(notebook, shuffle):
    pytest.importorskip("sklearn")
    cell = (
        "from sklearn.linear_model import Ridge\n"
        "from sklearn.model_selection import train_test_split\n"
        f"train, test = train_test_split(signal, shuffle={shuffle})\n"
        "model = Ridge().fit(train[:, 1:], train[:, 0])\nout = model.predict(test[:, 1:])"
    )
    assert is_offered(notebook, cell) == shuffle
