"""What joins a kernel and its watcher on Windows: shared memory, a mutex and two events.

Both find them by one random name. The watcher imports this: standard library only.
"""

from __future__ import annotations

import ctypes
import mmap
import time
from typing import Any

from memguard.host import windows_api
from memguard.host.windows_api import Handle, first_ready, kernel32
from memguard.watch import shared_state
from memguard.watch.shared_state import SAMPLE, FileLock, SharedState

_SLOTS = 4096
# A wait for an event is rounded up to the system's tick. A sleep isn't, from Python 3.11 on.
_TICK = 0.016


class _Queue(ctypes.Structure):
    """Samples on their way to the kernel. Each side moves only its own count."""

    _fields_ = (
        ("written", ctypes.c_int64),
        ("taken", ctypes.c_int64),
        ("slots", ctypes.c_char * SAMPLE.size * _SLOTS),
    )


class Mutex(FileLock):
    """Windows' form of the lock. The thread that acquires it must release it."""

    def __init__(self, name: str) -> None:
        self._handle = Handle(kernel32().CreateMutexW(None, False, name))

    def acquire(self, blocking: bool = True) -> bool:
        return bool(first_ready([self._handle], None if blocking else 0))

    def release(self) -> None:
        kernel32().ReleaseMutex(self._handle)


class Channel:
    """The objects of one name, which the first side to ask for them makes."""

    def __init__(self, name: str) -> None:
        named: Any = mmap.mmap
        memory = named(-1, shared_state.SIZE + ctypes.sizeof(_Queue), tagname=name)
        self.shared, self.lock = SharedState.from_buffer(memory), Mutex(f"{name}-lock")
        self._queue = _Queue.from_buffer(memory, shared_state.SIZE)
        self.to_watcher, self.to_kernel = (
            Handle(kernel32().CreateEventW(None, False, False, f"{name}-{side}"))
            for side in ("watcher", "kernel")
        )

    @property
    def has_answered(self) -> bool:
        return bool(self._queue.written)

    def wake_watcher(self) -> None:
        kernel32().SetEvent(self.to_watcher)

    def send(self, moment: float, used: int) -> None:
        """Raises ``BlockingIOError`` while the queue is full, as a pipe would."""
        queue = self._queue
        if queue.written - queue.taken >= _SLOTS:
            raise BlockingIOError
        SAMPLE.pack_into(queue.slots[queue.written % _SLOTS], 0, moment, used)
        queue.written += 1
        kernel32().SetEvent(self.to_kernel)

    def take(self) -> list[tuple[float, int]]:
        queue = self._queue
        waiting = range(queue.taken, queue.written)
        samples = [SAMPLE.unpack(queue.slots[number % _SLOTS]) for number in waiting]
        queue.taken = waiting.stop
        return samples


class WatcherEnd(Channel):
    """The watcher's side of the channel."""

    def __init__(self, name: str, kernel: int) -> None:
        super().__init__(name)
        # While this is open, Windows keeps the kernel's exit code.
        self._kernel = windows_api.open_process(kernel)

    def wait(self, seconds: float | None) -> bool:
        """Wait to be woken, for ``seconds`` at most. False once the kernel has ended."""
        if seconds is not None and 0 < seconds < _TICK:
            time.sleep(seconds)
            seconds = 0
        return first_ready([self._kernel, self.to_watcher], seconds) is not self._kernel
