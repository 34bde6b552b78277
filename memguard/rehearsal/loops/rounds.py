"""How many rounds a loop over something has, in the rehearsal and at full size."""

from __future__ import annotations

import contextlib
import math
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from memguard.cells.functions import own_functions_of
from memguard.rehearsal.loops.holders import word_store_of
from memguard.rehearsal.sampling.shapes import ScaledShapes
from memguard.sources import Unsized
from memguard.sources.text import unpacked_size
from memguard.values.tables import is_table

_MOST_SEEN = 32
# On average half a buffer has been read ahead of a loop over a text file.
_READ_AHEAD = 4096
_unpacked_sizes: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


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
        # For the groups of a table: its real rows, and those of each group so far.
        self.rows = 0.0
        self.sizes: list[float] = []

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

    def ran_apart(self, processes: int, lifetime: float, owner: object) -> None:
        self.apart, self.processes, self.lifetime, self.owner = True, processes, lifetime, owner

    def saw(self, function: Any, args: tuple[Any, ...]) -> None:
        if len(self.functions) < _MOST_SEEN and (word_store_of(function) or _is_users(function)):
            self.functions[id(function)] = function
        elif args and isinstance(args[0], str | os.PathLike) and len(self.paths) < _MOST_SEEN:
            self.paths.append(str(args[0])[:4096])


def _is_users(function: Any) -> bool:
    return any(own_functions_of(function))


def limit_of(iterable: Any) -> int | None:
    """The most rounds to try of a loop over it, if a rule has set that."""
    return iterable.limit if isinstance(iterable, Rounds) else None


def lengths_of(iterable: Any, scaled_shapes: ScaledShapes) -> tuple[int | None, float | None]:
    """The number of items in the sample and at full size; None where it isn't known."""
    if isinstance(iterable, Rounds):
        return iterable.count, iterable.total
    try:
        count = len(iterable)
    except (TypeError, OverflowError):
        return None, None
    scaled_shape = scaled_shapes.of(iterable)
    if scaled_shape is None or not scaled_shape.scaled:
        return count, count
    if type(iterable).__name__ == "DataFrame":
        return scaled_shape.sample[1], scaled_shape.full[1]
    return count, scaled_shape.full[0] if scaled_shape.sample[0] == count else count


def later_groups_size(
    iterable: Any, growth: dict[int, float], middle: int, total: float, lists: list[list[Any]]
) -> tuple[float, float]:
    """What a group that is left keeps, against one after ``middle`` and against any that ran.

    The first groups may be far larger or smaller than the rest. That matters as far as ``growth``,
    which is given for some numbers of rounds, goes by their rows and not by their number.
    ``lists`` are those that the loop fills.
    """
    while isinstance(iterable, Rounds) and not iterable.sizes:
        iterable = iterable.over
    if not isinstance(iterable, Rounds) or len(iterable.sizes) != (done := max(growth)):
        return 1, 1
    sizes = iterable.sizes
    left = max(iterable.rows - sum(sizes), 0) / (total - done)

    def means(start: int, end: int) -> tuple[float, float]:
        return sum(sizes[start:end]) / (end - start), (growth[end] - growth[start]) / (end - start)

    rows, kept = means(middle, done)
    by_rows = 1.0
    if middle > 1 and kept > 0:
        earlier_rows, earlier_kept = means(1, middle)
        if abs(earlier_rows - rows) > rows / 5:
            by_rows = min(max((earlier_kept - kept) / (earlier_rows - rows) * rows / kept, 0), 1)
    # Views of the groups take no memory, but have their rows.
    uneven = any(len({x.shape[:1] for x in items[:64] if is_table(x)}) > 1 for items in lists)
    longer = 1 + max(by_rows, uneven) * (left * done / sum(sizes) - 1)
    return 1 + by_rows * (left / rows - 1), longer


def file_positions(files: list[Any]) -> dict[int, tuple[float, int]]:
    """How far each open file has been read, and its size. A compressed one counts as unpacked."""
    positions = {}
    for file in files:
        with contextlib.suppress(OSError, ValueError, AttributeError, TypeError, Unsized):
            stream = getattr(file, "buffer", file)
            if stream not in _unpacked_sizes:
                _unpacked_sizes[stream] = unpacked_size(stream)
            size, position = (
                _unpacked_sizes[stream] or os.fstat(file.fileno()).st_size,
                stream.tell(),
            )
            if stream is not file:
                position = max(position - _READ_AHEAD, position / 4)
            positions[id(file)] = position, size
    return positions


def share_read(
    before: dict[int, tuple[float, int]], after: dict[int, tuple[float, int]]
) -> float | None:
    """The share of what was left of a file that a loop has read, if it was reading one."""
    moves = []
    for key, (position, size) in after.items():
        start = before.get(key, (0, 0))[0]
        if position > start < size:
            moves.append((position - start, (position - start) / (size - start)))
    return min(max(moves)[1], 1) if moves else None
