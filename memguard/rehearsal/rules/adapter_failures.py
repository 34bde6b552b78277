"""Tells an adapter's own bugs from the errors of the calls that it makes for the cell.

A rule by name that fails is replaced by plain measurement. That won't do for a ``RuleSet.perform``,
whose library allocates out of sight, so its step becomes unknown.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.measuring.allocation_tracing import AllocationTracing
from memguard.rehearsal.measuring.meter import Meter
from memguard.rehearsal.model.calls import Call, CannotTell
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.rehearsal.rules import dispatch

Perform = Callable[[Call, RunContext], Any]

# An error that has passed through one of these came from a call that was made for the cell.
_CALLERS = (Call.__module__, Meter.__module__, AllocationTracing.__module__, dispatch.__name__)


def checked(perform: Perform) -> Perform:
    """Wrap a ``RuleSet.perform``: a bug, which is reported, or ``CannotTell`` makes it unknown."""

    @functools.wraps(perform)
    def perform_checked(call: Call, context: RunContext) -> Any:
        try:
            with reported(call, context):
                return perform(call, context)
        except Exception as error:
            if _is_the_cells(error):
                raise
            raise CannotRehearse(f"this form of `{call.name}` can't be sized") from None

    return perform_checked


@contextlib.contextmanager
def reported(call: Call, context: RunContext) -> Iterator[None]:
    """Report a bug in the code that handles a call. Every error is still raised."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, CannotTell) and not _is_the_cells(error):
            context.log.failure(f"The rule for `{call.library}.{call.name}`", error)
        raise


def _is_the_cells(error: Exception) -> bool:
    if isinstance(error, MemoryError | OSError) or hasattr(error, "halt"):
        return True
    frames = traceback.walk_tb(error.__traceback__)
    return any(frame.f_globals.get("__name__") in _CALLERS for frame, _ in frames)
