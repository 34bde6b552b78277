"""JSON and JSON lines, read by pandas or by ``json.load``."""

from __future__ import annotations

import io
import json
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from memguard.sources import arrow_cost, json_documents
from memguard.sources.arrow_cost import TableRead, ranged
from memguard.sources.calls import bind, quietly
from memguard.sources.footprint import footprints
from memguard.sources.json_text import JsonItems, parse_start
from memguard.sources.lines import Records, Splitter
from memguard.sources.load import Cost, Load
from memguard.sources.parsed import ParsedLoad
from memguard.sources.runs import spread
from memguard.sources.text import TextFile, open_text
from memguard.sources.whole import OpaqueLoad, SmallLoad
from memguard.values.objects import allocated, deep_bytes

_APPLIED = (
    "path_or_buf",
    "compression",
    "nrows",
    "chunksize",
    "storage_options",
    "encoding",
)
_SMALL_TEXT = 2**18
_ITEMS_MEASURED = 200
# How far the start of a JSON object is taken to be from the rest in what it makes for each byte.
_OBJECT_ERROR = 0.35
# Copies of the text that pandas holds: as bytes and decoded, and for lines split and joined too.
_TEXT_COPIES, _TEXT_COPIES_OF_LINES = 1.7, 4
# Arrow's parsed blocks, for each byte of text.
_ARROW_BLOCKS = 1.3
# The error in the working memory of pandas' parser, of Arrow's and of `json.load`.
_PANDAS_ERROR, _ARROW_ERROR, _LIST_ERROR = 1 / 8, 1 / 3, 1 / 10


def _character_bytes(data: bytes) -> int:
    """One character beyond Latin-1 makes every character of a Python string two or four bytes."""
    text = data.decode(errors="ignore")
    return 1 if text.isascii() else max(1, (sys.getsizeof(text) - 72) // len(text))


def _unshared_bytes(items: list[bytes]) -> float:
    """The mean size of items that are parsed without sharing their keys, as pandas does."""
    values = []
    for item in spread(items, _ITEMS_MEASURED):
        try:
            values.append(json.loads(item))
        except ValueError:
            # pandas' parser is the more lenient.
            values.append(item * 4)
    return deep_bytes(values, set()) / max(len(values), 1)


class JsonFrameLoad(ParsedLoad):
    """A read by pandas of JSON lines, or of a large JSON array."""

    def __init__(self, function: Any, options: dict[str, Any], text: TextFile) -> None:
        self.function, self.options, self.text = function, options, text
        self.lines = bool(options.get("lines"))
        self.records = (
            Records(text, Splitter(), 0, 0, options.get("nrows")) if self.lines else JsonItems(text)
        )
        self.rows, self.rows_error = self.records.rows, self.records.error
        self.row_bytes, self.basis = round(3 * self.records.record_bytes), self.records.basis
        self.chunk_rows = options.get("chunksize")

    def parse(self, rows: list[bytes], **changes: Any) -> Any:
        data = b"\n".join(rows) if self.lines else b"[" + b",".join(rows) + b"]"
        options = {name: value for name, value in self.options.items() if name not in _APPLIED}
        with quietly():
            return self.function(io.BytesIO(data), encoding=self.text.encoding, **options | changes)

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        self.prepare(1)
        rows, line = self.result_rows, self.records.record_bytes
        if self.options.get("engine") == "pyarrow":
            typed = footprints(self.parse(self.kept, dtype_backend="pyarrow"), rows)
            arrow = {str(column.name): column.array for column in typed}
            table = sum(arrow.values())
            # As with CSV, every parsed block is kept to the end.
            blocks = _ARROW_BLOCKS * rows * line
            read = TableRead(table, blocks, blocks, table, blocks * _ARROW_ERROR)
            return arrow_cost.cost(read, self.columns, arrow, rows, result_bytes)
        text = rows * line * _character_bytes(b"".join(self.kept))
        copies = _TEXT_COPIES_OF_LINES if self.lines else _TEXT_COPIES
        objects = rows * _unshared_bytes(self.kept)
        kept = sum(column.objects for column in self.columns)
        # The values go into a matrix of pointers, and from there into columns.
        matrix = 8 * rows * len(self.columns)
        working = copies * text + objects - kept + 2 * matrix
        cause = arrow_cost.dimensions(rows, len(self.columns))
        cause += ", held as text and as one dict a row before they become a frame"
        # Strings that the frame keeps lie among the dicts, and pin the memory around them.
        retained = objects - kept if kept else 2 * matrix + text
        return ranged(result_bytes, working, working * _PANDAS_ERROR, cause, retained=retained)


class JsonListLoad(Load):
    """A read by ``json.load`` of a large JSON array."""

    def __init__(self, text: TextFile, options: dict[str, Any]) -> None:
        self.text, self.options, self.items = text, options, JsonItems(text)
        self.rows, self.rows_error, self.basis = self.items.rows, self.items.error, self.items.basis
        self.row_bytes = round(4 * self.items.record_bytes)

    def sample(self, count: int) -> Any:
        data = b"[" + b",".join(self.items.read(min(count, self.rows))) + b"]"
        with quietly():
            return json.loads(data.decode(self.text.encoding or "utf-8"), **self.options)

    def result_bytes(self, sample: Any) -> int:
        some, seen = spread(sample, _ITEMS_MEASURED + 1), set[int]()
        # The first item pays for the keys, which the others share.
        sizes = [deep_bytes(item, seen) for item in some]
        return round(self.rows * (sum(sizes[1:] or sizes) / max(len(some) - 1, 1) + 8))

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        text = self.text.size * _character_bytes(b"".join(self.items.read(min(self.rows, 2_000))))
        cause = f"{self.rows:,} items as Python objects, with all of the text in memory"
        return ranged(result_bytes, text, text * _LIST_ERROR, cause)


def _leaves(value: Any) -> list[Any]:
    children = value.values() if isinstance(value, dict) else value
    is_leaf = not isinstance(value, dict | list)
    return [value] if is_leaf else [leaf for child in children for leaf in _leaves(child)]


def _keys(value: Any) -> list[str]:
    if not isinstance(value, dict):
        return []
    return [*value, *(key for child in value.values() for key in _keys(child))]


def _large_object(text: TextFile, as_frame: bool) -> OpaqueLoad:
    """A large object has no rows to sample, but its start shows what each byte turns into."""
    start, length = parse_start(text, _SMALL_TEXT // 2)
    scale = text.size / length
    size = objects = deep_bytes(start, set()) * scale
    working = float(text.size * _character_bytes(text.read(0, _SMALL_TEXT)))
    if as_frame:
        leaves = _leaves(start)
        size = scale * sum(8 + (allocated(49 + len(x)) if type(x) is str else 0) for x in leaves)
        working += objects
    error = _OBJECT_ERROR
    if not as_frame:
        # Keys that come again later in the file, such as a table's row labels, are shared.
        keys = deep_bytes(_keys(start), set()) * scale
        size -= keys / 2
        error = min(1.0, error + keys / 2 / size)
    cost = ranged(size, working, _OBJECT_ERROR * working, "one JSON object, parsed whole")
    reason = "a large JSON object has no rows to sample"
    load = OpaqueLoad(size, error, cost, "the file's size and its start", reason)
    if not as_frame:
        load.read, load.is_rough = partial(json_documents.parse, text), True
    return load


def _is_array(text: TextFile) -> bool:
    return text.read(0, 2**12).removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"[")


def _small(text: TextFile, parse: Callable[[str], Any]) -> Load:
    return SmallLoad(lambda: parse(text.read(0, text.size).decode(text.encoding or "utf-8-sig")))


def read_json(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    source = options["path_or_buf"]
    if isinstance(source, str) and source.lstrip()[:1] in ("[", "{") and pd.__version__ < "3":
        source = io.StringIO(source)
    text = open_text(source, options.get("compression", "infer"), options.get("encoding"))
    if options.get("lines") or (text.size > _SMALL_TEXT and _is_array(text)):
        return JsonFrameLoad(function, options, text)
    if text.size > _SMALL_TEXT:
        return _large_object(text, as_frame=True)
    rest = {name: value for name, value in options.items() if name not in _APPLIED}
    return _small(text, lambda data: function(io.StringIO(data), **rest))


def json_load(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Load:
    options = bind(function, args, kwargs)
    text = open_text(options.pop("fp"), None)
    if text.size <= _SMALL_TEXT:
        return _small(text, lambda data: json.loads(data, **options))
    if _is_array(text):
        return JsonListLoad(text, options)
    load = _large_object(text, as_frame=False)
    if options:
        # Its hooks would make other things of the objects.
        load.read = None
    return load
