"""Chunked cells against pandas' answer. The files span a dozen chunks, some of them left empty."""

import pandas as pd
import pytest

from memguard.fixes.rewrites import chunked

CSV = "df = pd.read_csv('trips.csv')\n"
PARQUET = "df = pd.read_parquet('trips.parquet')\n"
MANY = (
    "import memguard\n"
    "df = memguard.read_many(sorted(glob.glob('parts/*.csv')), pd.read_csv, ignore_index=True)\n"
)
GROUPS = """
a = df.groupby('zone')['fare'].sum()
b = df.groupby('zone', dropna=False).fare.mean().sort_values()
c = df.groupby(['kind', 'week'], as_index=False)[['fare', 'stops', 'km', 'nanos']].mean()
d = df.groupby(['zone', 'week'], sort=False, dropna=False).size()
e = df.groupby('week').agg({'fare': ['min', 'mean'], 'bags': 'max', 'zone': 'count'})
f = df.groupby('zone').agg(n=('id', 'size'), top=('km', 'max'), km=('km', 'mean')).reset_index()
g = df.groupby('stops')['fare'].agg(['first', 'last', 'count'])
h = df.groupby('week', as_index=False).size()
i = df.groupby('week').mean(numeric_only=True)
j = df.groupby([df.stops > 0, 'week'])['stops'].sum()
"""
TOTALS = """
a, b, c, d = df['fare'].sum(), df.nanos.mean(), df['bags'].count(), len(df)
e = df['stops'].min() + df['id'].max()
f = df[['fare', 'stops']].mean()
g = df[['id', 'stops']].max()
h = df['week'].value_counts()
i = df.zone.value_counts(normalize=True)
j = df['kind'].value_counts(ascending=True)
k = df['zone'].nunique(), df['week'].unique(), df.shape, df['km'].mean()
l = df.isna().sum()
m = df.head(3)
n = df['fare'].idxmax()
print(f"{df['stops'].sum() / len(df):.3f}", list(df.columns))
"""


@pytest.mark.slow
@pytest.mark.parametrize("load", [CSV, PARQUET], ids=["csv", "parquet"])
@pytest.mark.parametrize("steps", [GROUPS, TOTALS], ids=["groups", "totals"])
@pytest.mark.parametrize("rows", ["", "df = df[df['week'].isin([2, 3, 9])]\n"], ids=["all", "some"])
def test_reductions_give_pandas_answer(notebook, load, steps, rows):
    code = notebook.assert_exact(chunked.propose, f"{load}{rows}{steps}del df")
    assert ".append(chunk.copy())" not in code


@pytest.mark.parametrize(
    "cell",
    [
        "out = pd.read_csv('trips.csv').groupby('zone')['fare'].mean()",
        "out = (\n    pd.read_json('trips.jsonl', lines=True)\n    .query('stops > 5')\n"
        "    .assign(x=lambda d: d.km * 2)\n    .groupby('kind').x.sum()\n)",
        CSV + "df = df[(df.week == 4) & df.zone.notna()]",
        PARQUET + "df = df.loc[df['week'] > 8, ['kind', 'fare']].reset_index(drop=True)",
        CSV + "df = df[df.id < 0]",
        CSV + "df = df[df.id < 0].km.mean()",
        CSV + "df['x'] = df.km * 2\ndf = df.drop(columns=['kind', 'day']).groupby('zone').mean()",
        MANY + "df = df[df.week == 7]",
        CSV + "limit = 5\nmask = df.stops > limit\ndf = df[mask]\ndel mask",
        CSV + "df['day'] = pd.to_datetime(df['day'])\ndf['rate'] = np.log1p(df.fare) / 2\n"
        "df.dropna(subset=['zone'], inplace=True)\n"
        "df = df.groupby(df['day'].dt.to_period('M'))['rate'].mean()",
        CSV + "df['big'] = np.where(df.km > 50, 1, 0)\ndf['zone'] = df['zone'].str.upper()\n"
        "df.loc[df.stops < 0, 'stops'] = 0\ndf = df.groupby('zone')[['big', 'stops']].sum()",
        CSV + "df = df.merge(names, on='week', how='left')\ndf = df.groupby('name')['km'].sum()",
        "def fares(path):\n    df = pd.read_csv(path)\n    return df.groupby('kind').fare.sum()\n"
        "out = fares('trips.csv')",
    ],
)
def test_steps_and_filters_give_pandas_answer(notebook, cell):
    notebook.setup = "names = pd.DataFrame({'week': range(8), 'name': list('aabbccdd')})"
    assert "memguard.chunks(" in notebook.assert_exact(chunked.propose, cell)


def test_a_frame_that_would_stay_is_named(notebook):
    cell = CSV + "few = df[df.week == 1]\nout = df.groupby('zone').km.sum()"
    made = notebook.rewritten(chunked.propose, cell)
    assert made.changes == "`df` is no longer made"
    notebook.assert_same(cell, made.code, but=["df"])


def test_what_does_not_combine_sees_all_its_rows_at_once(notebook):
    steps = "a = df['fare'].median()\nb = df['km'].rolling(5).mean().max()\n"
    steps += "c = df[df.week > 7].sort_values('nanos')\nd = df['stops'].rank().sum()\ndel df"
    notebook.assert_exact(chunked.propose, CSV + steps)


@pytest.mark.parametrize(
    "steps",
    [
        "out = df.groupby('zone')['fare'].median()",
        "out = df.sort_values('fare').head()",
        "df['r'] = df.fare.rank()\nout = df.r.sum()",
        "df['d'] = df.km.diff()\nout = df.d.sum()",
        "df['z'] = df.fare - df.fare.mean()\nout = df.z.max()",
        "df = df[df.fare > df.fare.mean()]\nout = len(df)",
        "df['k'] = df.zone.astype('category')\nout = df.k.value_counts()",
        "df['w'] = weights\nout = df.w.sum()",
        "df['n'] = df.km + np.random.rand()\nout = df.n.sum()",
        "df = df.query('km > km.mean()')\nout = len(df)",
        "df = df.ffill()\nout = df.fare.sum()",
        "total = df.km.sum()\ndf['share'] = df.km / total\nout = df.share.max()",
        "df[df.week > 2].to_csv('trips.csv')",
        "os.makedirs('made', exist_ok=True)\ndf[df.week > 2].to_csv('made.csv')",
        "if os.path.exists('o.csv'):\n    os.remove('o.csv')\ndf[df.week > 2].to_csv('o.csv')",
        "df[df.week > 2].to_csv('o.csv')\ndf[df.week > 5].to_csv('./o.csv')",
        "df = df.merge(names, on='week')\nout = df.query('index < 20_000').km.sum()",
        "out = df[df.zone.isin(lazy)].km.sum()",
        "zones = (z for z in ['north'])\nout = df[df.zone.isin(zones)].km.sum()",
    ],
)
def test_steps_that_would_go_wrong_in_a_loop_are_not_chunked(notebook, steps):
    notebook.setup = "weights, names = np.ones(30_000), pd.DataFrame({'week': range(8)})\n"
    notebook.setup += "lazy = map(str.lower, ['North'])"
    assert not notebook.proposals(chunked.propose, f"{CSV}{steps}\ndel df")


@pytest.mark.parametrize(
    ("write", "read"),
    [("to_csv({}, index=False)", "read_csv"), ("to_parquet({})", "read_parquet")],
)
def test_a_write_gives_the_same_file(notebook, tmp_path, write, read):
    path = tmp_path / f"out.{read[5:]}"
    load = "df = pd.read_csv('trips.csv', usecols=['id', 'week', 'bags', 'fare'])\n"
    cell = f"{load}df[df.week > 1].{write.format(repr(str(path)))}\ndel df"
    made = notebook.rewritten(chunked.propose, cell)
    assert made.changes == ""
    notebook.outcome(cell)
    wanted = getattr(pd, read)(path)
    notebook.outcome(made.code)
    pd.testing.assert_frame_equal(getattr(pd, read)(path), wanted)


def test_comments_move_with_their_steps(notebook):
    cell = (
        "df = pd.read_csv('trips.csv')  # all of 2023\n# paid trips only\n"
        "df = df[df.fare > 0]  # not refunds\n\n# by zone\ndf = df.groupby('zone').km.sum()"
    )
    code = notebook.assert_exact(chunked.propose, cell)
    assert "    # paid trips only\n    chunk = chunk[chunk.fare > 0]  # not refunds\n" in code
    assert "# all of 2023" in code
    assert "\n# by zone\ndf = " in code
