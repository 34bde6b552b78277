"""Runs the first rounds of a loop, and reads its memory as it goes."""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from memguard.records import NO_KNOWN_END
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.extension import (
    MANY_ROUNDS,
    SHORT,
    LoopExtension,
    LoopFiles,
    LoopReading,
)
from memguard.rehearsal.loops.filling import Building
from memguard.rehearsal.loops.paths import SizeCuts, as_paths, paths_named_by
from memguard.rehearsal.loops.rounds import (
    FirstRound,
    Rounds,
    file_positions,
    lengths_of,
    limit_of,
    share_read,
)
from memguard.rehearsal.loops.stateful import LoopState
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.values.tables import shape_of

_FEWEST_ROUNDS = 3
# In a shorter loop, what its functions keep is extended with everything else.
_STATEFUL = 64
_MOST_ROUNDS = 50_000
_LONG_SHARE = 0.08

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
        self._marks: list[LoopReading] = []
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
        context.loop_lengths.append(total or SHORT)
        context.loop_deadlines.append(deadline)
        open_ended = total is None or context.sites[self._site].breaks
        context.open_ended_loops += open_ended
        pinned, self._cuts_before = context.ledger.pinned, context.state_of(SizeCuts).count
        try:
            context.tracing.run(False, self._mark, 0)
            if (total or SHORT) > _STATEFUL and not context.sites[self._site].stores:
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
        elif total == count and total <= SHORT and context.sites[self._site].stores:
            # Later lines may use any of the columns or entries that it sets.
            seconds, room = left * _STORING_SHARE, _LARGE_ROOM
        elif total == count and total <= _FEW_ROUNDS:
            seconds, room = left * _FEW_ROUNDS_SHARE, _LARGE_ROOM
        elif total == count and total <= SHORT and self._produces:
            seconds = left * _PRODUCING_SHARE
        elif total == count and total > SHORT:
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
            sys.getallocatedblocks() if rounds and context.loop_lengths[-1] > MANY_ROUNDS else 0
        )
        shapes = [scaled_shape.full if scaled_shape else None for scaled_shape in scaled_shapes]
        reported = context.ledger.reported.count
        in_ram = context.log.in_ram.kept
        self._marks.append(LoopReading(rounds, growth, peak, blocks, shapes, reported, in_ram))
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
        extension = LoopExtension(
            context, self._site, self._statement, self._marks, self._state, self._feeds
        )
        is_cut = context.state_of(SizeCuts).count > self._cuts_before
        files = LoopFiles(self._paths, is_cut) if self._paths else None
        self._weight = extension.add_rest(count, total, source, iterable, self._values(), files)
