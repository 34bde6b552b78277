"""What ``read_csv``'s options say about a text: its dialect, its header and the rows skipped."""

from __future__ import annotations

import csv
import numbers
from bisect import bisect_left
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np

from memguard.sources.lines import Splitter, each
from memguard.sources.load import Unsized
from memguard.sources.text import TextFile

# Skipped lines are stepped over one by one up to here; beyond it their place is estimated.
_WALKED_LINES = 2_000
_ROWS_TRIED = 4_000


def _byte(character: object) -> bytes:
    return character.encode()[:1] if isinstance(character, str) else b""


def separator_of(options: dict[str, Any], default: str) -> Any:
    """The separator as pandas understands it. None asks pandas to guess."""
    if options.get("delim_whitespace") is True:
        return r"\s+"
    if options.get("delimiter") is not None:
        return options["delimiter"]
    separator = options.get("sep", default)
    return separator if separator is None or isinstance(separator, str) else default


def splitter_for(text: TextFile, options: dict[str, Any], default_separator: str) -> Splitter:
    dialect = options.get("dialect")
    if dialect is not None:
        dialect = csv.get_dialect(dialect) if isinstance(dialect, str) else dialect
        names = ("delimiter", "quotechar", "escapechar", "quoting")
        options = options | {name: getattr(dialect, name) for name in names}
    head = text.read(0, 2**16)
    old_mac = b"\r" in head and b"\n" not in head
    separator = separator_of(options, default_separator)
    if separator is None:
        separator = max(",;\t|", key=lambda candidate: head.count(candidate.encode()))
    # pandas splits on a regular expression without regard to quotes.
    by_pattern = len(separator) > 1 and separator != r"\s+"
    unquoted = by_pattern or options.get("quoting") == csv.QUOTE_NONE
    return Splitter(
        newline=_byte(options.get("lineterminator")) or (b"\r" if old_mac else b"\n"),
        separator=b" " if separator == r"\s+" else separator.encode(),
        quote=b"" if unquoted else _byte(options.get("quotechar", '"')),
        escape=_byte(options.get("escapechar")),
        comment=_byte(options.get("comment")),
        keep_blank=not options.get("skip_blank_lines", True),
    )


def _header_rows(options: dict[str, Any]) -> int:
    header = options.get("header", "infer")
    if isinstance(header, str):
        return 0 if isinstance(options.get("names"), Collection) else 1
    return 0 if header is None else int(np.max(header)) + 1


class Shape:
    """The header's records, where the rows start, and which of them ``skiprows`` leaves."""

    def __init__(self, text: TextFile, splitter: Splitter, options: dict[str, Any]) -> None:
        skiprows: Any = options.get("skiprows")
        # pandas turns a list of lines to skip into a set, which can outweigh the frame.
        self.listed = len(skiprows) if isinstance(skiprows, Collection) else 0
        if skiprows is None or isinstance(skiprows, numbers.Integral):
            skiprows = range(int(skiprows or 0))
        elif not callable(skiprows) and not isinstance(skiprows, Collection):
            raise Unsized("skiprows is an iterator, which a forecast would use up")
        elif not callable(skiprows) and not isinstance(skiprows, range):
            skiprows = np.fromiter(skiprows, np.int64, len(skiprows))
        self.footer = int(options.get("skipfooter") or 0)
        self.header: list[bytes] = []
        self.first_row, self.start = b"", 0
        # Rows skipped in one stretch after the header, and the share kept of those after them.
        self.skip, self.share, self.share_error = 0, 1.0, 0.0
        self._scattered: Any = range(0)
        skipped = skiprows if callable(skiprows) else skiprows.__contains__
        line = self._line = self._read_header(text, splitter, skipped, _header_rows(options))
        self.fields = max(0, splitter.shape(self.first_row)) + 1
        if callable(skiprows):
            self._try_lines(skipped, text.size // (len(self.first_row) + 1))
        elif isinstance(skiprows, range) and skiprows.step == 1 and skiprows.start <= line:
            self.skip = max(0, skiprows.stop - line)
        else:
            self._scattered = skiprows

    def _read_header(
        self, text: TextFile, splitter: Splitter, skipped: Callable[[int], Any], rows: int
    ) -> int:
        """Returns the number of the first line after the header."""
        line = 0
        for record in each(text, splitter):
            self.first_row = record
            if len(self.header) >= rows:
                break
            # After a long stretch of skipped lines, pandas takes a row like any other for a header.
            if splitter.rows([record]) and (line >= _WALKED_LINES or not skipped(line)):
                self.header.append(record)
            self.start += len(record) + 1
            line += 1
        return line

    def _try_lines(self, skipped: Callable[[int], Any], lines: int) -> None:
        # At random, since an even step could fall in with a rule such as `line % 100`.
        tried: Sequence[int] = range(lines)
        if lines > _ROWS_TRIED:
            tried = np.random.default_rng(0).integers(0, lines, _ROWS_TRIED).tolist()
        kept = sum(not skipped(self._line + line) for line in tried)
        self.share = max(kept, 0.5) / max(len(tried), 1)
        self.share_error = min(1.0, 2 * float(np.sqrt(max(0, 1 - self.share) / max(kept, 1))))

    def rows_to_cover(self, nrows: int | None) -> int | None:
        """How many rows of the text, at most, hold the first ``nrows`` that are kept."""
        return None if nrows is None else int(np.ceil(nrows / self.share)) + len(self._scattered)

    def rows_kept(self, rows: int, nrows: int | None) -> int:
        listed, end = self._scattered, self._line + rows
        if isinstance(listed, range):
            ordered = listed if listed.step > 0 else listed[::-1]
            dropped = bisect_left(ordered, end) - bisect_left(ordered, self._line)
        else:
            dropped = int(np.count_nonzero((listed >= self._line) & (listed < end)))
        kept = max(0, round((rows - dropped) * self.share) - self.footer)
        return kept if nrows is None else min(kept, nrows)
