"""The use of pandas' private API by the readers, the sources and the guard.

Where a private name is missing, a function here takes the public way or gives None, and its caller
leaves the work to pandas. This module doesn't import pandas until it is used. The tables and rules
have their own, in ``libraries/pandas/compat.py``.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

# The functions that the guard wraps if it finds them: a module, a class in it or nothing, a name.
ROW_CONVERTERS = (
    ("pandas._libs.lib", "", "ensure_string_array"),
    ("pandas.core.arrays.arrow.array", "ArrowExtensionArray", "to_numpy"),
    ("pandas.core.base", "IndexOpsMixin", "to_list"),
    ("pandas.core.base", "IndexOpsMixin", "tolist"),
)
COLUMN_JOINERS = tuple(
    ("pandas.core.reshape.concat", "", name)
    for name in ("_concat_indexes", "_make_concat_multiindex", "concat_compat")
)
FRAME_JOINER = ("pandas.core.reshape.concat", "", "concatenate_managers")
DTYPE_CONVERTER = ("pandas.core.dtypes.astype", "", "_astype_nansafe")
PARQUET_READER = ("pandas.io.parquet", "PyArrowImpl", "read")
CSV_READER = ("pandas.io.parsers.readers", "", "_read")

# The module of each name that ``_find`` is asked for.
_MODULES = {
    "STR_NA_VALUES": "pandas._libs.parsers",
    "TextReader": "pandas._libs.parsers",
    "_arrow_dtype_mapping": "pandas.io._util",
    "_parse_date_columns": "pandas.io.sql",
    "arrow_string_types_mapper": "pandas.io._util",
    "arrow_table_to_pandas": "pandas.io._util",
    "create_dataframe_from_blocks": "pandas.api.internals",
    "ensure_index_from_sequences": "pandas.core.indexes.api",
    "get_handle": "pandas.io.common",
    "infer_compression": "pandas.io.common",
    "readers": "pandas.io.parsers",
    "ujson_loads": "pandas.io.json",
}


@functools.cache
def _import(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        return None


def _find(name: str) -> Any:
    return getattr(_import(_MODULES[name]), name, None)


def _has(*names: str) -> bool:
    return all(_find(name) is not None for name in names)


# Files and parsers


def can_open_files() -> bool:
    return _has("get_handle")


def can_stream_csv() -> bool:
    return _has("get_handle", "STR_NA_VALUES", "ensure_index_from_sequences")


def can_stream_json() -> bool:
    return _has("get_handle", "ujson_loads")


def can_finish_sql() -> bool:
    return _has("_parse_date_columns")


def open_file(source: Any, mode: str, **options: Any) -> Any:
    """A context whose ``handle`` is the file, decompressed and decoded as pandas would."""
    return _find("get_handle")(source, mode, **options)


def may_be_compressed(path: Any, compression: Any = "infer") -> bool:
    infer = _find("infer_compression")
    return infer is None or infer(path, compression) is not None


def null_texts() -> Any:
    """The set of texts that a CSV's parser takes for a null; None if it can't be found."""
    return _find("STR_NA_VALUES")


def parse_json(text: str, **options: Any) -> Any:
    return _find("ujson_loads")(text, **options)


def with_sql_dates(frame: Any, parse_dates: Any) -> Any:
    return _find("_parse_date_columns")(frame, parse_dates)


def csv_index(level: Any, name: Any) -> Any:
    """The index that a CSV's parser makes of one column."""
    return _find("ensure_index_from_sequences")([level], [name])


def engine_of(parser: Any) -> Any:
    """What parses for a chunked ``read_csv``; None if it isn't built as the readers expect."""
    engine = getattr(parser, "_engine", None)
    if (native := native_reader(engine)) is None:
        expected = [(engine, "_implicit_index")]
    else:
        expected = [(engine, "low_memory"), (native, "table_width"), (native, "leading_cols")]
    expected += [(engine, "orig_names"), (parser, "handles")]
    return engine if all(hasattr(owner, name) for owner, name in expected) else None


def native_reader(engine: Any) -> Any:
    """The compiled part of the C engine; None for the Python engine."""
    return getattr(engine, "_reader", None)


def replace_native_reader(engine: Any, reader: Any) -> None:
    engine._reader = reader


def has_implicit_index(engine: Any) -> bool:
    """Whether the rows have more fields than the header, so that the first are the index."""
    native = native_reader(engine)
    return bool(engine._implicit_index if native is None else native.leading_cols)


def piece_at_a_time(engine: Any) -> Any:
    """Spare the C engine the joining of pieces that it won't have. Gives its native reader."""
    engine.low_memory = False
    if hasattr(engine._reader, "trim_after_read"):  # from pandas 3.1
        engine._reader.trim_after_read = False
    return engine._reader


def sorts_csv_categories() -> bool:
    """Whether pandas sorts the categories that it gathers from its pieces, as it does from 3.1."""
    return hasattr(_find("TextReader"), "_maybe_infer_categoricals")


def csv_threads(source: Any, options: Mapping[str, Any]) -> int:
    """How many threads pandas may read a CSV with."""
    readers = _find("readers")
    try:
        eligible = readers._can_parallelize_csv(source, options)
        return int(readers._default_n_workers()) if eligible else 1
    except AttributeError:
        return 1


def longest_parallel_range(path: str, workers: int, rows: int, width: int) -> int:
    """An upper bound on the bytes of a CSV that one of pandas' threads parses at a time."""
    size, readers = os.path.getsize(path), _find("readers")
    try:
        most = rows // 2 // readers._PARALLEL_MIN_CHUNK_ROWS
        by_size = size // readers._PARALLEL_CHUNK_BYTES - 1
        by_width = readers._PARALLEL_MAX_COLUMN_PIECES // width
        count = min(max(3 * workers, min(by_size, by_width)), most)
        offsets = readers._find_chunk_byte_offsets(path, count, 0, workers)
    except (AttributeError, TypeError):
        return size
    return int(max(end - start for start, end in pairwise(offsets)))


def arrow_converter(backend: str | None, keywords: Any = None) -> Callable[[Any], Any] | None:
    """How pandas' readers make a frame of an Arrow table; None if that can't be found."""
    if convert := _find("arrow_table_to_pandas"):
        given = {"dtype_backend": backend, "to_pandas_kwargs": keywords}
        return functools.partial(convert, **{name: each for name, each in given.items() if each})
    pandas = _import("pandas")
    if not pandas.__version__.startswith("2.") or not _has("_arrow_dtype_mapping"):
        return None
    mappers = {"numpy_nullable": _find("_arrow_dtype_mapping")().get, "pyarrow": pandas.ArrowDtype}
    strings = pandas.get_option("future.infer_string")
    default = _find("arrow_string_types_mapper")() if strings else None
    return lambda table: table.to_pandas(types_mapper=mappers.get(backend or "", default))


# Arrays and blocks


@dataclass
class FrameBlock:
    """An array that holds one or more of a frame's columns, and their positions."""

    values: Any
    positions: list[int]
    # pandas' own record of it. Without one, it can be neither shared nor replaced.
    own: Any = None


def blocks_of(frame: Any) -> list[FrameBlock]:
    """A frame's blocks, or else a view of each of its columns."""
    try:
        return [FrameBlock(b.values, b.mgr_locs.as_array.tolist(), b) for b in frame._mgr.blocks]
    except AttributeError:
        return [FrameBlock(_as_block(values), [k]) for k, values in enumerate(columns_of(frame))]


def _as_block(values: Any) -> Any:
    numpy = sys.modules["numpy"]
    return numpy.asarray(values)[None] if isinstance(values.dtype, numpy.dtype) else values


def _public_values(column: Any) -> Any:
    is_numpys = isinstance(column.dtype, sys.modules["numpy"].dtype)
    return column.to_numpy() if is_numpys else column.array


def columns_of(frame: Any) -> Any:
    """The array of each of a frame's columns, in order."""
    if hasattr(frame, "_iter_column_arrays"):
        return frame._iter_column_arrays()
    return (_public_values(column) for _, column in frame.items())


def copies_on_write() -> bool:
    """Whether pandas lets two frames share a buffer without a write to one showing in the other."""
    pandas = _import("pandas")
    return not pandas.__version__.startswith("2.") or pandas.options.mode.copy_on_write is True


def replace_block(frame: Any, block: FrameBlock, values: Any) -> None:
    block.own.values = values
    # pandas 2 caches Series, which are views of the old buffer.
    getattr(frame, "_item_cache", {}).clear()


def can_share(block: FrameBlock) -> bool:
    return hasattr(getattr(block.own, "refs", None), "add_reference")


def note_shared(block: FrameBlock, borrower: FrameBlock) -> None:
    """Have pandas copy a buffer that two frames share before either writes to it."""
    borrower.own.refs = block.own.refs
    block.own.refs.add_reference(borrower.own)


def frame_from_blocks(blocks: Sequence[tuple[Any, Any]], index: Any, labels: Any) -> Any:
    """A frame over pairs of values and positions, which aren't copied."""
    if create := _find("create_dataframe_from_blocks"):  # public, from pandas 3
        return create(blocks, index=index, columns=labels)
    internals = _import("pandas.core.internals")
    made = [internals.make_block(values, placement=places, ndim=2) for values, places in blocks]
    manager = internals.BlockManager(made, [labels, index])
    return _import("pandas").DataFrame._from_mgr(manager, manager.axes)


def zoned_view(instants: Any, dtype: Any) -> Any:
    """A zoned array over NumPy's instants in UTC, with no copy; None if it can't be made."""
    make = getattr(_import("pandas").arrays.DatetimeArray, "_simple_new", None)
    return make and make(instants, dtype=dtype)


def numpy_inside(values: Any) -> Any:
    """The NumPy array that holds an array's values, which may be itself; None if none is found."""
    # Dates, categories and Python strings are in `_ndarray`, and nullable numbers in `_data`.
    inner = (values, getattr(values, "_ndarray", None), getattr(values, "_data", None))
    return next((each for each in inner if isinstance(each, sys.modules["numpy"].ndarray)), None)
