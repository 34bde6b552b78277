"""The kernel's end of the sentry: a process where that is possible, or else a thread."""

from __future__ import annotations

import os
import select
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress

from memguard.watch import board as boards
from memguard.watch import watcher
from memguard.watch.board import SAMPLE, Board, FileLock
from memguard.watch.diarist import Diarist
from memguard.watch.sentry import Sentry, sooner

Samples = list[tuple[float, int]]

# A watcher that fails says so at once, by closing its pipe. This is for one that is only slow.
_START_SECONDS = 120


class WatcherGone(Exception):
    pass


class ProcessLink:
    """Starts the watcher process. Raises ``OSError`` or ``WatcherGone`` if it can't.

    Without ``wait``, a watcher that fails as it starts shows only in ``take``.
    """

    def __init__(self, *, wait: bool) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise WatcherGone
        self.pid, self.forgotten = 0, False
        self._descriptors: list[int] = []
        self._heard = False
        try:
            self._start()
            if wait:
                self.await_start()
                if not self.take():
                    raise WatcherGone
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        page = _anonymous_file()
        their_input, self._wake = os.pipe()
        self._samples, their_output = os.pipe()
        self._descriptors = [page, self._wake, self._samples]
        os.ftruncate(page, boards.SIZE)
        self.board, self.lock = boards.attach(page), FileLock(page)
        moves = [(their_input, 0), (their_output, 1), (page, watcher.BOARD_DESCRIPTOR)]
        flags = ["-I", "-S", "-B"] if sys.dont_write_bytecode else ["-I", "-S"]
        try:
            # In a session of its own, it isn't hit by the interrupt that is meant for the cell.
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, *flags, watcher.__file__, str(os.getpid())],
                os.environ,
                file_actions=[
                    *((os.POSIX_SPAWN_DUP2, *move) for move in moves),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
                setsid=True,
            )
        finally:
            os.close(their_input)
            os.close(their_output)
        os.set_blocking(self._wake, False)
        os.set_blocking(self._samples, False)
        self._start_deadline = time.monotonic() + _START_SECONDS

    def await_start(self) -> None:
        """Wait until the watcher has said that it is at work, or has ended."""
        # In short waits, since another thread may take its first word.
        while not (self._heard or self.forgotten) and time.monotonic() < self._start_deadline:
            if self._ready(0.005):
                self._heard = True

    def wake(self) -> None:
        with suppress(OSError):
            os.write(self._wake, b".")

    def wait(self, seconds: float | None) -> None:
        self._ready(seconds)

    def take(self) -> Samples:
        try:
            data = os.read(self._samples, SAMPLE.size * 4096)
        except BlockingIOError:
            return []
        self._heard = True
        if not data:
            raise WatcherGone
        return list(SAMPLE.iter_unpack(data))

    def close(self) -> None:
        with suppress(OSError):
            # If someone else has reaped it, the number may be another process's by now.
            if self.pid and os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        self.forget()

    def forget(self) -> None:
        """Let go of the watcher without ending it, as a fork of the kernel must."""
        self.pid, self.lock, self.forgotten = 0, FileLock(None), True
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _ready(self, seconds: float | None) -> bool:
        poller = select.poll()
        poller.register(self._samples, select.POLLIN)
        return bool(poller.poll(None if seconds is None else seconds * 1000))


class ThreadLink:
    """Runs the sentry in whichever thread calls ``wait``. It is blind while C holds the GIL."""

    pid, forgotten = 0, False

    def __init__(self, *, portable: bool) -> None:
        self.board, self.lock = Board(), FileLock(None)
        self._samples: Samples = []
        self._woken = threading.Event()
        self._nap: float | None = None
        self._sentry = Sentry(os.getpid(), self.board, self.lock, self._emit, portable=portable)
        self._diarist = Diarist(os.getpid(), self.board, portable=portable)

    def await_start(self) -> None:
        """A thread needs no time to start."""

    def wake(self) -> None:
        self._woken.set()

    def wait(self, seconds: float | None) -> None:
        self._woken.wait(sooner(seconds, self._nap))
        self._woken.clear()
        self._nap = 0.01
        self._nap = sooner(self._sentry.poll(), self._diarist.poll())

    def take(self) -> Samples:
        samples, self._samples = self._samples, []
        return samples

    def close(self) -> None:
        self._diarist.close()
        self.wake()

    def forget(self) -> None:
        """A fork has no thread to let go of."""

    def _emit(self, moment: float, used: int) -> None:
        self._samples.append((moment, used))


Link = ProcessLink | ThreadLink


def _anonymous_file() -> int:
    with suppress(OSError, AttributeError):
        return os.memfd_create("memguard")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
