"""Ending a cell in an error that its own code didn't raise."""

from __future__ import annotations

import functools
import sys
from typing import Any

from memguard.errors import MemoryLimitError
from memguard.notebook.history import LAST_ERROR


def error_of(result: Any) -> BaseException | None:
    before: BaseException | None = result.error_before_exec
    return result.error_in_exec if before is None else before


def in_one_line(error: BaseException, line: str) -> None:
    """Have IPython show ``line`` in place of the error's traceback."""
    # A partial, so that the error can still be pickled.
    vars(error)["_render_traceback_"] = functools.partial(list, [line])


def interrupt(message: str) -> KeyboardInterrupt:
    """An interrupt that came while only memguard was at work, whose frames would tell nothing."""
    error = KeyboardInterrupt(message)
    in_one_line(error, f"KeyboardInterrupt: {message}")
    return error


def fail(shell: Any, result: Any, error: BaseException) -> None:
    """Show ``error`` and make it the cell's result."""
    # `%debug` is of more use on an error of the cell's own, if one was shown.
    earlier = error_of(result)
    was_shown = earlier is not None and earlier is getattr(sys, "last_value", None)
    last = {name: vars(sys)[name] for name in LAST_ERROR if was_shown and name in vars(sys)}
    result.error_before_exec, result.error_in_exec = None, error
    shell.last_execution_succeeded = False
    if not isinstance(error, MemoryLimitError) and "_render_traceback_" not in vars(error):
        shell.showtraceback((type(error), error, error.__traceback__))
        return
    # With no traceback, neither `sys.last_traceback` nor the result holds a frame, and there
    # is nothing for %pdb to open.
    error.__traceback__ = error.__context__ = None
    call_pdb, shell.call_pdb = shell.call_pdb, False
    try:
        shell.showtraceback((type(error), error, None))
    finally:
        shell.call_pdb = call_pdb
        vars(sys).update(last)
