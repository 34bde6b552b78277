"""A line's forecast goes by what happens to its values, and not by the words around it."""

import numpy as np
import pandas as pd
import pytest
from forecasts import assert_kept, forecast, notebook

ROWS = 400_000
UNRELATED = """
tiny = pd.DataFrame({'k': np.arange(3), 'v': np.zeros(3)}).head(2)
tiny = tiny.merge(tiny, on='k').assign(c=tiny.v.cumsum().shift().isin([1]))
first, days = next(iter(range(3))), pd.date_range('2020', periods=2)
"""
CELLS = {
    "a self-join on a sorted key": """
keyed = events.assign(key=(events.x * 300).astype(int)).sort_values('key')
pairs = keyed.merge(keyed, on='key')
""",
    "a dropna that leaves nothing": "left = events.dropna()",
    "a filter that no row passes": """
sizes = events.groupby('user').size()
none = events[events.x > 2]
""",
    "the last of some times": "a = np.ones(((events.time.max() - events.time.min()).days, 1000))",
    "a count of keys": "text = 'x' * (events.user.nunique() * 10_000)",
    "the keys of two frames": "text = 'x' * (pd.concat([events, events]).user.nunique() * 10_000)",
    "a loop over files": "parts = [np.load(path) for path in paths]",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    rng = np.random.default_rng(6)
    events = pd.DataFrame({"x": rng.random(ROWS), "user": rng.zipf(1.3, ROWS), "note": np.nan})
    events["time"] = pd.Timestamp("2024") + pd.to_timedelta(np.arange(ROWS), "s")
    events.loc[123_457, "time"] = pd.Timestamp("1970")
    folder = tmp_path_factory.mktemp("parts")
    paths = [folder / f"{number}.npy" for number in range(2_100)]
    for number, path in enumerate(paths):
        np.save(path, np.ones(20_000 if number % 10 == 9 else 1_000))
    return notebook(events=events, paths=paths)


@pytest.mark.parametrize("code", CELLS.values(), ids=CELLS)
def test_an_unrelated_line_changes_no_other(data, code):
    alone = forecast(code, data).steps
    followed = forecast(code.rstrip() + UNRELATED, data).steps
    for before, after in zip(alone, followed, strict=False):
        assert after.kept == pytest.approx(before.kept, rel=0.2, abs=3e6)


@pytest.mark.parametrize(
    "lagged",
    [
        "lagged = wide.assign(lag=wide.w0.shift(3) * np.nan)",
        "lagged = wide.assign(lag=lambda frame: frame.w0.shift(3) * np.nan)",
        "lagged = wide.copy(); lagged['lag'] = lagged.w0.diff() * np.nan",
    ],
)
def test_gaps_from_other_rows_are_taken_to_be_the_samples_own(lagged):
    wide = pd.DataFrame(np.ones((ROWS, 4))).add_prefix("w")
    code = f"{lagged}\ntext = 'x' * (len(lagged.dropna()) * 1000)\ndel lagged"
    assert_kept(forecast(code, notebook(wide=wide)), 320)


def test_a_loop_that_cuts_each_file_to_size_isnt_weighted_by_their_sizes(tmp_path):
    paths = [tmp_path / f"{number}.csv" for number in range(2_100)]
    for number, path in enumerate(paths):
        path.write_text("a\n" + "1\n" * (20_000 if number % 100 == 99 else 100))
    code = """
        parts = [pd.read_csv(path, nrows=50) for path in paths]
        text = 'x' * (len(pd.concat(parts)) * 2000)
    """
    assert_kept(forecast(code, notebook(paths=paths)), 215, within=0.2)


def test_a_search_of_a_folder_finds_its_file(data):
    code = """
        found = next(path for path in paths[0].parent.iterdir() if path.name == '2099.npy')
        a = np.ones((len(found.name), 10**7))
    """
    assert_kept(forecast(code, data), 640)
