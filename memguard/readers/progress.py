"""A progress bar that appears only once a load has taken a while."""

from __future__ import annotations

import sys
import time
from contextvars import ContextVar
from typing import Any

from memguard import settings

QUIET_SECONDS = 2.0
_outermost: ContextVar[LoadProgress | None] = ContextVar("memguard_progress", default=None)


class LoadProgress:
    """Counts towards ``total``. A load inside another one shows nothing of its own."""

    def __init__(self, label: str, total: int | None, unit: str, *, hidden: bool = False) -> None:
        self._hidden = hidden
        self._options: dict[str, Any] = {"desc": label, "total": total, "unit": unit}
        self._bar: Any = None

    def __enter__(self) -> LoadProgress:
        self._shown = _outermost.get() is None and not self._hidden and settings.progress()
        self._token = _outermost.set(_outermost.get() or (None if self._hidden else self))
        self._start = time.monotonic()
        return self

    def __exit__(self, *_: object) -> None:
        _outermost.reset(self._token)
        if self._bar is not None:
            self._bar.close()

    def reach(self, done: int) -> None:
        if self._bar is not None:
            self._bar.update(done - self._bar.n)
        elif self._shown and time.monotonic() - self._start >= QUIET_SECONDS:
            # The text bar survives in a saved notebook, which a widget doesn't.
            from tqdm import tqdm

            threadless = type("tqdm", (tqdm,), {"monitor_interval": 0})
            scale = (self._options["total"] or 1000) >= 1000
            # A notebook shows stderr in red, like an error.
            in_notebook = type(sys.stderr).__module__.startswith("ipykernel")
            self._options["file"] = sys.stdout if in_notebook else sys.stderr
            self._bar = threadless(
                initial=done, unit_scale=scale, mininterval=0.5, miniters=0, **self._options
            )
