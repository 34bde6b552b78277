"""Keep the child's output out of the notebook, and off locks held by threads that are gone."""

from __future__ import annotations

import sys
import threading
from typing import Any

from memguard.sandbox.patching import loaded, nothing, replace, when_imported


def _swallow(*arguments: Any) -> int:
    return len(arguments[-1])


def silence_output() -> None:
    """Descriptors 1 and 2 already lead to /dev/null; this covers the ways round them."""
    _silence_kernel()
    for name, descriptor in (("stdout", 1), ("stderr", 2)):
        stream = open(descriptor, "w", encoding="utf-8", errors="replace", closefd=False)  # noqa: SIM115
        replace(sys, **{name: stream, f"__{name}__": stream})
    # Handlers hold streams, sockets and queues of their own.
    replace(loaded("logging", "Logger"), callHandlers=nothing)
    # Showing a figure renders it, or waits for its window to close.
    when_imported("matplotlib.pyplot", _never_show)
    if bar := loaded("tqdm.std", "tqdm"):
        _renew_tqdm_lock(bar, threading.RLock())


def _never_show(pyplot: Any) -> None:
    # A function of its own: pyplot sets attributes on it when it picks a backend.
    def show(*_: object, **__: object) -> None:
        pass

    # The rules tell a call by its module.
    show.__module__ = pyplot.__name__
    replace(pyplot, show=show)


def _silence_kernel() -> None:
    # Every display, comm and widget message leaves through one of these.
    replace(loaded("jupyter_client.session", "Session"), send=nothing, send_raw=nothing)
    replace(loaded("ipykernel.iostream", "IOPubThread"), schedule=nothing, send_multipart=nothing)
    if out_stream := loaded("ipykernel.iostream", "OutStream"):
        replace(out_stream, write=_swallow, flush=nothing)
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, out_stream):
                # IPython 9 wraps write() on the instance, and callers may hold the bound original.
                replace(stream, write=_swallow, _buffer_lock=threading.RLock())


def _renew_tqdm_lock(bar: Any, lock: object) -> None:
    replace(bar, _lock=lock, monitor_interval=0)
    for subclass in bar.__subclasses__():
        _renew_tqdm_lock(subclass, lock)
