"""A frame joined to itself on a key that the cell computes, which only the sample can show."""

import re

import numpy as np
import pandas as pd
import pytest
from forecasts import forecast, notebook

ROWS = 400_000
KEYS = {
    "few rows a key": "(events.x * 100_000).astype(int)",
    "many rows a key": "(events.x * 300).astype(int)",
    "numbered as it goes": "(events.x > 0.9).cumsum()",
    "blocks of rows": "np.arange(len(events)) // 40",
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
