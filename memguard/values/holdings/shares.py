"""Divides the bytes that a walk found among the values that it began from."""

from __future__ import annotations

import bisect
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from memguard.host import mappings
from memguard.host.pages import resident_share
from memguard.values.holdings import large_containers
from memguard.values.holdings.small_objects import ELSEWHERE, Holders, by_arena
from memguard.values.holdings.walk import ObjectWalk, SampledItem
from memguard.values.table_types import Buffer, table_type_of

Key = TypeVar("Key", bound=Hashable)

_FULL_EFFORT, _LEAST_EFFORT = 1000, 24
# After these many seconds samples are small, and then shared items are no longer looked for.
_SAMPLING_SECONDS, _SEARCH_SECONDS = 0.3, 0.6
_SMALL_TABLE, _FEW_OBJECTS = 1_000_000, 4
_WORTH_A_SEARCH = 10**6
_WORTH_PROBING = 4 * 10**6
# An object that so many values reach is not followed for one more.
_MOST_HOLDERS = 12


@dataclass
class Holding(Generic[Key]):
    """What one value keeps alive."""

    # What would be freed if it alone went.
    own: int = 0
    # What others hold too; `partners` says how much each of the other values does.
    shared: int = 0
    partners: Counter[Key] = field(default_factory=Counter)
    # Files that it maps, which are not part of used memory.
    mapped: int = 0
    # False where the figures are only a floor.
    complete: bool = True


@dataclass
class Shares(Generic[Key]):
    """Some values' memory, by which of them hold it."""

    holdings: dict[Key, Holding[Key]]
    # Bytes by the set of values that hold them. Each byte is in one entry.
    by_holders: dict[frozenset[Key], int]

    def only_in(self, keys: Iterable[Key]) -> int:
        """What these values hold between them, and no other does."""
        chosen = set(keys)
        return sum(size for holders, size in self.by_holders.items() if holders <= chosen)


def size_of(value: object) -> int:
    """A quick estimate of all that one value keeps alive."""
    walk = ObjectWalk(_LEAST_EFFORT)
    walk.add(value)
    nodes = walk.nodes.values()
    spans = _merged([(block, frozenset()) for node in nodes for block in node.blocks])
    objects = sum(node.size for node in nodes) + sum(entry.size for entry in walk.sampled_items)
    return round(objects + sum(block.size for block, _ in spans))


def size_unless_small(value: object) -> int:
    """``size_of``, but for a small table, which isn't walked and counts only with its own rows."""
    if (table := table_type_of(type(value))) and 0 < (size := table.nbytes(value)) < _SMALL_TABLE:
        objects = [array for array in table.arrays(value) if array.dtype.kind == "O"]
        items = [item for array in objects for item in array.flat[:_FEW_OBJECTS]]
        if all(type(item) in (str, int, float, type(None)) for item in items):
            largest = max(map(sys.getsizeof, items), default=0)
            if (size := size + largest * sum(array.size for array in objects)) < _SMALL_TABLE:
                return size
    return size_of(value)


def shares_of(values: Mapping[Key, object], stop_at: Iterable[int] = ()) -> Shares[Key]:
    """Who holds what. Nothing is counted beyond the objects whose ids are in ``stop_at``."""
    began, keys = time.monotonic(), list(values)
    walk = ObjectWalk(_FULL_EFFORT, stop_at)
    holdings: dict[Key, Holding[Key]] = {}
    # The longest come first, while there is time for large samples.
    for key in sorted(keys, key=lambda key: -_length(values[key])):
        if time.monotonic() > began + _SAMPLING_SECONDS:
            walk.effort = _LEAST_EFFORT * 4
        holdings[key] = Holding(complete=walk.add(values[key]))
    holders = _holders(walk, [id(values[key]) for key in keys])

    sizes: dict[Holders, float] = defaultdict(float)
    for address, node in walk.nodes.items():
        sizes[holders[address]] += node.size
    for owners, size in by_arena(_with_holders(walk, holders, began + _SEARCH_SECONDS)):
        sizes[owners] += size
    files = [(each.start, each.end) for each in mappings.of_files()]
    found = [(block, holders[key]) for key, node in walk.nodes.items() for block in node.blocks]
    for block, owners in _merged(found):
        # A spilled block begins in RAM, up to the end of its first page.
        if _is_within(block.address + (0 if block.lumped else block.size // 2), files):
            for index in owners:
                holdings[keys[index]].mapped += block.size
        else:
            sizes[owners] += _resident(block)

    by_holders: dict[frozenset[Key], int] = Counter()
    for owners, size in sizes.items():
        named = [keys[index] for index in owners if index != ELSEWHERE]
        by_holders[frozenset(named)] += round(size)
        _credit({key: holdings[key] for key in named}, round(size), alone=len(owners) == 1)
    return Shares(holdings, by_holders)


def _credit(holdings: dict[Key, Holding[Key]], size: int, *, alone: bool) -> None:
    some = list(holdings)[:_MOST_HOLDERS]
    for key, holding in holdings.items():
        if alone:
            holding.own += size
        else:
            holding.shared += size
            if size >= _WORTH_A_SEARCH:
                holding.partners.update({other: size for other in some if other != key})


def _length(value: object) -> int:
    kind = large_containers.container_kind(type(value))
    # A frame's length is not asked for: its columns are as likely to be long as any list.
    return large_containers.length_of(value) if kind else 10**5


def _holders(walk: ObjectWalk, roots: list[int]) -> dict[int, Holders]:
    holders: dict[int, list[int]] = {key: [] for key in walk.nodes}
    for index, root in enumerate(roots):
        pending = [root] if root in holders else []
        while pending:
            reached = holders[key := pending.pop()]
            if not reached or reached[-1] != index:
                reached.append(index)
                children = walk.nodes[key].children
                if len(reached) <= _MOST_HOLDERS or len(children) <= 2:
                    pending += children
    return {key: frozenset(reached) for key, reached in holders.items()}


def _with_holders(
    walk: ObjectWalk, holders: dict[int, Holders], deadline: float
) -> Iterator[tuple[Holders, SampledItem]]:
    """Look in every long container for the sampled items that have more than one reference."""
    shared_bytes: dict[int, float] = defaultdict(float)
    places: dict[int, set[int]] = defaultdict(set)
    for entry in walk.sampled_items:
        shared_bytes[entry.container] += entry.size * (entry.references > 1)
        places[entry.item].add(entry.container)
    shared = (entry for entry in walk.sampled_items if entry.references > 1)
    wanted = {entry.item for entry in shared if shared_bytes[entry.container] > _WORTH_A_SEARCH}
    found: Counter[int] = Counter()
    searched_all = True
    # A container of a few values, each in very many rows, is slow to search and tells little.
    candidates = sorted(walk.containers, key=lambda key: -shared_bytes[key]) if wanted else []
    for key in candidates:
        counts = large_containers.occurrences(walk.containers[key], wanted, deadline)
        searched_all &= counts is not None
        found.update(counts)
        for item in counts or ():
            places[item].add(key)
    for entry in walk.sampled_items:
        owners = frozenset().union(*(holders[key] for key in places[entry.item]))
        is_known = searched_all and entry.direct and entry.item in wanted
        if is_known and found[entry.item] < entry.references:
            owners |= {ELSEWHERE}
        yield owners, entry


def _merged(found: list[tuple[Buffer, Holders]]) -> Iterator[tuple[Buffer, Holders]]:
    """Blocks that overlap are one allocation, which any of their holders keeps whole."""
    lumps: dict[Buffer, set[int]] = defaultdict(set)
    start = end = 0
    owners: set[int] = set()
    for block, holders in sorted(found, key=lambda pair: pair[0]):
        if block.lumped:
            lumps[block] |= holders
        elif block.size:
            if block.address >= end:
                if end:
                    yield Buffer(start, end - start), frozenset(owners)
                start, owners = block.address, set()
            end = max(end, block.address + block.size)
            owners |= holders
    if end:
        yield Buffer(start, end - start), frozenset(owners)
    yield from ((block, frozenset(holders)) for block, holders in lumps.items())


def _is_within(address: int, ranges: list[tuple[int, int]]) -> bool:
    index = bisect.bisect_right(ranges, address, key=lambda pair: pair[0]) - 1
    return index >= 0 and address < ranges[index][1]


def _resident(block: Buffer) -> float:
    """`np.zeros` and `np.empty` take memory only as they are filled."""
    if block.lumped or block.size < _WORTH_PROBING:
        return block.size
    return block.size * resident_share(block.address, block.size)
