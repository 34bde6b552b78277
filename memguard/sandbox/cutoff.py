"""A moment by which any child is ended, whatever more time it has asked for. Imports are apart."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

IMPORT_SECONDS = 10
_MOST_STRETCH = 4

_moment = ContextVar("memguard_cutoff", default=math.inf)
_importing = ContextVar("memguard_importing", default=0.0)


def moment() -> float:
    return _moment.get() + min(_importing.get(), IMPORT_SECONDS)


def allow_for_imports(seconds: float) -> None:
    """Move the moment, by ``IMPORT_SECONDS`` at most in all. A negative number takes time back."""
    _importing.set(_importing.get() + seconds)


@contextmanager
def after(seconds: float) -> Iterator[None]:
    """On a machine with more work than cores, ``seconds`` is stretched to match."""
    load = os.getloadavg()[0] / (os.cpu_count() or 1) if hasattr(os, "getloadavg") else 0
    token = _moment.set(time.monotonic() + seconds * min(max(load, 1), _MOST_STRETCH))
    _importing.set(0)
    try:
        yield
    finally:
        _moment.reset(token)
