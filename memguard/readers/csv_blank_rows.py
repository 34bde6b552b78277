"""Rows of nothing but separators, which may be a spreadsheet's padding or rows of nulls."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import IO, Any

from memguard.values import pandas_compat


@contextmanager
def without_blank_rows(path: str, sep: str, options: Mapping[str, Any]) -> Iterator[Any]:
    """The text of a CSV, in which such rows are empty lines, which pandas skips.

    One between rows of data raises ``ValueError``, unless ``skip_blank_lines`` is given.
    """
    with pandas_compat.open_file(
        path,
        "r",
        encoding=options["encoding"],
        compression=options.get("compression", "infer"),
        errors=options.get("encoding_errors"),
    ) as handles:
        yield _BlankRowEraser(handles.handle, sep, options)


class _BlankRowEraser:
    """A text file that gives rows of only separators as empty lines."""

    def __init__(self, text: IO[str], sep: str, options: Mapping[str, Any]) -> None:
        self._text, self._sep, self._quote = text, sep, options.get("quotechar") or '"'
        self._blank = re.compile(rf"(?<![^\r\n])[{re.escape(sep)} ]+(?![^\r\n])")
        self._may_skip = "skip_blank_lines" in options or sep == " "
        above = (options.get("skiprows"), options.get("header"))
        self._title_lines = sum(count for count in above if isinstance(count, int))
        self._in_quotes = self._has_begun = False
        self._lines = 0
        # What to raise if more data follows. At the end of the file such rows are padding.
        self._doubt: ValueError | None = None

    def read(self, size: int = -1) -> str:
        return self._erase(self._text.read(size) + self._text.readline())

    def readline(self) -> str:
        return self._erase(self._text.readline())

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")

    def __next__(self) -> str:
        return next(iter(self))

    def fileno(self) -> int:
        return self._text.fileno()

    def _erase(self, block: str) -> str:
        kept, start = [], 0
        suspect = block.startswith(self._sep) or any(end + self._sep in block for end in "\n\r")
        for match in self._blank.finditer(block) if suspect else ():
            before = block[start : match.start()]
            self._advance(before)
            if not self._in_quotes and self._sep in match[0]:
                self._check(match[0])
            kept += [before, match[0] if self._in_quotes else " " * (self._sep != " ")]
            start = match.end()
        self._advance(block[start:])
        return "".join([*kept, block[start:]])

    def _advance(self, text: str) -> None:
        if self._doubt and text.strip():
            raise self._doubt
        self._in_quotes ^= bool(text.count(self._quote) % 2)
        self._has_begun = self._has_begun or bool(text.strip())
        self._lines += text.count("\n") or text.count("\r")

    def _check(self, row: str) -> None:
        if self._has_begun and self._lines >= self._title_lines and not self._may_skip:
            self._doubt = self._doubt or ValueError(
                f"line {self._lines + 1} is {row[:20]!r}, which could be padding or a row of nulls:"
                " pass skip_blank_lines=True to leave such rows out, or False to keep them."
            )
