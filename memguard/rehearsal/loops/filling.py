"""Extends the growth of a container that a loop fills to all of the loop's rounds."""

from __future__ import annotations

import array
import collections
import itertools
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.keys_seen import KeysSeen
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values.objects import deep_bytes, owned_bytes
from memguard.values.tables import CONTAINERS
from memguard.words import count as shown

# A dict of these grows with every item, even when its keys repeat.
_GATHERING = (list, set, frozenset, collections.deque, array.array)
_REPEATS = "extended from how often its first keys repeat"

# A list is repeated to its sample's length only while it stays smaller than this.
_MOST_FILLED = 30e6
# The keys' growth is straight above this power.
_STRAIGHT = 0.995
# Where keys slow down, the best estimate is at most this many times the low one.
_MOST_ABOVE_LOW = 1.5
# A loop keeps something else too if it gains this many times what its new keys take.
_FAR_MORE = 3
# One more item in a set, and in a list.
_SET_SLOT, _LIST_SLOT = 48, 10


@dataclass(eq=False)
class Building:
    """A comprehension, or anything else that is taking a generator's items."""

    keeps_items: bool
    # For each loop that feeds it: the rounds run, the rounds in the sample, and the real rounds.
    loops: dict[int, list[float]] = field(default_factory=dict)
    # What the state of a generator's functions will gain, which its own loop has counted.
    state_gain: ByteRange | None = None
    # Set for a set, dict or Counter. What its loops add is unsure until its repeats are counted.
    draws: KeysSeen | None = None
    announce: Callable[[ByteRange], None] | None = None
    # The share of the rounds before those that were measured, and how often those were repeated.
    span: tuple[float, float] | None = None
    # Another loop takes the items, and extends what they add.
    is_loop: bool = False
    has_enough: bool = False

    @property
    def ratio(self) -> float:
        return math.prod(total / run for run, _, total in self.loops.values() if run)


class BuildingInProgress:
    """Keeps a building on the stack for as long as this lives, which an exception ends too."""

    def __init__(self, building: Building, stack: list[Building]) -> None:
        self.building, self._stack = building, stack
        stack.append(building)

    def end(self) -> None:
        if self.building in self._stack:
            self._stack.remove(self.building)

    __del__ = end


def fill_out(
    context: RunContext,
    items: list[Any],
    rounds: int,
    count: int | None,
    total: float,
    item_bytes: float,
) -> None:
    """Repeat a list's items until it lines up with the other samples of its length."""
    wanted = count if count and count != total else context.scale.settle(round(total), rounds)
    if len(items) == rounds < wanted and wanted * item_bytes < _MOST_FILLED:
        items.extend(list(itertools.islice(itertools.cycle(items), wanted - rounds)))


def finish_building(context: RunContext, building: Building, built: Any) -> None:
    """Give a comprehension's result the length and the memory of all its rounds."""
    rest = context.ledger.drop_unseen(id(building))
    if building.ratio == 1 or not isinstance(built, CONTAINERS):
        return
    full, error_factor = len(built) * building.ratio, 1.05
    (rounds, count, total), *inner = building.loops.values()
    if type(built) is list:
        rest = rest.at_least(ByteRange.within(owned_bytes(built) * (full - len(built)), 1.1))
    if building.span and not inner:
        rest = _with_real_table(built, full, rest, *building.span)
    if building.draws and (repeating := building.draws.extended(building.ratio)):
        keys, share = repeating
        full, error_factor = max(keys.best, len(built)), keys.high / keys.best
        rest = ByteRange(rest.best * share.best, rest.low * share.low, rest.high * share.high)
        context.log.explain(rest.best, f"keeps about {shown(full)} distinct keys", _REPEATS)
    elif building.announce:
        building.announce(rest)
    if type(built) is list and not inner:
        fill_out(context, built, int(rounds), int(count), total, rest.best / max(total - rounds, 1))
    context.scaled_shapes.remember(built, ScaledShape((len(built),), (full,), error_factor))
    context.ledger.add_unseen(rest, built)


def _with_real_table(
    built: Any, keys: float, rest: ByteRange, before: float, scale: float
) -> ByteRange:
    """Correct ``rest`` for the hash table that a set or dict of all its keys will have.

    A hash table grows in steps, so what it took in a few rounds says nothing of the rest.
    """
    if not isinstance(built, set | dict) or not built:
        return rest
    alike: Any = dict.fromkeys if isinstance(built, dict) else set
    then, now = (
        sys.getsizeof(alike(itertools.islice(built, round(len(built) * share))))
        for share in (before, 1)
    )
    items = (rest - ByteRange.within((now - then) * scale)).at_least(ByteRange())
    return items + ByteRange.within(max(table_bytes(built, keys) - now, 0))


def slowing(value: Any, keys: float, before: float, doubling: float, ratio: float) -> ByteRange:
    """The share of straight-line growth that is left for a set or dict whose keys repeat."""
    if not isinstance(value, set | dict) or not value or ratio <= 1:
        return ByteRange.within(1)
    power = math.log(keys / max(before, 1)) / math.log(max(doubling, 1.1))
    if power > _STRAIGHT:
        # With so few keys possible, some would have come twice by now.
        return ByteRange(1, min(1, keys / 3 / ratio), 1)
    # Keys that are equally likely run out; words in a text keep coming, ever more slowly.
    filled = _filled(power)
    even = keys * math.expm1(-filled * ratio) / math.expm1(-filled)
    long_tail = max(keys * ratio**power, even)
    straight = (keys - before) / (1 - 1 / max(doubling, 1.1)) * (ratio - 1) or 1
    low, high = (min(1, (guess - keys) / straight) for guess in (even, long_tail))
    return ByteRange(min(math.sqrt(low * high), low * _MOST_ABOVE_LOW), low, high)


def gathering(value: Any, new_keys: float, gained: float) -> float:
    """The share of a dict of lists' growth that goes on in rounds whose key isn't new."""
    last = next(reversed(value.values()), None) if isinstance(value, dict) else None
    if not isinstance(last, _GATHERING) or gained <= 0:
        return 0
    # Such a round takes one more slot, in place of a container and a key.
    slot = _SET_SLOT if isinstance(last, set | frozenset) else _LIST_SLOT
    container = min(map(sys.getsizeof, itertools.islice(reversed(value.values()), 32)))
    saved = container + sys.getsizeof(next(reversed(value))) - slot
    return min(max(1 - new_keys * saved / gained, new_keys * slot / gained), 1)


def kept_elsewhere(grown: list[tuple[Any, float]], gained: float) -> float:
    """The share of a loop's growth that isn't in these counters and sets, with their new keys."""
    own = 0.0
    for value, new_keys in grown:
        if not isinstance(value, dict | set):
            return 0
        entries = list(itertools.islice(value.items() if isinstance(value, dict) else value, 32))
        if isinstance(value, dict) and not all(type(v) in (int, float, str) for _, v in entries):
            return 0
        own += new_keys * (deep_bytes(entries, set()) / len(entries) + _SET_SLOT)
    return 1 - own / gained if gained > _FAR_MORE * own else 0


def _filled(power: float) -> float:
    """Draws per possible key, where doubling the draws multiplied the keys by 2**power."""
    return -2 * math.log(min(max(2**power - 1, 1e-9), 1 - 1e-9))


def table_bytes(container: Any, keys: float) -> float:
    """The hash table of a dict or set with this many keys; 0 for anything else."""
    if not isinstance(container, dict | set) or not container:
        return 0
    if isinstance(container, set):
        return math.ldexp(16, math.ceil(math.log2(max(keys, 8) * 5 / 3)))
    slots = math.ldexp(1, math.ceil(math.log2(max(keys, 8) * 1.5)))
    entry = 16 if isinstance(next(iter(container)), str) and sys.version_info >= (3, 11) else 24
    return slots * ((4 if slots > 2**15 else 2) + entry * 2 / 3)
