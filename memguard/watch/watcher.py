"""The watcher process: ``python -I -S watcher.py KERNEL_PID [IMPORT_FOLDER [CHANNEL]]``.

It keeps measuring while the kernel's C code holds the GIL. It ends when the kernel does, after
noting how. With a folder, which may be empty, it measures without /proc. The channel is Windows'.
"""

from __future__ import annotations

import os
import select
import sys
import types
from contextlib import suppress

SHARED_STATE_DESCRIPTOR = 3


class _Pipes:
    """Standard input wakes the watcher, its output takes samples, and descriptor 3 is shared."""

    def __init__(self, kernel: int) -> None:
        os.closerange(SHARED_STATE_DESCRIPTOR + 1, 2**16)
        from memguard.host import endings
        from memguard.watch.shared_state import SAMPLE, FileLock, attach

        self.shared, self.lock = attach(SHARED_STATE_DESCRIPTOR), FileLock(SHARED_STATE_DESCRIPTOR)
        self._kernel, self._inputs, self._pack = kernel, [0], SAMPLE.pack
        # A fork made by native code keeps the pipe open after the kernel has gone.
        with suppress(OSError, AttributeError):
            self._inputs.append(endings.exit_notice(kernel))
        os.set_blocking(1, False)

    def send(self, moment: float, used: int) -> None:
        os.write(1, self._pack(moment, used))

    def wait(self, seconds: float | None) -> bool:
        """Wait to be woken, for ``seconds`` at most. False once the kernel has ended."""
        if os.getppid() != self._kernel:
            return False
        ready = select.select(self._inputs, [], [], seconds)[0]
        return not ready or (ready == [0] and bool(os.read(0, 4096)))


def main(kernel: int, import_folder: str | None = None, channel: str = "") -> None:
    _stub_packages()
    os.chdir("/")
    sys.path += filter(None, [import_folder])
    if sys.platform == "win32":
        from memguard.watch.windows_channel import WatcherEnd

        end = WatcherEnd(channel, kernel)
    else:
        end = _Pipes(kernel)
    from memguard.watch.crash_records import CrashRecordWriter
    from memguard.watch.poller import MemoryPoller, sooner
    from memguard.watch.rescuer import Rescuer
    from memguard.watch.timeline import Timeline

    backlog = Timeline()

    def emit(moment: float, used: int) -> None:
        # The pipe fills up if the kernel holds the GIL for minutes.
        nonlocal backlog
        backlog.add(moment, used)
        with suppress(BlockingIOError):
            while backlog.points:
                end.send(*backlog.points[0])
                del backlog.points[0]
            backlog = Timeline()

    shared, portable = end.shared, import_folder is not None
    poller = MemoryPoller(kernel, shared, end.lock, emit, portable=portable)
    crash_writer = CrashRecordWriter(kernel, shared, portable=portable)
    pollers = Rescuer(kernel, shared).poll, poller.poll, crash_writer.poll
    end.send(0, 0)
    try:
        while end.wait(sooner(*(poll() for poll in pollers))):
            continue
    finally:
        crash_writer.record_exit()


def _stub_packages() -> None:
    """Make memguard's modules importable without running its packages' heavier ``__init__``s."""
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    for folder in ("", "host", "watch"):
        package = types.ModuleType(f"memguard.{folder}".rstrip("."))
        package.__path__ = [os.path.join(home, folder)]
        sys.modules[package.__name__] = package


if __name__ == "__main__":
    main(int(sys.argv[1]), *sys.argv[2:])
