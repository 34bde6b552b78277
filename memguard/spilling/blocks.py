"""The blocks of memory that have a file mapped over them.

A block's mapping is shared, so that its pages can be written out. But a fork would then share its
writes with its parent. So each file is mapped a second time, privately and out of reach, and at a
fork that spare mapping takes the block's place.
"""

from __future__ import annotations

import _thread
import ctypes
import errno
import itertools
import os
import sys
import threading
import time
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from memguard import watch
from memguard.host import mappings, native, proc
from memguard.spilling import files
from memguard.watch import frames

_READ_WRITE, _NO_ACCESS = 3, 0
_SHARED, _PRIVATE, _FIXED, _ANONYMOUS, _NO_RESERVE = 1, 2, 0x10, 0x20, 0x4000
_MOVE_TO_ADDRESS = 3
_FAILED = ctypes.c_size_t(-1).value
# A block takes three of the 65,530 mappings that Linux allows a process.
# Small ones leave some for the large.
_MOST_BLOCKS, _MOST_SMALL_BLOCKS, _SMALL = 18_000, 14_000, 2**22
# A freed block's file lives until a sweep, which is made after this much more has been spilled.
_BYTES_BETWEEN_SWEEPS = 32 * 2**20
_SWEEP_SECONDS, _SWEEPING_SHARE = 0.05, 0.05
_HUGE_PAGE = 2**21
_COPIED_AT_ONCE = 16 * 2**20
# While a rehearsal runs, the kernel only waits. The others' forks start a program, as `!ls` does.
_PASSING_FORKS = {"memguard.sandbox.forking", "ptyprocess.ptyprocess", "subprocess"}
_MAPPED_FILES = b"/proc/self/map_files"

_size, _int, _text = ctypes.c_size_t, ctypes.c_int, ctypes.c_char_p
# These keep the GIL.
_libc = ctypes.PyDLL(None)
_mremap = ctypes.PYFUNCTYPE(_size, _size, _size, _size, _int, _size)(("mremap", _libc))
_readlink = ctypes.PYFUNCTYPE(_int, _text, _text, _size)(("readlink", _libc))


class _Range(NamedTuple):
    start: int
    size: int


# By the address of each one's spare mapping.
_blocks: dict[int, _Range] = {}
_lock = threading.RLock()
_total = _total_at_sweep = 0
_next_sweep = 0.0
_is_sweeping = False


def total() -> int:
    """The bytes of all blocks, as of a moment ago."""
    return _total


def cover(address: int, size: int, place: str, *, keep_contents: bool) -> None:
    """Map a new file in the folder ``place`` over a range's whole pages. Raises ``CannotSpill``."""
    global _total, _is_sweeping
    start, size = native.whole_pages(address, size)
    with _lock:
        is_due = _total - _total_at_sweep > _BYTES_BETWEEN_SWEEPS and time.monotonic() > _next_sweep
        if is_due or (_total and size > files.room(place)):
            sweep()
        if len(_blocks) >= (most := _MOST_SMALL_BLOCKS if size < _SMALL else _MOST_BLOCKS):
            raise files.CannotSpill(f"Only {most:,} arrays of this size can be on disk at once.")
        # Pages that line up with the file's are mapped in huge ones, ten times as fast.
        offset = start % _HUGE_PAGE
        with files.new_file(place, size, offset) as descriptor:
            if keep_contents:
                _write(descriptor, offset, start, size)
            spare = _map(0, size, _NO_ACCESS, _PRIVATE | _NO_RESERVE, descriptor, offset)
            _blocks[spare], _total = _Range(start, size), _total + size
            # Made elsewhere and then moved, since a mapping that fails may still clear its place.
            _move(_map(0, size, _READ_WRITE, _SHARED, descriptor, offset), size, start)
        if not _is_sweeping:
            _is_sweeping = True
            # Not a threading.Thread: code that joins every thread would wait for it.
            _thread.start_new_thread(_sweep_while_any, (started := threading.Event(),))
            # Until it runs, it would get an exception that is sent to this thread.
            started.wait()


def uncover(address: int, size: int) -> None:
    """Give a block whose contents no longer matter plain memory again."""
    with watch.unguarded():
        _map(*native.whole_pages(address, size), _READ_WRITE, _PRIVATE | _FIXED | _ANONYMOUS, -1)


def sweep() -> None:
    """Let go of the files of blocks that have been freed."""
    global _total, _total_at_sweep, _next_sweep
    with _lock:
        began = time.thread_time()
        alive = {spare for spare, _ in _shared_parts()}
        _next_sweep = time.monotonic() + (time.thread_time() - began) / _SWEEPING_SHARE
        for spare in _blocks.keys() - alive:
            _unmap(spare, _blocks.pop(spare).size)
        _total = _total_at_sweep = sum(block.size for block in _blocks.values())


def _map(address: int, size: int, access: int, flags: int, descriptor: int, offset: int = 0) -> int:
    call = native.function("mmap", _size, _size, _size, _int, _int, _int, ctypes.c_long)
    mapped = int(call(address, size, access, flags, descriptor, offset))
    if mapped == _FAILED:
        raise OSError(errno.ENOMEM, "the file could not be mapped")
    return mapped


def _move(source: int, size: int, target: int) -> None:
    if _mremap(source, size, size, _MOVE_TO_ADDRESS, target) == _FAILED:
        _unmap(source, size)
        raise OSError(errno.ENOMEM, "the file could not be mapped")


def _unmap(address: int, size: int) -> None:
    native.function("munmap", _int, _size, _size)(address, size)


def _write(descriptor: int, offset: int, start: int, size: int) -> None:
    """Copy memory to a file, in pieces that are written out at once, since RAM may be short."""
    contents, done, checksum = memoryview((ctypes.c_char * size).from_address(start)), 0, 0
    while done < size:
        piece = contents[done : done + _COPIED_AT_ONCE]
        before, written = zlib.crc32(piece, checksum), os.pwrite(descriptor, piece, offset + done)
        os.posix_fadvise(descriptor, offset + done, written, os.POSIX_FADV_DONTNEED)
        checksum = before if written == len(piece) else zlib.crc32(piece[:written], checksum)
        done += written
    # A native library's threads can't be seen from Python.
    if zlib.crc32(contents) != checksum:
        raise RuntimeError("An array wasn't spilled, because another thread is writing to it.")


def _shared_parts() -> Iterator[tuple[int, mappings.FileMapping]]:
    """What is still mapped of each block, with the address of its spare mapping."""
    found = mappings.of_files()
    if _blocks and not found:
        raise OSError("The process's mappings could not be read.")
    spares = {each.file: each.start for each in found if each.start in _blocks}
    return ((spares[each.file], each) for each in found if each.is_shared and each.file in spares)


def _sweep_while_any(started: threading.Event) -> None:
    global _is_sweeping
    started.set()
    swept_at = None
    while True:
        time.sleep(max(_SWEEP_SECONDS, _next_sweep - time.monotonic()))
        try:
            with _lock:
                if not _blocks:
                    _is_sweeping = False
                    return
                if (state := _state()) != swept_at:
                    sweep()
                    swept_at = state
        except (MemoryError, OSError):  # The next try may have the memory or the descriptor.
            continue


def _state() -> object:
    """Figures of which one changes whenever a block's mapping comes or goes."""
    return proc.read("/proc/self/statm").split()[::5], _total


def _make_private() -> None:
    """Put each block's spare mapping in its place. Later writes to the block then take RAM."""
    global _total
    sweep()
    last_parts = dict(_shared_parts())
    target, can_look = ctypes.create_string_buffer(1), os.path.isdir(_MAPPED_FILES)
    for spare, last in last_parts.items():
        block = _blocks.pop(spare)
        size, name = last.end - block.start, b"%s/%x-%x" % (_MAPPED_FILES, last.start, last.end)
        if size < block.size:  # It has been made shorter.
            _unmap(spare + size, block.size - size)
        native.protect(spare, size, _READ_WRITE)
        # In one step, in which no other thread can run Python and free the block.
        is_there = map((0).__le__, map(_readlink, [name], [target], [1])) if can_look else [True]
        moves = itertools.compress([(spare, size, size, _MOVE_TO_ADDRESS, block.start)], is_there)
        if list(itertools.starmap(_mremap, moves)) != [block.start]:
            _unmap(spare, size)
    _total = sum(block.size for block in _blocks.values())


def _before_fork() -> None:
    _lock.acquire()
    # The parent's later writes must not show in the child either.
    callers = map(frames.module, frames.stack(sys._getframe().f_back)[:2])
    if _blocks and _PASSING_FORKS.isdisjoint(callers):
        with watch.unguarded():
            _make_private()


def _after_fork_in_child() -> None:
    global _lock, _is_sweeping
    _lock, _is_sweeping = threading.RLock(), False
    if _blocks:
        _make_private()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _lock.release(),
    after_in_child=_after_fork_in_child,
)
