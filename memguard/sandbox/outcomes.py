"""How contained work can end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

# "time" is the parent's deadline, and "processor" the limit that the child set with ``end_after``.
# A "stalled" fork waits for threads that only its parent has.
How = Literal["finished", "time", "processor", "memory", "stalled", "aborted", "crashed"]
Work = Callable[[Callable[[object], None]], None]


class Blocked(BaseException):
    """Raised in the child at a forbidden act. ``except Exception`` in a cell doesn't hide it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


class BlockedImport(ImportError):
    """Raised for a native module that the child won't load. A library may do without it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class ChildEnding:
    """What the child sent, how it ended and, unless it finished, why."""

    messages: list[object]
    how: How
    detail: str
