"""Reads that are not sampled: those small enough to make, and those that have no rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from memguard.sources.calls import quietly
from memguard.sources.documents import Document, Effort
from memguard.sources.load import Cost, Load, Unsized


class SmallLoad(Load):
    """A read that costs next to nothing, so its sample is the real result."""

    rows = row_bytes = 1
    basis = "tried in the rehearsal"
    from_metadata = False

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    def sample(self, count: int) -> Any:
        with quietly():
            return self._read()

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        return Cost(0, 0, 0)


class OpaqueLoad(Load):
    """A read that has a size but no rows. It may be a document, which ``read`` opens."""

    rows = 1
    has_sample = False
    read: Callable[[Effort], Document] | None = None
    # Whether `read` makes the real call; whether the size is no more than a guess from the start.
    is_small = is_rough = False

    def __init__(self, size: float, error: float, cost: Cost, basis: str, reason: str) -> None:
        self.row_bytes, self.rows_error, self.basis = max(1, int(size)), error, basis
        self._cost, self._reason = cost, reason

    def sample(self, count: int) -> Any:
        raise Unsized(self._reason)

    def cost(self, sample: Any, result_bytes: int) -> Cost:
        return self._cost

    def result_bytes(self, sample: Any) -> int:
        return self.row_bytes
