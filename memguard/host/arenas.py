"""How full the arenas are in which CPython keeps its small objects.

An arena is a run of pools. A pool holds blocks of one size, and begins with a header that counts
them. Headers are read through /proc, where a wrong address is an error rather than a crash.
"""

from __future__ import annotations

import os
import struct
import time
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

ARENA, _LARGEST_BLOCK, GRAIN = 2**20, 512, 16
_POOL = 2**14
# Blocks in use, three pointers, the arena's number, the size class, and two offsets.
_HEADER = struct.Struct("I4x24xIIII")


class BlockPool(NamedTuple):
    """One pool's arena, the size of its blocks, and how many of them are in use."""

    arena: int
    block: int
    in_use: int

    @property
    def is_full(self) -> bool:
        return self.in_use == (_POOL - _HEADER.size) // self.block


class Arena(NamedTuple):
    """An arena's pools. Only those that have ever been used count, as only those are resident."""

    pools: Counter[BlockPool]

    @property
    def resident(self) -> int:
        return self.pools.total() * _POOL

    @property
    def in_use(self) -> int:
        return sum(pool.block * pool.in_use * count for pool, count in self.pools.items())


def locate(addresses: Iterable[int], deadline: float) -> dict[int, tuple[BlockPool, Arena]]:
    """Where these objects lie. Any that time, the allocator or the system hides is left out."""
    try:
        memory = os.open("/proc/self/mem", os.O_RDONLY)
    except OSError:
        return {}
    known: dict[int, tuple[BlockPool, Arena] | None] = {}
    found = {}
    try:
        for address in addresses:
            start = address - address % _POOL
            if start not in known and time.monotonic() < deadline:
                known[start] = None
                pools = _pools_around(memory, start)
                arena = Arena(Counter(pools.values()))
                known.update((place, (pool, arena)) for place, pool in pools.items())
            if place := known.get(start):
                found[address] = place
    finally:
        os.close(memory)
    return found


def _pools_around(memory: int, start: int) -> dict[int, BlockPool]:
    first = _pool_at(memory, start)
    if first is None:
        return {}
    pools = {start: first}
    for step in (-_POOL, _POOL):
        for place in range(start + step, start + step * (ARENA // _POOL), step):
            pool = _pool_at(memory, place)
            if pool is None or pool.arena != first.arena:
                break
            pools[place] = pool
    return pools


def _pool_at(memory: int, start: int) -> BlockPool | None:
    try:
        in_use, arena, size_class, _, last = _HEADER.unpack(os.pread(memory, _HEADER.size, start))
    except (OSError, OverflowError, struct.error):
        return None
    block = (size_class + 1) * GRAIN
    # Under another allocator, or another layout, these bytes don't agree with each other.
    is_header = block <= _LARGEST_BLOCK and last == _POOL - block and in_use * block < _POOL
    return BlockPool(arena, block, in_use) if is_header else None
