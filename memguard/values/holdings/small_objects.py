"""Estimates how much memory the small objects of a value would free.

Python returns an arena only when all that is in it is gone. So a value frees nothing of an arena
in which something else lives, and all of one that it has to itself, holes included.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from memguard.host import arenas
from memguard.host.arenas import GRAIN, Arena, BlockPool
from memguard.values.holdings.walk import SampledItem, SampledObject

# Values by their place in the list of those walked.
Holders = frozenset[int]
# The holder that stands for anything but those values.
ELSEWHERE = -1

# A dict or a list is two blocks, so it may be a little over the largest one.
_SMALL_OBJECT = 600
# Items that stand for fewer than this are of a container too short to fill an arena.
_MANY_COPIES = 90
_READING_SECONDS = 0.25
# Objects of so many sizes, such as texts, come in larger ones too, which a sample misses.
_VARIED = 5
# A sample this large has met every size that fills a pool in more than a few arenas.
_THOROUGH = 500
_USUAL = 0.4


@dataclass(slots=True)
class _ArenaSample:
    """The sampled objects in one arena, and the bytes that they stand for."""

    arena: Arena | None
    holders: set[Holders] = field(default_factory=set)
    size: float = 0


@dataclass(slots=True)
class _Sizes:
    """The sizes of block that a value takes, going by its sample."""

    objects: int = 0
    seen: set[int] = field(default_factory=set)
    of_atoms: set[int] = field(default_factory=set)
    arenas: set[int] = field(default_factory=set)
    # How many of those arenas have a full pool of each size.
    filled: Counter[int] = field(default_factory=Counter)

    def add(self, sampled: SampledObject, pool: BlockPool, arena: Arena) -> None:
        self.objects += 1
        self.seen.add(pool.block)
        if sampled.is_atom:
            self.of_atoms.add(pool.block)
        else:
            # The items of a list or dict are in a second block, whose address isn't known.
            second = round(sampled.size) - pool.block
            self.seen.update((second, second + GRAIN))
        if pool.arena not in self.arenas:
            self.arenas.add(pool.arena)
            self.filled.update({each.block for each in arena.pools if each.is_full})

    def may_fill(self, pool: BlockPool) -> bool:
        # An object may have blocks that its size doesn't show, such as an instance's values.
        if pool.block in self.seen or self.filled[pool.block] > len(self.arenas) * _USUAL:
            return True
        if len(self.of_atoms) >= _VARIED and pool.block > min(self.of_atoms):
            return True
        # Items that a small sample missed were made along with the rest, and fill their pools.
        return pool.is_full and self.objects < _THOROUGH


def by_arena(
    sampled_items: Iterable[tuple[Holders, SampledItem]],
) -> Iterator[tuple[Holders, float]]:
    """The items' bytes by who must let go of them. Where arenas can't be read, each is full."""
    numerous = []
    for holders, entry in sampled_items:
        if entry.copies >= _MANY_COPIES:
            numerous.append((holders, entry))
        else:
            yield holders, entry.size
    addresses = (sampled.address for _, entry in numerous for sampled in entry.objects)
    places = arenas.locate(addresses, time.monotonic() + _READING_SECONDS)
    samples: dict[tuple[bool, int], _ArenaSample] = {}
    sizes: dict[Holders, _Sizes] = defaultdict(_Sizes)
    for holders, entry in numerous:
        rest = entry.size
        for sampled in entry.objects:
            pool, arena = places.get(sampled.address, (None, None))
            if pool and arena:
                sizes[holders].add(sampled, pool, arena)
            if sampled.size <= _SMALL_OBJECT:
                key = (True, pool.arena) if pool else (False, sampled.address // arenas.ARENA)
                in_arena = samples.get(key) or samples.setdefault(key, _ArenaSample(arena))
                in_arena.holders.add(holders)
                in_arena.size += sampled.size * sampled.copies
                rest -= sampled.size * sampled.copies
        yield holders, rest
    for in_arena in samples.values():
        yield _freed_by(in_arena, [sizes[holders] for holders in in_arena.holders])


def _freed_by(in_arena: _ArenaSample, sizes: list[_Sizes]) -> tuple[Holders, float]:
    holders: Holders = frozenset().union(*in_arena.holders)
    if in_arena.arena is None:
        return holders, in_arena.size
    pools = [pool for pool in in_arena.arena.pools if pool.in_use]
    if all(any(each.may_fill(pool) for each in sizes) for pool in pools):
        return holders, in_arena.size * in_arena.arena.resident / max(in_arena.arena.in_use, 1)
    return holders | {ELSEWHERE}, in_arena.size
