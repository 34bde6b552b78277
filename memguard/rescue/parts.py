"""What an adapter's ``saving.py`` describes a value with, so that it is written without a copy."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

# A copy of this size is small enough to make at any time.
PIECE_BYTES = 2**18


class Reduction:
    """An object in the form that ``__reduce__`` gives."""

    def __init__(self, *parts: Any) -> None:
        self.parts = parts


class Call(Reduction):
    """The result of a call that is made when the value is restored."""

    def __init__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        super().__init__(*((call, (function, args, kwargs)) if kwargs else (function, args)))


class Items(Reduction):
    """A list whose items are made one at a time, as they are written."""

    def __init__(self, items: Iterable[Any]) -> None:
        super().__init__(list, (), None, iter(items))


class Bytes:
    """A ``bytearray``, or read-only ``bytes``, whose pieces are made as they are written."""

    def __init__(self, size: int, pieces: Iterable[Any], *, is_writable: bool = True) -> None:
        self.size, self.pieces, self.is_writable = size, pieces, is_writable


def call(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)
