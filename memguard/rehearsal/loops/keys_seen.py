"""Tells how large a set, dict or Counter will get from how often its first keys repeat."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.sampling.key_counts import count_keys

_MOST_NOTED = 2**17
_FEW_RETURN = 0.04


class KeysSeen:
    """Notes the hashes of the keys that go into a container."""

    def __init__(self) -> None:
        # Made beforehand, so that it isn't taken for the loop's own growth.
        self._hashes = np.empty(_MOST_NOTED, np.int64).data
        self._count = 0

    def key(self, key: Any) -> Any:
        if self._count < _MOST_NOTED:
            self._hashes[self._count] = hash(key)
        self._count += 1
        return key

    def pair(self, pair: Any) -> Any:
        if type(pair) in (tuple, list) and pair:
            self.key(pair[0])
        return pair

    def extended(self, ratio: float) -> tuple[ByteRange, ByteRange] | None:
        """The keys after ``ratio`` times as many draws; None if they are only ever new.

        With them comes their share of what the later draws' pace would have added.
        """
        hashes = np.asarray(self._hashes)[: self._count].view(np.uint64)
        counts = count_keys([hashes], self._count * ratio)
        met, half = len(counts.counts), len(hashes) // 2
        # Keys that repeat only near each other, like an order's number on its lines, never run out.
        apart = len(hashes) * 9 // 20
        returned = len(np.intersect1d(hashes[:apart], hashes[len(hashes) - apart :]))
        if returned <= _FEW_RETURN * min(len(hashes) - met, met):
            return None
        found, error_factor = counts.distinct()
        pace = (met - len(np.unique(hashes[:half]))) / (len(hashes) - half)
        straight = max(pace * (counts.rows - len(hashes)), 1)
        keys = (found, max(found / error_factor, met), found * error_factor**1.5)
        return ByteRange(*keys), ByteRange(*(min(1, (n - met) / straight) for n in keys))
