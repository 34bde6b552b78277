"""Ways of writing a cell that public notebooks have."""

import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from forecasts import MB, assert_peak, forecast, notebook

from memguard.rehearsal.loops import trials

ROWS = 4_000_000


@pytest.fixture(scope="module")
def namespace():
    frame = pd.DataFrame(np.random.default_rng(0).random((ROWS, 5)), columns=list("abcde"))
    frame.iloc[[7, 2_000_003], 0] = np.nan
    return notebook(frame=frame, codes=np.arange(ROWS - 40_000))


@pytest.mark.parametrize(
    "code",
    [
        "kept = frame.dropna(axis='rows')",
        "kept = frame.drop([3_999_123])",
        "kept = frame.drop(index=[12, 3_999_123])",
    ],
)
def test_dropping_a_few_rows_copies_the_rest(namespace, code):
    result = forecast(code, namespace)
    assert result.verdict == "fits", result
    assert 160 * MB <= result.kept <= result.peak <= 330 * MB


@pytest.mark.filterwarnings("ignore")
def test_a_change_in_place_holds_the_old_rows_too(namespace):
    assert_peak(forecast("frame.sort_values('b', inplace=True)", namespace), 224, within=0.2)


def test_samples_of_equally_long_tables_fit_together(namespace):
    result = forecast("most = frame[frame.b > 0.01]\nmost['code'] = codes", namespace)
    assert result.verdict == "fits", result
    assert result.kept / MB == pytest.approx(222, rel=0.2)


def test_tables_of_other_lengths_still_raise(namespace):
    code = "half = frame[frame.b > 0.5]\nhalf['code'] = codes"
    assert forecast(code, namespace).verdict == "unknown"


@pytest.mark.parametrize("code", ["texts", "print(texts)"])
def test_showing_chunked_text_joins_it(code):
    chunks = pa.chunked_array([pa.repeat("x" * 196, 100_000)] * 6)
    texts = pd.DataFrame({"text": pd.array(chunks, pd.ArrowDtype(pa.string()))})
    assert_peak(forecast(code, notebook(texts=texts)), 120)


@pytest.mark.parametrize("stray", [0, 2_100_000])
def test_a_long_text_is_shrunk_where_it_reaches_the_cap(stray, monkeypatch):
    probe = trials.probe

    def with_an_allocators_block(*args):
        found = probe(*args)
        return replace(found, passing=found.passing + stray * (found.passing > 1_000_000))

    monkeypatch.setattr(trials, "probe", with_an_allocators_block)
    # A string's block and its place in the list. Python 3.12 made strings smaller.
    each = 8 + (48 if sys.version_info >= (3, 12) else 64)
    result = forecast("words = text.split()", notebook(text="words " * 6_000_000))
    assert_peak(result, 6 * each, 0.15)


def test_one_stray_reading_is_not_taken_for_steep_growth(monkeypatch):
    probe, strays = trials.probe, [6_000_000]

    def with_one_stray(*args):
        found = probe(*args)
        stray = strays.pop() if strays and found.passing > 250_000 else 0
        return replace(found, passing=found.passing + stray)

    cell, variables = "words = text.split()", notebook(text="words " * 6_000_000)
    plain = forecast(cell, variables)
    monkeypatch.setattr(trials, "probe", with_one_stray)
    assert_peak(forecast(cell, variables), plain.peak / MB, 0.15)


def test_an_import_that_is_repeated_counts_once():
    once = forecast("import http.server, xmlrpc.server\nx = np.ones(10**7)")
    twice = forecast("import http.server, xmlrpc.server\n" * 9 + "x = np.ones(10**7)")
    assert twice.peak == pytest.approx(once.peak, abs=3 * MB)


def test_arrows_hash_table_grows_with_the_keys_and_not_the_rows():
    keys = pa.array(np.random.default_rng(0).integers(0, 90_000, ROWS)).cast(pa.string())
    users = pd.Series(keys, dtype=pd.ArrowDtype(pa.string()))
    assert forecast("count = users.nunique()", notebook(users=users)).peak < 40 * MB
