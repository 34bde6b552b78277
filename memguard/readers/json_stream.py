"""``pd.read_json(lines=True)`` in pieces.

pandas decides a column's type, date format and time unit from all its values. So every piece is
parsed together with witnesses: the few lines of the file that have changed a decision.
"""

from __future__ import annotations

import io
from collections.abc import Generator, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from memguard.readers.calls import Rereadable, position_in, quiet
from memguard.readers.long_integers import first_rounded, is_typed
from memguard.readers.parts import UNKNOWN_PANDAS, Dtype, NotLean, arrays_of, first_valid
from memguard.readers.streams import Number, Seen, Stream
from memguard.values import pandas_compat

PIECE_TEXT = 1024**2
_FILE_OPTIONS = ("encoding", "encoding_errors", "compression", "storage_options", "nrows")
# Lines found by search, each of which costs a dozen small parses.
_MAX_SEARCHES = 300

# A line's number and text.
Line = tuple[int, str]


def check_options(options: Mapping[str, Any]) -> None:
    """Raise ``NotLean`` for options that rule out reading in pieces."""
    if not pandas_compat.can_stream_json():
        raise NotLean(UNKNOWN_PANDAS)
    if not options.get("lines") or options.get("chunksize") is not None:
        raise NotLean("it is not a whole read with lines=True")
    defaults = {"typ": ("frame",), "engine": ("ujson",), "orient": (None, "records", "columns")}
    for name, allowed in defaults.items():
        if options.get(name, allowed[0]) not in allowed:
            raise NotLean(f"{name}={options[name]!r} can't be used on pieces")
    limit, dtype = options.get("nrows"), options.get("dtype")
    if limit is not None and not (isinstance(limit, int) and limit > 0):
        raise NotLean("nrows= is not a positive number")
    if "category" in map(str, dtype.values() if isinstance(dtype, Mapping) else [dtype]):
        raise NotLean("categories can't be gathered from pieces of JSON")


class JsonStream(Stream):
    """A file of JSON lines, as frames."""

    unit = "B"
    has_optional_columns = parses_integers_as_floats = True

    def __init__(self, source: Any, options: Mapping[str, Any], max_rows: int | None = None):
        check_options(options)
        self._limit = options.get("nrows")
        self._source = Rereadable(source)
        self.name, self.size = self._source.name, self._source.size
        self._file_options = {
            "encoding": options.get("encoding"),
            "errors": options.get("encoding_errors", "strict"),
            "compression": options.get("compression", "infer"),
            "storage_options": options.get("storage_options"),
        }
        self._options = {k: v for k, v in options.items() if k not in _FILE_OPTIONS}
        self._max_rows = max_rows
        self._witnesses: dict[int, str] = {}
        self._verdict = pd.DataFrame()  # the witnesses, parsed by themselves
        self._searches = 0
        self._warned = False

    def frames(self) -> Generator[pd.DataFrame, None, None]:
        first = True
        with self._lines() as (file, numbered):
            for lines in self._pieces(numbered):
                self.position = position_in(file)
                with _naming_the_bad_line(lines):
                    frame = self._parse(lines)
                if self._differs(frame):
                    frame = self._call_witnesses(lines, frame)
                    self.stale |= not first
                if not self._warned:
                    self._warned, frame = True, self._parse(lines, aloud=True)
                first = False
                yield frame.iloc[len(self._witnesses) :]
        if first:
            raise NotLean("it has no rows")

    def numbers(self, labels: list[Hashable]) -> Generator[tuple[Number, ...], None, None]:
        with self._lines() as (_, lines):
            for _, text in lines:
                record = pandas_compat.parse_json(text, precise_float=True)
                if isinstance(record, list):
                    record = {str(k): value for k, value in enumerate(record)}
                yield tuple(_number(record.get(str(label))) for label in labels)

    def is_typed(self, label: Hashable) -> bool:
        return is_typed(label, self._options)

    def rewind(self) -> None:
        self._source.rewind()

    def settle(self, survey: list[Seen]) -> list[Dtype] | None:
        return list(self._verdict.dtypes)

    @contextmanager
    def _lines(self) -> Iterator[tuple[Any, Iterator[Line]]]:
        """The open file, and its lines that aren't blank."""
        with (
            self._source.rewound() as source,
            pandas_compat.open_file(source, "r", **self._file_options) as handles,
        ):
            # `readline` leaves an open file able to tell and seek, which iterating doesn't.
            lines = islice(iter(handles.handle.readline, ""), self._limit)
            yield handles.handle, (line for line in enumerate(lines) if not line[1].isspace())

    def _pieces(self, lines: Iterable[Line]) -> Iterator[list[Line]]:
        piece: list[Line] = []
        size = 0
        for line in lines:
            piece.append(line)
            size += len(line[1])
            if size >= PIECE_TEXT or len(piece) == self._max_rows:
                yield piece
                piece, size = [], 0
        if piece:
            yield piece

    def _parse(self, lines: list[Line], *, aloud: bool = False) -> pd.DataFrame:
        """The witnesses, and then ``lines``."""
        texts = [text for _, text in (*sorted(self._witnesses.items()), *lines)]
        with quiet(not aloud):
            frame = pd.read_json(io.StringIO("\n".join(texts)), **self._options)
        if len(frame) != len(texts):
            raise NotLean("it doesn't have one record on each line")
        return frame

    def _differs(self, frame: pd.DataFrame) -> bool:
        """Whether a piece changes how the witnesses are read, or has a column's first value."""
        if not self._witnesses or not frame.iloc[: len(self._verdict)].equals(self._verdict):
            return True
        return bool(self._first_values(frame))

    def _first_values(self, frame: pd.DataFrame) -> set[int]:
        """The rows of a piece with a column's first value, or first integer that floats round."""
        arrays = arrays_of(frame)
        rows = [first_valid(values) for values in arrays]
        # One 2.0 anywhere sends a whole column of integers through floats and back.
        rows += [first_rounded(v, np.float64) for v in arrays if v.dtype.kind in "iu"]
        count = len(self._witnesses)
        return {row - count for row in rows if row is not None and row >= count}

    def _call_witnesses(self, lines: list[Line], frame: pd.DataFrame) -> pd.DataFrame:
        found = [lines[row] for row in self._first_values(frame)]
        if not self._witnesses or len(frame.columns) != len(self._verdict.columns):
            found += _with_new_keys(lines, self._witnesses.values()) or lines[:1]
        while True:
            self._witnesses.update(found)
            self._verdict = self._parse([])
            frame = self._parse(lines)
            if not self._differs(frame):
                return frame
            found = [self._culprit(lines)]

    def _culprit(self, lines: list[Line]) -> Line:
        """The first line that changes a decision, which is most often near the start."""
        self._searches += 1
        start, size = 0, 16
        while start < len(lines) and self._searches <= _MAX_SEARCHES:
            suspects = lines[start : start + size]
            if self._differs(self._parse(suspects)):
                while (half := len(suspects) // 2) > 0:
                    early = self._differs(self._parse(suspects[:half]))
                    suspects = suspects[:half] if early else suspects[half:]
                if suspects[0][0] not in self._witnesses:
                    return suspects[0]
                break
            start, size = start + size, size * 4
        raise NotLean("the types of its columns don't settle")


@contextmanager
def _naming_the_bad_line(lines: list[Line]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        for number, text in lines:
            try:
                pandas_compat.parse_json(text)
            except ValueError:
                error.args = (f"{error}. Line {number + 1} is not a JSON record: {text[:60]!r}",)
                break
        raise


def _with_new_keys(lines: list[Line], witnesses: Iterable[str]) -> list[Line]:
    """The lines where a key first appears, which give the columns their order."""
    known = {key for text in witnesses for key in _keys(text)}
    found = []
    for line in lines:
        if not known.issuperset(keys := _keys(line[1])):
            known.update(keys)
            found.append(line)
    return found


def _number(value: Any) -> Number:
    """A value of a numeric column, which may be written in quotes."""
    if isinstance(value, str):
        with suppress(ValueError):
            return int(value)
        value = float(value)
    return None if value is None or value != value else value


def _keys(text: str) -> Iterable[Any]:
    record = pandas_compat.parse_json(text)
    return record if isinstance(record, dict) else ()
