import numpy as np
import pandas as pd
import pytest
from readers.samples import (
    COLUMNS,
    assert_same,
    assert_same_outcome,
    pick,
    random_frame,
    random_index,
)

from memguard.readers import read_many

pytestmark = pytest.mark.usefixtures("small_pieces")


@pytest.mark.parametrize("seed", range(120))
def test_random_parts_join_as_in_pandas(seed):
    rng = np.random.default_rng(seed)
    kinds, style = rng.choice(list(COLUMNS), 5), rng.integers(6)
    parts = []
    for _ in range(rng.integers(1, 5)):
        own = [pick(rng, COLUMNS) if rng.random() < 0.15 else kind for kind in kinds]
        part = random_frame(rng, pick(rng, [0, 1, 12, 30]), own)
        if rng.random() < 0.25:
            part = part.iloc[:, rng.permutation(5)[: rng.integers(6)]]
        part = random_index(rng, part, style if rng.random() < 0.9 else 0)
        part.attrs = pick(rng, [{"unit": "m"}] * 5 + [{}])
        parts.append(part if rng.random() < 0.9 else pd.DataFrame())
    fresh = bool(seed % 2)
    assert_same_outcome(
        lambda: read_many(range(len(parts)), parts.__getitem__, ignore_index=fresh),
        lambda: pd.concat(parts, ignore_index=fresh),
    )


def test_the_reader_is_called_once_a_path_and_its_frames_are_left_alone():
    calls = []
    cached = pd.DataFrame({"x": [1, 2], "k": pd.array([3, None], dtype="Int8")})
    before = cached.copy()

    def reader(path, *, tag):
        calls.append((path, tag))
        return cached

    for paths in "a", "ab":
        result = read_many(iter(paths), reader, tag=7)
        result.iloc[0, :] = 9
    assert calls == [("a", 7), ("a", 7), ("b", 7)]
    assert_same(cached, before)


class Subclass(pd.DataFrame):
    @property
    def _constructor(self):
        return Subclass


FRAME = pd.DataFrame({"x": [1, 2]})


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [None],
        [None, FRAME, None, FRAME],
        [FRAME, FRAME["x"], FRAME],
        [Subclass(FRAME), FRAME],
        [FRAME, "text"],
        [FRAME[["x", "x"]], FRAME[["x", "x"]] * 0.5],
        [FRAME[["x", "x"]], FRAME.assign(y=1)],
        [FRAME[[]], FRAME[[]]],
    ],
)
def test_odd_parts_end_as_in_pandas(parts):
    assert_same_outcome(
        lambda: read_many(range(len(parts)), parts.__getitem__), lambda: pd.concat(parts)
    )


def test_series_make_a_series():
    result = read_many([1, 2], lambda k: pd.Series([k], name="s"), ignore_index=True)
    pd.testing.assert_series_equal(result, pd.Series([1, 2], name="s"))


def test_slips_in_the_call_are_named():
    with pytest.raises(TypeError, match="list of paths"):
        read_many("*.csv", pd.read_csv)
    with pytest.raises(TypeError, match=r"reader such as pd\.read_csv"):
        read_many(["a.csv"], "csv")
    with pytest.raises(FileNotFoundError):
        read_many(["no such file"], pd.read_parquet)
