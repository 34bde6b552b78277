"""A pipe between a child and its parent: pickled frames, each with a kind and a length."""

from __future__ import annotations

import enum
import os
import pickle
import struct
import threading
from collections.abc import Iterator
from typing import Any

_HEADER = struct.Struct("=BQ")


class Kind(enum.IntEnum):
    """What a frame's value is."""

    MESSAGE = 0  # whatever the work sent
    MORE_TIME = 1  # seconds to add to the deadline
    NESTED = 2  # the pid of the child's own child and what it had taken itself; None at its end
    END = 3  # how and detail
    IMPORT_TIME = 4  # as MORE_TIME, and they move the cutoff too
    MORE_MEMORY = 5  # bytes to add to the cap of a nested child
    # These two come only from a spawned child.
    MEMORY_CAP = 6  # the most that it may now hold
    QUESTION = 7  # it waits for a MESSAGE in reply


class Sender:
    """Writes whole frames, from any thread."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._lock = threading.RLock()

    def send(self, kind: Kind, value: object) -> None:
        body = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        rest = memoryview(_HEADER.pack(kind, len(body)) + body)
        with self._lock:
            while rest:
                rest = rest[os.write(self.descriptor, rest) :]


class Receiver:
    """Puts frames together from what it reads."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self.received = 0
        self.closed = False
        self._pending = bytearray()

    def read(self) -> Iterator[tuple[Kind, Any]]:
        """Read once, and yield the frames that this completes."""
        chunk = os.read(self.descriptor, 1 << 16)
        self.closed = not chunk
        self.received += len(chunk)
        self._pending += chunk
        while len(self._pending) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(self._pending)
            end = _HEADER.size + size
            if len(self._pending) < end:
                return
            body = self._pending[_HEADER.size : end]
            del self._pending[:end]
            yield Kind(kind), pickle.loads(body)
