"""Containers too long to walk: a sample of their items, and a count of chosen ones."""

from __future__ import annotations

import ctypes
import functools
import itertools
import random
import sys
import time
from array import array
from collections import Counter, deque
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from memguard.holdings.kinds import per_type

_KINDS = (list, tuple, dict, set, frozenset, deque)
_BATCH = 2**18
_SIEVE = 2**21 - 1


@per_type
def container_kind(kind: type) -> Any:
    """The built-in container that a type is, whose methods are used in place of a subclass's."""
    return next((base for base in _KINDS if issubclass(kind, base)), None)


def length_of(crowd: Any) -> int:
    kind = container_kind(type(crowd))
    return int(kind.__len__(crowd) if kind else crowd.size)


def sample(crowd: Any, count: int) -> list[Any]:
    """``count`` items from all over; of a dict, as many keys and as many values.

    The positions depend only on the length, so that copies give the same items.
    """
    kind, length = container_kind(type(crowd)), length_of(crowd)
    if kind in (list, tuple):
        return [kind.__getitem__(crowd, place) for place in _positions(length, count)]
    if kind is None:
        return list(crowd.flat[list(_positions(length, count))])
    # These can only be stepped through, so the far end of a huge one is left out.
    step = min(length // count, 1999)
    parts = (itertools.islice(items, 0, count * step, step) for items in _items(crowd))
    return list(itertools.chain(*parts))


def occurrences(crowd: Any, ids: Collection[int], deadline: float) -> Counter[int] | None:
    """How often a container holds each of these objects. None if that takes too long."""
    found: Counter[int] = Counter()
    batches = _addresses(crowd) if container_kind(type(crowd)) else _sieved(crowd, ids)
    for batch in batches:
        if time.monotonic() > deadline:
            return None
        found.update(filter(ids.__contains__, batch))
    return found


@functools.lru_cache(maxsize=64)
def _positions(length: int, count: int) -> Sequence[int]:
    """As an array: cached `int` objects would lie among the user's, and pin their arenas."""
    # At random within each stretch, or a pattern in the items could fall in with the steps.
    chance = random.Random(length).random
    return array("q", (int((stretch + chance()) * length / count) for stretch in range(count)))


def _items(crowd: Any) -> list[Iterable[Any]]:
    kind = container_kind(type(crowd))
    return [dict.keys(crowd), dict.values(crowd)] if kind is dict else [kind.__iter__(crowd)]


def _addresses(crowd: Any) -> Iterable[Iterable[int]]:
    for items in _items(crowd):
        addresses = map(id, items)
        for _ in range(0, length_of(crowd), _BATCH):
            yield itertools.islice(addresses, _BATCH)


def _sieved(objects: Any, ids: Collection[int]) -> Iterable[Iterable[int]]:
    """An object array's pointers, less most that aren't in ``ids``. The array owns its data."""
    numpy = sys.modules["numpy"]
    memory = (ctypes.c_ssize_t * objects.size).from_address(objects.ctypes.data)
    pointers = numpy.frombuffer(memory, numpy.intp)
    sieve = numpy.zeros(_SIEVE + 1, bool)
    sieve[(numpy.fromiter(ids, numpy.intp, len(ids)) >> 4) & _SIEVE] = True
    for start in range(0, len(pointers), _BATCH):
        batch = pointers[start : start + _BATCH]
        yield batch[sieve.take((batch >> 4) & _SIEVE)].tolist()
