"""``pd.read_csv`` in pieces."""

from __future__ import annotations

import io
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import Any, cast

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from memguard.readers import csv_ranges
from memguard.readers.calls import Rereadable, local_file, position_in, quiet
from memguard.readers.csv_bad_rows import RowChecker, misses_first_rows
from memguard.readers.csv_by_arrow import is_plain
from memguard.readers.csv_columns import present_in, skim_others
from memguard.readers.csv_types import NEVER_A_DATE, CsvSeen, CsvTypes
from memguard.readers.parts import UNKNOWN_PANDAS, Array, Dtype, NotLean, index_over, series_of
from memguard.readers.streams import Number, Seen, SettledTypes, Stream
from memguard.readers.text_sharing import share_across_pieces
from memguard.sources.csv_cost import parallel_workers, piece_rows
from memguard.sources.dialect import read_head
from memguard.values import pandas_compat

PIECE_TEXT = 24 * 1024**2
_PARSED_A_FIELD = 16
_WHOLE_ONLY = ("chunksize", "iterator", "skipfooter", "keep_date_col", "date_parser", "verbose")
_NOT_DATES = {"", "NaT", "nat", "NAT", "nan", "NaN", "NAN", "now", "today"}


def check_options(options: Mapping[str, Any]) -> None:
    """Raise ``NotLean`` for options that rule out reading in pieces."""
    if not pandas_compat.can_stream_csv():
        raise NotLean(UNKNOWN_PANDAS)
    for name in _WHOLE_ONLY:
        if options.get(name):
            raise NotLean(f"{name}= can't be used on pieces")
    if options.get("engine") == "pyarrow":
        raise NotLean("the pyarrow engine reads whole files only")
    if options.get("nrows") is not None and not pd.api.types.is_integer(options["nrows"]):
        raise NotLean("nrows= is not a whole number")
    if options.get("nrows") is not None and options["nrows"] <= 0:
        raise NotLean("no rows are asked for")
    dates = options.get("parse_dates")
    nested = isinstance(dates, list) and any(isinstance(item, list) for item in dates)
    if nested or isinstance(dates, dict):
        raise NotLean("parse_dates= joins columns")


def line_bytes(source: Any, options: Mapping[str, Any]) -> float:
    """The mean length of a line at the head of a file; 0 where there is no telling."""
    with suppress(Exception):  # pandas will say what is wrong with the file
        if isinstance(source, str | os.PathLike):
            head = read_head(source, options.get("compression", "infer"))
            return len(head) / max(head.count(b"\n"), head.count(b"\r"), 1)
    return 0.0


class CsvStream(Stream):
    """Cuts the file where pandas itself does, so that a column of mixed types comes out the same.

    Pieces are smaller where lines are long or ``max_rows`` asks, unless types turn out to be mixed.
    With ``columns`` every row is still checked, and only those columns are kept.
    """

    unit = "B"
    rounds_as_pandas = True

    def __init__(
        self,
        source: Any,
        options: Mapping[str, Any],
        reader: Callable[..., Any] | None = None,
        max_rows: int | None = None,
        opener: Callable[[], AbstractContextManager[Any]] | None = None,
        columns: Sequence[Hashable] | None = None,
    ) -> None:
        check_options(options)
        self._source = Rereadable(source)
        self._open = opener or self._source.rewound
        self._path = None if opener else local_file(source)
        self._reader = reader or pd.read_csv
        self._options = dict(options)
        self._columns = columns
        self.name, self.size = self._source.name, self._source.size
        self._line_bytes = line_bytes(source, options)
        longest = int(PIECE_TEXT / max(self._line_bytes, 1)) + 1
        self._max_rows = min(longest, max_rows or longest)
        self.types = CsvTypes(self._options, self._has_decimals, self._parallel_range)
        self.types.rounds_as_pandas = self.rounds_as_pandas
        self._given = dict(options)
        self._dates_pinned = False
        self._may_split = True
        # The rows in each of pandas' own pieces, during a pass whose pieces divide them.
        self._piece_rows: int | None = None
        self._passes = self._rows = 0

    def frames(self) -> Generator[pd.DataFrame, None, None]:
        if not self._dates_pinned:
            self._pin_date_formats()
        self._passes += 1
        self._rows = self.types.pieces = 0
        self.most_rows = self._piece_rows = None
        with self._parser(self._options) as (parser, rows):
            pieces = (
                self._in_threads(parser) if self._splits(parser) else self._in_turn(parser, rows)
            )
            with closing(pieces):
                for frame in pieces:
                    self._rows += len(frame)
                    self.types.pieces += 1
                    yield frame
                    del frame

    def texts(self, labels: list[Hashable]) -> Generator[tuple[str | None, ...], None, None]:
        """The rows of some columns as they are written, with None for a null."""
        dtype = {**(self._options.get("dtype") or {}), **dict.fromkeys(labels, object)}
        with self._parser({**self._options, "dtype": dtype}) as (parser, rows):
            while True:
                with quiet():
                    frame = _next_piece(parser, rows)
                if frame is None:
                    return
                arrays = dict(zip(self._labels(frame), self.arrays(frame), strict=True))
                columns = (np.where(pd.isna(arrays[k]), None, arrays[k]) for k in labels)  # type: ignore[call-overload]
                yield from zip(*columns, strict=True)

    def numbers(self, labels: list[Hashable]) -> Generator[tuple[Number, ...], None, None]:
        marks = self._options.get("thousands") or "", self._options.get("decimal", ".")
        for row in self.texts(labels):
            yield tuple(None if text is None else _number(str(text), *marks) for text in row)

    def is_typed(self, label: Hashable) -> bool:
        return self.types.is_typed(label)

    def unseen(self, frame: pd.DataFrame) -> list[Seen]:
        nulls = self.types.null_texts()
        return [
            CsvSeen(
                column.label,
                column.in_index,
                position=lambda: self.position,
                piece_rows=self._piece_rows,
                null_texts=None if self.is_typed(column.label) else nulls,
            )
            for column in super().unseen(frame)
        ]

    def piece_size(self) -> tuple[int, int]:
        """About how many values that are kept, and bytes of text a piece has."""
        if self.size is None:  # Looking at an open file would move it.
            return 2**19, 2**22
        with quiet(), self._parser(self._options) as (parser, rows):
            width = len(pandas_compat.engine_of(parser).orig_names)
        # Compression hides the number of lines, but seldom by more than ten times.
        most = int(10 * self.size / max(self._line_bytes, 1))
        rows = min(rows, most, self._options.get("nrows") or rows)
        return rows * width, int(rows * self._line_bytes)

    def working_memory(self) -> int:
        """The bytes that a pass needs beyond the pieces that are kept."""
        if self.size is not None:
            with quiet(), self._parser(self._options) as (parser, _):
                if self._splits(parser):
                    rows, width = self._range_shape(parser)
                    text = int(rows * self._line_bytes)
                    return csv_ranges.working_memory(self.size, rows * width, text)
        values, text = self.piece_size()
        return _PARSED_A_FIELD * values + text

    def known_layout(self) -> SettledTypes | None:
        given = self._options.get("dtype")
        open_options = ("parse_dates", "date_format", "converters")
        if not given or any(self._options.get(name) for name in open_options):
            return None
        with quiet(), self._parser(self._options) as (parser, _):
            head = _next_piece(parser, 1)
        if head is None or not len(head) or self.indexed:
            return None
        head = self._kept(head)
        asked = [given.get(c) if isinstance(given, Mapping) else given for c in head.columns]
        for dtype in asked:
            if dtype is None or getattr(pd.api.types.pandas_dtype(dtype), "categories", 0) is None:
                return None
        seen = self.unseen(head)
        for column, values in zip(seen, self.arrays(head), strict=True):
            column.note(values, valid=True)
        return SettledTypes(head.columns, [], list(head.dtypes), pd.RangeIndex(sys.maxsize), seen)

    def rewind(self) -> None:
        self._source.rewind()

    def settle(self, survey: list[Seen]) -> list[Dtype] | None:
        return self.types.settle(cast("list[CsvSeen]", survey))

    def index_of(self, levels: list[Array], names: list[Hashable]) -> pd.Index:
        given = self._options.get("dtype")
        typed = [name in given if isinstance(given, Mapping) else bool(given) for name in names]
        indexes = [
            # pandas 3 makes a range of evenly spaced integers, unless it was given their dtype.
            pandas_compat.csv_index(level, name)
            if level.dtype.kind == "i" and not fixed
            else pd.Index(level, dtype=level.dtype, name=name, copy=False)
            for level, name, fixed in zip(levels, names, typed, strict=True)
        ]
        return index_over(indexes)

    @contextmanager
    def _parser(self, options: Mapping[str, Any]) -> Generator[tuple[Any, int], None, None]:
        """pandas' reader, and the rows to ask it for."""
        with ExitStack() as stack:
            source = stack.enter_context(self._open())
            with quiet(self._passes != 1):
                parser = stack.enter_context(self._new_parser(options, source))
            engine = pandas_compat.engine_of(parser)
            native = pandas_compat.native_reader(engine)
            # The Python engine holds every field as an object.
            rows = piece_rows(4 * len(engine.orig_names) if native is None else native.table_width)
            implicit = pandas_compat.has_implicit_index(engine)
            given = options.get("index_col")
            self.indexed = implicit or (given is not None and given is not False)
            self.indexed &= not (isinstance(given, list | tuple) and not given)
            types = self.types
            types.names, types.c_parser = list(engine.orig_names), native is not None
            types.infers_by_piece = native is not None and bool(engine.low_memory)
            size = rows if types.needs_pandas_cuts else min(rows, self._max_rows)
            types.cut_as_pandas = size == rows
            other_cuts = not (types.cut_as_pandas and types.infers_by_piece)
            checks_cuts = native is not None and other_cuts and misses_first_rows()
            if native is not None:
                pandas_compat.piece_at_a_time(engine)
            if checks_cuts:
                cut_every = rows if types.infers_by_piece else None
                if cut_every:  # No piece may span one of pandas' cuts, which are powers of two.
                    size = 2 ** (int(size).bit_length() - 1)
                checker = RowChecker(native, cut_every, options.get("nrows"))
                pandas_compat.replace_native_reader(engine, checker)
            yield parser, size

    def _new_parser(self, options: Mapping[str, Any], source: Any) -> Any:
        parser = self._reader(source, **{**options, "iterator": True})
        if pandas_compat.engine_of(parser) is None:
            parser.close()
            raise NotLean(UNKNOWN_PANDAS)
        if self._columns is not None:
            skim_others(parser, self._columns, options)
        return parser

    def _kept(self, frame: pd.DataFrame) -> pd.DataFrame:
        return frame if self._columns is None else present_in(frame, self._columns)

    def _in_turn(self, parser: Any, rows: int) -> Generator[pd.DataFrame, None, None]:
        while True:
            with quiet(self._passes > 1):
                frame = _next_piece(parser, rows)
            if frame is None:
                return
            frame, self.position = self._kept(frame), position_in(parser.handles.handle)
            yield frame
            del frame

    def _in_threads(self, parser: Any) -> Generator[pd.DataFrame, None, None]:
        (rows, width), types = self._range_shape(parser), self.types
        types.cut_as_pandas = types.needs_pandas_cuts
        is_whole = not self.indexed and self._columns is None
        by_arrow = is_whole and not types.cut_as_pandas and is_plain(self._options)
        options = {"sep": "\t" if self._reader is pd.read_table else ",", **self._options}
        ranges = csv_ranges.Ranges(str(self._path), options, rows, self._parse, by_arrow=by_arrow)
        self.most_rows, self._piece_rows = ranges.most_rows, piece_rows(width)
        try:
            with closing(ranges.frames()) as frames:
                for number, frame in enumerate(frames):
                    # pandas makes one object of equal strings within each of its own pieces.
                    if number * rows % piece_rows(width) == 0:
                        known = defaultdict[int, dict[Any, Any]](dict)
                    if len(frame) and not types.cut_as_pandas:
                        share_across_pieces(frame, known)
                    self.position = ranges.position
                    yield frame
        except csv_ranges.CannotSplit:
            # The next pass gives this one's warnings.
            self._may_split, self.stale, self._passes = False, True, self._passes - 1

    def _parse(self, text: bytes) -> pd.DataFrame:
        with self._new_parser(self._options, io.BytesIO(text)) as parser:
            pandas_compat.piece_at_a_time(pandas_compat.engine_of(parser))
            return self._kept(parser.read())

    def _splits(self, parser: Any) -> bool:
        return (
            self.is_kept
            and self._may_split
            and self._path is not None
            and pandas_compat.native_reader(pandas_compat.engine_of(parser)) is not None
            and csv_ranges.can_split(self._path, self.size or 0, self._options)
        )

    def _range_shape(self, parser: Any) -> tuple[int, int]:
        width = pandas_compat.native_reader(pandas_compat.engine_of(parser)).table_width
        rows = piece_rows(width)
        if not self.types.needs_pandas_cuts:
            rows = csv_ranges.range_rows(rows, self._line_bytes)
        return rows, width

    def _has_decimals(self, label: Hashable) -> bool:
        return any(isinstance(number, float) for (number,) in self.numbers([label]))

    def _parallel_range(self) -> int:
        given = {"sep": "\t" if self._reader is pd.read_table else ",", **self._given}
        workers = parallel_workers(self._path, {**given, "filepath_or_buffer": self._path})
        if workers < 2:
            return 0
        return pandas_compat.longest_parallel_range(
            str(self._path), workers, self._rows, len(self.types.names)
        )

    def _pin_date_formats(self) -> None:
        """Give every piece the format that pandas would guess from the column's first date."""
        self._dates_pinned = True
        options = self._options
        given = options.get("date_format")
        if options.get("parse_dates") is None and given is not None:
            options["parse_dates"] = True
        if not (asked := options.get("parse_dates")):
            return
        with quiet():
            with self._parser(options) as (parser, _):
                head = parser.get_chunk(1)
            raw = {**options, "parse_dates": False, "date_format": None, "dtype": object}
            labels = self._labels(head)
            dated = {k: labels[k] for k, v in enumerate(self.arrays(head)) if v.dtype.kind == "M"}
            # A first value that is no date fails the whole column; later pieces must fail too.
            self.types.dates = {*dated.values(), *(asked if isinstance(asked, list) else ())}
            formats = dict(given) if isinstance(given, Mapping) else dict.fromkeys(labels, given)
            unknown = {k: label for k, label in dated.items() if formats.get(label) is None}
            with self._parser(raw) as (parser, rows):
                while unknown and (frame := _next_piece(parser, min(rows, 4096))) is not None:
                    arrays = self.arrays(frame)
                    for k in list(unknown):
                        texts = map(str, series_of(arrays[k]).dropna())
                        first = next((text for text in texts if text not in _NOT_DATES), None)
                        if first is not None:
                            guess = guess_datetime_format(first, options.get("dayfirst", False))
                            formats[unknown.pop(k)] = guess or "mixed"
        self.types.dates |= self._undated(head, labels, asked)
        for label in self.types.dates - set(dated.values()):
            formats[label] = NEVER_A_DATE
        options["date_format"] = formats

    def _labels(self, frame: pd.DataFrame) -> list[Hashable]:
        return [*(frame.index.names if self.indexed else ()), *frame.columns]

    def _undated(self, head: pd.DataFrame, labels: list[Hashable], asked: Any) -> set[Hashable]:
        """Columns that may have been asked for by position and failed at their first value."""
        if isinstance(asked, list) and not any(isinstance(item, int) for item in asked):
            return set()
        if not isinstance(asked, list):
            return set(head.index.names) if self.indexed else set()
        with quiet(), self._parser({**self._options, "parse_dates": False}) as (p, _):
            names = list(pandas_compat.engine_of(p).orig_names)
        found = {names[k] for k in asked if isinstance(k, int) and k < len(names)}
        return found & set(labels)


def _number(text: str, thousands: str, decimal: str) -> Number:
    text = text.replace(thousands, "")
    try:
        return int(text)
    except ValueError:
        return float(text.replace(decimal, "."))


def _next_piece(parser: Any, rows: int) -> pd.DataFrame | None:
    try:
        return parser.get_chunk(rows)
    except StopIteration:
        return None
