"""Fork without leaving a trace in the parent."""

from __future__ import annotations

import _signal
import contextlib
import os
import random
import re
import signal
import socket
import struct
import threading
import warnings
from collections.abc import Iterator
from typing import Any

from memguard.sandbox import libc

# Python warns of threads with a DeprecationWarning, and JAX with a RuntimeWarning.
_IGNORE_FORK_WARNING = ("ignore", None, Warning, re.compile(re.escape(__name__)), 0)
_STDERR = 2
# `struct ucred`: a process, a user and a group.
_CREDENTIALS = struct.Struct("iII")

_redirecting = threading.Lock()


def python_handlers() -> dict[int, Any]:
    """The signals that have a handler written in Python."""
    # `signal.getsignal` is a hundred times slower, for the sake of its enums.
    handlers = {number: _signal.getsignal(number) for number in range(1, signal.NSIG)}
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


@contextlib.contextmanager
def child_errors_dropped() -> Iterator[None]:
    """Drop what a fork that is made in the block writes to stderr, and keep this process's own.

    Other libraries' hooks run in the child before it can close anything, and some print a warning.
    """
    with contextlib.ExitStack() as undo:
        # Two threads would put back each other's stand-in. A closed stderr needs none.
        if _redirecting.acquire(blocking=False):
            undo.callback(_redirecting.release)
            with contextlib.suppress(OSError):
                _redirect_errors(undo)
        yield


def _redirect_errors(undo: contextlib.ExitStack) -> None:
    parent, saved = os.getpid(), os.dup(_STDERR)
    undo.callback(os.close, saved)
    reading, writing = map(undo.enter_context, socket.socketpair())
    # The system then says which process wrote each piece.
    reading.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
    reading.setblocking(False)
    writing.setblocking(True)

    def put_back() -> None:
        if os.getpid() == parent:
            os.dup2(saved, _STDERR)
            _pass_on(reading, parent)

    undo.callback(put_back)
    os.dup2(writing.fileno(), _STDERR)


def _pass_on(reading: socket.socket, writer: int) -> None:
    with contextlib.suppress(OSError):  # Nothing more is waiting.
        while True:
            text, details, *_ = reading.recvmsg(1 << 16, socket.CMSG_SPACE(_CREDENTIALS.size))
            if _CREDENTIALS.unpack(details[0][2])[0] == writer:
                os.write(_STDERR, text)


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
