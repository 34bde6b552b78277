"""Detach what a fork shares with its parent: descriptors and shared mappings."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import stat
import sys
from collections.abc import Iterator

from memguard.host.forks import SharedMapping, descriptor_path, open_descriptors, reopen_for_reading
from memguard.sandbox import libc

if sys.platform != "win32":
    import fcntl

MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0
_MAP_FIXED = 0x10
_MREMAP_TO_ADDRESS = 3
_MEMORY_DEVICES = 1  # The major number of /dev/urandom, /dev/zero and /dev/null.

_sockets: set[int] = set()


def open_null() -> int:
    return fcntl.fcntl(os.open(os.devnull, os.O_RDWR), fcntl.F_DUPFD, 3)


def was_socket(descriptor: int) -> bool:
    """Whether this is an inherited socket, which leads nowhere now."""
    return descriptor in _sockets and not stat.S_ISSOCK(os.fstat(descriptor).st_mode)


def _descriptors() -> Iterator[tuple[int, os.stat_result]]:
    for descriptor in open_descriptors():
        try:
            yield descriptor, os.fstat(descriptor)
        except OSError:
            continue


def detach_descriptors(null: int, *, keep: int) -> None:
    """Give readable files a position of their own, and point all else at /dev/null.

    Nothing is closed: an object that still has the number would reach the next file opened.
    """
    for descriptor, status in list(_descriptors()):
        if descriptor in (null, keep):
            continue
        if stat.S_ISSOCK(status.st_mode):
            _sockets.add(descriptor)
        if descriptor <= 2 or not _detach_readable(descriptor, status):
            os.dup2(null, descriptor)


def _detach_readable(descriptor: int, status: os.stat_result) -> bool:
    if stat.S_ISCHR(status.st_mode):
        return os.major(status.st_rdev) == _MEMORY_DEVICES
    if not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)):
        return False
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_WRONLY:
        return False
    try:
        copy = reopen_for_reading(descriptor)
    except OSError:
        return False
    with contextlib.suppress(OSError):  # An O_PATH descriptor has no position.
        os.lseek(copy, os.lseek(descriptor, 0, os.SEEK_CUR), os.SEEK_SET)
    os.dup2(copy, descriptor)
    os.close(copy)
    return True


def make_mappings_private(mappings: list[SharedMapping], *, copy_up_to: int) -> None:
    """Let writes to shared mappings succeed and go nowhere, or failing that, crash the child."""
    for mapping in mappings:
        if _map_file_privately(mapping):
            continue
        is_memory = mapping.path.endswith("(deleted)") or mapping.path.startswith("[anon_shmem")
        if is_memory and mapping.size <= copy_up_to:
            copy_up_to -= mapping.size
            _replace_with_copy(mapping)
        else:
            libc.call("mprotect", mapping.start, mapping.size, mmap.PROT_READ)


def _map(address: int, size: int, flags: int, descriptor: int, offset: int) -> int:
    access = mmap.PROT_READ | mmap.PROT_WRITE
    flags |= mmap.MAP_PRIVATE | MAP_NORESERVE
    return libc.call("mmap", address, size, access, flags, descriptor, offset, returns_address=True)


def _map_file_privately(mapping: SharedMapping) -> bool:
    try:
        descriptor = _open_mapped_file(mapping)
    except OSError:
        return False
    try:
        _map(mapping.start, mapping.size, _MAP_FIXED, descriptor, mapping.offset)
    except OSError:
        return False
    finally:
        os.close(descriptor)
    return True


def _open_mapped_file(mapping: SharedMapping) -> int:
    if os.path.isfile(mapping.path):
        return os.open(mapping.path, os.O_RDONLY)
    # A deleted file is still within reach through the descriptor that Python's mmap keeps.
    for descriptor, status in _descriptors():
        if status.st_ino == mapping.inode and descriptor_path(descriptor) == mapping.path:
            return reopen_for_reading(descriptor)
    raise FileNotFoundError(mapping.path)


def _replace_with_copy(mapping: SharedMapping) -> None:
    size = mapping.size
    copy = _map(0, size, mmap.MAP_ANONYMOUS, -1, 0)
    ctypes.memmove(copy, mapping.start, size)
    libc.call("mremap", copy, size, size, _MREMAP_TO_ADDRESS, mapping.start, returns_address=True)
