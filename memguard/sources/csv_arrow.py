"""Delimited text, read by pyarrow."""

from __future__ import annotations

import copy
import io
import os
from collections.abc import Iterator
from typing import Any

import pyarrow.csv as pacsv

from memguard.sources import csv_cost
from memguard.sources.arrow_cost import TableRead
from memguard.sources.calls import bind
from memguard.sources.csv_shape import Shape, splitter_for
from memguard.sources.lines import Records
from memguard.sources.load import Load
from memguard.sources.runs import stretched
from memguard.sources.tables import TableLoad
from memguard.sources.text import open_text


class ArrowCsvLoad(TableLoad):
    """A read of delimited text by ``pyarrow.csv``."""

    def __init__(self, options: dict[str, Any]) -> None:
        self.source = options["input_file"]
        self.reading = options.get("read_options") or pacsv.ReadOptions()
        self.parsing = options.get("parse_options") or pacsv.ParseOptions()
        self.converting = options.get("convert_options") or pacsv.ConvertOptions()
        self.text = open_text(self.source, "infer", self.reading.encoding)
        named = self.reading.column_names or self.reading.autogenerate_column_names
        like_pandas = {
            "sep": self.parsing.delimiter,
            "quotechar": self.parsing.quote_char,
            "escapechar": self.parsing.escape_char,
            "skip_blank_lines": self.parsing.ignore_empty_lines,
            "skiprows": self.reading.skip_rows,
            "header": None if named else 0,
        }
        self.splitter = splitter_for(self.text, like_pandas, ",")
        self.shape = Shape(self.text, self.splitter, like_pandas)
        skip = self.shape.skip + self.reading.skip_rows_after_names
        self.records = Records(self.text, self.splitter, self.shape.start, skip)
        self.rows, self.rows_error = self.records.rows, self.records.error
        self.row_bytes = round(self.records.record_bytes + 8 * self.shape.fields)
        self.basis = self.records.basis

    def read_rows(self, count: int) -> Any:
        rows = self.records.read(count)
        last = self.records.last() if count < self.rows else []
        data = self.splitter.newline.join([*self.shape.header, *rows, *last, b""])
        reading = copy.copy(self.reading)
        reading.skip_rows = reading.skip_rows_after_names = 0
        reading.use_threads, reading.encoding = False, self.text.encoding
        table = pacsv.read_csv(io.BytesIO(data), reading, self.parsing, self.converting)
        return table.take(stretched(min(len(rows), len(table)), count)).combine_chunks()

    def table_read(self, arrow: dict[str, float]) -> TableRead:
        infers = not arrow.keys() <= self.converting.column_types.keys()
        line_bytes, table = self.records.record_bytes, sum(arrow.values())
        return csv_cost.arrow_read(self.result_rows, self.shape.fields, line_bytes, table, infers)

    def column(self, name: Any) -> Iterator[Any] | None:
        self.prepare(1)
        if not isinstance(self.source, str | os.PathLike) or name not in self._kept.schema.names:
            return None
        converting, reading = copy.copy(self.converting), copy.copy(self.reading)
        converting.include_columns, reading.use_threads = [name], False
        converting.column_types = {name: self._kept.schema.field(name).type}
        batches = pacsv.open_csv(self.source, reading, self.parsing, converting)
        return (batch.column(0) for batch in batches)


def read_csv(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    return ArrowCsvLoad(bind(function, args, kwargs))
