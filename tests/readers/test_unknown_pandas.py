"""The readers leave the work to pandas on a version that lacks a private name that they use."""

import sqlite3
import subprocess
import sys
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import memguard
from memguard import sources
from memguard.readers.shrinking import saving_in_place, shrink_in_place
from memguard.sources.dialect import missing_options
from memguard.values import pandas_compat


@pytest.fixture
def frame():
    return pd.DataFrame(
        {
            "number": np.arange(60),
            "count": pd.array([1, None, 2] * 20, "Int64"),
            "word": pd.Series(["a", "b", "c"] * 20, dtype=object),
            "time": pd.date_range("2024", periods=60),
            "zoned": pd.date_range("2024", periods=60, tz="Asia/Tokyo"),
        }
    )


@pytest.fixture
def hide(monkeypatch):
    """Hide private names from memguard. pandas itself still needs them."""

    def hide(*names):
        for name in names:
            monkeypatch.setitem(pandas_compat._MODULES, name, "pandas.renamed")

    return hide


@pytest.fixture
def without_blocks(monkeypatch):
    class PublicOnly:
        def __init__(self, frame):
            self.items = frame.items

    blocks_of, columns_of = pandas_compat.blocks_of, pandas_compat.columns_of
    monkeypatch.setattr(pandas_compat, "columns_of", lambda frame: columns_of(PublicOnly(frame)))
    monkeypatch.setattr(pandas_compat, "blocks_of", lambda frame: blocks_of(PublicOnly(frame)))


def test_it_is_imported_without_pandas_or_numpy():
    code = "import sys, memguard.values.pandas_compat; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_this_pandas_has_what_the_readers_use(frame):
    assert pandas_compat.can_stream_csv() and pandas_compat.can_stream_json()
    assert pandas_compat.can_finish_sql() and pandas_compat.arrow_converter(None)
    assert all(map(pandas_compat.can_share, pandas_compat.blocks_of(frame)))


@pytest.mark.parametrize(
    "name", sorted(set(pandas_compat._MODULES) - {"create_dataframe_from_blocks"})
)
def test_each_read_gives_pandas_result_without_a_name(frame, tmp_path, hide, name):
    csv, lines, parquet = (tmp_path / f"a.{ending}" for ending in ("csv", "jsonl", "parquet"))
    frame.to_csv(csv)
    frame.to_json(lines, orient="records", lines=True, date_format="iso")
    frame.to_parquet(parquet)
    hide(name)
    assert_frame_equal(memguard.read_csv(csv, index_col=0), pd.read_csv(csv, index_col=0))
    assert_frame_equal(memguard.read_parquet(parquet), pd.read_parquet(parquet))
    read = memguard.read_many([lines], pd.read_json, lines=True)
    assert_frame_equal(read, pd.read_json(lines, lines=True))
    with closing(sqlite3.connect(":memory:")) as connection:
        query, options = "select '2024-01-02' as day", {"con": connection, "parse_dates": ["day"]}
        read = memguard.read_many([query], pd.read_sql, **options)
        assert_frame_equal(read, pd.read_sql(query, **options))


def test_a_parser_that_is_built_otherwise_is_left_to_pandas(frame, tmp_path, monkeypatch):
    frame.to_csv(path := tmp_path / "a.csv")
    monkeypatch.setattr(pandas_compat, "native_reader", lambda engine: object())
    assert_frame_equal(memguard.read_csv(path), pd.read_csv(path))
    with pytest.raises(ValueError, match="this version of pandas"):
        list(memguard.chunks(path))


def test_no_option_is_suggested_for_a_file_that_cant_be_opened(tmp_path, hide):
    (path := tmp_path / "a.csv").write_text("name;age;town\n" + "Ann;31;Oslo\n" * 20)
    assert missing_options(path, {})
    hide("get_handle")
    assert missing_options(path, {}) is None


def test_a_parquet_file_is_unsized_without_pandas_conversion(frame, tmp_path, hide):
    frame.to_parquet(path := tmp_path / "a.parquet")
    hide("arrow_table_to_pandas", "_arrow_dtype_mapping")
    with pytest.raises(sources.Unsized):
        sources.describe(pd.read_parquet, (path,), {}).sample(5)


@pytest.mark.usefixtures("without_blocks")
def test_a_frame_is_shrunk_and_read_without_its_blocks(frame, tmp_path):
    part = frame.iloc[:5]
    shrunk = memguard.shrink(part, report=False)
    assert_frame_equal(shrunk, part)
    assert not np.shares_memory(shrunk["number"].to_numpy(), part["number"].to_numpy())
    assert saving_in_place(part[["number"]], copy_slices=True) == 0
    shrink_in_place(part, copy_slices=True)
    assert_frame_equal(part, shrunk)
    frame.to_parquet(path := tmp_path / "a.parquet")
    assert_frame_equal(memguard.read_parquet(path), pd.read_parquet(path))
