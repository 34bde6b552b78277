"""Let Python's file changes seem to succeed, so that a cell that saves its result runs on."""

from __future__ import annotations

import builtins
import contextlib
import errno
import io
import os
import shutil
import stat
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from memguard.host.forks import descriptor_path
from memguard.sandbox.patching import loaded, nothing, replace, when_imported
from memguard.sandbox.refusals import WRITING, refuse
from memguard.sandbox.sinks import READS_OWN_WRITE, Sink, as_opened

_MODE_FLAGS = {
    "w": os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    "x": os.O_WRONLY | os.O_CREAT | os.O_EXCL,
    "a": os.O_WRONLY | os.O_CREAT | os.O_APPEND,
}
_NO_EFFECT = """remove unlink rmdir chmod fchmod chown fchown lchown utime ftruncate
    posix_fallocate setxattr removexattr fsync fdatasync"""
# Modules that bind open() when they are imported.
_OPEN_ALIASES = {
    "bz2": "_builtin_open",
    "tarfile": "bltn_open",
    "IPython.core.interactiveshell": "io_open",  # behind the `open` among a notebook's variables
}

_real_open, _real_os_open, _real_stat, _real_write = io.open, os.open, os.stat, os.write
_files: set[str] = set()
_resolved: set[str] = set()  # The same files with symbolic links followed.
_folders: set[str] = set()
_null = -1
_forgetting = False


def discarded_writes() -> frozenset[str]:
    """In a child: the absolute paths that the cell tried to write."""
    return frozenset(_files)


def forget_all() -> None:
    """From now on nothing seems to have been written."""
    for paths in (_files, _resolved, _folders):
        paths.clear()


@contextlib.contextmanager
def writes_forgotten() -> Iterator[None]:
    """Files written in here never seem to exist, so a function with a cache on disk works anew."""
    global _forgetting
    _forgetting = True
    try:
        yield
    finally:
        _forgetting = False


def _absolute(path: Any, dir_fd: int | None = None) -> str:
    folder = "" if dir_fd is None else descriptor_path(dir_fd)
    return os.path.abspath(os.path.join(folder, os.fsdecode(path)))


def record_write(path: str) -> None:
    if not _forgetting and (not path.startswith("/dev/") or path.startswith("/dev/shm/")):
        _files.add(path)
        _resolved.add(os.path.realpath(path))


def _os_open(path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None) -> int:
    if not flags & WRITING:
        return _real_os_open(path, flags, mode, dir_fd=dir_fd)
    target = _absolute(path, dir_fd)
    keeps_content = not flags & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL)
    if keeps_content and (os.path.isfile(target) or not flags & os.O_CREAT):
        # Recorded only at its first write: np.memmap and others open "r+" just to read.
        return _real_os_open(target, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    record_write(target)
    return os.dup(_null)


def _record_descriptor(descriptor: int) -> None:
    if not is_null(descriptor):
        record_write(descriptor_path(descriptor))


def _os_write(descriptor: int, data: Any, /) -> int:
    try:
        return _real_write(descriptor, data)
    except OSError as error:
        if error.errno != errno.EBADF or not stat.S_ISREG(os.fstat(descriptor).st_mode):
            raise
    _record_descriptor(descriptor)
    return memoryview(data).nbytes


def _open(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Callable[[Any, int], int] | None = None,
) -> Any:
    if not set(mode) & set("wxa+") or (isinstance(file, int) and not _is_sink(file)):
        return _real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
    if isinstance(file, int):
        sink = Sink(file, _record_descriptor, closefd=closefd)
    else:
        flags = next((_MODE_FLAGS[letter] for letter in mode if letter in _MODE_FLAGS), 0)
        if "+" in mode:
            flags = flags & ~os.O_WRONLY | os.O_RDWR
        sink = Sink((opener or _os_open)(os.fspath(file), flags), _record_descriptor)
        sink.name = os.fspath(file)
        if "a" in mode:
            sink.seek(0, os.SEEK_END)
    return as_opened(sink, mode, buffering, encoding, errors, newline)


def _is_sink(descriptor: int) -> bool:
    return is_null(descriptor) or stat.S_ISREG(os.fstat(descriptor).st_mode)


def is_null(descriptor: int) -> bool:
    return os.path.sameopenfile(descriptor, _null)


def _mkdir(path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
    folder = _absolute(path, dir_fd)
    while not os.path.exists(folder):
        _folders.add(folder)
        folder = os.path.dirname(folder)


def _make_from(src: Any, dst: Any, *_: object, **options: Any) -> None:
    """rename, link and symlink: the destination would have new content."""
    record_write(_absolute(dst, options.get("dst_dir_fd", options.get("dir_fd"))))


def _change(path: Any, *_: object, **options: Any) -> None:
    if not isinstance(path, int):
        record_write(_absolute(path, options.get("dir_fd")))


def _copy(src: Any, dst: Any, **_: object) -> Any:
    if not os.path.exists(src):
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), src)
    _make_from(src, dst)
    return dst


def _stat(path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True) -> os.stat_result:
    """Show what the cell has made: pandas, for one, looks for the folder before it saves."""
    try:
        return _real_stat(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)
    except FileNotFoundError:
        target = _absolute(path, dir_fd) if _files or _folders else ""
        if target not in _files and target not in _folders:
            raise
    kind = stat.S_IFDIR if target in _folders else stat.S_IFREG
    now = int(time.time())
    owner = (0, 0) if sys.platform == "win32" else (os.getuid(), os.getgid())
    fields = (kind | 0o700, 0, 0, 1, *owner, 0, now, now, now)
    return os.stat_result(fields, {f"st_{letter}time_ns": now * 10**9 for letter in "amc"})


def _skip_written_members(zipfile: Any) -> None:
    """Zipping a discarded file into a discarded archive is how ``to_excel`` ends."""
    real_write = zipfile.ZipFile.write

    def write(archive: Any, filename: Any, *arguments: Any, **options: Any) -> None:
        is_discarded = isinstance(getattr(archive.fp, "raw", None), Sink)
        if not (is_discarded and _absolute(filename) in _files):
            real_write(archive, filename, *arguments, **options)

    replace(zipfile.ZipFile, write=write)


def refuse_if_written(path: Any, *_: object) -> None:
    if _files and not isinstance(path, int) and os.path.realpath(os.fsdecode(path)) in _resolved:
        refuse(READS_OWN_WRITE)


def _on_open(path: Any, *_: object) -> None:
    refuse_if_written(path)
    with contextlib.suppress(OSError, ValueError):
        # Reading it would take the data away from the real cell.
        if not isinstance(path, int) and stat.S_ISFIFO(_real_stat(path).st_mode):
            refuse("it reads from a pipe")


def _on_listing(path: Any) -> None:
    if _folders and path is not None and not isinstance(path, int) and _absolute(path) in _folders:
        refuse(READS_OWN_WRITE)


AUDITED: dict[str, Callable[..., Any]] = {
    "open": _on_open,
    "os.listdir": _on_listing,
    "os.scandir": _on_listing,
}


def discard_writes(null: int) -> None:
    global _null
    _null = null
    sys.dont_write_bytecode = True
    stand_ins: dict[str, Callable[..., object]] = {
        **dict.fromkeys(_NO_EFFECT.split(), nothing),
        **dict.fromkeys(["rename", "replace", "link", "symlink"], _make_from),
        **dict.fromkeys(["truncate", "mkfifo", "mknod"], _change),
        "open": _os_open,
        "write": _os_write,
        "mkdir": _mkdir,
        "stat": _stat,
    }
    stand_ins = {name: stand_in for name, stand_in in stand_ins.items() if hasattr(os, name)}
    for name, stand_in in stand_ins.items():
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if getattr(os, name, None) in supported:
                supported.add(stand_in)
    replace(os, **stand_ins)
    # They would read whole trees for nothing, and on Windows `copy2` is native.
    replace(shutil, rmtree=nothing, copyfile=_copy, copy2=shutil.copy)
    when_imported("zipfile", _skip_written_members)
    replace(builtins, open=_open)
    replace(io, open=_open)
    for module, name in _OPEN_ALIASES.items():
        replace(sys.modules.get(module), **{name: _open})
    # Python 3.10's pathlib binds them all.
    bound = {name: staticmethod(value) for name, value in {**stand_ins, "open": _open}.items()}
    replace(loaded("pathlib", "_NormalAccessor"), **bound)
