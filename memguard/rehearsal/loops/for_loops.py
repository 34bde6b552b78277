"""Runs the first rounds of a loop, and adds what the rest of them would."""

from __future__ import annotations

import collections
import functools
import gc
import math
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from memguard.adapters import SMALLEST_SPILLED
from memguard.records import NO_KNOWN_END
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.filling import (
    Building,
    fill_out,
    gathering,
    kept_elsewhere,
    slowing,
    table_bytes,
)
from memguard.rehearsal.loops.paths import SizeCuts, as_paths, paths_named_by, size_ratio
from memguard.rehearsal.loops.rounds import (
    FirstRound,
    Rounds,
    file_positions,
    later_groups_size,
    lengths_of,
    limit_of,
    share_read,
)
from memguard.rehearsal.loops.stateful import LoopState
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.sizes import format_size
from memguard.values.objects import owned_bytes
from memguard.values.tables import TEXT, is_table, shape_of
from memguard.words import count as shown

# Loops over files, folds or columns: later lines may need every round, so they get more room.
_SHORT = 2_000
_FEWEST_ROUNDS = 3
# In a shorter loop, what its functions keep is extended with everything else.
_STATEFUL = 64
_MOST_ROUNDS = 50_000
# Python's allocator rounds each object up by about this much.
_BLOCK_OVERHEAD = 7
# A float or a list that takes over a freed one of the forecaster's is counted, but not traced.
_SMALL_OBJECT = 32
_NOISE = 24_000
_LONG_SHARE = 0.08

# The values that a loop has grown, with their full shapes at its middle and at its end.
_Grown = list[tuple[Any, tuple[float, ...], tuple[float, ...]]]
# A loop of up to this many rounds is cut short after two of them.
_VERY_SHORT = 10
# Up to this many rounds, as over folds or models, each may be large.
_FEW_ROUNDS = 32
# The share of the time that is left for a loop: that stores by name, that has few rounds, that
# feeds a comprehension, and the most for any other.
_STORING_SHARE, _FEW_ROUNDS_SHARE, _PRODUCING_SHARE, _OTHER_SHARE = 0.5, 0.4, 0.2, 0.25
_CHECK_SHARE = 0.45
# An inner loop gets half of the outer one's time, which counts as at least this share.
_LEAST_OUTER_SHARE = 0.05
# The traced bytes that a loop may add, and the least share of that in a smaller run.
_ROOM, _LARGE_ROOM, _LEAST_ROOM_SHARE = 10e6, 40e6, 0.25
# The rounds of a long loop in the largest run, where no sample has its length.
_LONG_LOOP_ROUNDS = 16_384
# Garbage is collected before each reading in a loop of more rounds than this.
_COLLECTED = 16
# With more rounds than this, Python's blocks are counted and a jump in memory can be told.
_MANY_ROUNDS = 64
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


@dataclass
class _LoopReading:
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


class FirstItem(Building):
    """A call of `next`, which takes the first item that a generator gives."""


class ForLoop:
    """One run of a `for` loop or of one level of a comprehension."""

    def __init__(
        self,
        context: RunContext,
        buildings: list[Building],
        site: int,
        watched: Sequence[Callable[[], Any]],
        *,
        produces: bool,
    ) -> None:
        self._context = context
        self._buildings = buildings
        self._site = site
        self._watched = watched
        self._statement = context.log.current
        self._produces = produces
        self._feeds: Building | None = None
        self._marks: list[_LoopReading] = []
        self._paths: list[Any] | None = None
        self._weight = 1.0
        self._cuts_before = 0
        self._state = LoopState(context, site, FirstRound(self._statement))

    def run(self, iterable: Any) -> Iterator[Any]:
        context = self._context
        # A generator feeds whatever takes its first item, not what was there when it was made.
        self._feeds = self._buildings[-1] if self._buildings and self._produces else None
        count, total = lengths_of(iterable, context.scaled_shapes)
        files = file_positions(context.open_files) if total is None else {}
        source = Building(keeps_items=False, is_loop=True)
        self._paths = context.tracing.run(False, as_paths, iterable)
        items = self._items(self._paths or iterable, source)
        if total is not None and total == count and total <= _FEWEST_ROUNDS:
            yield from items
            self._report(total, total, total)
            return
        most, deadline, room = self._allowance(iterable, count, total)
        fewest = 2 if total and total <= _VERY_SHORT else _FEWEST_ROUNDS
        outer_peak, rounds, next_mark, finished = context.log.recent_peak, 0, 1, True
        context.loop_lengths.append(total or _SHORT)
        context.loop_deadlines.append(deadline)
        open_ended = total is None or context.sites[self._site].breaks
        context.open_ended_loops += open_ended
        pinned, self._cuts_before = context.ledger.pinned, context.state_of(SizeCuts).count
        try:
            context.tracing.run(False, self._mark, 0)
            if (total or _SHORT) > _STATEFUL and not context.sites[self._site].stores:
                context.ledger.pin_loose()
            context.meter.first_rounds.append(self._state.first)
            for item in items:
                if self._state.holders or not rounds:
                    context.tracing.run(False, self._state.note, item)
                yield item
                del item
                rounds += 1
                if rounds == 1:
                    # The first round also fills caches.
                    ceiling = context.ledger.in_use() + room
                    context.tracing.run(False, self._after_first_round, iterable, total)
                # The last mark is made before the iterator ends and frees what it holds.
                if rounds == next_mark or rounds == count != total:
                    context.tracing.run(False, self._mark, rounds)
                    next_mark *= 2
                if rounds >= fewest and rounds != count and not (count and self._is_searched()):
                    heavy = context.ledger.in_use() > ceiling
                    hurried = self._feeds and self._feeds.has_enough
                    if rounds >= most or heavy or hurried or Clock.now() > deadline:
                        if source.has_enough or not isinstance(iterable, types.GeneratorType):
                            finished = False
                            break
                        # The generator's own loop ends instead, and says how long it would be.
                        source.has_enough = True
            if finished and total is None:
                total = rounds * source.ratio
            elif total is None and (share := share_read(files, file_positions(context.open_files))):
                total = rounds / share
            if total is None:
                raise CannotRehearse(f"it is {NO_KNOWN_END}")
            if total > rounds > 1:
                context.tracing.run(False, self._extend, rounds, count, total, source, iterable)
            self._report(rounds, count or rounds, total * self._weight)
        finally:
            self._stop_watching()
            context.ledger.pinned = pinned
            context.loop_lengths.pop()
            context.loop_deadlines.pop()
            context.open_ended_loops -= open_ended
            if not context.loop_lengths:
                context.first_writes.clear()
            context.log.recent_peak = context.log.recent_peak.at_least(outer_peak)

    def _is_searched(self) -> bool:
        """Whether `next` is waiting for an item, which may be in any round that is left."""
        if not self._produces or self._watched:
            return False
        takers = (building for building in reversed(self._buildings) if not building.is_loop)
        return isinstance(next(takers, None), FirstItem)

    def _stop_watching(self) -> None:
        if self._state.first in self._context.meter.first_rounds:
            self._context.meter.first_rounds.remove(self._state.first)

    def _after_first_round(self, iterable: Any, total: float | None) -> None:
        first = self._state.first
        self._stop_watching()
        self._paths = self._paths or paths_named_by(iterable, first.paths)
        if total is None or total > _STATEFUL:
            codes = (watch.__code__ for watch in self._watched)
            names = [(*code.co_names, *code.co_freevars)[0] for code in codes]
            watched = dict(zip(names, self._values(), strict=True))
            memos = {
                name: value for name, value in watched.items() if isinstance(value, dict | set)
            }
            # A loop that fills nothing but dicts has its own measurements to go by.
            others = self._produces or any(type(value) is list for value in watched.values())
            self._state.find_holders(memos if others else {})
        first.functions.clear()

    def _items(self, iterable: Any, source: Building) -> Iterator[Any]:
        if not isinstance(iterable, types.GeneratorType | Rounds):
            return iter(iterable)  # type: ignore[no-any-return]
        return self._from_generator(iterable, source)

    def _from_generator(self, generator: Any, source: Building) -> Iterator[Any]:
        # A library's generator over a sample, such as a splitter's, makes samples.
        measured = self._context.scaled_shapes.knows(generator)
        advance = Call(self._site, next, "builtins", "next", None, (generator,), {})
        while True:
            self._buildings.append(source)
            try:
                box = [self._context.measure(advance) if measured else next(generator)]
            except StopIteration:
                return
            finally:
                self._buildings.remove(source)
            yield box.pop()

    def _allowance(
        self, iterable: Any, count: int | None, total: float | None
    ) -> tuple[float, float, float]:
        """The most rounds, the latest time and the most memory that they may add."""
        context, now = self._context, Clock.now()
        factor, left = context.config.factor, context.clock.deadline - now
        most: float = limit_of(iterable) or _MOST_ROUNDS * max(factor, 1)
        seconds, room = min(context.config.seconds * _LONG_SHARE, left * _OTHER_SHARE), _ROOM
        if total is None:
            seconds *= 4
        elif total == count and total <= _SHORT and context.sites[self._site].stores:
            # Later lines may use any of the columns or entries that it sets.
            seconds, room = left * _STORING_SHARE, _LARGE_ROOM
        elif total == count and total <= _FEW_ROUNDS:
            seconds, room = left * _FEW_ROUNDS_SHARE, _LARGE_ROOM
        elif total == count and total <= _SHORT and self._produces:
            seconds = left * _PRODUCING_SHARE
        elif total == count and total > _SHORT:
            most = min(most, context.scale.known_rows(round(total)) or _LONG_LOOP_ROUNDS * factor)
        if context.config.is_check:
            seconds = max(seconds, left * _CHECK_SHARE)
        if context.loop_deadlines:
            # The loop around this one needs a few rounds of its own.
            least = left * _LEAST_OUTER_SHARE * (4 if total is None else 1)
            seconds = min(seconds, max(context.loop_deadlines[-1] - now, least) / 2)
        return most, now + seconds, room * max(factor, _LEAST_ROOM_SHARE)

    def _values(self) -> list[Any]:
        values = []
        for watch in self._watched:
            try:
                values.append(watch())
            except NameError:
                values.append(None)
        return values

    def _mark(self, rounds: int) -> None:
        context = self._context
        if rounds and context.loop_lengths[-1] > _COLLECTED:
            gc.collect()
        scaled_shapes = [
            context.scaled_shapes.of(value) if shape_of(value) else None for value in self._values()
        ]
        growth = context.meter.settle()
        peak = context.log.recent_peak.at_least(growth) if rounds else growth
        blocks = (
            sys.getallocatedblocks() if rounds and context.loop_lengths[-1] > _MANY_ROUNDS else 0
        )
        shapes = [scaled_shape.full if scaled_shape else None for scaled_shape in scaled_shapes]
        reported = context.ledger.reported.count
        in_ram = context.log.in_ram.kept
        self._marks.append(_LoopReading(rounds, growth, peak, blocks, shapes, reported, in_ram))
        self._state.mark(rounds)
        context.log.recent_peak = ByteRange()

    def _report(self, rounds: float, count: float, total: float) -> None:
        if self._feeds:
            sums = self._feeds.loops.setdefault(self._site, [0, 0, 0])
            sums[:] = (sums[0] + rounds, sums[1] + count, sums[2] + total)

    def _extend(
        self, rounds: int, count: int | None, total: float, source: Building, iterable: Any
    ) -> None:
        context = self._context
        # What a generator's own loop left out is counted again here.
        context.ledger.drop_unseen(id(source))
        if self._marks[-1].rounds != rounds:
            self._mark(rounds)
            self._marks[-1].growth -= source.state_gain or ByteRange()
            self._marks[-1].peak = self._marks[-1].peak.at_least(self._marks[-2].peak)
        end = self._marks[-1]
        # The first rounds also fill caches and bind the loop's variables.
        middle = [mark for mark in self._marks if mark.rounds <= rounds / 2][-1]
        grown = [
            (value, before, after)
            for value, before, after in zip(self._values(), middle.shapes, end.shapes, strict=True)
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
        if rounds >= _MANY_ROUNDS and 0 < usual * _STEADY < rate.best < _TABLE_JUMP and not hashed:
            # One of the interpreter's own tables has doubled, which it won't in every round.
            rate = ByteRange.within(usual)
        if (
            not set(context.sites[self._site].collects) <= context.log.statements_run
            and total > _SHORT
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
        if paths := self._paths:
            is_cut = context.state_of(SizeCuts).count > self._cuts_before
            larger = longer = (
                1 if is_cut else size_ratio(paths[middle.rounds : rounds], paths[rounds:])
            )
        else:
            growth = {mark.rounds: mark.growth.best for mark in self._marks}
            larger, longer = later_groups_size(iterable, growth, middle.rounds, total, lists)
        # What is joined from these parts later is that much longer too.
        self._weight = (rounds + (total - rounds) * longer) / total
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
            full = (full[0] * self._weight, *full[1:])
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

    def _pace_before(self, middle: _LoopReading) -> float:
        """The growth in each round up to the middle; infinite if there were too few to tell."""
        earlier = [mark for mark in self._marks if 0 < mark.rounds < middle.rounds]
        if not earlier:
            return math.inf
        return (middle.growth.best - earlier[-1].growth.best) / (middle.rounds - earlier[-1].rounds)

    def _is_steady(self, middle: _LoopReading, late: float) -> bool:
        """Whether memory grew at much the same pace before the middle as after it."""
        if abs(late) < _NOISE:
            return False
        pace = self._pace_before(middle)
        if pace == math.inf:
            pace = self._marks[-2].growth.best - middle.growth.best
        return 1 / _STEADY < pace * (self._marks[-1].rounds - middle.rounds) / late < _STEADY
