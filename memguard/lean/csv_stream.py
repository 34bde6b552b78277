"""``pd.read_csv`` in pieces."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Generator, Hashable, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from pandas._libs.parsers import TextReader
from pandas.core.indexes.api import ensure_index_from_sequences
from pandas.tseries.api import guess_datetime_format

from memguard.lean import csv_threads
from memguard.lean.calls import Rereadable, local_file, position_in, quiet, warn_caller
from memguard.lean.csv_threads import ReadAhead, piece_at_a_time
from memguard.lean.parts import Array, Dtype, NotLean, index_over, series_of
from memguard.lean.streams import Layout, Seen, Stream, joined_dtype
from memguard.sources.csv_cost import piece_rows
from memguard.sources.dialect import read_head

PIECE_TEXT = 24 * 1024**2
_PARSED_A_FIELD = 16
_WHOLE_ONLY = ("chunksize", "iterator", "skipfooter", "keep_date_col", "date_parser", "verbose")
_NEVER_A_DATE = "%Y not a date"
_NOT_DATES = {"", "NaT", "nat", "NAT", "nan", "NaN", "NAN", "now", "today"}
# From 3.1, pandas sorts the categories that it gathers from its own pieces.
_SORTS_CATEGORIES = hasattr(TextReader, "_maybe_infer_categoricals")


def check_options(options: Mapping[str, Any]) -> None:
    """Raise ``NotLean`` for options that rule out reading in pieces."""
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
    """

    unit = "B"
    # Whether to say so when text late in the file makes text of a column of numbers.
    warns_of_text = False

    def __init__(
        self,
        source: Any,
        options: Mapping[str, Any],
        reader: Callable[..., Any] | None = None,
        max_rows: int | None = None,
        opener: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> None:
        check_options(options)
        self._source = Rereadable(source)
        self._open = opener or self._source.rewound
        self._path = None if opener else local_file(source)
        self._reader = reader or pd.read_csv
        self._options = dict(options)
        self.name, self.size = self._source.name, self._source.size
        self._line_bytes = line_bytes(source, options)
        longest = int(PIECE_TEXT / max(self._line_bytes, 1)) + 1
        self._max_rows: int | None = min(longest, max_rows or longest)
        self._dates: set[Hashable] | None = None
        self._cut_as_pandas = self._infers_by_piece = False
        self._passes = 0

    def frames(self) -> Generator[pd.DataFrame, None, None]:
        if self._dates is None:
            self._pin_date_formats()
        self._passes += 1
        with self._parser(self._options) as (parser, rows), self._threads(parser, rows) as ahead:
            while True:
                with quiet(self._passes > 1):
                    frame = _next_piece(parser, rows)
                if frame is None:
                    return
                self.position = position_in(parser.handles.handle)
                if ahead is not None:
                    ahead.note(frame)
                    self.position = max(self.position, ahead.position)
                yield frame
                del frame

    def piece_size(self) -> tuple[int, int, int]:
        """About how many fields, values that are kept, and bytes of text a piece has."""
        if self.size is None:  # Looking at an open file would move it.
            return 2**19, 2**19, 2**22
        with quiet(), self._parser(self._options) as (parser, rows):
            width = len(parser._engine.orig_names)
            native = getattr(parser._engine, "_reader", None)
            fields = width if native is None else native.table_width
        # Compression hides the number of lines, but seldom by more than ten times.
        most = int(10 * self.size / max(self._line_bytes, 1))
        rows = min(rows, most, self._options.get("nrows") or rows)
        return rows * fields, rows * width, int(rows * self._line_bytes)

    def working_memory(self) -> int:
        """The bytes that a pass needs beyond the pieces that are kept."""
        fields, values, text = self.piece_size()
        if self._splits():
            pieces = ((self.size or 0) + (self.text_to_follow or 0)) / max(text, 1)
            return csv_threads.working_memory(fields, values, text, pieces)
        return _PARSED_A_FIELD * values + text

    def known_layout(self) -> Layout | None:
        given = self._options.get("dtype")
        open_options = ("parse_dates", "date_format", "converters")
        if not given or any(self._options.get(name) for name in open_options):
            return None
        with quiet(), self._parser(self._options) as (parser, _):
            head = _next_piece(parser, 1)
        if head is None or not len(head) or self.indexed:
            return None
        asked = [given.get(c) if isinstance(given, Mapping) else given for c in head.columns]
        for dtype in asked:
            if dtype is None or getattr(pd.api.types.pandas_dtype(dtype), "categories", 0) is None:
                return None
        seen = self.unseen(head)
        for column, values in zip(seen, self.arrays(head), strict=True):
            column.note(values, valid=True)
        return Layout(head.columns, [], list(head.dtypes), pd.RangeIndex(sys.maxsize), seen)

    def rewind(self) -> None:
        self._source.rewind()

    def settle(self, survey: list[Seen]) -> list[Dtype] | None:
        mixed: list[Hashable] = []
        dtypes = [self._dtype(column, survey, mixed) for column in survey]
        if any(dtype is None for dtype in dtypes):
            return None
        if mixed:
            warn_caller(
                f"Columns ({', '.join(map(str, mixed))}) have mixed types. "
                "Specify dtype option on import or set low_memory=False.",
                pd.errors.DtypeWarning,
            )
        return dtypes

    def index_of(self, levels: list[Array], names: list[Hashable]) -> pd.Index:
        given = self._options.get("dtype")
        typed = [name in given if isinstance(given, Mapping) else bool(given) for name in names]
        indexes = [
            # pandas 3 makes a range of evenly spaced integers, unless it was given their dtype.
            ensure_index_from_sequences([level], [name])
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
                parser = stack.enter_context(self._reader(source, **{**options, "iterator": True}))
            engine = parser._engine
            native = getattr(engine, "_reader", None)
            if native is None:  # The Python engine holds every field as an object.
                rows = piece_rows(4 * len(engine.orig_names))
                implicit = engine._implicit_index
            else:
                rows, implicit = piece_rows(native.table_width), native.leading_cols
            given = options.get("index_col")
            self.indexed = bool(implicit) or (given is not None and given is not False)
            self.indexed &= not (isinstance(given, list | tuple) and not given)
            self._infers_by_piece = native is not None and bool(engine.low_memory)
            if native is not None:
                piece_at_a_time(engine)
            self._cut_as_pandas = self._max_rows is None or rows <= self._max_rows
            yield parser, min(rows, self._max_rows or rows)

    def _threads(self, parser: Any, rows: int) -> AbstractContextManager[ReadAhead | None]:
        if not self._splits():
            return nullcontext()
        text = (self.size or 0) + (self.text_to_follow or 0)
        opener = partial(self._reader, **{**self._options, "iterator": True})
        return csv_threads.reading_ahead(parser, str(self._path), rows, text, opener)

    def _splits(self) -> bool:
        if self.text_to_follow is None or self._path is None:
            return False
        return csv_threads.can_split(self._path, self.size or 0, self._options)

    def _dtype(self, column: Seen, survey: list[Seen], mixed: list[Hashable]) -> Dtype | None:
        """A column's dtype; or None, once the options are revised to read it again."""
        examples = column.valid + column.blank
        if isinstance(examples[0], pd.Categorical):
            return self._category_dtype(column)
        if column.only_dtype is not None:
            return column.only_dtype
        part_text = 0 < len(column.text) < len(column.valid)
        if column.label in (self._dates or ()):
            if not part_text:
                return column.whole_dtype()
            self._options["date_format"][column.label] = _NEVER_A_DATE
            return None
        if self._infers_by_piece and not column.in_index:
            return self._piecewise_dtype(column, mixed)
        if not part_text or self._infers_by_piece:
            return column.whole_dtype()
        # A dtype for "a" would also go to a repeated "a", which pandas calls "a.1".
        if any(other.label == f"{column.label}.1" for other in survey) or column.label is None:
            raise NotLean(f"column {column.label!r} holds both text and numbers")
        text = column.text[0].dtype
        given = self._options.get("dtype") or {}
        self._options["dtype"] = {
            **given,
            column.label: str if isinstance(text, np.dtype) else text,
        }
        if self.warns_of_text:
            message = f"{self.name}: column {column.label!r} is read as text, since only part of it"
            warn_caller(f"{message} is numbers. Pass na_values= or dtype=.", pd.errors.DtypeWarning)
        return None

    def _piecewise_dtype(self, column: Seen, mixed: list[Hashable]) -> Dtype | None:
        examples = column.valid + column.blank
        dtype = joined_dtype(examples)
        if dtype != np.dtype(object):
            return dtype
        same_wherever_cut = len(column.valid) == 1 and "dtype_backend" not in self._options
        if self._cut_as_pandas:
            mixed.append(column.label)
        elif not same_wherever_cut:
            self._max_rows = None
            return None
        values = np.concatenate([series_of(e).to_numpy(dtype=object) for e in examples])
        return pd.Series(values).dtype  # pandas 3 infers strings here

    def _category_dtype(self, column: Seen) -> Dtype | None:
        if len(column.valid) > 1:
            raise NotLean(f"the categories of column {column.label!r} are of several types")
        dtype = (column.valid or column.blank)[0].dtype
        given = self._options.get("dtype")
        if isinstance(given, Mapping):
            asked = [given[column.label]] if column.label in given else given.values()
        else:
            asked = [given]
        fixed = (getattr(other, "categories", None) for other in asked)
        if any(known is not None and known.equals(dtype.categories) for known in fixed):
            return dtype
        if _SORTS_CATEGORIES or not self._infers_by_piece or column.in_index:
            return pd.CategoricalDtype(dtype.categories.sort_values(), dtype.ordered)
        if self._cut_as_pandas:
            return dtype
        self._max_rows = None
        return None

    def _pin_date_formats(self) -> None:
        """Give every piece the format that pandas would guess from the column's first date."""
        self._dates = set()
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
            self._dates = {*dated.values(), *(asked if isinstance(asked, list) else ())}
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
        self._dates |= self._undated(head, labels, asked)
        for label in self._dates - set(dated.values()):
            formats[label] = _NEVER_A_DATE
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
            names = list(p._engine.orig_names)
        found = {names[k] for k in asked if isinstance(k, int) and k < len(names)}
        return found & set(labels)


def _next_piece(parser: Any, rows: int) -> pd.DataFrame | None:
    try:
        return parser.get_chunk(rows)
    except StopIteration:
        return None
