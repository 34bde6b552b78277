"""How many rounds a loop over something has, in the rehearsal and at full size."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from memguard.rehearsal.functions import own_functions_of
from memguard.rehearsal.repeats.holders import is_pipeline
from memguard.rehearsal.samples.extents import Extents

_MOST_SEEN = 32


class Rounds:
    """An iterator that knows its length, as `zip`, `enumerate` or a chunked read would not."""

    def __init__(
        self,
        items: Iterable[Any],
        count: int | None,
        total: float | None,
        limit: int | None = None,
        over: Any = None,
    ) -> None:
        self._items = iter(items)
        self.count = count
        self.total = total
        # More rounds than this would tell nothing new.
        self.limit = limit
        # What a progress bar or `enumerate` goes over.
        self.over = over

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._items)

    def __enter__(self) -> Rounds:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def get_chunk(self, size: int | None = None) -> Any:
        return next(self)

    def _display_only(self, *_: object, **__: object) -> None:
        """What a progress bar or a reader offers besides its items."""

    close = update = set_description = set_postfix = write = _display_only


@dataclass(eq=False)
class FirstRound:
    """What the first round of a loop turned out to use."""

    statement: int
    functions: dict[int, Any] = field(default_factory=dict)
    paths: list[str] = field(default_factory=list)
    # Where the round is a task for other processes: their number, the rounds that one lives for,
    # and the pool whose end frees what they keep.
    apart: bool = False
    processes: int = 1
    lifetime: float = math.inf
    owner: object = None

    def saw(self, function: Any, args: tuple[Any, ...]) -> None:
        if len(self.functions) < _MOST_SEEN and (is_pipeline(function) or _is_users(function)):
            self.functions[id(function)] = function
        elif args and isinstance(args[0], str | os.PathLike) and len(self.paths) < _MOST_SEEN:
            self.paths.append(str(args[0])[:4096])


def _is_users(function: Any) -> bool:
    return any(own_functions_of(function))


def lengths_of(iterable: Any, extents: Extents) -> tuple[int | None, float | None]:
    """The number of items in the sample and at full size; None where it isn't known."""
    if isinstance(iterable, Rounds):
        return iterable.count, iterable.total
    try:
        count = len(iterable)
    except (TypeError, OverflowError):
        return None, None
    extent = extents.of(iterable)
    if extent is None or not extent.scaled:
        return count, count
    if type(iterable).__name__ == "DataFrame":
        return extent.sample[1], extent.full[1]
    return count, extent.full[0] if extent.sample[0] == count else count


def file_positions(files: list[Any]) -> dict[int, tuple[int, int]]:
    """How far each open file has been read, and its size."""
    positions = {}
    for file in files:
        with contextlib.suppress(OSError, ValueError, AttributeError):
            descriptor = file.fileno()
            size = os.fstat(descriptor).st_size
            positions[id(file)] = (os.lseek(descriptor, 0, os.SEEK_CUR), size)
    return positions


def share_read(
    before: dict[int, tuple[int, int]], after: dict[int, tuple[int, int]]
) -> float | None:
    """The share of what was left of a file that a loop has read, if it was reading one."""
    moves = []
    for key, (position, size) in after.items():
        start = before.get(key, (0, 0))[0]
        # On average half a buffer has been read ahead.
        if position > start:
            moves.append((position - start, max(position - start - 4096, 2048) / (size - start)))
    return min(max(moves)[1], 1) if moves else None
