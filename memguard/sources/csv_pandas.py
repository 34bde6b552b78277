"""Delimited text, read by pandas with any of its engines."""

from __future__ import annotations

import csv
import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.sources import csv_cost
from memguard.sources.calls import bind, quietly
from memguard.sources.csv_shape import Shape, splitter_for
from memguard.sources.footprint import Footprint, footprints, total_bytes
from memguard.sources.lines import Records
from memguard.sources.load import Cost, Load
from memguard.sources.runs import stretched
from memguard.sources.tables import rows_to_keep
from memguard.sources.text import open_text

# Options about which bytes and rows are read. A sample's text has been chosen by them already.
_SPENT = (
    "filepath_or_buffer",
    "compression",
    "memory_map",
    "storage_options",
    "nrows",
    "skiprows",
    "skipfooter",
    "chunksize",
    "iterator",
)


class CsvLoad(Load):
    def __init__(self, function: Any, options: dict[str, Any], separator: str) -> None:
        self.function, self.options = function, options
        source = options["filepath_or_buffer"]
        self.text = open_text(source, options.get("compression", "infer"), options.get("encoding"))
        self.splitter = splitter_for(self.text, options, separator)
        with quietly():
            self.shape = Shape(self.text, self.splitter, options)
        shape = self.shape
        most = None if options.get("nrows") is None else int(options["nrows"])
        wanted = shape.rows_to_cover(most)
        self.records = Records(self.text, self.splitter, shape.start, shape.skip, wanted)
        self.rows = shape.rows_kept(self.records.rows, most)
        self.rows_error = self.records.error + (shape.share_error if self.rows != most else 0)
        self.fields = max(1, self.splitter.shape((shape.header or [shape.first_row])[-1]) + 1)
        self.row_bytes = round(self.records.record_bytes + 8 * self.fields)
        if options.get("chunksize") is not None:
            self.chunk_rows = int(options["chunksize"])
        elif options.get("iterator"):
            self.chunk_rows = max(self.rows, 1)
        part = "the start" if self.text.reach < self.text.size else "a sample"
        self.basis = f"the file's size and {part} of its rows"
        self.notes = _notes(self.text.path, options, separator)
        self._kept: list[bytes] | None = None
        self._asked = 0
        self._dtypes: list[Any] = []
        self.columns: list[Footprint] = []

    def parse(self, rows: list[bytes], **changes: Any) -> Any:
        options = {name: value for name, value in self.options.items() if name not in _SPENT}
        if self.text.encoding:
            options["encoding"] = self.text.encoding
        if options.get("on_bad_lines") == "warn":
            # The C parser of pandas 2 writes these straight to stderr.
            options["on_bad_lines"] = "skip"
        if self.options.get("skipfooter"):
            options["engine"] = "python"
        data = self.splitter.newline.join([*self.shape.header, *rows, b""])
        with quietly():
            return self.function(io.BytesIO(data), **options | changes)

    def prepare(self, count: int) -> None:
        wanted = rows_to_keep(count, self.rows, self.row_bytes)
        if self._kept is not None and self._asked >= wanted:
            return
        self._kept, self._asked = self.records.read(wanted), wanted
        partial = wanted < self.rows and not self.options.get("skipfooter")
        frame = self.parse(self._kept + (self.records.last() if partial else []))
        self._dtypes = list(frame.dtypes)
        rows = min(self.rows, self.chunk_rows or self.rows)
        self.columns = footprints(frame, rows, shared_within=csv_cost.strings_shared_within(self))

    def sample(self, count: int) -> Any:
        self.prepare(count)
        kept = self._kept or []
        frame = self.parse([kept[at] for at in stretched(len(kept), min(count, self.rows))])
        if len(self._dtypes) == frame.shape[1]:
            for at, (found, dtype) in enumerate(zip(frame.dtypes, self._dtypes, strict=True)):
                # The rows that make a column float or text may be missing from a small sample.
                if found != dtype:
                    with quietly(), suppress(ValueError, TypeError):
                        frame.isetitem(at, frame.iloc[:, at].astype(dtype))
        return frame

    def result_bytes(self, sample: Any) -> int | None:
        self.prepare(1)
        return total_bytes(self.columns) or None

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        self.prepare(1)
        return csv_cost.cost(self, result_bytes)


def _notes(path: str | None, options: dict[str, Any], separator: str) -> tuple[str, ...]:
    return ()


def read_csv(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    return CsvLoad(function, bind(function, args, kwargs), ",")


def read_table(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    return CsvLoad(function, bind(function, args, kwargs), "\t")
