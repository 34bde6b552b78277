"""For ``chunks`` without a reader: CSV files, read with the options that each turns out to need."""

from __future__ import annotations

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import pandas as pd

from memguard.readers.calls import naming, warn_caller
from memguard.readers.csv_blank_rows import without_blank_rows
from memguard.readers.csv_stream import CsvStream
from memguard.readers.csv_types import CsvSeen
from memguard.readers.parts import Dtype
from memguard.readers.streams import Seen, Stream
from memguard.sources.dialect import Dialect, sniff

# With any of these the caller has said which fields are which.
_FIELD_OPTIONS = {"names", "header", "usecols", "index_col"}


def csv_streams(
    paths: list[str], columns: Sequence[Any] | None, options: Mapping[str, Any], rows: int | None
) -> list[Stream]:
    dialects = {}
    for path in paths:
        with naming(path):
            dialects[path] = dialect = sniff(path, options)
            if dialect.doubt:
                raise ValueError(f"{dialect.doubt}.")
    # A shard whose head has only whole numbers follows the others.
    telling = [dialect for dialect in dialects.values() if dialect.decimal_seen]
    streams: list[Stream] = []
    for path, dialect in dialects.items():
        marks = dialect
        if not dialect.decimal_seen:
            marks = next((other for other in telling if other.sep == dialect.sep), dialect)
        _warn_of_stray_value(path, dialect, columns, options)
        with naming(path):
            given = _options_for(path, dialect, marks, options)
        opener = None
        if (
            len(dialect.sep) == 1
            and given.get("skip_blank_lines", True)
            and "escapechar" not in given
        ):
            opener = partial(without_blank_rows, path, dialect.sep, given)
            given = {**given, "compression": None, "encoding": None}
        stream = _FoundCsv(path, given, None, rows, opener, columns)
        stream.name, stream.warns_of_text = path, dialect.stray is None
        stream.needs_survey = marks.thousands is not None and "thousands" not in options
        streams.append(stream)
    return streams


def _options_for(
    path: str, dialect: Dialect, marks: Dialect, options: Mapping[str, Any]
) -> dict[str, Any]:
    found: dict[str, Any] = {"decimal": marks.decimal, "thousands": marks.thousands}
    found["low_memory"] = False
    found |= {"skiprows": dialect.skiprows or None, "skipinitialspace": dialect.padded}
    if "delimiter" not in options:
        found["sep"] = dialect.sep
    if not (marks.thousands or "").isascii():  # a no-break space
        found["engine"] = "python"
    if len(dialect.sep) > 1 or options.get("engine", found.get("engine")) == "python":
        del found["low_memory"]
    given = {**found, **options, "encoding": dialect.encoding}
    if dialect.trailing and _FIELD_OPTIONS & options.keys():
        given.setdefault("index_col", False)
    elif dialect.trailing:
        # As a column, the field after the last separator is dropped only if it is always empty.
        names = list(pd.read_csv(path, **{**given, "nrows": 0, "index_col": False}).columns)
        given |= {"names": [*names, f"Unnamed: {len(names)}"], "header": 0}
    return given


def _warn_of_stray_value(
    path: str, dialect: Dialect, columns: Sequence[Any] | None, options: Mapping[str, Any]
) -> None:
    if dialect.stray is None or {"na_values", "converters", "names", "dtype"} & options.keys():
        return
    name, value = dialect.stray
    if columns is None or name in columns:
        warn_caller(
            f"{path}: column {name!r} is read as text, because {value!r} is among its numbers."
            " Pass na_values=, converters= or dtype= to say what it means.",
            pd.errors.DtypeWarning,
        )


class _FoundCsv(CsvStream):
    """Reads as text what pandas would misread as numbers, and says when numbers become text."""

    rounds_as_pandas = False
    warns_of_text = False

    def settle(self, survey: list[Seen]) -> list[Dtype] | None:
        columns = [column for column in survey if not self.is_typed(column.label)]
        reasons = self._misplaced_marks(columns) if self.needs_survey else {}
        for column in columns:
            if isinstance(column, CsvSeen) and _fits_no_integer_type(column):
                reasons[column.label] = "it has integers beyond int64 beside other values"
        for label in reasons:
            self.types.read_as(label, str)
        dtypes = None if reasons else super().settle(survey)
        if self.warns_of_text:
            reasons |= dict.fromkeys(self.types.made_text, "only part of it is numbers")
        self.types.made_text.clear()
        for label, reason in reasons.items():
            message = f"{self.name}: column {label!r} is read as text, since {reason}."
            warn_caller(f"{message} Pass na_values= or dtype=.", pd.errors.DtypeWarning)
        return dtypes

    def _misplaced_marks(self, columns: list[Seen]) -> dict[Hashable, str]:
        """pandas drops a thousands mark wherever it stands, and so makes a number of 01.02.2024."""
        mark, point = self.types.options["thousands"], self.types.options["decimal"]
        grouped = re.compile(
            rf"\s*[-+]?[1-9]\d{{0,2}}({re.escape(mark)}\d{{3}})+({re.escape(point)}\d*)?\s*"
        )
        labels = [c.label for c in columns if c.valid and not c.text and not c.in_index]
        found: dict[Hashable, str] = {}
        for row in self.texts(labels) if labels else ():
            for label, text in zip(labels, row, strict=True):
                if text and mark in text.strip() and not grouped.fullmatch(text):
                    found.setdefault(label, f"{text!r} is not a number with thousands marks")
        return found


def _fits_no_integer_type(column: CsvSeen) -> bool:
    kinds = {example.dtype.kind for example in column.valid + column.blank}
    unsigned = kinds <= {"i", "u"} and column.low >= 0
    return column.nulls_as_text or (column.beyond_int64 and not unsigned)
