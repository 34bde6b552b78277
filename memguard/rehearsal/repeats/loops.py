"""Runs the first rounds of a loop, and adds what the rest of them would."""

from __future__ import annotations

import collections
import functools
import gc
import math
import sys
import tracemalloc
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from memguard.rehearsal.anatomy import TEXT, is_table, shape_of
from memguard.rehearsal.calls import Call
from memguard.rehearsal.clock import Clock
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.repeats.filling import Building, fill_out, gathering, slowing, table_bytes
from memguard.rehearsal.repeats.paths import as_paths, paths_named_by, size_ratio
from memguard.rehearsal.repeats.rounds import (
    FirstRound,
    Rounds,
    file_positions,
    later_groups_size,
    lengths_of,
    share_read,
)
from memguard.rehearsal.repeats.stateful import State
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count as shown
from memguard.sizes import format_size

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


@dataclass
class _Mark:
    rounds: int
    growth: Amount
    peak: Amount
    blocks: int
    # The full shape of each watched value.
    shapes: list[tuple[float, ...] | None]


def _room_in_deques(grown: _Grown) -> Iterator[float]:
    """How many times more a bounded deque can grow as it has."""
    for value, before, after in grown:
        if type(value) is collections.deque and value.maxlen:
            yield (value.maxlen - after[0]) / (after[0] - before[0])


class Loop:
    """One run of a `for` loop or of one level of a comprehension."""

    def __init__(
        self,
        stage: Stage,
        buildings: list[Building],
        site: int,
        watched: Sequence[Callable[[], Any]],
        *,
        produces: bool,
    ) -> None:
        self._stage = stage
        self._buildings = buildings
        self._site = site
        self._watched = watched
        self._statement = stage.log.current
        self._produces = produces
        self._feeds: Building | None = None
        self._marks: list[_Mark] = []
        self._paths: list[Any] | None = None
        self._weight = 1.0
        self._state = State(stage, site, FirstRound(self._statement))

    def run(self, iterable: Any) -> Iterator[Any]:
        stage = self._stage
        # A generator feeds whatever takes its first item, not what was there when it was made.
        self._feeds = self._buildings[-1] if self._buildings and self._produces else None
        count, total = lengths_of(iterable, stage.extents)
        files = file_positions(stage.open_files) if total is None else {}
        source = Building(keeps_items=False, is_loop=True)
        self._paths = stage.tracing.run(False, as_paths, iterable)
        items = self._items(self._paths or iterable, source)
        if total is not None and total == count and total <= _FEWEST_ROUNDS:
            yield from items
            self._report(total, total, total)
            return
        most, deadline, ceiling = self._allowance(iterable, count, total)
        fewest = 2 if total and total <= 10 else _FEWEST_ROUNDS
        outer_peak, rounds, next_mark, finished = stage.log.recent_peak, 0, 1, True
        stage.loop_lengths.append(total or _SHORT)
        stage.loop_deadlines.append(deadline)
        open_ended = total is None or stage.sites[self._site].breaks
        stage.open_ended_loops += open_ended
        pinned = stage.ledger.pinned
        try:
            stage.tracing.run(False, self._mark, 0)
            if (total or _SHORT) > _STATEFUL and not stage.sites[self._site].stores:
                stage.ledger.pin_loose()
            stage.meter.first_rounds.append(self._state.first)
            for item in items:
                if self._state.holders or not rounds:
                    stage.tracing.run(False, self._state.note, item)
                yield item
                del item
                rounds += 1
                if rounds == 1:
                    stage.tracing.run(False, self._after_first_round, iterable, total)
                # The last mark is made before the iterator ends and frees what it holds.
                if rounds == next_mark or rounds == count != total:
                    stage.tracing.run(False, self._mark, rounds)
                    next_mark *= 2
                if rounds >= fewest and rounds != count:
                    heavy = tracemalloc.get_traced_memory()[0] > ceiling
                    hurried = self._feeds and self._feeds.has_enough
                    if rounds >= most or heavy or hurried or Clock.now() > deadline:
                        if source.has_enough or not isinstance(iterable, types.GeneratorType):
                            finished = False
                            break
                        # The generator's own loop ends instead, and says how long it would be.
                        source.has_enough = True
            if finished and total is None:
                total = rounds * source.ratio
            elif total is None and (share := share_read(files, file_positions(stage.open_files))):
                total = rounds / share
            if total is None:
                raise Halt("it is a loop with no known end")
            if total > rounds > 1:
                stage.tracing.run(False, self._extend, rounds, count, total, source, iterable)
            self._report(rounds, count or rounds, total * self._weight)
        finally:
            self._stop_watching()
            stage.ledger.pinned = pinned
            stage.loop_lengths.pop()
            stage.loop_deadlines.pop()
            stage.open_ended_loops -= open_ended
            if not stage.loop_lengths:
                stage.first_writes.clear()
            stage.log.recent_peak = stage.log.recent_peak.at_least(outer_peak)

    def _stop_watching(self) -> None:
        if self._state.first in self._stage.meter.first_rounds:
            self._stage.meter.first_rounds.remove(self._state.first)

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
        # A library's generator over a scale model, such as a splitter's, makes scale models.
        measured = self._stage.extents.knows(generator)
        advance = Call(self._site, next, "builtins", "next", None, (generator,), {})
        while True:
            self._buildings.append(source)
            try:
                box = [self._stage.measure(advance) if measured else next(generator)]
            except StopIteration:
                return
            finally:
                self._buildings.remove(source)
            yield box.pop()

    def _allowance(
        self, iterable: Any, count: int | None, total: float | None
    ) -> tuple[float, float, float]:
        """The most rounds, the latest time and the most traced memory."""
        stage, now = self._stage, Clock.now()
        most: float = getattr(iterable, "limit", None) or _MOST_ROUNDS
        factor, left = stage.direction.factor, stage.clock.deadline - now
        seconds, room = min(stage.direction.seconds * _LONG_SHARE, left / 4), 10e6
        if total is None:
            seconds *= 4
        elif total == count and total <= _SHORT and stage.sites[self._site].stores:
            # Later lines may use any of the columns or entries that it sets.
            seconds, room = left * 0.5, 40e6
        elif total == count and (total <= 32 or (total <= _SHORT and self._produces)):
            seconds, room = left * (0.4 if total <= 32 else 0.2), 40e6 if total <= 32 else 10e6
        elif total == count and total > _SHORT:
            most = min(most, stage.scale.known_rows(round(total)) or 16_384 * factor)
        if stage.loop_deadlines:
            # The loop around this one needs a few rounds of its own.
            seconds = min(seconds, max(stage.loop_deadlines[-1] - now, left / 20) / 2)
        return most, now + seconds, tracemalloc.get_traced_memory()[0] + room * max(factor, 0.25)

    def _values(self) -> list[Any]:
        values = []
        for watch in self._watched:
            try:
                values.append(watch())
            except NameError:
                values.append(None)
        return values

    def _mark(self, rounds: int) -> None:
        stage = self._stage
        if rounds and stage.loop_lengths[-1] > 16:
            gc.collect(2 if stage.direction.forked else 0)
        extents = [stage.extents.of(value) if shape_of(value) else None for value in self._values()]
        growth = stage.meter.settle()
        peak = stage.log.recent_peak.at_least(growth) if rounds else growth
        blocks = sys.getallocatedblocks() if rounds and stage.loop_lengths[-1] > 64 else 0
        shapes = [extent.full if extent else None for extent in extents]
        self._marks.append(_Mark(rounds, growth, peak, blocks, shapes))
        self._state.mark(rounds)
        stage.log.recent_peak = Amount()

    def _report(self, rounds: float, count: float, total: float) -> None:
        if self._feeds:
            sums = self._feeds.loops.setdefault(self._site, [0, 0, 0])
            sums[:] = (sums[0] + rounds, sums[1] + count, sums[2] + total)

    def _extend(
        self, rounds: int, count: int | None, total: float, source: Building, iterable: Any
    ) -> None:
        stage = self._stage
        # What a generator's own loop left out is counted again here.
        stage.ledger.drop_unseen(id(source))
        if self._marks[-1].rounds != rounds:
            self._mark(rounds)
            self._marks[-1].growth -= source.state_gain or Amount()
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
        gain, taken = Amount(), 0.0
        if (place := state.grower(middle.rounds, rounds, lists)) is not None:
            span, state.counted = (middle.rounds, rounds), source.state_gain is not None
            gain, taken = state.extend(place, span, rate.best, total, iterable)
            if self._feeds:
                self._feeds.state_gain = source.state_gain or gain
            grown = [entry for entry in grown if entry[0] is not state.holders[place].value]
            rate, middle.blocks = rate - Amount.within(taken), 0
        usual = self._pace_before(middle) * (rounds - middle.rounds)
        usual = max(usual - taken, 1) if taken else usual
        hashed = any(isinstance(value, dict | set) for value, _, _ in grown)
        hashed |= bool(self._feeds and self._feeds.draws)
        if rounds >= 64 and 0 < usual < rate.best / 2.5 < 4e6 and not hashed:
            # One of the interpreter's own tables has doubled, which it won't in every round.
            rate = Amount.within(usual)
        if not set(stage.sites[self._site].collects) <= stage.log.statements_run and total > _SHORT:
            reason = "its first rounds didn't reach a line that collects something"
            stage.log.sizing(self._statement).unknown = reason
        if place is None and self._speeds_up():
            raise Halt("it grows faster with every round")
        collecting = bool(self._feeds and self._feeds.keeps_items)
        if not (grown or collecting or self._is_steady(middle, rate.best)) or (
            rate.best < 0 and (grown or collecting) and not stage.sites[self._site].stores
        ):
            rate = Amount()
        elif middle.blocks:
            blocks = end.blocks - middle.blocks
            rate += Amount.within(blocks * _BLOCK_OVERHEAD)
            if grown or collecting:
                least = blocks * _SMALL_OBJECT + 8 * min(blocks, rounds - middle.rounds)
                rate = rate.at_least(Amount.within(least))
        paces = [
            slowing(value, after[0], before[0], rounds / max(middle.rounds, 1), total / rounds)
            for value, before, after in grown
        ]
        slower = max(paces, key=lambda amount: amount.best, default=Amount.within(1))
        doubt = 1.05 + 0.5 / math.sqrt(rounds)
        if paths := self._paths:
            larger = longer = size_ratio(paths[middle.rounds : rounds], paths[rounds:], stage.words)
        else:
            growth = {mark.rounds: mark.growth.best for mark in self._marks}
            larger, longer = later_groups_size(iterable, growth, middle.rounds, total, lists)
        # What is joined from these parts later is that much longer too.
        self._weight = (rounds + (total - rounds) * longer) / total
        rest = self._rest(grown, rate.best, scale, larger, slower, doubt)
        if hashed:
            # A larger sample shows more repeats.
            stage.meter.extended = max(stage.meter.extended, rest.best)
        peak = end.peak + rest.at_least(Amount()) + gain
        if any(is_table(value) or isinstance(value, TEXT) for value, _, _ in grown):
            # A value that is rebuilt in every round is there twice at the peak.
            peak = peak.at_least(end.peak + (end.peak - middle.peak).times(scale))
        for value, before, after in grown:
            full = tuple(
                b + (b - a) * scale * slower.best for a, b in zip(before, after, strict=True)
            )
            full = (full[0] * self._weight, *full[1:])
            if type(value) is list and after[0] - before[0] == rounds - middle.rounds:
                fill_out(stage, value, rounds, count, total, rate.best / (rounds - middle.rounds))
            stage.extents.remember(value, Extent(shape_of(value) or (), full, doubt))
        stage.ledger.add_unseen(
            rest, self._feeds if collecting else grown[0][0] if grown else self._feeds
        )
        announce = functools.partial(self._announce, peak - rest.at_least(Amount()), rounds, total)
        if self._feeds and self._feeds.draws:
            self._feeds.announce, self._feeds.span = announce, (middle.rounds / rounds, scale)
        elif grown or not (self._feeds and self._feeds.is_loop):
            announce(rest)

    def _announce(self, peak: Amount, rounds: int, total: float, rest: Amount) -> None:
        log, each = self._stage.log, format_size(rest.best / (total - rounds))
        log.reach(peak + rest.at_least(Amount()), self._statement)
        cause = f"keeps about {each} in each of {shown(total)} rounds"
        basis = f"extended from the first {shown(rounds)} rounds"
        log.explain(rest.best, cause, basis, self._statement)

    def _rest(
        self,
        grown: _Grown,
        gained: float,
        scale: float,
        larger: float,
        slower: Amount,
        doubt: float,
    ) -> Amount:
        """What the rounds that are left add: ``scale`` times what the later half ``gained``."""
        site = self._stage.sites[self._site]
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
        if site.drains and more > 50e6:
            raise Halt("it empties what it collects, at a point that the rehearsal didn't reach")
        more *= larger
        steady = max((gathering(v, b[0] - a[0], gained) for v, a, b in grown), default=0)
        pace = slower.times(1 - steady) + Amount.within(steady)
        low, high = sorted((more * pace.low / doubt, more * pace.high * doubt))
        doublings = sum(last - now for _, now, last in tables)
        fewest = slower.low / slower.best if slower.best else 0
        items = Amount(more * pace.best, 0 if site.breaks else low, high)
        return items + Amount(doublings, doublings * fewest, doublings)

    def _speeds_up(self) -> bool:
        first, second, third = self._marks[-3:]
        early, late = (b.growth.best - a.growth.best for a, b in ((first, second), (second, third)))
        pace = early / (second.rounds - first.rounds)
        return early > _NOISE and late > 2e6 and late / (third.rounds - second.rounds) > 20 * pace

    def _pace_before(self, middle: _Mark) -> float:
        """The growth in each round up to the middle; infinite if there were too few to tell."""
        earlier = [mark for mark in self._marks if 0 < mark.rounds < middle.rounds]
        if not earlier:
            return math.inf
        return (middle.growth.best - earlier[-1].growth.best) / (middle.rounds - earlier[-1].rounds)

    def _is_steady(self, middle: _Mark, late: float) -> bool:
        """Whether memory grew at much the same pace before the middle as after it."""
        if abs(late) < _NOISE:
            return False
        pace = self._pace_before(middle)
        if pace == math.inf:
            pace = self._marks[-2].growth.best - middle.growth.best
        return 0.4 < pace * (self._marks[-1].rounds - middle.rounds) / late < 2.5
