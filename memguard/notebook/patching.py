"""Standing in front of one of the shell's methods for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def patched(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send calls of a method to ``replacement(original, ...)``.

    Another extension may wrap the same method meanwhile. Its wrapper then stays, and ours, which
    it calls, only passes calls on.
    """
    original, was_own = getattr(owner, name), name in vars(owner)
    target: Callable[..., Any] | None = replacement

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return target(original, *args, **kwargs) if target else original(*args, **kwargs)

    setattr(owner, name, stand_in)
    try:
        yield
    finally:
        target = None
        if vars(owner).get(name) is stand_in:
            if was_own:
                setattr(owner, name, original)
            else:
                delattr(owner, name)
