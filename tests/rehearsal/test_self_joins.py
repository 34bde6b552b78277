"""A frame joined to itself. In a sample, most of the pairs would be a row and itself."""

import re

import numpy as np
import pandas as pd
import pytest
from forecasts import assert_peak, forecast, notebook
from traced import traced_peak

ROWS = 400_000
KEYS = {
    "few rows a key": "(events.x * 100_000).astype(int)",
    "many rows a key": "(events.x * 300).astype(int)",
    "numbered as it goes": "(events.x > 0.9).cumsum()",
    "blocks of rows": "np.arange(len(events)) // 40",
    "blocks from a comprehension": "[n // 40 for n in range(len(events))]",
    "short sorted groups": "events.second // 5",
    "long sorted groups": "events.second // 20_000",
    "long sorted groups beside a cumsum": "events.second // 20_000 + 0 * events.second.cumsum()",
}


@pytest.mark.parametrize("key", KEYS.values(), ids=KEYS)
def test_the_rows_of_a_self_join(key):
    events = pd.DataFrame({"x": np.random.default_rng(3).random(ROWS), "second": np.arange(ROWS)})
    namespace = notebook(events=events)
    code = f"keyed = events.assign(key={key})\npairs = keyed.merge(keyed, on='key')"
    real = (pd.Series(eval(key, namespace)).value_counts() ** 2).sum()
    number, word = re.search(
        r"give ([\d.]+) (\w+)", forecast(code, namespace).steps[1].cause
    ).groups()
    assert float(number) * {"million": 1e6, "billion": 1e9}[word] == pytest.approx(real, rel=0.45)


def rows_made(step):
    return int(re.search(r"frame of ([\d,]+) rows", step.cause)[1].replace(",", ""))


def events_with(key_count, rows=ROWS):
    rng = np.random.default_rng(4)
    events = pd.DataFrame({"id": np.arange(rows), "x": rng.random(rows), "y": rng.random(rows)})
    return events.assign(stored=(events.x * key_count).astype(int))


@pytest.mark.parametrize(
    ("left", "key", "key_count"),
    [
        ("keyed", "computed", 100_000),
        ("keyed", "computed", 300),
        ("keyed", "stored", 100_000),
        ("keyed[keyed.y > 0.5]", "stored", 20_000),
        ("keyed[keyed.y > 0.5]", "computed", 20_000),
    ],
)
def test_the_pairs_of_different_rows(left, key, key_count):
    events = events_with(key_count)
    code = f"""
        keyed = events.assign(computed=(events.x * {key_count}).astype(int))
        pairs = {left}.merge(keyed, on='{key}')
        others = pairs[pairs.id_x != pairs.id_y]
    """
    partners = events.groupby("stored")["id"].transform("size") - 1
    real = partners.sum() if left == "keyed" else partners[events.y > 0.5].sum()
    steps = forecast(code, notebook(events=events)).steps
    assert rows_made(steps[2]) == pytest.approx(real, rel=0.2)


def test_a_stored_key_that_no_two_rows_of_the_sample_share():
    events = pd.DataFrame({"id": np.arange(2_000_000)})
    events["key"] = np.random.default_rng(5).permutation(len(events)) // 2
    code = "pairs = events.merge(events, on='key')\nothers = pairs[pairs.id_x < pairs.id_y]"
    steps = forecast(code, notebook(events=events)).steps
    assert rows_made(steps[1]) == pytest.approx(1_000_000, rel=0.2)


def test_the_peak_of_a_self_join():
    namespace = notebook(events=events_with(1, rows=100_000)[["id", "x"]])
    code = "keyed = events.assign(key=(events.x * 2000).astype(int))\nkeyed.merge(keyed, on='key')"
    assert_peak(forecast(code, namespace), traced_peak(code, namespace), within=0.2)
