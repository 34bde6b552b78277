"""``read_parquet``, ``read_csv`` and ``read_many``."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import pandas as pd
import pyarrow as pa

from memguard.lean import parquet_fill
from memguard.lean.buffers import release
from memguard.lean.calls import Rereadable, split_call, warn_caller
from memguard.lean.concat import Pile
from memguard.lean.csv_stream import CsvStream
from memguard.lean.parquet_plan import Plan
from memguard.lean.parts import NotLean, Part, Store, put_together
from memguard.lean.progress import Progress
from memguard.lean.streams import Stream, load
from memguard.sources.dialect import missing_options

# After one of these, pandas reads the file, and raises its own error if there is one to raise.
PARQUET_FAILURES = (NotLean, OSError, ValueError, TypeError, LookupError, pa.ArrowException)
_RELEASE_ABOVE = 1_000_000  # values in a part


def read_parquet(path: Any, *args: Any, **kwargs: Any) -> pd.DataFrame:
    """``pandas.read_parquet``, with the same arguments and result, in far less memory.

    The frame is allocated once and filled a slice of a column at a time. Remote files, open files
    and unusual options are handed to pandas, and take the memory that pandas takes.
    """
    with _or_else_pandas():
        return parquet_fill.read(Plan(*split_call(pd.read_parquet, (path, *args), kwargs)))
    return pd.read_parquet(path, *args, **kwargs)


def read_csv(filepath_or_buffer: Any, **options: Any) -> Any:
    """``pandas.read_csv``, with the same arguments and result, in far less memory.

    Where the file plainly needs an option that the call lacks, such as ``sep=";"``, a warning or
    pandas' error names it. Remote files, ``engine="pyarrow"``, ``chunksize`` and ``skipfooter``
    are handed to pandas.
    """
    with _naming_missing_options(filepath_or_buffer, options):
        part = _load(pd.read_csv, filepath_or_buffer, options, Store())
        return pd.read_csv(filepath_or_buffer, **options) if part is None else put_together(part)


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
    if len(paths) == 1:  # Its own progress says more than "0/1".
        _add(pile, reader, paths[0], options)
    else:
        with Progress("read_many", len(paths), " files") as progress:
            for done, path in enumerate(paths, start=1):
                _add(pile, reader, path, options)
                progress.reach(done)
    return pile.concat(ignore_index=ignore_index)


def pandas_reader(reader: Callable[..., Any]) -> Callable[..., Any]:
    """The pandas function that one of these readers stands for; any other is itself."""
    if reader is read_csv:
        return pd.read_csv  # type: ignore[no-any-return]
    return pd.read_parquet if reader is read_parquet else reader


def stream_for(
    reader: Callable[..., Any], source: Any, options: Mapping[str, Any], rows: int | None = None
) -> Stream:
    """``reader(source, **options)`` in pieces of at most ``rows``. Reads nothing but a head."""
    if reader is pd.read_csv or reader is pd.read_table:
        return CsvStream(source, options, reader, rows)
    raise NotLean("it is not one of pandas' readers of CSV, JSON lines or SQL")


def _add(pile: Pile, reader: Callable[..., Any], path: Any, options: dict[str, Any]) -> None:
    with _naming_missing_options(path if reader is pd.read_csv else None, options):
        if (part := _load(reader, path, options, pile.store)) is not None:
            pile.add_part(part)
            return
        value = reader(path, **options)
    pile.add(value)
    large = isinstance(value, pd.DataFrame) and value.size > _RELEASE_ABOVE
    del value
    if large:
        release()


def _load(
    reader: Callable[..., Any], source: Any, options: Mapping[str, Any], store: Store
) -> Part | None:
    """The result of a lean read; or None, with an open file back where it was."""
    start = None
    with suppress(NotLean):
        stream = stream_for(reader, source, options)
        with suppress(NotLean):
            start = Rereadable(source)
        return load(stream, store)
    store.close()
    if start is not None:
        start.rewind()
    return None


@contextmanager
def _or_else_pandas() -> Iterator[None]:
    try:
        yield
    except MemoryError:  # Arrow's is an ArrowException too, and pandas would need more.
        raise
    except PARQUET_FAILURES:
        pass


@contextmanager
def _naming_missing_options(path: Any, options: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # ParserError and UnicodeDecodeError among them
        if hint := missing_options(path, options):
            if isinstance(error, UnicodeDecodeError):
                error.reason = f"{error.reason}. {hint}"
            else:
                error.args = (f"{str(error).rstrip()}\n{hint}",)
        raise
    if hint := missing_options(path, options):
        warn_caller(hint, pd.errors.ParserWarning)
