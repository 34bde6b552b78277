"""How contained work can end."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

How = Literal["finished", "time", "memory", "crashed"]
Work = Callable[[Callable[[object], None]], None]


class Blocked(BaseException):
    """Raised in the child at a forbidden act. ``except Exception`` in a cell doesn't hide it."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


@dataclass(frozen=True)
class Ending:
    """What the child sent, how it ended and, unless it finished, why."""

    messages: list[object]
    how: How
    detail: str
