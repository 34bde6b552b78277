"""Who holds what, against the allocators' count of what a deletion frees."""

import gc
import math
import mmap
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from memguard.host.allocators import in_use
from memguard.values.holdings import shares_of, size_of, small_objects

MB = 10**6
RNG = np.random.default_rng(0)


def texts(count):
    return np.array([f"a customer of the northern region, {n}" for n in range(count)], object)


def frame_of(values):
    return pd.DataFrame({"text": pd.Series(values, dtype=object)})


def with_its(other, value):
    return {"x": value, "other": other(value)}


class Model:
    def __init__(self):
        self.weights, self.me = [np.ones(50_000) for _ in range(60)], self


class Point:
    def __init__(self, x, y):
        self.x, self.y = x, y


def closure(array):
    return lambda: array


CASES = {
    "few distinct strings": lambda: {"x": frame_of(RNG.choice(texts(20), 400_000))},
    "each string a few times": lambda: {"x": frame_of(RNG.choice(texts(40_000), 160_000))},
    "a frame with a copy": lambda: with_its(pd.DataFrame.copy, frame_of(texts(200_000))),
    "half of it picked out": lambda: with_its(
        lambda frame: frame[frame.index < 150_000], frame_of(texts(300_000))
    ),
    "its strings in a list": lambda: with_its(lambda f: f.text.tolist(), frame_of(texts(200_000))),
    "a view": lambda: {"x": np.ones((1000, 1000))[:2, ::-1]},
    "rows of an array": lambda: {"x": list(np.ones((5000, 200)))},
    "rows of an array that stays": lambda: with_its(
        lambda x: x[0].base, list(np.ones((9000, 200)))
    ),
    "one array many times": lambda: {"x": [np.ones(10**6)] * 5000},
    "an array over bytes": lambda: {"x": np.frombuffer(b"x" * 4 * MB, "uint8")},
    "a masked array": lambda: {"x": np.ma.masked_less(np.ones(10**6), 2)},
    "an index that was searched": lambda: with_its(
        lambda x: x.get_loc(5), pd.Index(RNG.permutation(300_000))
    ),
    "records": lambda: {"x": [{"name": f"n{n}", "tags": [n, n * 0.5]} for n in range(30_000)]},
    "a dict of lists": lambda: {"x": {f"k{n}": [n * 0.5] * (n % 90) for n in range(20_000)}},
    "a set": lambda: {"x": {f"{n:040}" for n in range(50_000)}},
    "instances": lambda: {"x": [Point(n * 0.5, n * 0.25) for n in range(30_000)]},
    "an object with a cycle": lambda: {"x": Model()},
    "a closure": lambda: {"x": closure(np.ones(10**6))},
}


@pytest.mark.skipif(in_use() is None, reason="needs glibc")
@pytest.mark.parametrize("case", CASES)
def test_own_is_what_deleting_frees(case, monkeypatch):
    # `in_use` counts blocks, whatever arenas they lie in.
    monkeypatch.setattr(small_objects, "_MANY_COPIES", math.inf)
    values = CASES[case]()
    said = shares_of(values).holdings["x"].own
    gc.collect()
    before = in_use()
    del values["x"]
    gc.collect()
    after = in_use()
    assert said == pytest.approx(before - after, rel=0.1, abs=0.2 * MB), (said, before - after)


def test_arrow_and_numpy_share_a_buffer_once():
    array = np.ones(10**6)
    table = pa.table({"a": array})
    shares = shares_of({"array": array, "table": table, "slice": table[:3]})
    assert shares.holdings["slice"].partners == {"array": 8 * MB, "table": 8 * MB}
    assert shares.only_in(["array", "table"]) < MB
    assert shares.only_in(["array", "table", "slice"]) == pytest.approx(8 * MB, rel=0.01)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages are resident")
def test_a_mapped_file_is_free_and_shared_memory_is_not(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(10**6))
    shared = np.frombuffer(mmap.mmap(-1, 8 * MB))
    shared[:] = 1
    found = shares_of({"file": np.load(tmp_path / "a.npy", "r"), "shared": shared}).holdings
    assert (found["file"].own // MB, found["file"].mapped // MB) == (0, 8)
    assert found["shared"].own // MB == 8


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells which pages are resident")
def test_pages_that_were_never_written_are_free():
    assert shares_of({"x": np.zeros(10**8)}).holdings["x"].own < 20 * MB


def test_none_of_a_values_code_runs():
    called = []

    class Touchy(list):
        def note(self, *_):
            called.append(True)

        __len__ = __iter__ = __getitem__ = __sizeof__ = __getattribute__ = __repr__ = note

    assert size_of(Touchy(np.ones(1000) for _ in range(1000))) == pytest.approx(8.1 * MB, rel=0.05)
    assert not called


def test_a_chain_too_long_to_follow_is_marked():
    chain = None
    for _ in range(120_000):
        chain = [chain]
    assert not shares_of({"x": chain}).holdings["x"].complete
