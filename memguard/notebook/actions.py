"""What the dashboard's buttons do. Each says what it would free, and afterwards what it did."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from memguard import spilling
from memguard.errors import MemoryLimitError
from memguard.notebook import history, releases
from memguard.notebook.names import unbind, value_of
from memguard.notebook.variables import description_of, forget_history, free, take_inventory
from memguard.run import Options, Run
from memguard.run.spills import move_to_disk
from memguard.sizes import MB, format_size
from memguard.views.model import Variable
from memguard.views.variables import came_back, frees, names_of
from memguard.views.words import format_growth

_TRIAL_SECONDS = 5.0


class Question(NamedTuple):
    """What a button asks. ``act`` does it and says how that went; with none there is no choice."""

    text: str
    act: Callable[[], str] | None = None


class Target:
    """The very object that a question is about, which its id alone could not tell.

    A list or a dict allows no weak reference, and is kept alive until the question is closed.
    """

    def __init__(self, shell: Any, variable: Variable) -> None:
        self._shell, self.variable, self.label = shell, variable, f"`{names_of(variable)}`"
        value = value_of(shell, variable.names[0])
        self.value: Callable[[], Any]
        try:
            self.value = weakref.ref(value)
        except TypeError:
            self.value = lambda: value

    def is_as_shown(self) -> bool:
        """Whether each name still holds that object, and that is what the row showed."""
        value, variable = self.value(), self.variable
        is_alike = id(value) == variable.identity and description_of(value) == variable.description
        return is_alike and all(value_of(self._shell, name) is value for name in variable.names)

    def let_go(self) -> None:
        self.value = lambda: None


def shrink_saving(shell: Any, variable: Variable) -> int:
    """What the Shrink button would free, going by a sample of the frame's rows."""
    value = value_of(shell, variable.names[0])
    frame_type = getattr(sys.modules.get("pandas"), "DataFrame", ())
    if not issubclass(type(value), frame_type):
        return 0
    from memguard.readers.shrinking import saving_in_place

    saving = saving_in_place(value, copy_slices=not variable.partners)
    return saving if saving >= MB else 0


def spill_saving(shell: Any, variable: Variable) -> int:
    """What the Spill button would move to disk."""
    if variable.own + variable.shared < MB or spilling.obstacle():
        return 0
    from memguard.spilling.variables import movable_bytes

    saving = movable_bytes([value_of(shell, variable.names[0])])
    return saving if saving >= MB else 0


def ask_to_spill(shell: Any, target: Target, limit: str | int | None) -> Question:
    def act() -> str:
        try:
            size = _freed_by(lambda: move_to_disk(target.value()))
        except MemoryLimitError as error:
            return str(error)
        return f"Spilled {target.label}: {came_back(size)}."

    size = format_size(spill_saving(shell, target.variable))
    return Question(
        f"Move {size} of {target.label} to disk? It stays the same object, and is read back as it"
        " is used, which is slower.",
        act,
    )


def ask_to_delete(shell: Any, target: Target, limit: str | int | None) -> Question:
    variable = target.variable

    def remove() -> None:
        # First, while Colab's weak reference still leads from its copy to the frame.
        history.forget_results(shell, lambda value: id(value) == variable.identity)
        for name in variable.names:
            unbind(shell, name)
        target.let_go()

    size = _would_free(remove)
    amount = f"about {frees(variable)}" if size is None else format_growth(size)
    if size is not None and size < (variable.own + variable.shared - MB) / 2:
        amount += ", since something else holds its data too"
    return Question(
        f"Delete {target.label}? That frees {amount}, and can't be undone.",
        lambda: f"Deleted {target.label}: {came_back(_freed_by(remove))}.",
    )


def ask_to_shrink(shell: Any, target: Target, limit: str | int | None) -> Question:
    """The frame itself is shrunk, so that a list or object that holds it still has the same one."""
    from memguard.readers.shrinking import saving_in_place, shrink_in_place

    def saving(*, copy_slices: bool) -> int:
        size = _would_free(lambda: shrink_in_place(target.value(), copy_slices=copy_slices))
        return saving_in_place(target.value(), copy_slices=copy_slices) if size is None else size

    def compact() -> None:
        # A slice is copied beside its buffer, and may not fit.
        run = Run(Options(limit, unreported=True))
        try:
            run.start(lambda frame: frame.f_code is compact.__code__)
            shrink_in_place(target.value(), copy_slices=copies)
        except BaseException as error:
            raise run.finish(error) or error from None
        if stop := run.finish(None):
            raise stop

    def act() -> str:
        try:
            freed = _freed_by(compact)
        except MemoryLimitError:
            return f"There is no room to finish shrinking {target.label}. Its values are intact."
        if freed < MB:
            return f"Shrinking {target.label} didn't help: {came_back(freed)}."
        return f"Shrank {target.label}: {came_back(freed)}."

    # A view of the frame may have been made since the row was drawn.
    rows = take_inventory(shell, limit, probe=False, with_out=True).variables
    is_alone = not any(row.partners for row in rows if row.identity == target.variable.identity)
    size = saving(copy_slices=False)
    with_copies = saving(copy_slices=True) if is_alone else size
    # Where something unseen holds the buffer too, a copy of the slice would only add to it.
    if copies := with_copies >= size + MB:
        size = with_copies
    if size < MB:
        return Question(
            f"Shrinking {target.label} would free nothing, since something else holds its data too."
        )
    return Question(
        f"Shrink {target.label}? That frees about {format_size(size)}. Its values and types stay"
        " the same, and so does later arithmetic."
        f" `memguard.shrink({target.variable.names[0]})` shows what narrower types would save.",
        act,
    )


def ask_to_free(shell: Any, limit: str | int | None) -> Question:
    def release() -> None:
        forget_history(shell)
        releases.release_spare()

    size = releases.would_free(release, seconds=_TRIAL_SECONDS)
    if size is None:
        size = take_inventory(shell, limit).releasable
    return Question(
        f"Empty `Out` and drop the last traceback? That frees {format_growth(size)}, with what"
        " allocators keep. Results that no variable holds are lost.",
        lambda: f"Done: {came_back(free(shell))}.",
    )


def _freed_by(action: Callable[[], None]) -> int:
    """What the action itself frees, apart from the spare memory that was there before."""
    releases.release_spare()
    return releases.freed_by(action)


def _would_free(action: Callable[[], None]) -> int | None:
    def act() -> None:
        action()
        releases.release_spare()

    return releases.would_free(act, seconds=_TRIAL_SECONDS, first=releases.release_spare)
