"""A moment by which any child is ended, whatever more time it has asked for."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_moment = ContextVar("memguard_cutoff", default=math.inf)
_MOST_STRETCH = 4


def moment() -> float:
    return _moment.get()


@contextmanager
def after(seconds: float) -> Iterator[None]:
    """On a machine with more work than cores, ``seconds`` is stretched to match."""
    load = os.getloadavg()[0] / (os.cpu_count() or 1) if hasattr(os, "getloadavg") else 0
    token = _moment.set(time.monotonic() + seconds * min(max(load, 1), _MOST_STRETCH))
    try:
        yield
    finally:
        _moment.reset(token)
