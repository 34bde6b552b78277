"""Doing the dashboard's work on the kernel's own thread, and only between cells."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from typing import Any

from memguard.notebook.running import outermost_result


class IdleKernel:
    """Knows whether a cell is running, even one that awaits, and schedules work for when none is.

    ``on_cell`` is called as one of the user's cells begins.
    """

    def __init__(self, shell: Any, on_cell: Callable[[], None]) -> None:
        self._events, self._on_cell = shell.events, on_cell
        # The outermost running cell. Magics such as %%capture run others inside it.
        result = outermost_result()
        self._info: Any = result.info if result and not result.info.silent else None
        self._thread = threading.current_thread()
        self._timers: dict[Callable[[], None], asyncio.TimerHandle] = {}
        try:
            self._loop: asyncio.AbstractEventLoop | None = asyncio.get_running_loop()
        except RuntimeError:
            self._loop = None
        self._callbacks = {"pre_run_cell": self._begin, "post_run_cell": self._end}
        for event, callback in self._callbacks.items():
            self._events.register(event, callback)

    @property
    def is_busy(self) -> bool:
        return self._info is not None

    def call(self, work: Callable[[], None]) -> None:
        """Do ``work`` on the kernel's thread. A front end may send clicks to a subshell's."""
        if self._loop is None or threading.current_thread() is self._thread:
            work()
        else:
            self._loop.call_soon_threadsafe(work)

    def call_later(self, seconds: float, work: Callable[[], None]) -> None:
        """As ``call``, after a while. It replaces an earlier request for the same work."""

        def schedule() -> None:
            if earlier := self._timers.get(work):
                earlier.cancel()
            if self._loop and self._callbacks:
                self._timers[work] = self._loop.call_later(seconds, work)

        self.call(schedule)

    def close(self) -> None:
        while self._callbacks:
            self._events.unregister(*self._callbacks.popitem())
        for timer in self._timers.values():
            timer.cancel()

    def _begin(self, info: Any) -> None:
        if self._info is None:
            self._info = info
        if info.store_history:
            self._on_cell()

    def _end(self, result: Any) -> None:
        info = getattr(result, "info", self._info)
        # IPython makes up a new result for a cell that failed outside its own code.
        if info is self._info or (info.store_history and outermost_result() is None):
            self._info = None
