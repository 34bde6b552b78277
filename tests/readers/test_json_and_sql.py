import gzip
import json
import sqlite3
from contextlib import closing

import numpy as np
import pandas as pd
import pytest
from readers.samples import WORDS, assert_same, assert_same_outcome, joined, pick, unheard

from memguard.readers import chunks, read_many

pytestmark = pytest.mark.usefixtures("small_pieces")

ABSENT = object()
VALUES = {
    "int": lambda r: int(r.integers(-99, 99)),
    "float": lambda r: round(r.random(), 3),
    "null": lambda r: None,
    "text": lambda r: pick(r, WORDS),
    "day": lambda r: f"{r.integers(1, 28):02}/{r.integers(1, 13):02}/2021",
    "whole float": lambda r: float(r.integers(9)),
    "digits": lambda r: f"0{r.integers(99)}",
    "seconds": lambda r: int(r.integers(10**9, 2 * 10**9)),
    "milliseconds": lambda r: int(r.integers(10**12, 2 * 10**12)),
    "bool": lambda r: bool(r.integers(2)),
    "nested": lambda r: {"tags": [1, 2]},
    "absent": lambda r: ABSENT,
}


def random_column(rng, rows, kinds):
    early, late = pick(rng, kinds), pick(rng, kinds)
    turn = pick(rng, [rows, rows - 1, rows // 2, 1])
    return [VALUES[early if k < turn else late](rng) for k in range(rows)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(40))
def test_random_json_lines_read_as_in_pandas(seed, tmp_path, lean_loads):
    rng = np.random.default_rng(seed)
    columns = {name: random_column(rng, 24, VALUES) for name in ("a", "b", "seen_at", "date")}
    records = [{k: v[row] for k, v in columns.items() if v[row] is not ABSENT} for row in range(24)]
    path = tmp_path / "t.jsonl"
    path.write_text("".join(json.dumps(record) + pick(rng, ["\n", "\n\n"]) for record in records))
    extras = [{"dtype": False}, {"dtype": {"a": str}}, {"dtype_backend": "numpy_nullable"}]
    options = {"lines": True, **pick(rng, [{}, {}, {}, {"nrows": 20}, *extras])}
    want = assert_same_outcome(
        lambda: read_many([path], pd.read_json, **options), lambda: pd.read_json(path, **options)
    )
    if isinstance(want, pd.DataFrame):
        assert lean_loads
        with unheard():
            pieces = chunks(path, rows=10, reader=pd.read_json, **options)
            assert_same(joined(pieces, want), want, index_type=False)


def test_json_from_open_and_compressed_files(tmp_path, lean_loads):
    text = '{"z": null}\n' + '{"a": 1, "z": 2}\n' * 60 + '{"a": "x"}\n'
    (path := tmp_path / "t.jsonl").write_text(text)
    (packed := tmp_path / "t.jsonl.gz").write_bytes(gzip.compress(text.encode()))
    want = pd.read_json(path, lines=True)
    assert_same(read_many([packed], pd.read_json, lines=True), want)
    for mode in "r", "rb":
        with open(path, mode) as file:
            assert_same(read_many([file], pd.read_json, lines=True), want)
            assert not file.closed
    assert len(lean_loads) == 3


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("", {"lines": True}),
        ("[1, 2]\n[3, 4]\n", {"lines": True}),
        ('{"a": "x"}\n', {"lines": True, "dtype": {"a": "category"}}),
        ('[{"a": 1}]', {}),
    ],
)
def test_other_json_ends_as_in_pandas(text, options, tmp_path):
    (path := tmp_path / "t.json").write_text(text)
    assert_same_outcome(
        lambda: read_many([path], pd.read_json, **options), lambda: pd.read_json(path, **options)
    )


def test_a_broken_line_is_named(tmp_path):
    (path := tmp_path / "t.jsonl").write_text('{"a": 1}\n\n{"a": \n')
    with pytest.raises(ValueError, match="Line 3 is not a JSON record"):
        read_many([path], pd.read_json, lines=True)


@pytest.fixture
def connection():
    with closing(sqlite3.connect(":memory:")) as connection:
        connection.execute("create table t (a, b, c, d, n)")
        yield connection


@pytest.mark.parametrize("seed", range(30))
def test_random_queries_read_as_in_pandas(seed, connection, lean_loads):
    rng = np.random.default_rng(seed)
    uniform = [["int", "float", "null"], ["int", "null"], ["text", "null"], ["day", "null"]]
    mixed = seed % 5 == 0
    columns = [random_column(rng, 30, ["int", "text"] if mixed else kinds) for kinds in uniform]
    rows = zip(*columns, range(30), strict=True)
    connection.executemany("insert into t values (?, ?, ?, ?, ?)", rows)
    last_steps = {"index_col": "n", "parse_dates": ["d"], "dtype": {"c": "category"}}
    extra = pick(rng, [{}, last_steps, {"dtype_backend": "numpy_nullable"}])
    query, options = "select * from t where n >= ?", {"con": connection, "params": (2,), **extra}
    want = assert_same_outcome(
        lambda: read_many([query], pd.read_sql, **options), lambda: pd.read_sql(query, **options)
    )
    assert lean_loads or mixed
    if not mixed and extra is not last_steps:
        pieces = chunks(query, rows=9, reader=pd.read_sql, **options)
        assert_same(joined(pieces, want), want, index_type=False)


@pytest.mark.parametrize("query", ["select * from t", "select * from absent"])
def test_empty_results_and_errors_are_pandas_own(query, connection):
    assert_same_outcome(
        lambda: read_many([query], pd.read_sql_query, con=connection),
        lambda: pd.read_sql_query(query, connection),
    )


def test_a_statement_that_writes_runs_once(connection):
    connection.executemany("insert into t (a) values (?)", [(1,)] * 10 + [("x",)])
    read_many(["insert into t select * from t returning a"], pd.read_sql, con=connection)
    assert connection.execute("select count(*) from t").fetchone() == (22,)
