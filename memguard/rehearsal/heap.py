"""What the allocators hold on to, beyond the memory that is in use."""

from __future__ import annotations

from memguard.rehearsal.findings import Amount


class Heap:
    def __init__(self) -> None:
        self._retained = 0.0

    def retain(self, size: float) -> None:
        """A reader has left this much behind in its allocator."""
        self._retained = max(self._retained, size)

    def take_back(self) -> None:
        """Another read reuses what the last one left."""
        self._retained = 0

    def resident(self, in_use: Amount, working: Amount) -> Amount:
        return in_use + Amount(self._retained * 0.7, 0, self._retained)
