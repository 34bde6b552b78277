"""SQLite, read by pandas or through a cursor. Any other database is a server, and is left alone."""

from __future__ import annotations

import gc
import sqlite3
from contextlib import closing
from itertools import pairwise
from typing import Any

from memguard.sizes import MB
from memguard.sources.arrow_cost import dimensions, ranged
from memguard.sources.calls import bind, local_path, quietly
from memguard.sources.load import Cost, Load, Unsized
from memguard.sources.parsed import ParsedLoad
from memguard.sources.runs import spread, stretched
from memguard.sources.sqlite_query import Query, quoted
from memguard.values.objects import deep_bytes

_SERVER = "it is a query to a database server, and a forecast never makes one"
_FRAME_OPTIONS = ("index_col", "coerce_float", "parse_dates", "dtype", "dtype_backend")
_START = 2 * MB
# What a `sqlite3.Row` adds to its tuple.
_ROW_OBJECT = 48
# The error in a frame's working memory, and in the size of fetched rows.
_FRAME_ERROR, _FETCH_ERROR = 1 / 8, 1 / 20


def _replay(names: list[str], rows: list[Any]) -> tuple[sqlite3.Connection, str]:
    """A database in memory, and a query of it that gives these rows as new objects."""
    connection = sqlite3.connect(":memory:")
    stored = [f"c{at}" for at in range(len(names))]
    connection.execute(f"CREATE TABLE sample ({', '.join(stored)})")
    connection.executemany(f"INSERT INTO sample VALUES ({', '.join('?' * len(names))})", rows)
    columns = (f"{column} AS {quoted(name)}" for column, name in zip(stored, names, strict=True))
    return connection, f"SELECT {', '.join(columns)} FROM sample"


def _row_bytes(rows: list[Any]) -> float:
    some = spread(rows, 200)
    seen: set[int] = set()
    # A row may be there twice, to make up the number.
    return sum(deep_bytes(row, seen) + 8 for row in some) / max(len(set(map(id, some))), 1)


class SqlFrameLoad(ParsedLoad):
    """A SQLite query that pandas reads into a frame."""

    def __init__(self, query: Query, options: dict[str, Any]) -> None:
        self.records, self.options = query, options
        self.rows, self.rows_error, self.basis = query.rows, query.error, query.basis
        self.from_metadata = query.counted
        self.row_bytes = max(1, round(_row_bytes(query.read(min(32, self.rows)))))
        self.chunk_rows = options.get("chunksize")

    def parse(self, rows: list[Any], **changes: Any) -> Any:
        import pandas as pd

        connection, sql = _replay(self.records.names, rows)
        options = {name: self.options[name] for name in _FRAME_OPTIONS if name in self.options}
        with closing(connection), quietly():
            return pd.read_sql_query(sql, connection, **options | changes)

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        self.prepare(1)
        rows, kept = self.result_rows, sum(column.objects for column in self.columns)
        tuples = rows * _row_bytes(self.kept) - kept
        # The values go into a matrix of pointers, then into columns, and then into blocks.
        arrays = sum(column.array for column in self.columns)
        working = tuples + 8 * rows * len(self.columns) + arrays + _START
        cause = f"{dimensions(rows, len(self.columns))}, fetched as Python tuples first"
        return ranged(
            result_bytes, working, working * _FRAME_ERROR, cause, retained=tuples / 2 * bool(kept)
        )


class FetchLoad(Load):
    """A SQLite cursor's ``fetchall``."""

    def __init__(self, query: Query, row_factory: Any) -> None:
        self.query, self.row_factory = query, row_factory
        self.rows, self.rows_error, self.basis = query.rows, query.error, query.basis
        self.from_metadata = query.counted
        self._each = _row_bytes(query.read(min(256, self.rows))) + _ROW_OBJECT * bool(row_factory)
        self.row_bytes = max(1, round(self._each))

    def sample(self, count: int) -> Any:
        count = min(count, self.rows)
        rows = self.query.read(count)
        connection, sql = _replay(self.query.names, [rows[k] for k in stretched(len(rows), count)])
        with closing(connection):
            connection.row_factory = self.row_factory
            return connection.execute(sql).fetchall()

    def result_bytes(self, sample: Any) -> int | None:
        return round(self.rows * self._each) if self.row_factory in (None, sqlite3.Row) else None

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        cause = f"{dimensions(self.rows, len(self.query.names))}, as Python objects"
        return ranged(result_bytes, 0, result_bytes * _FETCH_ERROR, cause)


def _file_of(connection: Any) -> str:
    """The file behind a sqlite3 connection, or a SQLAlchemy engine, connection or address."""
    if isinstance(connection, sqlite3.Connection):
        if connection.in_transaction:
            raise Unsized("the connection has changes that another connection can't see yet")
        # This reads the connection's own list, and nothing from the database.
        with closing(sqlite3.Cursor(connection)) as cursor:
            path = cursor.execute("PRAGMA database_list").fetchone()[2]
    elif isinstance(connection, str) and connection.startswith("sqlite"):
        path = connection.partition(":///")[2].partition("?")[0]
    elif type(connection).__module__.startswith("sqlalchemy."):
        address = connection.engine.url
        if address.get_backend_name() != "sqlite":
            raise Unsized(_SERVER)
        path = address.database
    else:
        raise Unsized(_SERVER)
    if not path or path == ":memory:":
        raise Unsized("a database in memory can't be opened a second time")
    return local_path(path)


def read_sql(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    path = _file_of(options["con"])
    sql: Any = options.get("sql", options.get("table_name"))
    if not isinstance(sql, str):
        literal = {"literal_binds": not options.get("params")}
        sql = str(sql.compile(compile_kwargs=literal))
    elif "table_name" in options or len(sql.split()) == 1:
        index = options.get("index_col") or []
        names = options.get("columns") and [
            *([index] if isinstance(index, str) else index),
            *options["columns"],
        ]
        sql = f"SELECT {', '.join(map(quoted, names)) if names else '*'} FROM {quoted(sql)}"
    return SqlFrameLoad(Query(path, sql, options.get("params")), options)


def _pending_sql(cursor: sqlite3.Cursor) -> str:
    """A cursor doesn't tell its query, but its connection caches each statement under its text."""
    statements = [held for held in gc.get_referents(cursor) if type(held).__name__ == "Statement"]
    for cache in gc.get_referents(cursor.connection):
        for key, value in pairwise(gc.get_referents(cache) if hasattr(cache, "cache_info") else []):
            if isinstance(key, str) and any(value is statement for statement in statements):
                return key
    raise Unsized("the cursor doesn't tell its query")


def fetchall(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    cursor = args[0] if args else function.__self__
    sql = _pending_sql(cursor)
    return FetchLoad(Query(_file_of(cursor.connection), sql, None), cursor.row_factory)
