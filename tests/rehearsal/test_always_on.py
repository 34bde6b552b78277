"""The always-on mode's rules: which cells it rehearses, and on what evidence it refuses."""

import json
import types

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from memguard import forecasting
from memguard.cells.parsing import parse_cell
from memguard.cells.static_estimate import could_reach
from memguard.cells.trivial import is_trivial
from memguard.records import Budget

ROOM = 400_000_000
BUDGET = Budget(2 * ROOM, ROOM, ROOM, "a test")


def all_pairs(values):
    return values[:, None] - values


@pytest.fixture(scope="module")
def namespace(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    (root / "parts").mkdir()
    ones = pd.DataFrame(np.ones((500_000, 20), "float32")).rename(columns=str)
    for number in range(8):
        ones.to_parquet(root / "parts" / f"{number}.parquet")
    ones.head().to_parquet(root / "small.parquet")
    ones.head().to_csv(root / "small.csv")
    return {
        "__name__": __name__,
        "np": np,
        "pd": pd,
        "json": json,
        "rng": np.random.default_rng(0),
        "root": root,
        "paths": sorted(root.glob("parts/*")),
        "wide": ones,
        "small": pd.DataFrame({"key": range(500), "value": 1.5}),
        "events": pd.DataFrame({"key": np.arange(40_000) % 10, "value": 1.5}),
        "users": pd.DataFrame({"user": np.arange(20_000), "age": np.arange(20_000) % 60}),
        "visits": pd.DataFrame(
            {
                "user": np.arange(200_000) % 20_000,
                "page": np.arange(200_000) * 7 % 9973,
                "kind": pd.array(["read", "buy", None, "buy"] * 50_000, "string"),
                "mostly_null": np.where(np.arange(200_000) % 3, np.nan, np.arange(200_000)),
                "tail": np.where(np.arange(200_000) % 8, 0, np.arange(200_000)),
                "seconds": np.arange(200_000) / 7,
            }
        ),
        "line": np.arange(30_000.0),
        "config": types.SimpleNamespace(rows=10**6, columns=500),
        "all_pairs": all_pairs,
        "model": type("KernelRidge", (), {})(),
    }


@pytest.mark.parametrize(
    "code",
    [
        "x = 1",
        "wide",
        "wide.shape, wide.dtypes, len(wide)",
        "print(wide.head())",
        "wide['3'].mean()",
        "del wide",
        "small.merge(small, on='key').plot()",
        "events.groupby('key')['value'].sum()",
        "wide.describe()",
        "wide.groupby('1')[['2', '3']].mean().diff().abs().round(2).plot()",
        "np.percentile(line, 5), events['value'].quantile(0.5)",
        "visits.merge(users, on='user')",
        "visits = pd.merge(visits, users, how='left')",
        "visits.pivot_table('seconds', index='user', columns='kind')",
        "visits.groupby(['page', 'kind']).size().unstack()",
        "pd.get_dummies(events['key'])",
        "rng = np.random.default_rng(20240101)\nx = rng.integers(0, 10**9, 1000)",
        "total = 0\nfor n in range(1000):\n    total += n",
        "def later():\n    return np.ones(10**10)",
        "pd.read_csv(root / 'small.csv')",
        "pd.read_parquet(f'{root}/small.parquet')",
        "pd.read_csv('https://example.org/a.csv')",
        "json.loads('[1]')",
        "with open('new.txt', 'w') as file:\n    file.write('a')",
        "pd.date_range('2024', periods=100, freq='s')",
        "!ls\n%pwd",
        "%%bash\necho 99999999999",
        "import torch\nfrom joblib import load\nfrom pandas import read_sql",
        "from sklearn.cluster import SpectralClustering\nSpectralClustering().fit(small)",
        "with memguard.guard():\n    np.ones(10**10)",
    ],
)
def test_a_cell_that_is_far_from_the_limit_is_not_rehearsed(namespace, code):
    assert not could_reach(parse_cell(code), namespace, ROOM)


@pytest.mark.parametrize(
    "code",
    [
        "wide.astype(float).cumsum() - wide",
        "%%time\nwide.sort_values('1').diff().abs()",
        "pd.concat([wide] * 10)",
        "events.merge(events, on='key')",
        "visits.merge(visits, on='mostly_null')",
        "visits.merge(visits, on='kind')",
        "visits.merge(users, how='cross')",
        "users['user'] = 1\nvisits.merge(users, on='user')",
        "visits.merge(users, on='user').merge(events, left_on='age', right_on='key')",
        "pd.get_dummies(visits['page'])",
        "pd.crosstab(visits.user, visits.page)",
        "visits.pivot(index='user', columns='page', values='seconds')",
        "pd.get_dummies(line)",
        "pd.get_dummies(visits['tail'])",
        "row, column = 'user', 'page'\nvisits.pivot_table('kind', index=row, columns=column)",
        "visits.pivot_table('kind', index=visits.columns[0], columns=visits.columns[1])",
        "visits.pivot(columns='page', values='kind')",
        "visits.pivot_table('kind', index='seconds', columns='page')",
        "users.drop(columns='user', inplace=True)\nvisits.merge(users)",
        "for _ in range(3):\n    visits = visits.merge(users, on='user')",
        "visits.merge(users, how=line)",
        "all_pairs(line)",
        "from numpy import outer as table\ntable(line, line)",
        "events.astype('category').groupby(['key', 'value'], observed=False).size()",
        "def make(n):\n    return np.ones((n, 10**8))\nmake(5)",
        "n, m = 10**5, 10**4\nx = rng.random((n, m))",
        "np.zeros((config.rows, config.columns))",
        "np.random.rand(50_000, 50_000)",
        "np.empty((len(line), line.shape[0]))",
        "np.arange(0, 1, 1e-9)",
        "x = [0] * 10**9",
        "x = b'x' * 4 * 10**8",
        "[(a, b) for a in range(5000) for b in range(5000)]",
        "kept = []\nfor _ in range(500):\n    kept.append(np.ones(10**6))",
        "pd.read_parquet(root / 'parts')",
        "pd.concat(pd.read_parquet(path) for path in paths)",
        "[pd.read_parquet(f'{root}/parts/{n}.parquet') for n in range(8)]",
        "pd.read_parquet(find_it())",
        "small.resample('1s').mean()",
        "import a_large_library\nnp.ones(10**10)",
        "def make():\n    import a_large_library\n    return np.ones(10**10)\nmake()",
        "from sklearn.cluster import SpectralClustering as Model\nModel().fit(events)",
        "model.fit(events)",
    ],
)
def test_a_cell_that_could_come_near_it_is(namespace, code):
    assert could_reach(parse_cell(code), namespace, ROOM)


@pytest.mark.parametrize(
    "keys",
    [[[1]] * 30_000, pd.arrays.ArrowExtensionArray(pa.array([2**62] * 30_000, pa.timestamp("s")))],
    ids=["lists", "times beyond Python's"],
)
def test_keys_that_cannot_be_counted_may_all_match(keys):
    frame = pd.DataFrame({"key": keys})
    assert could_reach(parse_cell("frame.merge(frame, on='key')"), {"frame": frame}, ROOM)


@pytest.mark.parametrize(
    ("code", "inert"),
    [
        ("a = 1\nprint(a + 2, 'b')", True),
        ("wide.shape", True),
        ("def f(a, b=2):\n    return np.ones(a)", True),
        ("del wide", True),
        ("wide", False),
        ("wide += 1", False),
        ("a = wide + 1", False),
        ("a = 'x' * 1000", False),
        ("a = 10**10", False),
        ("def f(a=np.ones(5)):\n    pass", False),
        ("def print(a):\n    pass\nprint(1)", False),
        ("a = 'x'\n" + "a += a\n" * 40, False),
        ("config.rows = 1", False),
    ],
)
def test_only_a_cell_that_can_take_nothing_goes_unguarded(namespace, code, inert):
    assert is_trivial(parse_cell(code).tree.body, namespace) == inert


def forecast(code, namespace, monkeypatch):
    monkeypatch.setattr("memguard.fixes.find_fixes", lambda *_: ("sought",))
    # With time to spare, since the machine may be busy.
    return forecasting.forecast_if_near(code, namespace, BUDGET, rehearse=20)


@pytest.mark.parametrize(
    "code",
    [
        "x = np.ones((20_000, 20_000))",
        "x = all_pairs(line)",
        "x = events.merge(events, on='key')",
        "x = pd.concat([wide.astype(float)] * 10)",
        "x = pd.read_parquet(root / 'parts').astype(float)",
        "x = pd.concat([pd.read_parquet(path) for path in paths])",
    ],
)
def test_shapes_keys_and_metadata_refuse_a_cell(namespace, code, monkeypatch):
    result = forecast(code, namespace, monkeypatch)
    assert (result.verdict, result.fixes) == ("exceeds", ("sought",)), result.steps


@pytest.mark.parametrize(
    "code",
    [
        "x = [{'n': str(n)} for n in range(10**7)]",
        "x = []\nfor n in range(500):\n    x.append(np.ones(10**6))",
        "x = [str(n) for n in range(10**7)]\ny = np.ones(10**6)",
    ],
)
def test_samples_alone_only_warn(namespace, code, monkeypatch):
    result = forecast(code, namespace, monkeypatch)
    assert (result.verdict, result.fixes) == ("tight", ()), result.steps
    assert result.low <= ROOM < result.peak
    assert "samples alone" in result.notes[-1]


def test_no_fixes_are_sought_for_a_cell_that_fits(namespace, monkeypatch):
    result = forecast("x = (wide * 2 + 1).abs()", namespace, monkeypatch)
    assert (result.verdict, result.fixes) == ("fits", ())
