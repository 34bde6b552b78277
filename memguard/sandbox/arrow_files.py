"""Arrow opens files in C++, past ``writes``: give its usual writers the same sinks."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from memguard.sandbox import writes
from memguard.sandbox.patching import replace, when_imported


def _local_path(target: object) -> str | None:
    if not isinstance(target, str | os.PathLike):
        return None
    path = os.fsdecode(target)
    return None if "://" in path else os.path.expanduser(path)


def _divert(
    owner: Any, name: str, position: int, keyword: str, convert: Callable[[str], object]
) -> None:
    """Pass a function's path argument through ``convert``."""
    real = getattr(owner, name)

    @functools.wraps(real)
    def diverted(*arguments: Any, **options: Any) -> Any:
        if len(arguments) > position and (path := _local_path(arguments[position])):
            arguments = (*arguments[:position], convert(path), *arguments[position + 1 :])
        elif path := _local_path(options.get(keyword)):
            options[keyword] = convert(path)
        return real(*arguments, **options)

    replace(owner, **{name: diverted})


def _sink(path: str) -> object:
    return open(path, "wb")


def _unless_written(path: str) -> str:
    writes.refuse_if_written(path)
    return path


def _patch_core(arrow: Any) -> None:
    real = arrow.OSFile

    class OSFileType(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __call__(cls, path: Any, mode: str = "r", *rest: Any, **options: Any) -> Any:
            local = _local_path(path)
            if local and set(mode) & set("wa+"):
                return arrow.PythonFile(_sink(local), "w")
            return real(_unless_written(local) if local else path, mode, *rest, **options)

    replace(arrow, OSFile=OSFileType("OSFile", (), {}))


def _patch_parquet(parquet: Any) -> None:
    _divert(parquet.ParquetWriter, "__init__", 1, "where", _sink)
    _divert(parquet.ParquetFile, "__init__", 1, "source", _unless_written)
    _divert(parquet.ParquetDataset, "__init__", 1, "path_or_paths", _unless_written)


def _patch_dataset(dataset: Any) -> None:
    def write_dataset(data: object, base_dir: Any, *_: object, **__: object) -> None:
        os.makedirs(base_dir, exist_ok=True)
        writes.record_write(os.path.abspath(base_dir))

    replace(dataset, write_dataset=write_dataset)


def discard_arrow_writes() -> None:
    when_imported("pyarrow", _patch_core)
    when_imported("pyarrow.parquet", _patch_parquet)
    when_imported("pyarrow.dataset", _patch_dataset)
    when_imported("pyarrow.feather", lambda it: _divert(it, "write_feather", 1, "dest", _sink))
    when_imported("pyarrow.csv", lambda it: _divert(it, "write_csv", 1, "output_file", _sink))
