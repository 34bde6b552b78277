"""Makes pandas' C parser count the fields of the row that begins a piece.

Before pandas 3.1 it compares each row with the one before, and so lets the first of a piece pass.
A row is checked when it is split into fields, so the remedy is to split a little past each cut.
"""

from __future__ import annotations

import io
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn

import pandas as pd

# Under a header of several lines, two rows pass unchecked.
_ROWS_AHEAD = 2


@cache
def misses_first_rows() -> bool:
    """Whether this pandas accepts too many fields in the row that begins a piece."""
    try:
        with pd.read_csv(io.StringIO("a\n1\n2\n3,4\n"), chunksize=2) as pieces:
            list(pieces)
    except pd.errors.ParserError:
        return False
    return True


class _SplitOnly(Exception):
    """Ends a read before anything is converted, which leaves its rows in the parser."""


class _StopConverting(dict[Any, Any]):
    """Converters that end a parse as soon as its rows have been split."""

    def get(self, *_: Any) -> NoReturn:  # type: ignore[override]
        raise _SplitOnly


def split_ahead(native: Any, rows: int) -> None:
    """Have a native reader split and check its next rows, and keep them for later reads."""
    converters, native.converters = native.converters, _StopConverting()
    try:
        with suppress(_SplitOnly, StopIteration):
            native.read(rows)
    finally:
        native.converters = converters


class RowChecker:
    """A native reader that, however small its pieces, checks the rows that a whole read checks.

    A whole read stops after ``nrows``, and has cuts of its own every ``cut_every`` rows.
    """

    def __init__(self, native: Any, cut_every: int | None = None, nrows: int | None = None) -> None:
        self._native, self._cut_every, self._nrows = native, cut_every, nrows
        self._done = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._native, name)

    def read(self, rows: int) -> Any:
        self._done += rows
        ahead = _ROWS_AHEAD
        if self._cut_every is not None:
            ahead = min(ahead, -self._done % self._cut_every)
        if self._nrows is not None:
            ahead = min(ahead, self._nrows - self._done)
        if ahead > 0:
            split_ahead(self._native, rows + ahead)
        return self._native.read(rows)
