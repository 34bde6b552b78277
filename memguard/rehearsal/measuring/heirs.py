"""Keeps counting what a list's items stand for once the list has gone, while they live on."""

from __future__ import annotations

import itertools
import sys
from typing import Any

from memguard.rehearsal.measuring.ledger import Ledger
from memguard.rehearsal.model.findings import ByteRange

_HEIRS = 8
_LEAST_BYTES = 200_000


class Heirs:
    """A few items of each container that has gone. Each stands for its share of them all."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._items: dict[int, Any] = {}

    def release(self, gone: list[tuple[Any, float]]) -> None:
        """Let go of these containers, with their real lengths, and of heirs that nothing holds."""
        while gone:
            self._hand_on(*gone.pop())
        for key in [key for key in self._items if sys.getrefcount(self._items[key]) <= 2]:
            del self._items[key]
            self._ledger.drop_unseen(key)

    def _hand_on(self, container: Any, length: float) -> None:
        amount = self._ledger.drop_unseen(id(container))
        if amount.best < _LEAST_BYTES or not isinstance(container, list | dict) or not container:
            return
        own = sys.getsizeof(container) / len(container) * length
        if amount.best < 1.5 * own:
            # Its items are something else's.
            return
        items = container.values() if isinstance(container, dict) else container
        step = -(-len(container) // _HEIRS)
        heirs = list(itertools.islice(items, step // 2, None, step))
        share = (amount - ByteRange.within(own)).at_least(ByteRange()).times(1 / len(heirs))
        # Python's small numbers and single characters never go.
        for heir in (heir for heir in heirs if sys.getrefcount(heir) < len(container) // 8 + 16):
            self._items[id(heir)] = heir
            self._ledger.add_unseen(share, heir)
