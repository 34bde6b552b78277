import sqlite3
import sys
from contextlib import closing

import pandas as pd
import pytest
from sources.reads import assert_rows_are_real, assert_stands_for, describe, trips

from memguard.sources import Unsized, sqlite_query

ROWS = 20_000


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("sqlite") / "a ?trips.db"
    with closing(sqlite3.connect(path)) as connection:
        trips(ROWS).to_sql("trips", connection, index=False)
    return path


@pytest.fixture
def connection(path, monkeypatch):
    monkeypatch.setattr(sqlite_query, "_SECONDS", 30)
    with closing(sqlite3.connect(path)) as connection:
        yield connection


@pytest.mark.parametrize("counted", [ROWS, 1_000])
@pytest.mark.parametrize(
    ("sql", "options"),
    [
        ("SELECT * FROM trips;", {}),
        ("SELECT id, city FROM trips WHERE fare > ? -- dear", {"params": [0.5], "index_col": "id"}),
        ("SELECT * FROM trips WHERE id = 7", {}),
        ("SELECT * FROM trips WHERE id < 0", {}),
        ("SELECT * FROM trips LIMIT 900", {}),
        ("SELECT city, avg(fare) FROM trips GROUP BY city", {}),
        ("SELECT a.id, b.id FROM trips a, trips b WHERE a.id = b.id / 2 AND a.id < 999", {}),
    ],
)
def test_queries(connection, sql, options, counted, monkeypatch):
    monkeypatch.setattr(sqlite_query, "_COUNTED_ROWS", counted)
    monkeypatch.setattr(sqlite_query, "_FILTERED_ROWS", 2_000)
    load = describe(pd.read_sql, sql, connection, **options)
    assert load.rows_error < 0.15
    assert_stands_for(load, pd.read_sql(sql, connection, **options))


def test_a_sample_comes_from_all_over_the_table(connection):
    sample = describe(pd.read_sql_query, "SELECT * FROM trips", connection).sample(200)
    assert_rows_are_real(sample, trips(ROWS))
    assert sample["id"].max() > 0.9 * ROWS


def test_a_statement_that_writes_is_not_run(connection, path):
    before = path.read_bytes()
    with pytest.raises(Unsized, match="not authorized"):
        describe(pd.read_sql, "DELETE FROM trips RETURNING id", connection)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_slow_query_is_given_up(connection, monkeypatch):
    monkeypatch.setattr(sqlite_query, "_SECONDS", 0.05)
    endless = "WITH RECURSIVE n(k) AS (SELECT 1 UNION ALL SELECT k + 1 FROM n) SELECT * FROM n"
    with pytest.raises(Unsized, match="too long"):
        describe(pd.read_sql, endless, connection)


def test_what_another_connection_cannot_see(connection):
    with closing(sqlite3.connect(":memory:")) as memory, pytest.raises(Unsized, match="in memory"):
        describe(pd.read_sql, "SELECT 1", memory)
    with pytest.raises(Unsized, match="server"):
        describe(pd.read_sql, "SELECT 1", object())
    connection.execute("DELETE FROM trips WHERE id = 0")
    with pytest.raises(Unsized, match="changes"):
        describe(pd.read_sql, "SELECT * FROM trips", connection)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the cursor's query can't be found")
def test_fetchall_leaves_the_cursor_alone(connection):
    connection.execute("SELECT 1").fetchall()
    cursor = connection.execute("SELECT id, note FROM trips WHERE id < 5000")
    load = describe(cursor.fetchall)
    sample, real = load.sample(100), cursor.fetchall()
    assert load.rows == len(real) == 5_000
    assert len(sample) == 100
    assert set(sample) <= set(real)
    assert load.result_bytes(sample) == pytest.approx(5_000 * (8 + 64 + 32 + 64), rel=0.15)


def test_sqlalchemy(tmp_path):
    sqlalchemy = pytest.importorskip("sqlalchemy")
    engine = sqlalchemy.create_engine(f"sqlite:///{tmp_path}/t.db")
    trips(900).to_sql("trips", engine, index=False)
    for reader, sql, options in [
        (pd.read_sql, sqlalchemy.text("SELECT * FROM trips WHERE id > :n"), {"params": {"n": 9}}),
        (pd.read_sql, "trips", {}),
        (pd.read_sql_table, "trips", {"columns": ["fare"], "index_col": "id"}),
    ]:
        assert_stands_for(describe(reader, sql, engine, **options), reader(sql, engine, **options))
