"""For ``chunks``: which files a source means, and how each one is written."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any

import pandas as pd
from pandas.io.common import get_handle

from memguard.lean.calls import warn_caller
from memguard.lean.csv_stream import CsvStream
from memguard.lean.json_stream import JsonStream
from memguard.lean.parquet_stream import ParquetStream
from memguard.lean.streams import Stream
from memguard.sources.dialect import Dialect, guess_encoding, read_head, sniff

CSV, PARQUET, JSON_LINES = "CSV", "Parquet", "JSON lines"
_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".psv"), CSV),
    **dict.fromkeys((".parquet", ".parq", ".pq"), PARQUET),
    **dict.fromkeys((".jsonl", ".ndjson"), JSON_LINES),
}
_COMPRESSED = (".gz", ".bz2", ".xz", ".zip", ".zst")


def find_streams(
    source: Any, columns: Sequence[Any] | None, options: Mapping[str, Any], rows: int | None
) -> list[Stream]:
    """A stream for each file of ``source``, with the options that the file turns out to need."""
    paths = paths_in(source)
    formats = {path: PARQUET if os.path.isdir(path) else _format(path) for path in paths}
    kind = formats[paths[0]]
    if other := next((path for path in paths if formats[path] != kind), None):
        raise ValueError(
            f"{other} is {formats[other]}, but {paths[0]} is {kind}. Choose one with a glob."
        )
    if kind == CSV:
        return _csv_streams(paths, columns, options, rows)
    streams: list[Stream] = []
    if kind == JSON_LINES:  # Writers leave empty shards.
        paths = [path for path in paths if read_head(path).strip()] or paths
    for path in paths:
        with naming(path):
            if kind == PARQUET:
                streams.append(ParquetStream(path, {**options, "columns": columns}, rows))
            else:
                found = {"lines": True, "encoding": guess_encoding(read_head(path))}
                streams.append(JsonStream(path, {**found, **options}, rows))
        streams[-1].name = path
    return streams


def paths_in(source: Any) -> list[str]:
    """The files that a file, glob, folder or list of them stands for."""
    return [path for one in _listed(source) for path in _expand(one)]


@contextmanager
def naming(name: str) -> Iterator[None]:
    """Say which file an error is about."""
    try:
        yield
    except UnicodeDecodeError as error:
        error.reason += f". {name} is not all {error.encoding}: pass encoding=, such as 'cp1252'"
        raise
    except ValueError as error:
        if not isinstance(error, MemoryError) and name not in str(error):
            error.args = (f"{name}: {str(error).strip()}",)
        raise


def _listed(source: Any) -> list[str]:
    single = isinstance(source, str | bytes | pd.DataFrame) or hasattr(source, "read")
    sources = list(source) if not single and isinstance(source, Iterable) else [source]
    for one in sources:
        if not isinstance(one, str | os.PathLike):
            kind = type(one).__name__
            raise TypeError(f"chunks takes a file, a glob, a folder or a list of them, not {kind}.")
    if not sources:
        raise ValueError("chunks was given an empty list of files.")
    return [os.path.expanduser(os.fspath(one)) for one in sources]


def _expand(source: str) -> list[str]:
    if os.path.isfile(source):
        return [source]
    if os.path.isdir(source):
        files = [path for path in Path(source).rglob("*") if _is_data(path, Path(source))]
        known = [str(path) for path in files if _suffix(path) in _FORMATS]
        found = known or [str(path) for path in files if _format(str(path)) != CSV]
        if not found:
            raise FileNotFoundError(f"{source} has no CSV, Parquet or JSON-lines file.")
        # Partition columns are in the names of the folders, so the dataset is read as one.
        partitioned = any("=" in os.path.relpath(os.path.dirname(path), source) for path in found)
        whole = partitioned and _format(found[0]) == PARQUET
        return [source] if whole else sorted(found, key=_in_natural_order)
    matches = glob.glob(source, recursive=True)
    # A pattern that matches folders and their files too means the files.
    matches = [path for path in matches if os.path.isfile(path)] or matches
    if not matches:
        raise FileNotFoundError(f"No file matches {source!r}.")
    return [path for match in sorted(matches, key=_in_natural_order) for path in _expand(match)]


def _is_data(path: Path, folder: Path) -> bool:
    hidden = any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    return path.is_file() and not hidden


def _in_natural_order(path: str) -> list[Any]:
    """So that part-2 comes before part-10."""
    return [int(word) if k % 2 else word for k, word in enumerate(re.split(r"([0-9]+)", path))]


def _suffix(path: Path) -> str:
    suffixes = [suffix for suffix in map(str.lower, path.suffixes) if suffix not in _COMPRESSED]
    return suffixes[-1] if suffixes else ""


def _format(path: str) -> str:
    suffix = _suffix(Path(path))
    if _FORMATS.get(suffix, CSV) != CSV:
        return _FORMATS[suffix]
    head = read_head(path)
    if head.startswith(b"PAR1"):
        return PARQUET
    text = head.decode(guess_encoding(head), errors="replace").lstrip()
    # Fixed-width exports pad their text with NULs, but not their header.
    if "\0" in (text.partition("\n")[0] if suffix in _FORMATS else text)[:4096]:
        raise ValueError(f"{path} is not CSV, Parquet or JSON lines: it holds NUL bytes.")
    first = text.partition("\n")[0].strip()
    if suffix not in _FORMATS and first.startswith("{") and first.endswith("}"):
        return JSON_LINES
    if suffix == ".json":
        raise ValueError(f"{path} is one JSON document. Only a record on each line can be chunked.")
    return CSV


def _csv_streams(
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
        found: dict[str, Any] = {"decimal": marks.decimal, "thousands": marks.thousands}
        found["low_memory"] = False
        found |= {"skiprows": dialect.skiprows or None, "skipinitialspace": dialect.padded}
        if dialect.trailing:
            found["index_col"] = False
        _warn_of_stray_value(path, dialect, columns, options)
        if "delimiter" not in options:
            found["sep"] = dialect.sep
        if not (marks.thousands or "").isascii():  # a no-break space
            found["engine"] = "python"
        if len(dialect.sep) > 1 or options.get("engine", found.get("engine")) == "python":
            del found["low_memory"]
        if columns is not None:
            found["usecols"] = list(columns)
        given = {**found, **options}
        if len(dialect.sep) > 1 or not given.get("skip_blank_lines", True) or "escapechar" in given:
            stream = CsvStream(path, {**given, "encoding": dialect.encoding}, None, rows)
        else:
            opener = partial(_without_blank_rows, path, dialect, options)
            stream = CsvStream(path, {**given, "compression": None}, None, rows, opener)
        stream.name, stream.warns_of_text = path, dialect.stray is None
        streams.append(stream)
    return streams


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


@contextmanager
def _without_blank_rows(path: str, dialect: Dialect, options: Mapping[str, Any]) -> Iterator[Any]:
    compression, errors = options.get("compression", "infer"), options.get("encoding_errors")
    with get_handle(
        path, "r", encoding=dialect.encoding, compression=compression, errors=errors
    ) as handles:
        yield _BlankRowEraser(handles.handle, dialect.sep, options.get("quotechar", '"'))


class _BlankRowEraser:
    """Text in which a spreadsheet's blank rows (``,,,``) are empty lines, which pandas skips."""

    def __init__(self, text: IO[str], sep: str, quote: str) -> None:
        self._text, self._sep, self._quote = text, sep, quote
        self._blank = re.compile(rf"(?<![^\r\n])[{re.escape(sep)} ]+(?![^\r\n])")
        self._in_quotes = False

    def read(self, size: int = -1) -> str:
        return self._erase(self._text.read(size) + self._text.readline())

    def readline(self) -> str:
        return self._erase(self._text.readline())

    def __iter__(self) -> Iterator[str]:
        return iter(self.readline, "")

    def __next__(self) -> str:
        return next(iter(self))

    def fileno(self) -> int:
        return self._text.fileno()

    def _erase(self, block: str) -> str:
        kept, start = [], 0
        suspect = block.startswith(self._sep) or any(end + self._sep in block for end in "\n\r")
        for match in self._blank.finditer(block) if suspect else ():
            before = block[start : match.start()]
            self._in_quotes ^= bool(before.count(self._quote) % 2)
            kept += [before, match[0] if self._in_quotes else " " * (self._sep != " ")]
            start = match.end()
        self._in_quotes ^= bool(block.count(self._quote, start) % 2)
        return "".join([*kept, block[start:]])
