"""Tracing the start of a statement, for two things that can't be seen in any other way.

One is a line that would fill a large reservation, and the other a refused allocation whose error
is about to be caught. Tracing slows all Python code, so it soon ends.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from memguard.watch import frames

# Each line of the user's and each call takes a microsecond or two more.
_MOST_EVENTS = 1500


class StatementTracer:
    """Calls ``on_line`` and ``on_error`` in the user's frames, until ``goes_on`` says no."""

    def __init__(
        self,
        on_line: Callable[[FrameType], None] | None,
        on_error: Callable[[BaseException, FrameType], None] | None = None,
        goes_on: Callable[[FrameType], bool] | None = None,
    ) -> None:
        self.on_line, self._on_error, self._goes_on = on_line, on_error, goes_on
        self._events = _MOST_EVENTS

    def start(self) -> bool:
        """Trace this thread, unless a debugger or a coverage tool does."""
        if sys.gettrace() is not None:
            return False
        for frame in filter(frames.is_users, frames.stack(sys._getframe())):
            frame.f_trace = self
        sys.settrace(self)
        return True

    def __call__(self, frame: FrameType, event: str, argument: Any) -> StatementTracer | None:
        if sys.gettrace() is not self:
            return None
        self._events -= 1
        if self._events < 0 and not frames.in_the_guard(frame):
            self._events = _MOST_EVENTS
            if not (self._goes_on and self._goes_on(frame)):
                stop()
                return None
        if event == "line" and self.on_line:
            self.on_line(frame)
        elif event == "exception" and self._on_error:
            self._on_error(argument[1].with_traceback(argument[2]), frame)
        return self if frames.is_users(frame) else None


def current() -> StatementTracer | None:
    tracer = sys.gettrace()
    return tracer if isinstance(tracer, StatementTracer) else None


def stop() -> None:
    """End the guard's tracing of this thread."""
    if current():
        sys.settrace(None)
        for frame in frames.stack(sys._getframe()):
            frame.f_trace = None
