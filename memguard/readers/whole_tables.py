"""``read_parquet``, ``read_csv`` and ``read_many``."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import pandas as pd
import pyarrow as pa

from memguard.host.native import release_unused
from memguard.readers import csv_stream, json_stream, parquet_fill
from memguard.readers.calls import naming_undecodable, split_call, warn_caller
from memguard.readers.concat import Pile
from memguard.readers.csv_columns import check_columns
from memguard.readers.csv_stream import CsvStream
from memguard.readers.json_stream import JsonStream
from memguard.readers.long_integers import is_typed, warn_of_rounding
from memguard.readers.narrow_types import DoesNotFit, narrow_to, narrowed_positions
from memguard.readers.parquet_plan import ParquetPlan
from memguard.readers.parts import LARGE_PART, ColumnPieces, NotLean, Store, array_of, put_together
from memguard.readers.progress import LoadProgress
from memguard.readers.sql_stream import SqlStream
from memguard.readers.streams import Stream, load
from memguard.readers.whole_columns import WholeColumns
from memguard.sources.dialect import missing_options

# After one of these, pandas reads the file, and raises its own error if there is one to raise.
PARQUET_FAILURES = (NotLean, OSError, ValueError, TypeError, LookupError, pa.ArrowException)
_Result = TypeVar("_Result")


def read_parquet(path: Any, *args: Any, **kwargs: Any) -> pd.DataFrame:
    """``pandas.read_parquet``, with the same arguments and result, in far less memory.

    The frame is allocated once and filled a slice of a column at a time. Remote files, open files
    and unusual options are handed to pandas, and take the memory that pandas takes.

    One argument is new: ``dtype={"column": "int32"}`` narrows numeric columns as they are read.
    """
    with _or_else_pandas():
        plan = ParquetPlan(*split_call(pd.read_parquet, (path, *args), kwargs))
        return _checked(parquet_fill.read(plan), kwargs, [plan])
    asked = kwargs.pop("dtype", None)
    frame = _checked(pd.read_parquet(path, *args, **kwargs), {"dtype": asked})
    for position, dtype in narrowed_positions(frame, asked or {}).items():
        values = array_of(frame.iloc[:, position])
        frame.isetitem(position, narrow_to(values, dtype, frame.columns[position]))
    return frame


def read_csv(
    filepath_or_buffer: Any, *, columns: Sequence[Hashable] | None = None, **options: Any
) -> Any:
    """``pandas.read_csv``, with the same arguments and result, in far less memory.

    Where the file plainly needs an option that the call lacks, such as ``sep=";"``, a warning or
    pandas' error names it. Remote files, ``engine="pyarrow"``, ``chunksize`` and ``skipfooter``
    are handed to pandas.

    One argument is new: ``columns=["a", "b"]`` gives ``pandas.read_csv(...)[["a", "b"]]`` without
    holding the others. Unlike ``usecols``, it still raises for a row with too many fields.
    """
    if columns is not None:
        check_columns(columns)
        options["columns"] = list(columns)
    name = _name_of(filepath_or_buffer)
    with naming_undecodable(name), _naming_missing_options(filepath_or_buffer, options):
        part = _read(pd.read_csv, filepath_or_buffer, options, WholeColumns())
        return _checked(_whole(part), options)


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
            plans = [ParquetPlan(path, options) for path in paths]
            whole = parquet_fill.read_together(plans, ignore_index=ignore_index) if plans else None
            if whole is not None:
                return _checked(whole, options, plans)
    pile = Pile()
    # A single read shows its own progress, which says more than "0/1".
    with LoadProgress("read_many", len(paths), " files", hidden=len(paths) == 1) as progress:
        for done, path in enumerate(paths, start=1):
            # One warning is enough for files that are read alike.
            csv = path if reader is pd.read_csv else None
            with (
                naming_undecodable(_name_of(path)),
                _naming_missing_options(csv, options, warn=done == 1),
            ):
                value = _read(reader, path, options, pile.store)
            if len(paths) == 1 and type(value) is pd.DataFrame and _is_new(reader):
                value.index = pd.RangeIndex(len(value)) if ignore_index else value.index
                return value if reader is read_parquet else _checked(value, options)
            large = isinstance(value, pd.DataFrame) and value.size > LARGE_PART
            if large:  # What the reader has freed makes room for the copy.
                release_unused()
            pile.add(value)
            del value
            if large:
                release_unused()
            progress.reach(done)
    return _checked(pile.concat(ignore_index=ignore_index), options)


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
        reader = pandas_reader(function)
        path, options = split_call(function if function is read_csv else reader, args, kwargs)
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
        columns, options = _columns_apart(reader, options)
        return CsvStream(source, options, reader, rows, columns=columns)
    if reader is pd.read_json:
        return JsonStream(source, options, rows)
    return SqlStream(reader, source, options, rows)


def _read(reader: Callable[..., Any], source: Any, options: Mapping[str, Any], store: Store) -> Any:
    """A ``ColumnPieces`` from a lean read, or else whatever ``reader`` returns."""
    stream = None
    columns, for_pandas = _columns_apart(reader, options)
    with suppress(NotLean):
        stream = stream_for(reader, source, options)
        part = load(stream, store)
        if isinstance(stream, SqlStream) and stream.last_steps:
            return stream.finish(put_together(part))
        return part if columns in (None, list(part.labels)) else put_together(part)[columns]
    if stream is not None:
        stream.rewind()
    whole = reader(source, **for_pandas)
    return whole if columns is None else whole[columns]


def _columns_apart(
    reader: Callable[..., Any], options: Mapping[str, Any]
) -> tuple[list[Hashable] | None, Mapping[str, Any]]:
    """The ``columns`` of a read of CSV, which pandas doesn't take, and the other options."""
    if reader not in (pd.read_csv, pd.read_table) or "columns" not in options:
        return None, options
    others = dict(options)
    check_columns(columns := others.pop("columns"))
    if columns is None:
        return None, others
    if others.get("chunksize") or others.get("iterator"):
        raise TypeError("columns= is for a whole read. For pieces, use memguard.chunks.")
    return list(columns), others


def _checked(
    result: _Result, options: Mapping[str, Any], plans: Sequence[ParquetPlan] = ()
) -> _Result:
    """The result, after a warning for any integers that pandas' dtypes have rounded."""
    if plans:
        warn_of_rounding(result, lambda label: not any(plan.may_round(label) for plan in plans))
    else:
        warn_of_rounding(result, partial(is_typed, options=options))
    return result


def _name_of(source: Any) -> str:
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "name", "The file")
    return str(name)[:200]


def _is_new(reader: Callable[..., Any]) -> bool:
    """Whether nothing else can hold the frame that this reader returns."""
    return reader is read_parquet or str(getattr(reader, "__module__", "")).startswith("pandas")


def _whole(value: Any) -> Any:
    return put_together(value) if isinstance(value, ColumnPieces) else value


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
