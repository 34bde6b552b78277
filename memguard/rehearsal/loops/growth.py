"""Extends what a function keeps from its first items to all of them, as linear or slower."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from memguard.rehearsal.model.findings import ByteRange
from memguard.sizes import format_size
from memguard.words import rough_count

# Growth is told by its power: 1 where each doubling of the items adds twice what the last did.
_STRAIGHT = 0.95
_RARE = 0.15
# How much of its power the growth of a text's vocabulary loses in a doubling: best and low.
_DRIFT, _FAST_DRIFT = 0.02, 0.08

# The power that is lost for each share of the keys that repeat, where they have only begun to.
_POWER_PER_REPEAT = 0.72
# Keys are running out where their slowing grows by more than this factor in a doubling. The best
# estimate is then at most so many times the low one.
_SPEEDING, _MOST_ABOVE_LOW = 1.5, 1.2
# The weight of the last doubling against the one before it, since one alone is noisy.
_LAST_WEIGHT = 0.7
# The error factor of what is kept, what it gains with each doubling, and that of a fixed part.
_ERROR, _ERROR_PER_DOUBLING, _FIXED_ERROR = 1.04, 0.015, 1.1


@dataclass(frozen=True)
class Curve:
    """A quantity after each of some rising numbers of items."""

    items: tuple[float, ...]
    values: tuple[float, ...]
    # How far a power may be off for no other reason than chance.
    noise: float = 0
    # The share of the latest keys that had been met before, where that is still rare.
    repeats: float = 0

    @classmethod
    def of_keys(cls, met: Sequence[float], distinct: Sequence[float], noise: float = 0.02) -> Curve:
        """Distinct keys by the keys met. Chance decides which of these were new."""
        curve = cls(tuple(met), tuple(distinct))
        new = max(curve.gain(), 1)
        repeats = 1 - new / (met[-1] / 2)
        noise += 3 * math.sqrt(min(abs(repeats), 1) / new)
        return cls(curve.items, curve.values, noise, repeats if 0 < repeats < _RARE else 0)

    def within(self, items: float) -> float:
        return float(np.interp(items, (0, *self.items), (0, *self.values)))

    def gain(self, doublings_ago: int = 0) -> float:
        end = self.items[-1] / 2**doublings_ago
        return self.within(end) - self.within(end / 2)

    def power(self, doublings_ago: int = 0) -> float:
        late, early = self.gain(doublings_ago), self.gain(doublings_ago + 1)
        return math.log2(late / early) if late > 0 and early > 0 else float(late > 0)

    @property
    def is_straight(self) -> bool:
        powers = self.power(), self.power(1)
        return max(powers[0], sum(powers) / 2) >= 1 - self.noise

    def at(self, items: float) -> ByteRange:
        """The quantity after that many items, with the range that its last doublings allow."""
        if items <= self.items[-1] or self.gain() <= 0:
            return ByteRange.within(self.within(items))
        doublings = math.log2(items / self.items[-1])
        power, before = min(self.power(), 1), min(self.power(1), 1)

        def extended(first: float, following: Callable[[float], float]) -> float:
            total, gain = self.values[-1], self.gain()
            for done in range(math.ceil(doublings)):
                gain *= 2 ** max(first, -8)
                total += gain * (2 ** min(doublings - done, 1) - 1)
                first = following(first)
            return total

        def running_out(now: float) -> float:
            # Keys that are all equally likely are used up, twice as fast with every doubling.
            return 1 - 2 * (1 - now)

        if self.is_straight:
            line = extended(1, lambda now: now)
            low = extended(min(power, 1 - self.noise / 4), lambda now: now)
            # The first few repeats may be the beginning of the end.
            ending = extended(running_out(1 - self.repeats * _POWER_PER_REPEAT), running_out)
            return ByteRange(math.sqrt(line * ending), min(low, ending), line)
        high = extended(min(1, power + self.noise / 2), lambda now: now)
        # How far the slowing has sped up, as it does where keys run out.
        speeding = (1 - power) - _SPEEDING * (1 - before)
        used_up = extended(running_out(power), running_out)
        if speeding > self.noise / 4 or power > _STRAIGHT:
            return ByteRange(
                min(math.sqrt(used_up * high), used_up * _MOST_ABOVE_LOW), used_up, high
            )
        power = power * _LAST_WEIGHT + before * (1 - _LAST_WEIGHT)
        high = max(high, extended(min(1, power + self.noise / 2), lambda now: now))
        low = extended(power - _FAST_DRIFT, lambda now: now - _FAST_DRIFT)
        low = min(low, used_up) if speeding > -self.noise / 3 else low
        return ByteRange(extended(power - _DRIFT, lambda now: now - _DRIFT), low, high)


@dataclass(frozen=True)
class Growth:
    """What a function keeps after any number of items.

    It is plain data, so that a second run of the cell can take it over.
    """

    tried: int
    # What the first calls set up, such as a model that is loaded once.
    fixed: float = 0
    curve: Curve | None = None
    # The curve counts this, and each takes `unit_bytes`.
    unit: str = "item"
    unit_bytes: float = 1
    # The curve's items for each real one, where it goes by words.
    per_item: float = 1
    most: float = math.inf
    holder: str = ""
    kind: str = ""
    # A hash table: the keys that it had, those that a unit adds, and its bytes for each slot.
    table: tuple[float, float, float] = (0, 0, 0)
    # How far off ``unit_bytes`` may be, as a share, where it isn't measured.
    unit_error: float = 0

    def after(self, items: float) -> ByteRange:
        """What one process keeps once it has been through that many items."""
        if self.curve is None:
            return ByteRange.within(self.fixed, _FIXED_ERROR)
        units = self.curve.at(items * self.per_item)
        best, low, high = (min(n, self.most) for n in (units.best, units.low, units.high))
        error_factor = _ERROR + _ERROR_PER_DOUBLING * math.log2(max(items / self.tried, 1))
        error_factor += self.unit_error
        kept = ByteRange(best, low / error_factor, high * error_factor).times(self.unit_bytes)
        tables = ByteRange(
            *(self._table_bytes(n) - self._table_bytes(0) for n in (best, low, high))
        )
        return ByteRange.within(self.fixed, _FIXED_ERROR) + kept + tables

    def _table_bytes(self, units: float) -> float:
        had, each, slot_bytes = self.table
        return math.ldexp(slot_bytes, math.ceil(math.log2(max(had + units * each, 8) * 1.5)))

    def cause(self, function: str) -> str:
        if self.curve is None:
            return f"`{function}` sets up {format_size(self.fixed)} when it is first called"
        who = f"`{self.holder}` keeps" if self.holder else f"`{function}` keeps"
        pace = "steadily" if self.curve.is_straight else "ever more slowly"
        if self.unit == "item":
            each = self.curve.gain() * 2 / self.curve.items[-1] * self.unit_bytes
            return f"{who} {format_size(each)} more for each item, and grows {pace}"
        return f"{who} {format_size(self.unit_bytes)} for each new {self.unit}, and grows {pace}"

    def basis(self, items: float) -> str:
        return f"tried on {rough_count(min(self.tried, items))} of {rough_count(items)} items"
