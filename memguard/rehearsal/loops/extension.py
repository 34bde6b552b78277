"""Adds what the rounds of a loop that weren't run would take, going by those that were."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from memguard.adapters import SMALLEST_SPILLED
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.filling import (
    Building,
    fill_out,
    gathering,
    kept_elsewhere,
    slowing,
    table_bytes,
)
from memguard.rehearsal.loops.paths import size_ratio
from memguard.rehearsal.loops.rounds import later_groups_size
from memguard.rehearsal.loops.stateful import LoopState
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.sizes import format_size
from memguard.values.objects import owned_bytes
from memguard.values.tables import TEXT, is_table, shape_of
from memguard.words import count as shown

# Loops over files, folds or columns: later lines may need every round, so they get more room.
SHORT = 2_000
# Python's allocator rounds each object up by about this much.
_BLOCK_OVERHEAD = 7
# A float or a list that takes over a freed one of the forecaster's is counted, but not traced.
_SMALL_OBJECT = 32
_NOISE = 24_000
# With more rounds than this, Python's blocks are counted and a jump in memory can be told.
MANY_ROUNDS = 64
# Growth is steady while its pace stays within this factor either way.
_STEADY = 2.5
# A jump in memory is one of the interpreter's own tables, if it is under this many bytes.
_TABLE_JUMP = 10e6
# A loop's error factor at best, and its error after one round, which falls with their square root.
_LEAST_ERROR, _ONE_ROUND_ERROR = 1.05, 0.5
# A loop that empties its buffer is unknown if it would otherwise keep more than this.
_MOST_UNDRAINED = 50e6
# A loop speeds up if its later rounds add this many bytes, at this many times the earlier pace.
_SPEEDING_BYTES, _SPEEDING_PACE = 2e6, 20

# The values that a loop has grown, with their full shapes at its middle and at its end.
_Grown = list[tuple[Any, tuple[float, ...], tuple[float, ...]]]


@dataclass
class LoopReading:
    """The memory of a loop after some number of rounds."""

    rounds: int
    growth: ByteRange
    peak: ByteRange
    blocks: int
    # The full shape of each watched value.
    shapes: list[tuple[float, ...] | None]
    # The number of blocks that adapters had reported.
    reported: int
    # The part of the growth that can't be spilled.
    in_ram: float


def _room_in_deques(grown: _Grown) -> Iterator[float]:
    """How many times more a bounded deque can grow as it has."""
    for value, before, after in grown:
        if type(value) is collections.deque and value.maxlen:
            yield (value.maxlen - after[0]) / (after[0] - before[0])


class LoopFiles(NamedTuple):
    """The file of each round, and whether only the same part of each was read."""

    paths: list[Any]
    is_cut: bool


class LoopExtension:
    """Extends one run of a loop from its readings."""

    def __init__(
        self,
        context: RunContext,
        site: int,
        statement: int,
        marks: list[LoopReading],
        state: LoopState,
        feeds: Building | None,
    ) -> None:
        self._context, self._site, self._statement = context, site, statement
        self._marks, self._state, self._feeds = marks, state, feeds

    def add_rest(
        self,
        count: int | None,
        total: float,
        source: Building,
        iterable: Any,
        values: list[Any],
        files: LoopFiles | None,
    ) -> float:
        """Count the rounds up to ``total``, and scale those of the ``values`` that have grown.

        Returns how many times longer the mean round's items are than those that were seen.
        """
        context, end = self._context, self._marks[-1]
        rounds = end.rounds
        # The first rounds also fill caches and bind the loop's variables.
        middle = [mark for mark in self._marks if mark.rounds <= rounds / 2][-1]
        grown = [
            (value, before, after)
            for value, before, after in zip(values, middle.shapes, end.shapes, strict=True)
            if before and after and len(before) == len(after) and after > before
        ]
        scale = min([(total - rounds) / (rounds - middle.rounds), *_room_in_deques(grown)])
        rate = end.growth - middle.growth
        state, lists = self._state, [value for value, _, _ in grown if type(value) is list]
        gain, taken = ByteRange(), 0.0
        if (place := state.grower(middle.rounds, rounds, lists)) is not None:
            span, state.counted = (middle.rounds, rounds), source.state_gain is not None
            gain, taken = state.extend(place, span, rate.best, total, iterable)
            if self._feeds:
                self._feeds.state_gain = source.state_gain or gain
            grown = [entry for entry in grown if entry[0] is not state.holders[place].value]
            rate, middle.blocks = rate - ByteRange.within(taken), 0
        usual = self._pace_before(middle) * (rounds - middle.rounds)
        usual = max(usual - taken, 1) if taken else usual
        hashed = any(isinstance(value, dict | set) for value, _, _ in grown)
        hashed |= bool(self._feeds and self._feeds.draws)
        if rounds >= MANY_ROUNDS and 0 < usual * _STEADY < rate.best < _TABLE_JUMP and not hashed:
            # One of the interpreter's own tables has doubled, which it won't in every round.
            rate = ByteRange.within(usual)
        if (
            not set(context.sites[self._site].collects) <= context.log.statements_run
            and total > SHORT
        ):
            reason = "its first rounds didn't reach a line that collects something"
            context.log.sizing(self._statement).unknown = reason
        if place is None and self._speeds_up():
            raise CannotRehearse("it grows faster with every round")
        collecting = bool(self._feeds and self._feeds.keeps_items)
        if not (grown or collecting or self._is_steady(middle, rate.best)) or (
            rate.best < 0 and (grown or collecting) and not context.sites[self._site].stores
        ):
            rate = ByteRange()
        elif middle.blocks:
            blocks = end.blocks - middle.blocks
            rate += ByteRange.within(blocks * _BLOCK_OVERHEAD)
            if grown or collecting:
                least = blocks * _SMALL_OBJECT + 8 * min(blocks, rounds - middle.rounds)
                rate = rate.at_least(ByteRange.within(least))
        for items, before, after in (entry for entry in grown if type(entry[0]) is list):
            rate = rate.at_least(ByteRange.within(owned_bytes(items) * (after[0] - before[0])))
        paces = [
            slowing(value, after[0], before[0], rounds / max(middle.rounds, 1), total / rounds)
            for value, before, after in grown
        ]
        slower = max(paces, key=lambda amount: amount.best, default=ByteRange.within(1))
        is_steady = grown and self._is_steady(middle, rate.best)
        new_keys = [(value, after[0] - before[0]) for value, before, after in grown]
        elsewhere = kept_elsewhere(new_keys, rate.best) if is_steady else 0
        error_factor = _LEAST_ERROR + _ONE_ROUND_ERROR / math.sqrt(rounds)
        if files:
            paths, is_cut = files
            larger = longer = (
                1 if is_cut else size_ratio(paths[middle.rounds : rounds], paths[rounds:])
            )
        else:
            growth = {mark.rounds: mark.growth.best for mark in self._marks}
            larger, longer = later_groups_size(iterable, growth, middle.rounds, total, lists)
        # What is joined from these parts later is that much longer too.
        weight = (rounds + (total - rounds) * longer) / total
        rest = self._rest(grown, rate.best, scale, larger, slower, error_factor, elsewhere)
        context.cut_a_loop = True
        if hashed:
            # A larger sample shows more repeats.
            context.meter.extended = max(context.meter.extended, rest.best)
        peak = end.peak + rest.at_least(ByteRange()) + gain
        if any(is_table(value) or isinstance(value, TEXT) for value, _, _ in grown):
            # A value that is rebuilt in every round is there twice at the peak.
            peak = peak.at_least(end.peak + (end.peak - middle.peak).times(scale))
        for value, before, after in grown:
            full = tuple(
                b + (b - a) * scale * slower.best for a, b in zip(before, after, strict=True)
            )
            full = (full[0] * weight, *full[1:])
            if type(value) is list and after[0] - before[0] == rounds - middle.rounds:
                fill_out(context, value, rounds, count, total, rate.best / (rounds - middle.rounds))
            context.scaled_shapes.remember(
                value, ScaledShape(shape_of(value) or (), full, error_factor)
            )
        holder = self._feeds if collecting else grown[0][0] if grown else self._feeds
        # Where no container has grown, the rest goes when what the first rounds kept does.
        kept = context.ledger.reported.oldest_since(middle.reported)
        context.ledger.add_unseen(rest, kept if holder is None else holder)
        # Without large arrays, a round's growth is Python's objects, whatever made them.
        is_large = rate.best > (rounds - middle.rounds) * SMALLEST_SPILLED
        share = (end.in_ram - middle.in_ram) / rate.best if is_large else 1
        is_table_rebuilt = bool(grown) and all(is_table(value) for value, _, _ in grown)
        in_ram = context.log.in_ram.add_rounds(
            rest.best + gain.best, share * (not is_table_rebuilt)
        )
        context.log.hold_in_ram(in_ram, index=self._statement)
        announce = functools.partial(
            self._announce, peak - rest.at_least(ByteRange()), rounds, total
        )
        if self._feeds and self._feeds.draws:
            self._feeds.announce, self._feeds.span = announce, (middle.rounds / rounds, scale)
        elif grown or not (self._feeds and self._feeds.is_loop):
            announce(rest)
        return weight

    def _announce(self, peak: ByteRange, rounds: int, total: float, rest: ByteRange) -> None:
        log, each = self._context.log, format_size(rest.best / (total - rounds))
        log.reach(peak + rest.at_least(ByteRange()), self._statement)
        cause = f"keeps about {each} in each of {shown(total)} rounds"
        basis = f"extended from the first {shown(rounds)} rounds"
        log.explain(rest.best, cause, basis, self._statement)

    def _rest(
        self,
        grown: _Grown,
        gained: float,
        scale: float,
        larger: float,
        slower: ByteRange,
        error_factor: float,
        elsewhere: float,
    ) -> ByteRange:
        """What the rounds that are left add: ``scale`` times what the later half ``gained``."""
        site = self._context.sites[self._site]
        # A hash table doubles now and then, so it is sized for its last length and not extended.
        tables = [
            [
                table_bytes(value, keys)
                for keys in (a[0], b[0], b[0] + (b[0] - a[0]) * scale * slower.best)
            ]
            for value, a, b in grown
        ]
        gained -= sum(now - then for then, now, _ in tables)
        more = gained * scale
        if site.drains and more > _MOST_UNDRAINED:
            raise CannotRehearse(
                "it empties what it collects, at a point that the rehearsal didn't reach"
            )
        more *= larger
        steady = max([elsewhere, *(gathering(v, b[0] - a[0], gained) for v, a, b in grown)])
        pace = slower.times(1 - steady) + ByteRange.within(steady)
        low, high = sorted((more * pace.low / error_factor, more * pace.high * error_factor))
        doublings = sum(last - now for _, now, last in tables)
        fewest = slower.low / slower.best if slower.best else 0
        items = ByteRange(more * pace.best, 0 if site.breaks else low, high)
        return items + ByteRange(doublings, doublings * fewest, doublings)

    def _speeds_up(self) -> bool:
        first, second, third = self._marks[-3:]
        early, late = (b.growth.best - a.growth.best for a, b in ((first, second), (second, third)))
        pace = early / (second.rounds - first.rounds)
        return (
            early > _NOISE
            and late > _SPEEDING_BYTES
            and late / (third.rounds - second.rounds) > _SPEEDING_PACE * pace
        )

    def _pace_before(self, middle: LoopReading) -> float:
        """The growth in each round up to the middle; infinite if there were too few to tell."""
        earlier = [mark for mark in self._marks if 0 < mark.rounds < middle.rounds]
        if not earlier:
            return math.inf
        return (middle.growth.best - earlier[-1].growth.best) / (middle.rounds - earlier[-1].rounds)

    def _is_steady(self, middle: LoopReading, late: float) -> bool:
        """Whether memory grew at much the same pace before the middle as after it."""
        if abs(late) < _NOISE:
            return False
        pace = self._pace_before(middle)
        if pace == math.inf:
            pace = self._marks[-2].growth.best - middle.growth.best
        return 1 / _STEADY < pace * (self._marks[-1].rounds - middle.rounds) / late < _STEADY
