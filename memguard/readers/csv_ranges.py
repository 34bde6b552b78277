"""A CSV cut into ranges of lines, each of which pandas reads as a file of its own, in threads.

A range is given the file's header, and has a number of lines that divides pandas' own pieces. It
counts only if it gives a row for each line, so a cut inside quotes or after a blank line is found.
"""

from __future__ import annotations

import codecs
import csv
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice, pairwise
from typing import Any, BinaryIO

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.host.address_space import address_room
from memguard.host.native import release_unused
from memguard.readers.csv_by_arrow import ArrowParser
from memguard.values import pandas_compat

MIN_FILE_BYTES = 16 * 1024**2
# With so much text a parser's buffers stay in the cache, and with so many rows it is worth opening.
RANGE_BYTES, LEAST_ROWS = 1280 * 1024, 1024
# What a thread holds for each field of its range, and what it reserves for its stack.
_BYTES_A_FIELD, _STACK = 48, 8 * 1024**2
# The share of the file's size that threads beyond the second may take.
_EXTRA_SHARE = 0.04
_MAX_THREADS = 16
# The ranges for each thread that may be read before their turn.
_AHEAD = 3
_LEAST_TRIES, _RANGES_A_TRY = 4, 10
_LARGEST_KEPT = 30 * 1024**2
# Free memory is handed back each time that the ranges to come have fallen by this factor.
_RELEASE_STEP = 0.7
_BLOCK = 256 * 1024
_LONGEST_HEAD = 16 * 1024**2
# In these a newline's byte is always a newline.
_ENCODINGS = ("ascii", "cp1252", "iso8859-1", "utf-8", "utf-8-sig")
_SERIAL_ONLY = ("comment", "converters", "dialect", "escapechar", "lineterminator", "nrows")


class CannotSplit(Exception):
    """Only a parser that sees every line can give the result, or say what is wrong."""


def can_split(path: str, size: int, options: Mapping[str, Any]) -> bool:
    """Whether lines from the middle of this file can be read alone, and that is worth doing."""
    skipped, compression = options.get("skiprows"), options.get("compression", "infer")
    header = options.get("header", "infer")
    return (
        size >= MIN_FILE_BYTES
        and cores() > 1
        and all(options.get(name) is None for name in _SERIAL_ONLY)
        and not options.get("memory_map")
        and (skipped is None or (pd.api.types.is_integer(skipped) and skipped >= 0))
        and not pd.api.types.is_list_like(header)
        # The warning gives a line's number.
        and options.get("on_bad_lines", "error") in ("error", "skip")
        and codecs.lookup(options.get("encoding") or "utf-8").name in _ENCODINGS
        and not isinstance(compression, Mapping)
        and not pandas_compat.may_be_compressed(path, compression)
    )


def cores() -> int:
    """The cores that Arrow would use, within pandas' own setting."""
    allowed = getattr(pd.options.mode, "max_threads", None)
    return int(min(pa.cpu_count(), allowed or _MAX_THREADS))


def range_rows(piece_rows: int, line_bytes: float) -> int:
    """The lines in a range: a power of two, as those in one of pandas' pieces are."""
    wanted = max(int(RANGE_BYTES / max(line_bytes, 1)), 1)
    return min(piece_rows, 2 ** (max(wanted, min(LEAST_ROWS, 4 * wanted)).bit_length() - 1))


def working_memory(size: int, fields: int, text: int) -> int:
    """The bytes beyond the frame, for a file whose ranges have so many fields and bytes."""
    each = _thread_bytes(fields, text)
    return _threads(size, each) * each


def _thread_bytes(fields: int, text: int) -> int:
    return _BYTES_A_FIELD * fields + 3 * text


def _threads(size: int, each: int) -> int:
    return min(2 + int(_EXTRA_SHARE * size / each), cores())


class Ranges:
    """A file's ranges. ``parse`` makes a frame of a header and some lines."""

    def __init__(
        self,
        path: str,
        options: Mapping[str, Any],
        rows: int,
        parse: Callable[[bytes], pd.DataFrame],
        *,
        by_arrow: bool,
    ) -> None:
        self._path, self._options, self._rows, self._parse = path, options, rows, parse
        with open(path, "rb") as file:
            lines = iter(lambda: file.readline(_LONGEST_HEAD), b"")
            self._head = b"".join(islice(lines, _head_lines(options)))
            self._first = next(lines, b"")
            self._cuts, self.most_rows = _cuts(file, len(self._head), rows)
        self._separator = options.get("delimiter") or options["sep"]
        self._arrow: ArrowParser | None = None
        # Each range that Arrow declines is parsed twice, so it gets only so many tries.
        self._arrow_tries = by_arrow * (_LEAST_TRIES + len(self._cuts) // _RANGES_A_TRY)
        self.position = 0

    def frames(self) -> Generator[pd.DataFrame, None, None]:
        """Each range's rows, in order. Raises ``CannotSplit`` at the first that is in doubt."""
        pool = None
        # pandas saves and restores the warning filters, which threads do out of turn.
        with warnings.catch_warnings():
            try:
                threads = self._plan()
                pool = ThreadPoolExecutor(threads, "memguard-csv")
                tasks = (
                    (end, pool.submit(self._read, at, end)) for at, end in pairwise(self._cuts)
                )
                running: deque[tuple[int, Future[pd.DataFrame]]] = deque(
                    islice(tasks, _AHEAD * threads)
                )
                next_release = len(self._cuts) * _RELEASE_STEP
                for to_come in reversed(range(len(self._cuts) - 1)):
                    running.extend(islice(tasks, 1))
                    # The threads' heaps may grow, but only into room that the frame takes later.
                    if to_come < next_release:
                        release_unused()
                        next_release = to_come * _RELEASE_STEP - 1
                    self.position = running[0][0]
                    yield running.popleft()[1].result()
            except MemoryError:
                raise
            except Exception as error:
                raise CannotSplit from error
            finally:
                if pool:
                    pool.shutdown(cancel_futures=True)

    def _plan(self) -> int:
        """Try the header on the first line, and give the number of threads."""
        self._fields = self._count_fields(self._first)
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always")
            model = self._parse(self._head + self._first)
        # A warning of the options would come again for each range.
        if len(model) != 1 or any(each.category is not ResourceWarning for each in heard):
            raise CannotSplit
        self._columns, size = model.columns, self._cuts[-1]
        longest = max(end - start for start, end in pairwise(self._cuts))
        each = _thread_bytes(self._rows * self._fields, longest)
        threads, frame = _threads(size, each), 8 * self.most_rows * model.shape[1]
        has_text = any(dtype.kind in "OU" for dtype in model.dtypes)
        # A thread maps about twice what it uses.
        if frame + size * has_text + threads * (2 * each + _STACK) > address_room():
            raise CannotSplit
        # Once malloc has freed a block this large, it keeps a range's buffers for the next one.
        np.empty(min(each, _LARGEST_KEPT), np.uint8)
        return threads

    def _read(self, start: int, end: int) -> pd.DataFrame:
        with open(self._path, "rb", buffering=0) as file:
            file.seek(start)
            text = file.read(end - start)
        if not text.isascii():  # pandas refuses bad bytes in columns that it skips, too.
            text.decode(self._options.get("encoding") or "utf-8")
        # A parser takes the table's width from its first row, and drops a byte-order mark there.
        is_marked = start and text.startswith(codecs.BOM_UTF8)
        if is_marked or self._count_fields(text[: text.find(b"\n") + 1 or None]) != self._fields:
            raise CannotSplit
        frame = self._frame_of(text)
        is_whole = len(frame) == self._rows
        if end == self._cuts[-1]:  # Blank lines may end it, but lone carriage returns add rows.
            is_whole = len(frame) <= self.most_rows - self._rows * (len(self._cuts) - 2)
        if not (is_whole and frame.columns.equals(self._columns)):
            raise CannotSplit
        return frame

    def _frame_of(self, text: bytes) -> pd.DataFrame:
        if (arrow := self._arrow) and (frame := arrow.parse(text)) is not None:
            return frame
        frame = self._parse(self._head + text)
        self._arrow_tries -= 1
        suits = self._arrow_tries > 0 and frame.shape[1] == self._fields and len(frame)
        self._arrow = (
            ArrowParser(frame, self._separator) if suits and ArrowParser.suits(frame) else None
        )
        return frame

    def _count_fields(self, line: bytes) -> int:
        options = self._options
        form = ("doublequote", "quotechar", "quoting", "skipinitialspace")
        given = {name: options[name] for name in form if name in options}
        return len(next(csv.reader([line.decode("latin-1")], delimiter=self._separator, **given)))


def _head_lines(options: Mapping[str, Any]) -> int:
    header = options.get("header", "infer")
    if header == "infer":
        header = 0 if options.get("names") is None else None
    return int((options.get("skiprows") or 0) + (0 if header is None else header + 1))


def _cuts(file: BinaryIO, start: int, lines: int) -> tuple[list[int], int]:
    """The offsets of every so many lines from ``start``, and of the end; and the lines in all."""
    cuts, count, end, is_ended = [start], 0, start, True
    for newlines in _newlines(file, start):
        found = int(np.count_nonzero(newlines))
        if found >= (wanted := lines - count % lines):
            cuts += (np.flatnonzero(newlines)[wanted - 1 :: lines] + end + 1).tolist()
        count, end, is_ended = count + found, end + len(newlines), bool(newlines[-1])
    return cuts + [end] * (cuts[-1] < end), count + (not is_ended)


def _newlines(file: BinaryIO, start: int) -> Iterator[Any]:
    block, found = np.empty(_BLOCK, np.uint8), np.empty(_BLOCK, bool)
    file.seek(start)
    while size := file.readinto(block):  # type: ignore[attr-defined]
        yield np.equal(block[:size], ord("\n"), out=found[:size])
