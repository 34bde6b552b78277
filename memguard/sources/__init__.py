"""Describes a call that reads a file, as facts plus a sample. One module a format.

The shares and errors at the top of these modules are empirical. benchmarks/loads.py compares the
forecasts that they give with real peaks, so run it after changing one.
"""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Mapping, Sequence
from types import MethodType
from typing import Any

from memguard import adapters
from memguard.sources.load import Cost, Load, Unsized

__all__ = ["Cost", "Load", "Unsized", "describe", "is_reader"]

# The package or module that defines a reader, its qualified name, and what describes a call of it.
_READERS = [
    ("pandas", "read_csv", "csv_pandas.read_csv"),
    ("pandas", "read_table", "csv_pandas.read_table"),
    ("pyarrow._csv", "read_csv", "csv_arrow.read_csv"),
    ("pandas", "read_parquet", "parquet.pandas_read_parquet"),
    ("pyarrow.parquet", "read_table", "parquet.read_table"),
    ("pyarrow.parquet", "read_pandas", "parquet.read_table"),
    ("pyarrow.parquet", "ParquetDataset.read", "parquet.parquet_dataset_read"),
    ("pyarrow.parquet", "ParquetDataset.read_pandas", "parquet.parquet_dataset_read"),
    ("pyarrow.parquet", "ParquetFile.read", "parquet.file_read"),
    ("pyarrow.parquet", "ParquetFile.read_row_group", "parquet.file_read"),
    ("pyarrow.parquet", "ParquetFile.read_row_groups", "parquet.file_read"),
    ("pyarrow.parquet", "ParquetFile.iter_batches", "parquet.file_read"),
    ("pyarrow._dataset", "Dataset.to_table", "parquet.dataset_read"),
    ("pyarrow._dataset", "Dataset.to_batches", "parquet.dataset_read"),
    ("pandas", "read_feather", "feather.read_feather"),
    ("pyarrow.feather", "read_feather", "feather.read_feather"),
    ("pyarrow.feather", "read_table", "feather.read_feather"),
    ("pyarrow.lib", "_RecordBatchFileReader.read_all", "feather.read_all"),
    ("pyarrow.lib", "_ReadPandasMixin.read_pandas", "feather.read_all"),
    ("pandas", "read_json", "json_files.read_json"),
    ("json", "load", "json_files.json_load"),
    ("pandas", "read_pickle", "pickles.read_pickle"),
    ("_pickle", "load", "pickles.pickle_load"),
    ("dill", "load", "pickles.pickle_load"),
    ("joblib", "load", "pickles.joblib_load"),
    ("numpy", "load", "arrays.load"),
    ("numpy", "NpzFile.__getitem__", "arrays.npz_member"),
    ("numpy", "fromfile", "arrays.fromfile"),
    ("numpy", "loadtxt", "array_text.read"),
    ("numpy", "genfromtxt", "array_text.read"),
    ("pandas", "read_excel", "excel.read_excel"),
    ("pandas", "ExcelFile.parse", "excel.read_excel"),
    ("pandas", "read_sql", "sqlite.read_sql"),
    ("pandas", "read_sql_query", "sqlite.read_sql"),
    ("pandas", "read_sql_table", "sqlite.read_sql"),
    ("sqlite3", "Cursor.fetchall", "sqlite.fetchall"),
]

_FUNCTION_TYPES = {"function", "builtin_function_or_method", "cython_function_or_method"}
_BY_NAME: dict[str, list[tuple[str, str]]] = {}
for _package, _name, _describer in _READERS:
    _BY_NAME.setdefault(_name, []).append((f"{_package}.", _describer))


def _find_describer(function: Any) -> tuple[str, str] | None:
    """The module and the name of the function that describes a call of this one."""
    try:
        function = function.__func__ if type(function) is MethodType else function
        # Ask only real functions for their name: a proxy's __getattr__ could do anything.
        if type(function).__name__ not in _FUNCTION_TYPES:
            return None
        name = function.__qualname__
        # A method written in C has no module of its own.
        module = function.__module__ or type(function.__self__).__module__
    except AttributeError:
        return None
    for prefix, describer in _BY_NAME.get(name, ()):
        if f"{module}.".startswith(prefix):
            home, _, name = describer.partition(".")
            return f"{__name__}.{home}", name
    files = adapters.of_package(module.partition(".")[0], "files")
    return (files.__name__, name) if files and name in files.READERS else None


def is_reader(function: object) -> bool:
    """Whether ``describe`` knows this function or method. Imports no library."""
    return _find_describer(function) is not None


def describe(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Load:
    """What ``function(*args, **kwargs)`` would read, without making the call.

    Raises ``Unsized`` for a source that can't be sized, such as a URL.
    """
    describer = _find_describer(function)
    if describer is None:
        raise Unsized("not a known reader")
    if type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        make = getattr(importlib.import_module(describer[0]), describer[1])
        load: Load = make(function, tuple(args), dict(kwargs))
    return load
