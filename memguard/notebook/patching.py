"""Wrapping one of the shell's methods for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class _MethodWrapper:
    """Sends a method's calls to a replacement, or to the original once that is None."""

    def __init__(self, owner: object, name: str, replacement: Callable[..., Any]) -> None:
        self.original, self.was_own = getattr(owner, name), name in vars(owner)
        self.replacement: Callable[..., Any] | None = replacement

    def call(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self.replacement is None:
            return self.original(*args, **kwargs)
        return self.replacement(self.original, *args, **kwargs)


@contextmanager
def patched(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Send calls of a method to ``replacement(original, ...)``.

    Someone else may wrap the same method meanwhile. Their wrapper then stays, and ours, which
    it calls, only passes calls on.
    """
    wrapper = _MethodWrapper(owner, name, replacement)
    setattr(owner, name, wrapper.call)
    try:
        yield
    finally:
        wrapper.replacement = None
        # Also those of our own that ended while this one wrapped them.
        while isinstance(top := getattr(vars(owner).get(name), "__self__", None), _MethodWrapper):
            if top.replacement is not None:
                break
            if top.was_own:
                setattr(owner, name, top.original)
            else:
                delattr(owner, name)
