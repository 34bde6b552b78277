import json
import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from sources.reads import describe

from memguard import sources
from memguard.sources.footprint import distinct_count
from memguard.sources.runs import positions

PATH_READERS = [
    pd.read_csv,
    pd.read_parquet,
    pd.read_json,
    pd.read_feather,
    pd.read_pickle,
    pd.read_excel,
    pq.read_table,
    np.load,
    np.loadtxt,
]


def test_only_readers_are_recognised():
    def read_csv(path): ...

    class Proxy:
        def __getattr__(self, name):
            raise AssertionError("looked into")

    read_csv.__qualname__ = "read_csv"
    assert all(map(sources.is_reader, [*PATH_READERS, json.load, pickle.load]))
    others = [read_csv, len, pd.DataFrame, pd.concat, [].append, None, Proxy(), json.loads]
    assert not any(map(sources.is_reader, others))


def test_recognising_imports_no_library():
    code = (
        "import json, sys; from memguard import sources; assert sources.is_reader(json.load);"
        "assert not {'numpy', 'pandas', 'pyarrow'} & set(sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("reader", PATH_READERS)
def test_an_address_is_unsized(reader):
    with pytest.raises(sources.Unsized, match="download"):
        describe(reader, "nowhere://bucket/table")


@pytest.mark.parametrize("reader", PATH_READERS)
def test_a_missing_file_is_not_found(reader, tmp_path):
    with pytest.raises(FileNotFoundError):
        describe(reader, tmp_path / "missing")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_not_opened(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(sources.Unsized, match="only once"):
        describe(pd.read_csv, tmp_path / "pipe")


def test_an_iterator_is_not_consumed():
    lines = iter(["1 2", "3 4"])
    with pytest.raises(sources.Unsized, match="consuming"):
        describe(np.loadtxt, lines)
    assert next(lines) == "1 2"


@pytest.mark.parametrize("rows", [0, 1, 31, 33, 1_000, 12_345])
def test_positions_are_nested_and_grow_into_every_row(rows):
    small, large = positions(rows, 50), positions(rows, 700)
    assert len(small) == min(rows, 50)
    assert set(small) <= set(large)
    assert (np.diff(large) > 0).all()
    assert positions(rows, rows).tolist() == list(range(rows))


@pytest.mark.parametrize("kinds", [7, 5_000, 90_000])
@pytest.mark.parametrize("ordered", [False, True])
def test_distinct_values_are_estimated_from_runs(kinds, ordered):
    keys = np.random.default_rng(1).integers(0, kinds, 1_000_000)
    keys = np.sort(keys) if ordered else keys
    estimate = distinct_count(keys[positions(len(keys), 8_192)], len(keys))
    assert estimate == pytest.approx(kinds, rel=0.2, abs=4_500 * ordered * (kinds == 5_000))
