"""Attributes that are replaced for the length of a run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._made: dict[tuple[int, str], tuple[Any, Any, Any]] = {}

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace ``owner.name`` with ``wrapper`` of it, if it exists and isn't replaced yet."""
        if owner is None or (id(owner), name) in self._made or not hasattr(owner, name):
            return
        replacement, original = wrapper(getattr(owner, name)), vars(owner).get(name, _INHERITED)
        if isinstance(owner, type) and isinstance(original, staticmethod):
            replacement = staticmethod(replacement)
        with suppress(TypeError, AttributeError):  # The class is immutable.
            setattr(owner, name, replacement)
            self._made[id(owner), name] = owner, original, replacement

    def undo(self) -> None:
        """Put everything back, except what the cell has itself replaced since."""
        while self._made:
            (_, name), (owner, original, replacement) = self._made.popitem()
            if vars(owner).get(name) is not replacement:
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
