"""Fork without leaving a trace in the parent."""

from __future__ import annotations

import contextlib
import os
import random
import re
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from memguard.rehearsal.containment import libc

# Python warns of threads with a DeprecationWarning, and JAX with a RuntimeWarning.
_IGNORE_FORK_WARNING = ("ignore", None, Warning, re.compile(re.escape(__name__)), 0)


def python_handlers() -> dict[int, Any]:
    """The signals that have a handler written in Python."""
    handlers = {number: signal.getsignal(number) for number in range(1, signal.NSIG)}
    return {number: handler for number, handler in handlers.items() if callable(handler)}


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Run Python's signal handlers after the block, not in it.

    A KeyboardInterrupt in an at-fork hook would be swallowed, and one just after the fork would
    lose the child. A signal mask won't do, as another thread would take the signal.
    """
    is_main = threading.current_thread() is threading.main_thread()
    arrived: list[int] = []

    def deliver() -> None:
        for number in dict.fromkeys(arrived):
            signal.raise_signal(number)

    with contextlib.ExitStack() as undo:
        undo.callback(deliver)
        for number, handler in python_handlers().items() if is_main else ():
            # signal.signal() also drops a native handler, such as polars', so put that back too.
            native = libc.opaque_struct()
            libc.call("sigaction", number, None, native)
            undo.callback(libc.call, "sigaction", number, native, None)
            undo.callback(signal.signal, number, handler)
            signal.signal(number, lambda received, _: arrived.append(received))
        yield


def fork() -> int:
    """``os.fork`` without its warning about threads, and with the same ``random`` state."""
    state = random.getstate()
    # Not catch_warnings(): it makes every warning that is shown once show again.
    filters: Any = warnings.filters
    filters.insert(0, _IGNORE_FORK_WARNING)
    try:
        pid = os.fork()
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(_IGNORE_FORK_WARNING)
    if pid == 0:
        random.setstate(state)
    return pid
