"""A query's rows and their number, from a separate read-only connection to a SQLite file."""

from __future__ import annotations

import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from memguard.sources.load import Unsized
from memguard.sources.runs import run_lengths, run_starts, stretched

_SECONDS = 0.5
# A table with more rows than this is not counted, but sampled by its rowids.
_COUNTED_ROWS = 200_000
_FILTERED_ROWS = 50_000
# An estimate needs this many rows that pass, and has this error besides that of sampling.
_FEWEST_PASSED, _LEAST_ERROR = 100, 0.05
# A query that lets a smaller share through is sampled from its start.
_LEAST_PASSING = 0.02
_RECURSIVE = 33
_READS = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, _RECURSIVE}
# With any of these, a share of the table doesn't give the same share of the result.
_NOT_ROW_BY_ROW = re.compile(
    r"\b(group|distinct|limit|join|over|rowid|main)\b|\bselect\b.*\bselect\b"
    r"|\b(count|sum|total|avg|min|max|group_concat)\s*\(|\bfrom\s+[^,()]+,(?!.*\bfrom\b)",
    re.IGNORECASE | re.DOTALL,
)


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Query:
    """One SELECT. It has the interface of ``Records``."""

    def __init__(self, path: str, sql: str, parameters: Any) -> None:
        self.path, self.sql = path, sql.strip().rstrip(";")
        self.parameters = () if parameters is None else parameters
        self.error, self.basis = 0.0, "a count and a sample of the query's rows"
        self.counted = True
        self._table: tuple[str, int, int] | None = None
        self._passing = 1.0
        with self._connected() as connection:
            tables = self._check(connection)
            if len(tables) == 1 and not _NOT_ROW_BY_ROW.search(self.sql):
                self._table = _rowid_range(connection, *tables)
            large = self._table is not None and self._table[2] > _COUNTED_ROWS
            self.rows = self._estimate(connection) if large else self._count(connection)
            if self._table and not large:
                self._passing = self.rows / self._table[2]

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        # To read in WAL mode SQLite creates files beside the database, unless it is immutable.
        journals = (f"{self.path}-wal", f"{self.path}-journal")
        busy = any(os.path.exists(name) and os.path.getsize(name) for name in journals)
        address = Path(self.path).absolute().as_uri() + ("?mode=ro" if busy else "?immutable=1")
        deadline = time.thread_time() + _SECONDS
        try:
            with closing(sqlite3.connect(address, uri=True, timeout=0.05)) as connection:
                connection.execute("PRAGMA temp_store = MEMORY")
                connection.set_progress_handler(lambda: time.thread_time() > deadline, 2_000)
                yield connection
        except sqlite3.Error as error:
            if time.thread_time() > deadline:
                raise Unsized("the query takes too long to count its rows") from None
            raise Unsized(f"the query can't be tried on another connection: {error}") from None

    def _check(self, connection: sqlite3.Connection) -> set[str]:
        """Make sure that the statement only reads, and give the tables and views that it reads."""
        tables = set()

        def allow(action: int, table: str | None, *details: str | None) -> int:
            if action == sqlite3.SQLITE_READ and table:
                tables.add(table)
            return sqlite3.SQLITE_OK if action in _READS else sqlite3.SQLITE_DENY

        connection.set_authorizer(allow)
        connection.execute(f"EXPLAIN {self.sql}", self.parameters).close()
        connection.set_authorizer(lambda *_: sqlite3.SQLITE_OK)
        return tables

    def _count(self, connection: sqlite3.Connection) -> int:
        counting = f"SELECT count(*) FROM (\n{self.sql}\n)"
        return int(connection.execute(counting, self.parameters).fetchone()[0])

    def _narrow(self, connection: sqlite3.Connection, rowids: int) -> int:
        """Hide the table behind a temporary view of runs of its rows, and give their number."""
        assert self._table
        name, first, span = self._table
        runs = zip(run_starts(span), run_lengths(min(rowids, span)), strict=True)
        select = f"SELECT * FROM main.{quoted(name)} WHERE rowid BETWEEN"
        parts = [f"{select} {first + start} AND {first + start + n - 1}" for start, n in runs]
        connection.execute(f"CREATE TEMP VIEW {quoted(name)} AS {' UNION ALL '.join(parts)}")
        return min(rowids, span)

    def _estimate(self, connection: sqlite3.Connection) -> int:
        assert self._table
        looked_at = self._narrow(connection, _FILTERED_ROWS)
        passed = self._count(connection)
        if passed < _FEWEST_PASSED:
            # Too few to go by. A selective query is often quick, through an index.
            connection.execute(f"DROP VIEW temp.{quoted(self._table[0])}")
            self._table = None
            return self._count(connection)
        self._passing = passed / looked_at
        self.error = 0.0 if passed == looked_at else min(1.0, _LEAST_ERROR + 2 / passed**0.5)
        self.basis, self.counted = "the query, run on a sample of its table", False
        return round(self._table[2] * self._passing)

    def read(self, count: int) -> list[Any]:
        with self._connected() as connection:
            if self._table and 0 < count < self.rows and self._passing > _LEAST_PASSING:
                self._narrow(connection, round(count / self._passing))
            cursor = connection.execute(self.sql, self.parameters)
            self.names = [column[0] for column in cursor.description]
            rows = cursor.fetchmany(2 * count if self._table else count) if count else []
        return [rows[at] for at in stretched(len(rows), count)] if len(rows) > count else rows


def _rowid_range(connection: sqlite3.Connection, table: str) -> tuple[str, int, int] | None:
    """The table, its first rowid and how many there could be, if they lie close together."""
    try:
        first, last = (
            connection.execute(f"SELECT {end}(rowid) FROM {quoted(table)}").fetchone()[0]
            for end in ("min", "max")
        )
        if first is None:
            return None
        early = f"SELECT count(*) FROM {quoted(table)} WHERE rowid BETWEEN ? AND ? + 99"
        middle = (first + last) // 2
        found = connection.execute(early, (middle, middle)).fetchone()[0]
    except sqlite3.OperationalError:
        # A table WITHOUT ROWID.
        return None
    return (table, first, last - first + 1) if found >= 50 else None
