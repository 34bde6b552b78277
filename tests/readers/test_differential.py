"""Every reader beside plain pandas on awkward files. ``AWKWARD_SEEDS=2000`` tries more of them."""

import os
from contextlib import closing

import awkward_files as files
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from awkward_files import pick
from pandas.io.parsers import readers as pandas_readers
from readers.samples import assert_same, assert_same_outcome, joined, unheard

from memguard.readers import (
    batches,
    chunks,
    csv_ranges,
    csv_stream,
    read_csv,
    read_many,
    read_parquet,
)

SEEDS = range(int(os.environ.get("AWKWARD_SEEDS", "20")))
PARSERS = ["pieces", "whole", "threads"]
CSV_OPTIONS = [
    {},
    {},
    {"on_bad_lines": "skip"},
    {"nrows": 17},
    {"index_col": "n"},
    {"index_col": "a"},
    {"index_col": False},
    {"header": None, "skiprows": 1},
    {"names": list("abkn"), "header": 0},
    {"usecols": ["a", "n"]},
    {"dtype": {"a": str}},
    {"dtype": {"b": "float32"}},
    {"dtype_backend": "numpy_nullable"},
    {"converters": {"a": lambda text: int(text) if text.isdigit() else None}},
    {"skip_blank_lines": False},
]


@pytest.fixture(autouse=True)
def pandas_cuts_often(small_pieces, monkeypatch):
    """pandas, too, takes 16 rows of four fields at a time."""
    monkeypatch.setattr(pd._libs.parsers, "DEFAULT_BUFFER_HEURISTIC", 128)
    monkeypatch.setattr(
        csv_stream, "piece_rows", lambda width: 2 ** ((128 // width - 1).bit_length() - 1)
    )


def shards(rng, folder, write, suffix, kinds=files.KINDS, **options):
    table = files.awkward_table(rng, 40, kinds)
    parts = files.shards_of(rng, table, pick(rng, [1, 1, 2, 3]))
    return table, [write(rng, folder / f"{k}{suffix}", p, **options) for k, p in enumerate(parts)]


def check_chunks(rng, sources, reader, options, columns=None):
    """They add up to pandas' result, or raise: as pandas does, or saying that they can't."""
    rows = pick(rng, [1, 3, 4, 16, 100])
    with unheard():
        try:
            own = {"columns": columns} if reader is pd.read_parquet else {}
            want = pd.concat([reader(source, **options, **own) for source in sources])
            want = want if columns is None else want[columns]
        except Exception as error:
            want = error
        try:
            got = list(chunks(sources, reader=reader, rows=rows, columns=columns, **options))
        except Exception as error:
            got = error
        if isinstance(want, Exception):
            assert isinstance(got, Exception), want
        elif isinstance(got, Exception):
            assert "can't be read in chunks: " in str(got)
        elif want.shape[1] and len({chunk.index.nlevels for chunk in got}) == 1:
            assert_same(joined(got, want), want, index_type=False)
        else:  # There are no columns, or a long first row gave one file an index of its own.
            assert_same(comparable(pd.concat(got)), comparable(want), index_type=False)


def comparable(frame):
    """Tuples with a NaN in them never compare equal."""
    return frame.set_axis(frame.index.map(repr)) if frame.index.dtype == object else frame


def check_many(sources, reader, options):
    def outcome(read):
        try:
            return comparable(read())
        except ValueError as error:  # The position in a message on JSON counts from a piece.
            raise type(error)(str(error).partition(" at position")[0]) from None

    assert_same_outcome(
        lambda: outcome(lambda: read_many(sources, reader, **options)),
        lambda: outcome(lambda: pd.concat([reader(source, **options) for source in sources])),
    )


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("parser", PARSERS)
def test_csv(seed, parser, tmp_path, monkeypatch):
    rng = np.random.default_rng([seed, PARSERS.index(parser)])
    engine = {"low_memory": False} if parser == "whole" else {}
    if seed % 2:  # memguard's own threads, on ranges of a few lines
        monkeypatch.setattr(csv_ranges, "MIN_FILE_BYTES", 0)
        monkeypatch.setattr(csv_ranges, "RANGE_BYTES", 10 * seed % 200)
        monkeypatch.setattr(csv_ranges, "cores", lambda: 2)
    if parser == "threads":
        if not hasattr(pandas_readers, "_PARALLEL_READ_MIN_BYTES"):
            pytest.skip("this pandas has no threads")
        monkeypatch.setattr(pandas_readers, "_PARALLEL_READ_MIN_BYTES", 50)
        monkeypatch.setattr(pandas_readers, "_PARALLEL_MIN_CHUNK_ROWS", 10)
        monkeypatch.setattr(pandas_readers, "_default_n_workers", lambda: 2)
    kinds = pick(rng, [files.KINDS, files.NUMBERS])
    _, paths = shards(rng, tmp_path, files.write_csv, ".csv", kinds, bad_lines=seed % 3 // 2)
    options = {**pick(rng, CSV_OPTIONS[:3] if parser == "threads" else CSV_OPTIONS), **engine}
    columns = pick(rng, [None, None, ["n", "a"], ["b"], []])

    def whole():
        frame = pd.read_csv(paths[0], **options)
        return frame if columns is None else frame[columns]

    assert_same_outcome(lambda: read_csv(paths[0], columns=columns, **options), whole)
    check_many(paths, pd.read_csv, options)
    check_chunks(rng, paths, pd.read_csv, options, columns)


@pytest.mark.parametrize("seed", SEEDS)
def test_json_lines(seed, tmp_path):
    rng = np.random.default_rng(seed)
    kinds = pick(rng, [files.KINDS, files.NUMBERS])
    _, paths = shards(rng, tmp_path, files.write_json_lines, ".jsonl", kinds, bad_lines=seed % 2)
    options = {"lines": True, **pick(rng, [{}, {}, {"dtype_backend": "numpy_nullable"}])}
    check_many(paths, pd.read_json, options)
    check_chunks(rng, paths, pd.read_json, options, pick(rng, [None, ["a"]]))


@pytest.mark.parametrize("seed", SEEDS)
def test_parquet(seed, tmp_path):
    rng = np.random.default_rng(seed)
    _, paths = shards(
        rng, tmp_path, files.write_parquet, ".parquet", pick(rng, [files.KINDS, files.NUMBERS])
    )
    options = pick(rng, [{}, {}, {"dtype_backend": "numpy_nullable"}, {"filters": [("n", ">", 9)]}])
    columns = pick(rng, [None, None, ["n", "a"], []])
    given = {**options, "columns": columns}
    assert_same_outcome(
        lambda: read_parquet(paths[0], **given), lambda: pd.read_parquet(paths[0], **given)
    )
    check_many(paths, pd.read_parquet, given)
    check_chunks(rng, paths, pd.read_parquet, options, columns)


@pytest.mark.parametrize("seed", SEEDS)
def test_sql(seed):
    rng = np.random.default_rng(seed)
    kinds = [kind for kind in files.KINDS if "int64" not in kind]
    with closing(files.sqlite_with(files.awkward_table(rng, 40, kinds))) as connection:
        options = {"con": connection, **pick(rng, [{}, {}, {"dtype_backend": "numpy_nullable"}])}
        check_many(["select * from t"], pd.read_sql, options)
        check_chunks(rng, ["select * from t"], pd.read_sql, options)


def written(rng, folder, seed):
    """Files of numbers in one of the formats, and the values that their column ``a`` holds."""
    write, suffix = [
        (files.write_csv, ".csv"),
        (files.write_json_lines, ".jsonl"),
        (files.write_parquet, ".parquet"),
    ][seed % 3]
    table, paths = shards(rng, folder, write, suffix, files.NUMBERS)
    if suffix == ".parquet":
        return [value for path in paths for value in pq.read_table(path)["a"].to_pylist()]
    return table["a"]


def as_numbers(values):
    parse = {str: lambda text: float(text) if "." in text else int(text)}
    return [None if pd.isna(v) else parse.get(type(v), lambda v: v)(v) for v in values]


@pytest.mark.parametrize("seed", SEEDS)
def test_without_a_reader_no_integer_is_rounded(seed, tmp_path):
    rng = np.random.default_rng(seed)
    want = written(rng, tmp_path, seed)
    try:
        with unheard():
            got = list(chunks(tmp_path, rows=pick(rng, [1, 4, 100]), columns=["a"]))
    except ValueError as error:
        got = str(error)
    if isinstance(got, str):
        assert "'a'" in got
        assert max(value or 0 for value in want) > 2**53 or not any(want)
    else:
        assert len({chunk["a"].dtype for chunk in got}) == 1
        assert as_numbers(value for chunk in got for value in chunk["a"].tolist()) == want


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("role", ["feature", "target"])
def test_batches_round_no_column_of_integers(seed, role, tmp_path):
    want = written(np.random.default_rng(seed), tmp_path, seed)
    feature, target = ("a", "n") if role == "feature" else ("n", "a")
    try:
        with unheard():
            got = list(batches(tmp_path, columns=[feature], target=target, shuffle=False))
    except ValueError as error:
        got = str(error)
    if isinstance(got, str):
        assert "'a'" in got
        assert max(value or 0 for value in want) > 2**24 or not any(want)
    elif all(value is None or value == int(value) for value in want):
        values = np.concatenate([x[:, 0] if role == "feature" else y for x, y in got])
        assert as_numbers(values.tolist()) == want
