"""``spill()``: running a block with its large arrays on disk, or moving existing ones there."""

from __future__ import annotations

from typing import overload

from memguard import spilling
from memguard.errors import MemoryLimitError
from memguard.run.blocks import Guard
from memguard.run.options import Options
from memguard.sizes import MB, format_size


@overload
def spill() -> Guard: ...


@overload
def spill(value: object, /, *values: object) -> None: ...


def spill(*values: object) -> Guard | None:
    """Keep large arrays in files on disk, which the system pages in and out as they are used.

    With no arguments it is for a block, which runs under the guard. Its new arrays go to disk once
    RAM runs short. Given arrays, frames or containers of them, it moves those to disk in place.
    Either way they stay ordinary objects, and their disk space goes when they do.

        with memguard.spill():
            joined = orders.merge(visits, on="store")
        memguard.spill(orders, visits)
    """
    if not values:
        return Guard(Options(spill=True, forecasts=False))
    if obstacle := spilling.obstacle():
        print(f"memguard: {obstacle}")
        return None
    from memguard.values import holdings

    move_to_disk(*values)
    left = sum(holdings.shares_of(dict(enumerate(values))).by_holders.values())
    if left > 10 * MB:
        print(f"memguard: {format_size(left)} stays in RAM. Only large arrays can be spilled.")
    return None


def move_to_disk(*values: object) -> None:
    """Move the values' large arrays. Raises ``MemoryLimitError`` if the disk won't take them."""
    from memguard.spilling import files, variables

    for value in values:
        if isinstance(value, str | bytes | int | float | None):
            raise TypeError(
                "spill() takes arrays, frames or containers of them, not a"
                f" {type(value).__name__}. To spill a variable, write its name without quotes."
            )
    try:
        variables.move(values)
    except files.CannotSpill as error:
        raise MemoryLimitError(f"{error} Every value is intact.") from None
