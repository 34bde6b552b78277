"""What the dashboard's buttons do to a variable. Each says what happened, in a sentence."""

from __future__ import annotations

import sys
from typing import Any

from memguard import lean
from memguard.errors import MemoryLimitError
from memguard.notebook import history
from memguard.notebook.variables import bytes_freed_by, description_of
from memguard.run import Options, Run
from memguard.sizes import MB
from memguard.views.model import Variable
from memguard.views.variables import came_back, names_of


def shrink_saving(shell: Any, variable: Variable) -> int:
    """What ``shrink`` would take off a frame, going by a sample of its rows."""
    value = shell.user_ns.get(variable.names[0])
    frame_type = getattr(sys.modules.get("pandas"), "DataFrame", ())
    if not issubclass(type(value), frame_type):
        return 0
    from memguard.lean.shrink_saving import likely_saving

    saving = likely_saving(value)
    return saving if saving >= MB else 0


def delete(shell: Any, variable: Variable) -> str:
    def unbind() -> None:
        for name in variable.names:
            del shell.user_ns[name]
        history.forget_results(shell, lambda value: id(value) == variable.identity)

    if not _is_unchanged(shell, variable):
        return _changed(variable)
    return f"Deleted `{names_of(variable)}`: {came_back(bytes_freed_by(unbind))}."


def shrink(shell: Any, variable: Variable, limit: str | int | None) -> str:
    def rebind() -> None:
        # The new frame is made beside the old one, and may not fit.
        run = Run(Options(limit, unreported=True))
        try:
            run.start(lambda frame: frame.f_code is rebind.__code__)
            narrow = lean.shrink(shell.user_ns[variable.names[0]], report=False)
        except BaseException as error:
            raise run.finish(error) or error from None
        if stop := run.finish(None):
            raise stop
        shell.user_ns.update(dict.fromkeys(variable.names, narrow))
        history.forget_results(shell, lambda value: id(value) == variable.identity)

    if not _is_unchanged(shell, variable):
        return _changed(variable)
    try:
        return f"Shrank `{names_of(variable)}`: {came_back(bytes_freed_by(rebind))}."
    except MemoryLimitError:
        return f"There is no room for the narrow copy, so `{names_of(variable)}` is as it was."


def _is_unchanged(shell: Any, variable: Variable) -> bool:
    """A click waits while a cell runs, and that cell may bind the name to something else."""
    values = [shell.user_ns.get(name, shell) for name in variable.names]
    # After `del`, a new object is likely to get the old one's id.
    is_alike = description_of(values[0]) == variable.description
    return is_alike and all(id(value) == variable.identity for value in values)


def _changed(variable: Variable) -> str:
    return f"`{names_of(variable)}` has changed since you were asked, so it was left alone."
