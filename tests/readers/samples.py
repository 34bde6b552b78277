"""Seeded random tables, and a strict comparison of frames."""

import datetime
import decimal
import warnings
from contextlib import contextmanager

import numpy as np
import pandas as pd
from pandas.testing import assert_frame_equal

from memguard.readers.parts import index_over

WORDS = np.array(["ash", "élan", "b,c", 'say "x"', "two\nlines", "zed", "Oak"], dtype=object)


def holes(rng, series):
    """The column with nulls nowhere, here and there, only at one end, or everywhere."""
    rows = np.arange(len(series))
    patterns = [rows < 0, rng.random(len(rows)) < 0.3, rows == len(rows) - 1]
    patterns += [rows < len(rows) * 0.6, rows >= 0]
    return series.mask(patterns[rng.choice(5, p=[0.35, 0.2, 0.2, 0.15, 0.1])])


def times(rng, rows):
    return pd.Series(pd.to_datetime(rng.integers(10**9, 17 * 10**8, rows), unit="s"))


def objects(values):
    return pd.Series(list(values), dtype=object)


COLUMNS = {
    "int8": lambda r, n: pd.Series(r.integers(-99, 99, n, dtype="int8")),
    "int64": lambda r, n: pd.Series(r.integers(-(2**62), 2**62, n)),
    "uint32": lambda r, n: pd.Series(r.integers(0, 2**32, n, dtype="uint32")),
    "float32": lambda r, n: holes(r, pd.Series(r.random(n, dtype="float32"))),
    "float64": lambda r, n: holes(r, pd.Series(r.random(n))),
    "bool": lambda r, n: pd.Series(r.random(n) < 0.5),
    "flag": lambda r, n: holes(r, objects((r.random(n) < 0.5).tolist())),
    "Int16": lambda r, n: holes(r, pd.Series(r.integers(0, 99, n), dtype="Int16")),
    "text": lambda r, n: holes(r, pd.Series(list(r.choice(WORDS, n)))),
    "string": lambda r, n: holes(r, pd.Series(r.choice(WORDS, n), dtype="string")),
    "category": lambda r, n: holes(r, pd.Series(pd.Categorical(r.choice(WORDS[:5], n), WORDS))),
    "grown": lambda r, n: pd.Series(r.choice(r.choice(WORDS, 2), n), dtype="category"),
    "time": lambda r, n: holes(r, times(r, n).astype("M8[ms]")),
    "zoned": lambda r, n: holes(r, times(r, n).dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "span": lambda r, n: holes(r, pd.Series(pd.to_timedelta(r.integers(0, 999, n), unit="s"))),
    "date": lambda r, n: objects(datetime.date(2020, 1, 1 + k % 28) for k in range(n)),
    "decimal": lambda r, n: objects(decimal.Decimal(f"{k % 9 + 1}.25") for k in range(n)),
    "list": lambda r, n: objects([0.5] * (k % 3 + 1) for k in range(n)),
    "struct": lambda r, n: objects({"a": k, "b": "x"} for k in range(n)),
    "period": lambda r, n: pd.Series(pd.period_range("2001", periods=n, freq="D")),
}


def pick(rng, options):
    options = list(options)
    return options[rng.integers(len(options))]


def random_frame(rng, rows, kinds):
    return pd.DataFrame({f"c{k}": COLUMNS[kind](rng, rows) for k, kind in enumerate(kinds)})


def random_index(rng, frame, style):
    rows = len(frame)
    index = [
        pd.RangeIndex(rows),
        pd.RangeIndex(5, 5 + 3 * rows, 3, name="step"),
        pd.Index(rng.integers(0, 9, rows), name="key"),
        pd.Index(list(rng.choice(WORDS, rows))),
        pd.DatetimeIndex(times(rng, rows), name="at").tz_localize("UTC"),
        pd.MultiIndex.from_arrays([rng.integers(0, 3, rows), rng.random(rows)], names=["u", None]),
    ][style]
    return frame.set_axis(index)


def assert_same(got, want, *, index_type=True):
    assert type(got) is type(want)
    assert_frame_equal(
        got, want, check_exact=True, check_index_type=index_type or "equiv", check_freq=False
    )
    assert got.attrs == want.attrs
    # assert_frame_equal takes 1 for 1.0 and None for NaN.
    for position in np.flatnonzero(want.dtypes.to_numpy() == np.dtype(object)):
        kinds = ([type(value) for value in f.iloc[:, position]] for f in (got, want))
        assert next(kinds) == next(kinds), want.columns[position]


@contextmanager
def unheard():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def assert_same_outcome(ours, theirs):
    """Both calls give the same frame, or both raise the same type of error."""
    with unheard():
        try:
            want = theirs()
        except Exception as error:
            want = error
        try:
            got = ours()
        except Exception as error:
            if not isinstance(want, Exception):
                raise
            got = error
    if isinstance(want, Exception):
        assert type(got) is type(want)
        assert str(want).strip() in str(got)
    else:
        assert_same(got, want)
    return want


def joined(chunks, like):
    """Chunks end to end, once each is seen to have the dtypes of ``like``."""
    chunks = list(chunks)
    for chunk in chunks:
        assert_frame_equal(
            chunk.iloc[:0].reset_index(drop=True), like.iloc[:0].reset_index(drop=True)
        )
    columns = [pd.concat([chunk.iloc[:, k] for chunk in chunks]) for k in range(like.shape[1])]
    whole = pd.concat([column.reset_index(drop=True) for column in columns], axis=1)
    whole = whole.set_axis(chunks[0].columns, axis=1)
    depth = range(like.index.nlevels)
    levels = [pd.concat([c.index.get_level_values(k).to_series() for c in chunks]) for k in depth]
    levels = [
        pd.Index(v, dtype=v.dtype, name=chunks[0].index.names[k]) for k, v in enumerate(levels)
    ]
    whole.index = index_over(levels)
    whole.attrs = chunks[0].attrs
    return whole
