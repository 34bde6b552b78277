"""The resident size of plain Python objects."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

# Python's own allocator serves requests up to this size; malloc adds a header to larger ones.
_SMALL_OBJECT = 512


def allocated(size: int) -> int:
    """What a request for ``size`` bytes takes from the heap."""
    return -(-(size + 8 * (size > _SMALL_OBJECT)) // 16) * 16


def deep_bytes(value: Any, seen: set[int]) -> int:
    """``value`` and what it holds, leaving out the objects in ``seen`` and adding to them."""
    total, pending = 0, [value]
    while pending:
        item = pending.pop()
        kind = type(item)
        if id(item) in seen or item is None or kind is bool or (kind is int and -5 <= item <= 256):
            continue
        seen.add(id(item))
        size = sys.getsizeof(item)
        if kind is dict:
            pending += [*item, *item.values()]
        elif kind in (list, tuple):
            pending += item
        elif kind is np.ndarray:
            # Arrow's lists become views of one long array, which the views account for.
            size += 16 + (0 if item.flags.owndata else item.nbytes)
            pending += item.tolist() if item.dtype == object else []
        total += allocated(size)
    return total


def split_bytes(lines: list[bytes], separator: bytes) -> float:
    """The mean size of a line as a list of strings."""
    rows = [
        line.decode("latin-1").split(separator.decode("latin-1").strip(" ") or None)
        for line in lines
    ]
    # Python keeps one copy of each single character.
    seen = {id(field) for row in rows for field in row if len(field) < 2}
    return deep_bytes(rows, seen) / max(len(rows), 1)
