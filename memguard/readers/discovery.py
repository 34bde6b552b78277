"""For ``chunks``: which files a source means, and the format of each."""

from __future__ import annotations

import glob
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from memguard.readers.calls import naming
from memguard.readers.csv_discovery import csv_streams
from memguard.readers.json_stream import JsonStream
from memguard.readers.parquet_stream import ParquetStream
from memguard.readers.streams import Stream
from memguard.sources.dialect import read_head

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
        return csv_streams(paths, columns, options, rows)
    streams: list[Stream] = []
    if kind == JSON_LINES:  # Writers leave empty shards.
        paths = [path for path in paths if read_head(path).strip()] or paths
    for path in paths:
        with naming(path):
            if kind == PARQUET:
                streams.append(stream := ParquetStream(path, {**options, "columns": columns}, rows))
                if columns is None and "schema" not in options:
                    _check_partitions_agree(stream)
            else:
                encoding = json.detect_encoding(read_head(path))
                found = {"lines": True, "precise_float": True, "encoding": encoding}
                streams.append(JsonStream(path, {**found, **options}, rows))
        streams[-1].name = path
    return streams


def paths_in(source: Any) -> list[str]:
    """The files that a file, glob, folder or list of them stands for."""
    return [path for one in _listed(source) for path in _expand(one)]


def _check_partitions_agree(stream: ParquetStream) -> None:
    """pyarrow takes a folder's columns from its first file, and leaves out any others."""
    known = set(stream.plan.dataset.schema.names)
    for shard in stream.plan.shards:
        if extra := [name for name in shard.leaves if name not in known]:
            raise ValueError(
                f"{shard.fragment.path} has a column {extra[0]!r}, which the first file lacks."
                " Pass columns= to choose those that they share, or schema= to have them all."
            )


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
    text = head.decode(json.detect_encoding(head), errors="replace").lstrip()
    # Fixed-width exports pad their text with NULs, but not their header.
    if "\0" in (text.partition("\n")[0] if suffix in _FORMATS else text)[:4096]:
        raise ValueError(f"{path} is not CSV, Parquet or JSON lines: it holds NUL bytes.")
    first = text.partition("\n")[0].strip()
    if suffix not in _FORMATS and first.startswith("{") and first.endswith("}"):
        return JSON_LINES
    if suffix == ".json":
        raise ValueError(f"{path} is one JSON document. Only a record on each line can be chunked.")
    return CSV
