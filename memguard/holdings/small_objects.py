"""What comes back of small objects: Python returns an arena only when all that is in it is gone.

So a value frees nothing of an arena in which something else lives, and all of one that it has to
itself, holes included.
"""

from __future__ import annotations

import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from memguard.holdings.survey import Claim, Sampled
from memguard.host import arenas
from memguard.host.arenas import GRAIN, Arena, Pool

# Values by their place in the list of those surveyed.
Holders = frozenset[int]
# The holder that stands for anything outside the survey.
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
class _Stake:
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

    def add(self, sampled: Sampled, pool: Pool, arena: Arena) -> None:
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

    def may_fill(self, pool: Pool) -> bool:
        # An object may have blocks that its size doesn't show, such as an instance's values.
        if pool.block in self.seen or self.filled[pool.block] > len(self.arenas) * _USUAL:
            return True
        if len(self.of_atoms) >= _VARIED and pool.block > min(self.of_atoms):
            return True
        # Items that a small sample missed were made along with the rest, and fill their pools.
        return pool.is_full and self.objects < _THOROUGH


def by_arena(claims: Iterable[tuple[Holders, Claim]]) -> Iterator[tuple[Holders, float]]:
    """The claims' bytes by who must let go of them. Where arenas can't be read, each is full."""
    crowded = []
    for holders, claim in claims:
        if claim.copies >= _MANY_COPIES:
            crowded.append((holders, claim))
        else:
            yield holders, claim.size
    addresses = (sampled.address for _, claim in crowded for sampled in claim.objects)
    places = arenas.locate(addresses, time.monotonic() + _READING_SECONDS)
    stakes: dict[tuple[bool, int], _Stake] = {}
    sizes: dict[Holders, _Sizes] = defaultdict(_Sizes)
    for holders, claim in crowded:
        rest = claim.size
        for sampled in claim.objects:
            pool, arena = places.get(sampled.address, (None, None))
            if pool and arena:
                sizes[holders].add(sampled, pool, arena)
            if sampled.size <= _SMALL_OBJECT:
                key = (True, pool.arena) if pool else (False, sampled.address // arenas.ARENA)
                stake = stakes.get(key) or stakes.setdefault(key, _Stake(arena))
                stake.holders.add(holders)
                stake.size += sampled.size * sampled.copies
                rest -= sampled.size * sampled.copies
        yield holders, rest
    for stake in stakes.values():
        yield _settled(stake, [sizes[holders] for holders in stake.holders])


def _settled(stake: _Stake, sizes: list[_Sizes]) -> tuple[Holders, float]:
    holders: Holders = frozenset().union(*stake.holders)
    if stake.arena is None:
        return holders, stake.size
    pools = [pool for pool in stake.arena.pools if pool.in_use]
    if all(any(each.may_fill(pool) for each in sizes) for pool in pools):
        return holders, stake.size * stake.arena.resident / max(stake.arena.in_use, 1)
    return holders | {ELSEWHERE}, stake.size
