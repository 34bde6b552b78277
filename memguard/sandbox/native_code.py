"""Keeps native code from writing, in a child that has no seccomp filter.

Python can't see what native code does. So only that of the listed packages is loaded, and their
own ways of changing a file are refused, whoever calls them.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

from memguard import adapters
from memguard.sandbox import refusals
from memguard.sandbox.outcomes import BlockedImport
from memguard.sandbox.patching import replace, when_imported

_REASON = "`{}` is native code that could write outside the rehearsal; `--rehearse` lets it run"


@dataclass(frozen=True)
class NativeCode:
    """Native code that changes no file, but for what is refused here. The patterns are regexes.

    An adapter's ``sandbox`` module sets ``NATIVE_CODE``, and must not import its library.
    """

    # The top-level packages that may load native code.
    packages: str
    # Modules of theirs that may not be loaded, and symbols that may not be used through ctypes.
    modules_refused: str = "(?!)"
    symbols_refused: str = "(?!)"
    # What to call with each of these modules once it is imported, to refuse its own writers.
    patches: Mapping[str, Callable[[Any], None]] = field(default_factory=dict)


_FILE_SYSTEM_CHANGES = """create_dir delete_dir delete_dir_contents delete_file move copy_file
    open_output_stream open_append_stream"""

_listed: list[NativeCode] = []
_connecting = False


def keep_from_writing() -> None:
    _listed.extend([_GENERAL, *(part.NATIVE_CODE for part in adapters.every("sandbox"))])
    refusals.listen(
        {
            "import": _on_import,
            "ctypes.dlopen": _on_foreign_function,
            "ctypes.dlsym": _on_foreign_function,
            "sqlite3.connect": lambda _: _connecting or _refuse("sqlite3.Connection"),
        }
    )
    for code in _listed:
        for module, patch in code.patches.items():
            when_imported(module, patch, required=True)


def _is_listed(package: str) -> bool:
    standard = package in sys.stdlib_module_names
    return standard or any(re.fullmatch(code.packages, package) for code in _listed)


def _refuse(name: str) -> NoReturn:
    refusals.refuse(_REASON.format(name))


def _on_import(name: str, file: str | None, *_: object) -> None:
    """``file`` is given only as a native module is loaded."""
    package = name.partition(".")[0]
    refused = any(re.fullmatch(code.modules_refused, name) for code in _listed)
    if refused or (file is not None and not _is_listed(package)):
        raise BlockedImport(_REASON.format(package))


def _on_foreign_function(*arguments: object) -> None:
    """A library that is used through ctypes is judged by the module that uses it."""
    frame: FrameType | None = sys._getframe(2)
    while frame and _package_of(frame) == "ctypes":
        frame = frame.f_back
    package = _package_of(frame) if frame else ""
    if not _is_listed(package):
        _refuse("ctypes" if package == "__main__" else package)
    symbol = str(arguments[1]) if len(arguments) == 2 else ""
    if any(re.search(code.symbols_refused, symbol) for code in _listed):
        _refuse(symbol)


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def refuse_calls(
    owner: Any, names: str, unless: Callable[..., object] = lambda *_, **__: False
) -> None:
    """Make those functions of a module or class refuse, unless their arguments pass a test."""

    def refusing(name: str, real: Any) -> Callable[..., Any]:
        @functools.wraps(real, updated=())
        def checked(*arguments: Any, **options: Any) -> Any:
            if not unless(*arguments, **options):
                _refuse(owner.__name__ if name.startswith("__") else name)
            return real(*arguments, **options)

        return checked

    found = {name: getattr(owner, name) for name in names.split() if hasattr(owner, name)}
    replace(owner, **{name: refusing(name, real) for name, real in found.items()})


def _names_no_file(*arguments: Any, **options: Any) -> bool:
    given = (*arguments, *(options.get(name) for name in ("sink", "source", "stream")))
    return not any(isinstance(value, str | bytes | os.PathLike) for value in given[:2] + given[-3:])


def _patch_arrow(arrow: Any) -> None:
    for module in (arrow, arrow.lib):
        refuse_calls(module, "create_memory_map")
        refuse_calls(module, "memory_map", lambda path, mode="r": mode in ("r", "rb"))
        refuse_calls(module, "output_stream", _names_no_file)
    refuse_calls(arrow, "CompressedOutputStream", _names_no_file)
    refuse_calls(arrow.MemoryMappedFile, "create")
    for writer in (arrow.RecordBatchFileWriter, arrow.RecordBatchStreamWriter):
        refuse_calls(writer, "__init__", _names_no_file)


def _patch_arrow_file_systems(fs: Any) -> None:
    refuse_calls(fs.FileSystem, _FILE_SYSTEM_CHANGES)
    refuse_calls(fs, "copy_files")


def _patch_sqlite(dbapi: Any) -> None:
    """Databases open for reading only, and can't attach others, as `VACUUM INTO` would."""
    real = dbapi.connect

    class Connection(dbapi.Connection):  # type: ignore[misc,name-defined]
        def set_authorizer(self, check: Callable[..., int] | None) -> None:
            def authorize(action: int, *details: object) -> int:
                if action == dbapi.SQLITE_ATTACH:
                    return int(dbapi.SQLITE_DENY)
                return check(action, *details) if check else dbapi.SQLITE_OK

            super().set_authorizer(authorize)

    @functools.wraps(real)
    def connect(database: Any, *_: Any, uri: bool = False, **options: Any) -> Any:
        global _connecting
        options.update(factory=Connection, uri=True)
        _connecting = True
        try:
            connection = real(_read_only(os.fsdecode(database), uri), **options)
        finally:
            _connecting = False
        connection.set_authorizer(None)
        return connection

    Connection.__module__ = "sqlite3"
    replace(dbapi, connect=connect)
    replace(sys.modules["sqlite3"], connect=connect)


def _read_only(database: str, is_uri: bool) -> str:
    from urllib.parse import urlsplit
    from urllib.request import url2pathname

    is_uri = is_uri and database.startswith("file:")
    path = url2pathname(urlsplit(database).path) if is_uri else database
    if path in ("", ":memory:") or (is_uri and "mode=memory" in database):
        return ":memory:"
    # Even a reader would make the files of a write-ahead log.
    logged = os.path.exists(path + "-wal") and os.path.exists(path + "-shm")
    return Path(path).absolute().as_uri() + "?mode=ro" + ("" if logged else "&immutable=1")


# The standard library, memguard's own dependencies, and small libraries that plots and maths use.
_GENERAL = NativeCode(
    packages="numpy|pandas|pyarrow|statsmodels|numexpr|bottleneck|matplotlib|contourpy|kiwisolver"
    "|PIL|regex|orjson|ujson|yaml|zstandard|markupsafe|psutil|threadpoolctl|memguard",
    modules_refused="_dbm|_gdbm|_tkinter|_curses|readline|syslog|_msi"
    r"|pyarrow\._(flight|s3fs|gcsfs|hdfs|azurefs|substrait|cuda|orc|dataset_orc)",
    patches={
        "pyarrow": _patch_arrow,
        "pyarrow.fs": _patch_arrow_file_systems,
        "pyarrow.csv": lambda csv: refuse_calls(csv, "CSVWriter", _names_no_file),
        "sqlite3.dbapi2": _patch_sqlite,
        "psutil": lambda psutil: refuse_calls(psutil.Process, "kill terminate suspend send_signal"),
        "multiprocessing.shared_memory": lambda it: refuse_calls(it.SharedMemory, "__init__"),
    },
)
