"""``read_parquet``, ``read_csv`` and ``read_many``."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import pandas as pd
import pyarrow as pa

from memguard.host.native import release_unused
from memguard.lean import csv_stream, json_stream, parquet_fill
from memguard.lean.calls import local_file, split_call, warn_caller
from memguard.lean.concat import Pile
from memguard.lean.csv_stream import CsvStream
from memguard.lean.json_stream import JsonStream
from memguard.lean.narrow_types import DoesNotFit, narrow_to, narrowed_positions
from memguard.lean.parquet_plan import Plan
from memguard.lean.parts import LARGE_PART, NotLean, Part, Store, array_of, put_together
from memguard.lean.progress import Progress
from memguard.lean.sql_stream import SqlStream
from memguard.lean.streams import Stream, load
from memguard.sources.dialect import missing_options

# After one of these, pandas reads the file, and raises its own error if there is one to raise.
PARQUET_FAILURES = (NotLean, OSError, ValueError, TypeError, LookupError, pa.ArrowException)


def read_parquet(path: Any, *args: Any, **kwargs: Any) -> pd.DataFrame:
    """``pandas.read_parquet``, with the same arguments and result, in far less memory.

    The frame is allocated once and filled a slice of a column at a time. Remote files, open files
    and unusual options are handed to pandas, and take the memory that pandas takes.

    One argument is new: ``dtype={"column": "int32"}`` narrows numeric columns as they are read.
    """
    with _or_else_pandas():
        return parquet_fill.read(Plan(*split_call(pd.read_parquet, (path, *args), kwargs)))
    asked = kwargs.pop("dtype", None)
    frame = pd.read_parquet(path, *args, **kwargs)
    for position, dtype in narrowed_positions(frame, asked or {}).items():
        values = array_of(frame.iloc[:, position])
        frame.isetitem(position, narrow_to(values, dtype, frame.columns[position]))
    return frame


def read_csv(filepath_or_buffer: Any, **options: Any) -> Any:
    """``pandas.read_csv``, with the same arguments and result, in far less memory.

    Where the file plainly needs an option that the call lacks, such as ``sep=";"``, a warning or
    pandas' error names it. Remote files, ``engine="pyarrow"``, ``chunksize`` and ``skipfooter``
    are handed to pandas.
    """
    with _naming_missing_options(filepath_or_buffer, options):
        return _whole(_read(pd.read_csv, filepath_or_buffer, options, Store()))


def read_many(
    paths: Iterable[Any], reader: Callable[..., Any], *, ignore_index: bool = False, **options: Any
) -> Any:
    """``pd.concat([reader(path, **options) for path in paths])`` without holding it all twice.

    ``reader`` is called once for each path, and the peak is the result and one such call. pandas'
    readers of Parquet, CSV, JSON lines and SQL are replaced by lean ones, and need less.
    """
    if isinstance(paths, str | bytes | os.PathLike):
        raise TypeError(f"read_many takes a list of paths, not the single path {paths!r}.")
    if not callable(reader):
        raise TypeError(f"read_many takes a reader such as pd.read_csv, not {reader!r}.")
    paths, reader = list(paths), pandas_reader(reader)
    if reader is pd.read_parquet:
        reader = read_parquet
        with _or_else_pandas():
            plans = [Plan(path, options) for path in paths]
            whole = parquet_fill.read_together(plans, ignore_index=ignore_index) if plans else None
            if whole is not None:
                return whole
    pile = Pile()
    sizes = [_size_of(path) if reader in (pd.read_csv, pd.read_table) else 0 for path in paths]
    to_follow = sum(sizes)
    # A single read shows its own progress, which says more than "0/1".
    with Progress("read_many", len(paths), " files", hidden=len(paths) == 1) as progress:
        for done, path in enumerate(paths, start=1):
            to_follow -= sizes[done - 1]
            # One warning is enough for files that are read alike.
            csv = path if reader is pd.read_csv else None
            with _naming_missing_options(csv, options, warn=done == 1):
                value = _read(reader, path, options, pile.store, to_follow)
            if len(paths) == 1 and type(value) is pd.DataFrame and _is_new(reader):
                value.index = pd.RangeIndex(len(value)) if ignore_index else value.index
                return value
            large = isinstance(value, pd.DataFrame) and value.size > LARGE_PART
            if large:  # What the reader has freed makes room for the copy.
                release_unused()
            pile.add(value)
            del value
            if large:
                release_unused()
            progress.reach(done)
    return pile.concat(ignore_index=ignore_index)


def pandas_reader(reader: Callable[..., Any]) -> Callable[..., Any]:
    """The pandas function that one of these readers stands for; any other is itself."""
    if reader is read_csv:
        return pd.read_csv  # type: ignore[no-any-return]
    return pd.read_parquet if reader is read_parquet else reader


def reads_in(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Callable[..., Any], Iterable[Any], dict[str, Any]]:
    """The reader, the paths and the options in a call of a reader or of ``read_many``."""
    if function is not read_many:
        path, options = split_call(reader := pandas_reader(function), args, kwargs)
        return reader, [path], options
    paths, options = split_call(function, args, kwargs)
    options.pop("ignore_index", None)
    return pandas_reader(options.pop("reader")), paths, options


def check_streams(reader: Callable[..., Any], options: Mapping[str, Any]) -> None:
    """Raise ``NotLean`` unless this reader, with these options, can be run in pieces."""
    if reader in (pd.read_csv, pd.read_table):
        csv_stream.check_options(options)
    elif reader is pd.read_json:
        json_stream.check_options(options)
    elif reader not in (pd.read_sql, pd.read_sql_query, pd.read_sql_table):
        raise NotLean("the reader is not pandas' for CSV, Parquet, JSON lines or SQL")


def stream_for(
    reader: Callable[..., Any], source: Any, options: Mapping[str, Any], rows: int | None = None
) -> Stream:
    """``reader(source, **options)`` in pieces of at most ``rows``. Reads nothing but a head."""
    check_streams(reader, options)
    if reader in (pd.read_csv, pd.read_table):
        return CsvStream(source, options, reader, rows)
    if reader is pd.read_json:
        return JsonStream(source, options, rows)
    return SqlStream(reader, source, options, rows)


def _read(
    reader: Callable[..., Any],
    source: Any,
    options: Mapping[str, Any],
    store: Store,
    text_to_follow: int = 0,
) -> Any:
    """A ``Part`` from a lean read, or else whatever ``reader`` returns."""
    stream = None
    with suppress(NotLean):
        stream = stream_for(reader, source, options)
        stream.text_to_follow = text_to_follow
        part = load(stream, store)
        if isinstance(stream, SqlStream) and stream.last_steps:
            return stream.finish(put_together(part))
        return part
    if stream is not None:
        stream.rewind()
    return reader(source, **options)


def _size_of(source: Any) -> int:
    return 0 if (path := local_file(source)) is None else os.path.getsize(path)


def _is_new(reader: Callable[..., Any]) -> bool:
    """Whether nothing else can hold the frame that this reader returns."""
    return reader is read_parquet or str(getattr(reader, "__module__", "")).startswith("pandas")


def _whole(value: Any) -> Any:
    return put_together(value) if isinstance(value, Part) else value


@contextmanager
def _or_else_pandas() -> Iterator[None]:
    try:
        yield
    except (MemoryError, DoesNotFit):  # Arrow's MemoryError is an ArrowException too.
        raise
    except PARQUET_FAILURES:
        pass


@contextmanager
def _naming_missing_options(
    path: Any, options: Mapping[str, Any], *, warn: bool = True
) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # ParserError and UnicodeDecodeError among them
        if hint := missing_options(path, options):
            if isinstance(error, UnicodeDecodeError):
                error.reason = f"{error.reason}. {hint}"
            else:
                error.args = (f"{str(error).rstrip()}\n{hint}",)
        raise
    if warn and (hint := missing_options(path, options)):
        warn_caller(hint, pd.errors.ParserWarning)
