"""Attributes that are replaced for the length of a run."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

_INHERITED = object()


class Patches:
    def __init__(self) -> None:
        self._made: dict[tuple[int, str], tuple[Any, Any, Any]] = {}
        # Making the wrappers afresh would be most of what a short run costs.
        self._earlier: dict[tuple[int, str], tuple[Any, Any, Any]] = {}

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
        """Replace ``owner.name`` with ``wrapper`` of it, if it exists and isn't replaced yet.

        A replacement serves again in later runs, so one attribute always takes the same wrapper.
        """
        key = id(owner), name
        if owner is None or key in self._made or not hasattr(owner, name):
            return
        current, original = getattr(owner, name), vars(owner).get(name, _INHERITED)
        _, wrapped, replacement = self._earlier.get(key, (None, _INHERITED, None))
        if wrapped is not current:
            replacement = wrapper(current)
            if isinstance(owner, type) and isinstance(original, staticmethod):
                replacement = staticmethod(replacement)
            self._earlier[key] = owner, current, replacement
        with suppress(TypeError, AttributeError):  # The class is immutable.
            setattr(owner, name, replacement)
            self._made[key] = owner, original, replacement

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
