"""Parsed rows in a temporary file, in small blocks that can be read back in any order."""

from __future__ import annotations

import array
import errno
import os
import pickle
import sys
import tempfile
import threading
import weakref
from multiprocessing import context, reduction
from typing import Any

import numpy as np
import pandas as pd

from memguard.host.scratch import folder_on_disk
from memguard.readers.calls import warn_caller
from memguard.readers.parts import Array

# Arrays and indexes of one length, which together are some rows of a table.
Rows = list[Array]

_BLOCK_BYTES_AN_ARRAY = 32 * 1024
_ELSEWHERE = "Set TMPDIR to a folder on a disk with more room, before Python starts."


def taken(rows: Rows, positions: Array) -> Rows:
    return [
        part[positions] if isinstance(part, np.ndarray) else part.take(positions) for part in rows
    ]


def joined(blocks: list[Rows]) -> Rows:
    return [_end_to_end(list(parts)) for parts in zip(*blocks, strict=True)]


def _end_to_end(parts: list[Array]) -> Array:
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    if isinstance(parts[0], pd.Index):
        return parts[0].append(parts[1:])
    whole = type(parts[0])._concat_same_type(parts)
    # Arrow keeps the pieces apart, and would join them anew for every batch.
    if isinstance(whole, pd.arrays.ArrowExtensionArray):
        return whole.take(np.arange(len(whole)))
    return whole


class Spool:
    """The file has no name, so it goes when the last process that has it open ends."""

    def __init__(self, largest_block: int) -> None:
        self._largest_block = largest_block
        folder = folder_on_disk()
        if folder is None:
            warn_caller(f"The temporary folder is in RAM. {_ELSEWHERE}", UserWarning)
        self._folder = folder or tempfile.gettempdir()
        with tempfile.TemporaryFile(prefix="memguard-", dir=self._folder) as file:
            self._name = file.name
            self._own(os.dup(file.fileno()))
        self._offsets = array.array("q", [0])
        # Each block's rows, and the memory that they take.
        self.lengths, self.sizes = array.array("q"), array.array("q")

    def _own(self, descriptor: int) -> None:
        self._file = open(descriptor, "r+b", buffering=0)  # noqa: SIM115
        self._position = threading.Lock()
        weakref.finalize(self, self._file.close)

    def append(self, rows: Rows, row_bytes: float) -> None:
        count = len(rows[0])
        size = min(_BLOCK_BYTES_AN_ARRAY * len(rows), self._largest_block)
        step = max(int(size / row_bytes), 1)
        for start in range(0, count, step):
            # A slice of an Arrow array would be pickled with all the rest.
            block = taken(rows, np.arange(start, min(start + step, count)))
            self._write(pickle.dumps(block, pickle.HIGHEST_PROTOCOL))
            self.lengths.append(len(block[0]))
            self.sizes.append(round(len(block[0]) * row_bytes))

    def _write(self, data: bytes) -> None:
        left = memoryview(data)
        try:
            while left:
                left = left[self._file.write(left) :]
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            self._file.close()
            message = f"{self._folder} has no room for the parsed rows of the batches. {_ELSEWHERE}"
            raise OSError(error.errno, message) from None
        self._offsets.append(self._offsets[-1] + len(data))

    def block(self, number: int) -> Rows:
        start, stop = self._offsets[number : number + 2]
        if sys.platform == "win32":
            with self._position:
                self._file.seek(start)
                data = self._file.read(stop - start)
        else:  # Forked workers share the file's position.
            data = os.pread(self._file.fileno(), stop - start, start)
        rows: Rows = pickle.loads(data)
        return rows

    def __getstate__(self) -> tuple[Any, ...]:
        """For workers that are spawned instead of forked."""
        if context.get_spawning_popen() is None:
            raise TypeError(
                "Batches hold a temporary file, and can't be pickled or copied. Call"
                " memguard.batches in the process that needs them."
            )
        if sys.platform == "win32":
            handle = self._name
        else:
            handle = reduction.DupFd(self._file.fileno())
        return handle, self._offsets, self.lengths, self.sizes

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        handle, self._offsets, self.lengths, self.sizes = state
        if sys.platform == "win32":
            self._name = handle
            self._own(os.open(handle, os.O_RDWR | os.O_BINARY | os.O_TEMPORARY))
        else:
            # Two spools that are sent together may be given one descriptor.
            self._own(os.dup(handle.detach()))
