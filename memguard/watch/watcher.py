"""The watcher process: ``python -I -S watcher.py KERNEL_PID``.

It keeps measuring while the kernel's C code holds the GIL. Standard input wakes it, standard
output takes its samples, and descriptor 3 is the board. It ends when the kernel does, after
noting how.
"""

from __future__ import annotations

import os
import select
import sys
import types
from contextlib import suppress

BOARD_DESCRIPTOR = 3


def main(kernel: int) -> None:
    os.closerange(BOARD_DESCRIPTOR + 1, 2**16)
    _stand_in_for_packages()
    os.chdir("/")
    from memguard.watch.board import SAMPLE, FileLock, attach
    from memguard.watch.diarist import Diarist
    from memguard.watch.sentry import Sentry, sooner
    from memguard.watch.timeline import Timeline

    backlog = Timeline()

    def emit(moment: float, used: int) -> None:
        # The pipe fills up if the kernel holds the GIL for minutes.
        nonlocal backlog
        backlog.add(moment, used)
        with suppress(BlockingIOError):
            while backlog.points:
                os.write(1, SAMPLE.pack(*backlog.points[0]))
                del backlog.points[0]
            backlog = Timeline()

    board = attach(BOARD_DESCRIPTOR)
    sentry = Sentry(kernel, board, FileLock(BOARD_DESCRIPTOR), emit)
    diarist = Diarist(kernel, board)
    inputs = [0]
    # A fork made by native code keeps the pipe open after the kernel has gone.
    with suppress(OSError, AttributeError):
        inputs.append(os.pidfd_open(kernel))
    os.set_blocking(1, False)
    os.write(1, SAMPLE.pack(0, 0))
    try:
        while os.getppid() == kernel:
            ready = select.select(inputs, [], [], sooner(sentry.poll(), diarist.poll()))[0]
            if ready and (ready != [0] or not os.read(0, 4096)):
                return
    finally:
        diarist.conclude()


def _stand_in_for_packages() -> None:
    """Make memguard's modules importable without running its packages' heavier ``__init__``s."""
    home = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
    for folder in ("", "host", "watch"):
        package = types.ModuleType(f"memguard.{folder}".rstrip("."))
        package.__path__ = [os.path.join(home, folder)]
        sys.modules[package.__name__] = package


if __name__ == "__main__":
    main(int(sys.argv[1]))
