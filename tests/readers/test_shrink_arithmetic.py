"""With no options, ``shrink`` changes no later result, down to the last bit and the errors."""

import warnings

import numpy as np
import pandas as pd
import pytest
from readers.samples import COLUMNS, assert_same, random_frame, random_index

from memguard.readers import shrink
from memguard.readers.shrinking import shrink_in_place

ROWS = 400
NUMBERS = ["int64", "uint64", "int32", "float64", "Int64", "Float64"]
NUMBERS += ["int64[pyarrow]", "double[pyarrow]"]
TEXT = [object, "str", "string[python]", "string[pyarrow]"]
FORMULAS = """
f.a * f.b * f.c
f.a * 10**9 - f.b
f.a ** 5
f.a / 3 + f.b // 7
f.a.cumsum() * f.b.cumprod()
f.a.values * f.b.values * 1000
np.square(f.c.to_numpy())
np.exp(f.a / 1e6)
np.add.accumulate(f.b.values)
f.a @ f.b
f[N].values.T @ f[N].values
f[N].to_numpy().sum(axis=0)
f[N].sum(axis=1) ** 3
(f[N] * f[N]).agg(["sum", "mean", "std"])
f.groupby("t")[N].sum() * 10**6
f.groupby("t", dropna=False).a.cumsum()
f.a.rolling(5).sum()
f.eval("a * b + c")
f.a > 0.1
f.sort_values("a").b
f.select_dtypes("int64")
f.select_dtypes(object)
[label for label in f if f[label].dtype == object]
f.t == "north"
f.t < "o"
f.t + "!"
f.t.str.len() * 10**18
f.t.fillna("new")
f.t.mask(f.a > 9, 5)
f[f.a > 9].t.value_counts(dropna=False)
[(type(value), repr(value)) for value in f.t.values]
[(type(value), repr(value)) for value in f.mixed.values]
f.merge(f.head(9), on="t")
""".strip().splitlines()


class Tag(str):
    pass


def awkward_frame(seed):
    rng = np.random.default_rng(seed)
    rows = 3 * ROWS
    frame = pd.DataFrame(rng.integers(0, [250_000, 30_000, 24], (rows, 3)), columns=list("abc"))
    if "64" in (dtype := NUMBERS[seed % len(NUMBERS)]) and dtype[0] in "fF":
        frame = frame / rng.choice([4, 7])
    frame = frame.astype(dtype)
    words = [" ".join(word) for word in rng.choice([["a", "\0b"], ["a", "\0c"], ["n", "é"]], rows)]
    words[::7], words[::11] = [None] * len(words[::7]), [np.nan] * len(words[::11])
    frame["t"] = pd.Series(words, dtype=object).astype(TEXT[seed // 2 % len(TEXT)])
    # Values that are equal, or missing, without being the same.
    alike = [1, 1.0, True, "1", Tag("1"), np.str_("1"), b"1", None, np.nan, pd.NA, [1], "\ud83d x"]
    frame["mixed"] = pd.Series([alike[n] for n in rng.integers(0, len(alike), rows)], dtype=object)
    return frame[[slice(None), slice(ROWS), slice(None, None, 3)][seed % 3]]


def outcome(formula, frame):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return eval(formula, {"f": frame, "np": np, "N": list("abc")})
        except Exception as error:
            return type(error)


def shrunk(frame, in_place):
    if not in_place:
        return shrink(frame)
    shrink_in_place(frame, copy_slices=True)
    return frame


@pytest.mark.parametrize("in_place", [False, True], ids=["function", "button"])
@pytest.mark.parametrize("seed", range(16))
def test_later_work_gives_the_same_results(seed, in_place):
    frame, small = awkward_frame(seed), shrunk(awkward_frame(seed), in_place)
    for formula in FORMULAS:
        wanted, got = outcome(formula, frame), outcome(formula, small)
        assert type(got) is type(wanted), formula
        if isinstance(wanted, pd.DataFrame | pd.Series):
            pd.testing.assert_frame_equal(
                pd.DataFrame(got), pd.DataFrame(wanted), check_exact=True, obj=formula
            )
        elif isinstance(wanted, np.ndarray | np.generic):
            np.testing.assert_array_equal(got, wanted, formula, strict=True)
        else:
            assert list(got) == list(wanted) if np.ndim(wanted) else got == wanted, formula


@pytest.mark.parametrize("in_place", [False, True], ids=["function", "button"])
@pytest.mark.parametrize("seed", range(6))
def test_every_kind_of_column_and_index_is_kept(seed, in_place):
    def made():
        rng = np.random.default_rng(seed)
        return random_index(rng, random_frame(rng, 60, COLUMNS), seed).iloc[: 12 * seed]

    assert_same(shrunk(made(), in_place), made())


def test_the_right_values():
    frame = pd.DataFrame({"cents": [250_000] * 2, "qty": 10_000, "seconds": 20_000_000})
    small = shrink(frame.assign(total=[167_772.0, 1.0]), report=False)
    assert (small.cents * small.qty)[0] == 2_500_000_000
    assert (small.seconds.values * 1000)[0] == 20_000_000_000
    assert small.cents.to_numpy() @ small.qty.to_numpy() == 5_000_000_000
    assert (small.total * [1000, 1]).cumsum()[1] == 167_772_001
