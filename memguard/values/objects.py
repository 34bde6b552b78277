"""Adds up the resident size of Python objects and of all that they contain."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

from memguard.values.table_types import sampled_type_of

# Python's own allocator serves requests up to this size; malloc adds a header to larger ones.
_SMALL_OBJECT = 512
# The Python object around a table's buffers, going by a NumPy array's.
_TABLE_OBJECT = 128
_SINGLETONS = frozenset(map(id, (None, True, False, *range(-5, 257))))
# A value of the user's may be a link in a long chain.
_DEEPEST_IN_A_SAMPLE = 6
_PLAIN = (dict, list, tuple, str, int, float)
_LAST_ITEMS, _ENOUGH_BYTES = 32, 200_000


def allocated(size: int) -> int:
    """What a request for ``size`` bytes takes from the heap."""
    return -(-(size + 8 * (size > _SMALL_OBJECT)) // 16) * 16


def deep_bytes(value: Any, seen: set[int]) -> int:
    """The bytes of a value that a reader made, but for objects in ``seen``, to which it adds."""
    found = _objects_in([value], seen, math.inf, through_tables=True)
    return sum(_own_bytes(item) for item in found if id(item) not in _SINGLETONS)


def object_bytes(value: Any) -> int:
    """The bytes of the distinct Python objects in a sample's object columns or in a container.

    Small numbers count, since the first items of a sample stand for later and larger ones.
    """
    is_table = sampled_type_of(type(value)) is not None
    roots = _objects_of_table(value) if is_table else [value]
    found = _objects_in(roots, set(), _DEEPEST_IN_A_SAMPLE, through_tables=False)
    return sum(map(_own_bytes, found)) - (0 if is_table else sys.getsizeof(value))


def owned_bytes(items: list[Any]) -> float:
    """The mean bytes of a list's last items, in plain objects that nothing else refers to.

    tracemalloc misses a small dict or list that takes the place of a freed one. This doesn't.
    """
    count = min(len(items), _LAST_ITEMS)
    level, size = items[-_LAST_ITEMS:], 0
    while level and size < _ENOUGH_BYTES:
        parts: list[Any] = []
        for item in level:
            # Its container, `level`, `item` and the argument.
            if type(item) in _PLAIN and sys.getrefcount(item) <= 4:
                size += allocated(sys.getsizeof(item))
                if type(item) in (dict, list, tuple) and len(item) < _ENOUGH_BYTES / 64:
                    parts += (*item, *item.values()) if type(item) is dict else item
        level = parts
    return size / max(count, 1)


def _objects_in(
    roots: Iterable[Any], seen: set[int], depth: float, *, through_tables: bool
) -> Iterator[Any]:
    """Each distinct object, down to ``depth`` containers below the roots."""
    while roots and depth >= 0:
        parts: list[Any] = []
        for item in roots:
            if id(item) in seen:
                continue
            seen.add(id(item))
            yield item
            if isinstance(item, dict):
                parts += (*item, *item.values())
            elif isinstance(item, (list, tuple, set)):
                parts += item
            elif through_tables:
                parts += _objects_of_table(item)
        roots, depth = parts, depth - 1


def _objects_of_table(value: Any) -> Iterable[Any]:
    if table := sampled_type_of(type(value)):
        return (item for part in table.arrays(value) if part.dtype == object for item in part.flat)
    return ()


def _own_bytes(item: Any) -> int:
    """A view counts in full: Arrow's lists become views of one long array, which they keep."""
    table = sampled_type_of(type(item))
    return table.nbytes(item) + _TABLE_OBJECT if table else allocated(sys.getsizeof(item))
