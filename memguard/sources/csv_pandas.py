"""Delimited text, read by pandas with any of its engines."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.sources import arrow_cost, csv_cost
from memguard.sources.calls import bind, is_path, quietly
from memguard.sources.csv_shape import Shape, separator_of, splitter_for
from memguard.sources.dialect import missing_options
from memguard.sources.footprint import Footprint, footprints, total_bytes
from memguard.sources.lines import Records, split_bytes
from memguard.sources.load import Cost, Load
from memguard.sources.parsed import ParsedLoad
from memguard.sources.runs import spread
from memguard.sources.text import open_text

# Options about which bytes and rows are read. A sample's text has been chosen by them already.
_APPLIED = (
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
_COLUMN_BATCH = 2**16
# Up to this many rows stand for a chunk when the categories of two are compared.
_COMPARED_ROWS = 250_000
_ODD_NAME = re.compile(r"^Unnamed|[;|\t\0]")
_ODD_VALUE = re.compile(r"\d,\d|[;|\t]")


class CsvLoad(ParsedLoad):
    """A read of delimited text by pandas."""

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
        self.row_bytes = round(self.records.record_bytes + 8 * shape.fields)
        if options.get("chunksize") is not None:
            self.chunk_rows = int(options["chunksize"])
        elif options.get("iterator"):
            self.chunk_rows = max(self.rows, 1)
        self._has_levels = np.ndim(options.get("header", 0)) > 0
        self.basis, self.can_pick = self.records.basis, self.records.can_pick
        self.engine = _engine(options, separator_of(options, separator))
        given = options if separator == "," else {"sep": separator} | options
        self.workers = csv_cost.parallel_workers(self.text.path, given)
        self._given = given

    def parse(self, rows: list[bytes], **changes: Any) -> Any:
        options = {name: value for name, value in self.options.items() if name not in _APPLIED}
        if self.text.encoding:
            options["encoding"] = self.text.encoding
        options["engine"] = self.engine
        data = self.splitter.newline.join([*self.shape.header, *rows, b""])
        with quietly():
            return self.function(io.BytesIO(data), **self._harmless(options) | changes)

    def inspect(self, frame: Any) -> None:
        # Working out a file's dialect is slow, so it is done only for a frame that looks wrong.
        if _looks_misread(frame, self.options):
            advice = missing_options(self.options["filepath_or_buffer"], self._given)
            self.notes = (advice,) if advice else ()

    def telling_rows(self) -> list[bytes]:
        return [] if self.options.get("skipfooter") else list(self.records.last())

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        self.prepare(1)
        rows, line_bytes = self.result_rows, self.records.record_bytes
        if self.engine == "pyarrow":
            return self._arrow_cost(result_bytes)
        parse = csv_cost.Parse(
            rows,
            self.shape.fields,
            line_bytes,
            self.columns,
            self._interim(),
            self.shape.listed,
            chunked=self.result_rows < self.rows,
        )
        if self.engine == "python":
            row = split_bytes(spread(self.kept, 64), self.splitter.separator)
            return csv_cost.python_parser(parse, result_bytes, row)
        if self.workers > 1:
            return csv_cost.parallel_parser(parse, result_bytes, self.workers)
        return csv_cost.c_parser(parse, result_bytes, bool(self.options.get("low_memory", True)))

    def _interim(self) -> list[Footprint]:
        """The columns that are read as text before they become dates."""
        dates = {column.name for column in self.columns if column.dtype.kind == "M"}
        if not dates or not self.options.get("parse_dates"):
            return []
        frame = self.parse(self.kept, parse_dates=False, date_format=None, index_col=None)
        frame = frame.loc[:, frame.columns.isin(dates)]
        return footprints(frame, self.result_rows, shared_within=self.shared_within())

    def _arrow_cost(self, result_bytes: int) -> Cost:
        # The table has Arrow's own types, whatever `dtype` makes of them afterwards.
        frame = self.parse(self.kept, dtype=None, dtype_backend="pyarrow")
        arrow = {str(column.name): column.array for column in footprints(frame, self.rows)}
        line_bytes, table = self.records.record_bytes, sum(arrow.values())
        read = csv_cost.arrow_read(self.rows, self.shape.fields, line_bytes, table, infers=True)
        return arrow_cost.cost(read, self.columns, arrow, self.rows, result_bytes)

    def shared_within(self) -> int | None:
        """The C parser shares equal strings only within each piece that it reads."""
        in_pieces = self.engine == "c" and self.options.get("low_memory", True)
        return csv_cost.piece_rows(self.shape.fields) if in_pieces else None

    def varying_categories(self) -> list[Any]:
        self.prepare(1)
        dtype, length = self.options.get("dtype"), min(self.result_rows, _COMPARED_ROWS)
        # Categories that the call states are the same in every chunk.
        names = [
            column.name
            for column in self.columns
            if isinstance(column.dtype, pd.CategoricalDtype)
            if getattr(_dtype_for(column.name, dtype), "categories", None) is None
        ]
        if not names or not is_path(self.options["filepath_or_buffer"]):
            return []
        changes = {"usecols": names, "dtype": "category", "chunksize": length}
        changes |= {"index_col": None, "parse_dates": False}
        with quietly(), self.function(**self._harmless(self.options) | changes) as reader:
            first, *others = islice(reader, 2)
        return [
            name for name in names for other in others if other[name].dtype != first[name].dtype
        ]

    def column(self, name: Any) -> Iterator[Any] | None:
        self.prepare(1)
        options = self.options
        dtypes = {column.name: column.dtype for column in self.columns}
        if not is_path(options["filepath_or_buffer"]) or name not in dtypes:
            return None
        if callable(options.get("skiprows")) or options.get("skipfooter") or self._has_levels:
            return None
        is_date = dtypes[name].kind == "M"
        changes = {
            "usecols": [name],
            "index_col": None,
            "parse_dates": [name] if is_date else False,
            "dtype": None if is_date or dtypes[name].kind in "iufb" else {name: str},
            "chunksize": _COLUMN_BATCH if self.engine != "python" else _COLUMN_BATCH // 16,
            "engine": "python" if self.engine == "python" else "c",
        }
        return self._batches(self._harmless(options) | changes, dtypes[name])

    def _batches(self, options: dict[str, Any], dtype: Any) -> Iterator[Any]:
        with quietly():
            reader = self.function(**options)
        with reader:
            while True:
                with quietly():
                    chunk = next(reader, None)
                    if chunk is None:
                        return
                    values = chunk.iloc[:, 0]
                    if dtype.kind == "f" and values.dtype.kind in "iuf":
                        values = values.astype(dtype)
                    array = pa.array(values, from_pandas=True)
                yield from getattr(array, "chunks", [array])

    @staticmethod
    def _harmless(options: dict[str, Any]) -> dict[str, Any]:
        # The C parser of pandas 2 writes its warnings about bad lines straight to stderr.
        warns = options.get("on_bad_lines") == "warn"
        return options | {"on_bad_lines": "skip"} if warns else dict(options)


class CsvColumnsLoad(Load):
    """A read with memguard's ``columns``. Its cost is pandas', which reads the others too."""

    def __init__(self, whole: CsvLoad, columns: Sequence[Any]) -> None:
        self._whole, self._columns = whole, list(columns)
        self.rows, self.rows_error, self.row_bytes = whole.rows, whole.rows_error, whole.row_bytes
        self.basis = whole.basis

    def prepare(self, count: int) -> None:
        self._whole.rows = self.rows
        self._whole.prepare(count)
        self.notes = self._whole.notes

    def sample(self, count: int) -> Any:
        return self._whole.sample(count)[self._columns].copy()

    def result_bytes(self, sample: Any) -> int | None:
        self.prepare(1)
        frame = self._whole.parse(self._whole.kept[:1])
        dropped = set(frame.columns) - set(frame[self._columns].columns)
        return total_bytes([column for column in self._whole.columns if column.name not in dropped])

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        size = self._whole.result_bytes(None) or 0
        cost = self._whole.cost(None, size)
        # The columns are picked after the reader's own peak.
        peaks = (max(more, result_bytes) for more in (cost.working, cost.low, cost.high))
        working, low, high = (size + peak - result_bytes for peak in peaks)
        return replace(cost, working=working, low=low, high=high, if_mapped=None)

    def column(self, name: Any) -> Iterator[Any] | None:
        return self._whole.column(name)


def _dtype_for(name: Any, dtype: Any) -> Any:
    return dtype.get(name) if isinstance(dtype, dict) else dtype


def _looks_misread(frame: Any, options: dict[str, Any]) -> bool:
    surplus_fields = options.get("index_col") is None and not isinstance(frame.index, pd.RangeIndex)
    if frame.shape[1] < 2 or surplus_fields:
        return True
    text = [at for at, dtype in enumerate(frame.dtypes) if dtype.kind in "OU"]
    values = frame.iloc[:20, text].to_numpy().ravel()
    return any(_ODD_NAME.search(str(name)) for name in frame.columns[1:]) or any(
        _ODD_VALUE.search(str(value)) for value in values
    )


def _engine(options: dict[str, Any], separator: Any) -> str:
    """The parser that pandas uses: it falls back on Python's for what the C one can't do."""
    if options.get("engine"):
        return str(options["engine"]).partition("-")[0]
    is_plain = separator is not None and (len(separator.encode()) == 1 or separator == r"\s+")
    return "c" if is_plain and not options.get("skipfooter") else "python"


def _load(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], separator: str) -> Load:
    columns = kwargs.pop("columns", None)
    whole = CsvLoad(function, bind(function, args, kwargs), separator)
    return whole if columns is None else CsvColumnsLoad(whole, columns)


def read_csv(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    return _load(function, args, kwargs, ",")


def read_table(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    return _load(function, args, kwargs, "\t")
