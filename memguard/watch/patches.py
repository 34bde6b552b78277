"""Functions that are replaced for the length of a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Patches:
    """Replaces attributes with wrappers, and puts the originals back."""

    def __init__(self) -> None:
        self._made: list[tuple[Any, str, Any, Any]] = []

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace ``owner.name`` with ``wrapper`` of it."""
        original = getattr(owner, name)
        setattr(owner, name, replacement := wrapper(original))
        self._made.append((owner, name, original, replacement))

    def undo(self) -> None:
        """Put everything back, except what the cell has itself replaced since."""
        while self._made:
            owner, name, original, replacement = self._made.pop()
            if getattr(owner, name) is replacement:
                setattr(owner, name, original)
