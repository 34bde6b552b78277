"""One process's memory, as a system without Linux's /proc reports it. Standard library only."""

from __future__ import annotations

from typing import NamedTuple


class Usage(NamedTuple):
    """The bytes that the system charges to a live process: now, and at their highest."""

    now: int
    highest: int
    # When it started, in the system's own units. It tells it from a later one with the same id.
    start: int
