"""Writing one variable's file without filling the memory or the disk."""

from __future__ import annotations

import errno
import os
import shutil
import sys
import zlib
from typing import Any

from memguard.rescue.index import private
from memguard.watch import record_files
from memguard.watch.rescue_state import RescueState

assert sys.platform == "linux"

_PIECE = 2**20
# The disk keeps this much free, or this share of what is free, so that the notebook can be saved.
_LEFT_FREE, _LEFT_FREE_SHARE = 200 * 10**6, 0.1
_LEAST_UNSYNCED = 2 * _PIECE


def to_leave_free(folder: str) -> int:
    return min(_LEFT_FREE, round(shutil.disk_usage(folder).free * _LEFT_FREE_SHARE))


class VariableFile:
    """A new file, with its size and checksum so far. It tells the watcher of each write."""

    def __init__(self, path: str, state: RescueState, left_free: int) -> None:
        self._path, self._state = path, state
        self._room = shutil.disk_usage(os.path.dirname(path)).free - left_free
        self._descriptor = private(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        self.size = self.checksum = self._synced = 0

    def write(self, data: Any) -> None:
        view, state = memoryview(data), self._state
        if self.size + len(view) > self._room:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        state.is_writing = 1
        try:
            while view:
                written = os.write(self._descriptor, view[:_PIECE])
                self.checksum = zlib.crc32(view[:written], self.checksum)
                self.size, view = self.size + written, view[written:]
                state.writes += 1
                if self.size - self._synced > max(state.room // 2, _LEAST_UNSYNCED):
                    self._sync()
        finally:
            state.is_writing = 0

    def close(self) -> None:
        if self.size - self._synced > self._state.room // 16:
            self._sync()
        descriptor, self._descriptor = self._descriptor, -1
        os.close(descriptor)

    def discard(self) -> None:
        record_files.remove(self._path)
        if self._descriptor >= 0:
            os.close(self._descriptor)

    def _sync(self) -> None:
        """A container is charged for the pages that wait to be written."""
        os.fdatasync(self._descriptor)
        os.posix_fadvise(self._descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        self._synced = self.size
