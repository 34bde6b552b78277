"""The kernel's connection to the poller: in a process where possible, or else in a thread."""

from __future__ import annotations

import os
import select
import signal
import sys
import tempfile
import threading
import time
from contextlib import suppress
from typing import Any

from memguard.host import portable as portable_host
from memguard.watch import shared_state, watcher
from memguard.watch.crash_records import CrashRecordWriter
from memguard.watch.poller import MemoryPoller, sooner
from memguard.watch.shared_state import SAMPLE, FileLock, SharedState

Samples = list[tuple[float, int]]

# A watcher that fails says so at once, by closing its pipe. This is for one that is only slow.
_START_SECONDS = 120


class WatcherGone(Exception):
    """Raised when the watcher process has ended or can't be started."""


class ProcessLink:
    """Starts the watcher process, wakes it and reads its samples.

    Raises ``OSError`` or ``WatcherGone`` if it can't start.

    Without ``wait``, a watcher that fails as it starts shows only in ``take``.
    """

    def __init__(self, *, wait: bool, portable: bool = False) -> None:
        if getattr(sys, "frozen", False) or not sys.executable:
            raise WatcherGone
        self.pid, self.detached = 0, False
        self._descriptors: list[int] = []
        self._has_answered = False
        try:
            self._start(_arguments(portable=portable))
            if wait:
                self.await_start()
                if not self.take():
                    raise WatcherGone
        except BaseException:
            self.close()
            raise

    def _start(self, arguments: list[str]) -> None:
        page = _anonymous_file()
        their_input, self._wake = os.pipe()
        self._samples, their_output = os.pipe()
        self._descriptors = [page, self._wake, self._samples]
        os.ftruncate(page, shared_state.SIZE)
        self.shared, self.lock = shared_state.attach(page), FileLock(page)
        moves = [(their_input, 0), (their_output, 1), (page, watcher.SHARED_STATE_DESCRIPTOR)]
        try:
            # In a group of its own, it isn't hit by the interrupt that is meant for the cell.
            # conda's builds of Python have no `setsid=`.
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, *arguments],
                os.environ,
                file_actions=[
                    *((os.POSIX_SPAWN_DUP2, *move) for move in moves),
                    (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
                ],
                setpgroup=0,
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
        while not (self._has_answered or self.detached) and time.monotonic() < self._start_deadline:
            if self._ready(0.005):
                self._has_answered = True

    @property
    def wake_descriptor(self) -> int:
        """A byte that is written to this wakes the watcher."""
        return self._wake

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
        self._has_answered = True
        if not data:
            raise WatcherGone
        return list(SAMPLE.iter_unpack(data))

    def close(self) -> None:
        with suppress(OSError):
            # If someone else has reaped it, the number may be another process's by now.
            if self.pid and os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        self.detach()

    def detach(self) -> None:
        """Let go of the watcher without ending it, as a fork of the kernel must."""
        self.pid, self.lock, self.detached = 0, FileLock(None), True
        while self._descriptors:
            os.close(self._descriptors.pop())

    def _ready(self, seconds: float | None) -> bool:
        poller = select.poll()
        poller.register(self._samples, select.POLLIN)
        return bool(poller.poll(None if seconds is None else seconds * 1000))


class WindowsLink(ProcessLink):
    """The same on Windows, which can wait for neither a pipe nor a signal."""

    _process: Any = None

    def _start(self, arguments: list[str]) -> None:
        import subprocess

        from memguard.host import windows_api
        from memguard.watch.windows_channel import Channel

        name = f"memguard-{os.urandom(16).hex()}"
        self._channel, self._first_ready = Channel(name), windows_api.first_ready
        self.shared, self.lock = self._channel.shared, self._channel.lock
        # A virtual environment's python.exe only starts the real one. Without a console the
        # watcher opens no window, and gets no Ctrl-C.
        self._process = subprocess.Popen(
            [getattr(sys, "_base_executable", sys.executable), *arguments, name],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            creationflags=vars(subprocess)["DETACHED_PROCESS"],
        )
        self.pid = self._process.pid
        self._handle = windows_api.open_process(self.pid)
        self._start_deadline = time.monotonic() + _START_SECONDS

    def wake(self) -> None:
        self._channel.wake_watcher()

    def take(self) -> Samples:
        samples = self._channel.take()
        if not samples and self._process.poll() is not None:
            raise WatcherGone
        return samples

    def close(self) -> None:
        if self._process:
            self._process.kill()
            self._process.wait()
        self.detach()

    def _ready(self, seconds: float | None) -> bool:
        ready = self._first_ready([self._channel.to_kernel, self._handle], seconds)
        return bool(ready) or self._channel.has_answered


class ThreadLink:
    """Runs the poller in whichever thread calls ``wait``. It is blind while C holds the GIL."""

    pid, detached = 0, False

    def __init__(self, *, portable: bool) -> None:
        self.shared, self.lock = SharedState(), FileLock(None)
        self._samples: Samples = []
        self._woken = threading.Event()
        self._interval: float | None = None
        self._poller = MemoryPoller(
            os.getpid(), self.shared, self.lock, self._emit, portable=portable
        )
        self._crash_writer = CrashRecordWriter(os.getpid(), self.shared, portable=portable)

    def await_start(self) -> None:
        """Do nothing: a thread needs no time to start."""

    def wake(self) -> None:
        self._woken.set()

    def wait(self, seconds: float | None) -> None:
        self._woken.wait(sooner(seconds, self._interval))
        self._woken.clear()
        self._interval = 0.01
        self._interval = sooner(self._poller.poll(), self._crash_writer.poll())

    def take(self) -> Samples:
        samples, self._samples = self._samples, []
        return samples

    def close(self) -> None:
        self._crash_writer.close()
        self.wake()

    def detach(self) -> None:
        """Do nothing: a fork has no thread to let go of."""

    def _emit(self, moment: float, used: int) -> None:
        self._samples.append((moment, used))


Link = ProcessLink | ThreadLink


def start_watcher(*, wait: bool, portable: bool) -> Link:
    """A link to a new watcher process, or to a thread where none can be started."""
    with suppress(OSError, WatcherGone, NotImplementedError):
        kind = WindowsLink if sys.platform == "win32" else ProcessLink
        link = kind(wait=wait, portable=portable)
        if portable:
            portable_host.own_tree()  # So that the next baseline has the watcher in it.
        return link
    return ThreadLink(portable=portable)


def _arguments(*, portable: bool) -> list[str]:
    flags = ["-I", "-S", "-B"] if sys.dont_write_bytecode else ["-I", "-S"]
    folder = [portable_host.import_folder()] if portable else []
    return [*flags, watcher.__file__, str(os.getpid()), *folder]


def _anonymous_file() -> int:
    with suppress(OSError, AttributeError):
        return os.memfd_create("memguard")
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())
