"""Samples the items of containers that are too long to walk, and counts chosen ones."""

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

from memguard.values.type_cache import per_type

_KINDS = (list, tuple, dict, set, frozenset, deque)
_BATCH = 2**18
_SIEVE = 2**21 - 1


@per_type
def container_kind(kind: type) -> Any:
    """The built-in container that a type is, whose methods are used in place of a subclass's."""
    return next((base for base in _KINDS if issubclass(kind, base)), None)


def length_of(container: Any) -> int:
    kind = container_kind(type(container))
    return int(kind.__len__(container) if kind else container.size)


def sample(container: Any, count: int) -> list[Any]:
    """``count`` items from all over; of a dict, as many keys and as many values.

    The positions depend only on the length, so that copies give the same items.
    """
    kind, length = container_kind(type(container)), length_of(container)
    if kind in (list, tuple):
        return [kind.__getitem__(container, place) for place in _positions(length, count)]
    if kind is None:
        return list(container.flat[list(_positions(length, count))])
    # These can only be stepped through, so the far end of a huge one is left out.
    step = min(length // count, 1999)
    parts = (itertools.islice(items, 0, count * step, step) for items in _items(container))
    return list(itertools.chain(*parts))


def occurrences(container: Any, ids: Collection[int], deadline: float) -> Counter[int] | None:
    """How often a container holds each of these objects. None if that takes too long."""
    found: Counter[int] = Counter()
    batches = _addresses(container) if container_kind(type(container)) else _sieved(container, ids)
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


def _items(container: Any) -> list[Iterable[Any]]:
    kind = container_kind(type(container))
    return (
        [dict.keys(container), dict.values(container)]
        if kind is dict
        else [kind.__iter__(container)]
    )


def _addresses(container: Any) -> Iterable[Iterable[int]]:
    for items in _items(container):
        addresses = map(id, items)
        for _ in range(0, length_of(container), _BATCH):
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
