"""Sizes what the functions that a loop calls keep as they go: a memo, a vocabulary, a list."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.growth import Curve, Growth
from memguard.rehearsal.loops.holders import Holder, holders_among, name_of, reached_from
from memguard.rehearsal.loops.keyed import KeySupply, by_keys, whole_columns
from memguard.rehearsal.loops.rounds import FirstRound, Rounds
from memguard.rehearsal.model.calls import PASS
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.rule_sets import Batches, rule_sets
from memguard.rehearsal.sampling.keys import as_column
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.sizes import format_size

_FEWEST_ROUNDS = 16
# An entry's size is known only roughly. Growth this close to it is all the holder's.
_ENTRY_ERROR = 0.15
_SMALL_RESULT = 16
_MOST_VALUES = 8


@dataclass
class LoopState:
    """Follows the holders from the end of a loop's first round."""

    context: RunContext
    site: int
    first: FirstRound
    holders: list[Holder] = field(default_factory=list)
    # For each mark: the rounds, and each holder's length and table.
    marks: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    values: list[list[Any]] = field(default_factory=list)
    # The loop of the generator that this one draws from has added the gain already.
    counted: bool = False

    def find_holders(self, watched: dict[str, Any]) -> None:
        """Find the holders. ``watched`` are the loop's own dicts, if it fills more than them."""
        called = {name_of(function): function for function in self.first.functions.values()}
        self.holders = holders_among(reached_from({**watched, **called}))

    def note(self, item: Any) -> None:
        parts = item.values() if type(item) is dict else item if type(item) is tuple else (item,)
        parts = parts if len(parts) <= _MOST_VALUES else ()
        self.values.append([part for part in parts if type(part) in (str, int, float)])

    def mark(self, rounds: int) -> None:
        self.marks[rounds] = [(holder.length(), holder.table_bytes()) for holder in self.holders]

    def grower(self, middle: int, end: int, apart_from: list[Any]) -> int | None:
        """The place of the holder that gained most between two rounds, if any did."""
        if end < _FEWEST_ROUNDS or not self.holders:
            return None
        gains = [
            0 if any(holder.value is other for other in apart_from) else now[0] - then[0]
            for holder, then, now in zip(
                self.holders, self.marks[middle], self.marks[end], strict=True
            )
        ]
        return gains.index(max(gains)) if max(gains) > 1 else None

    def extend(
        self, place: int, span: tuple[int, int], measured: float, total: float, iterable: Any
    ) -> tuple[ByteRange, float]:
        """Add what a holder will gain. ``measured`` is the growth over the ``span`` of rounds.

        Returns that gain, and the part of ``measured`` that is the holder's.
        """
        context, holder, (middle, end) = self.context, self.holders[place], span
        (first, _), (then, old_table), (now, table) = (self.marks[n][place] for n in (1, *span))
        leap = table - old_table
        entries = min(holder.entry_bytes() * (now - then), max(measured - leap, 0))
        rest = measured - leap - entries
        unclear = 0.0
        if rest < entries * (holder.store.entry_error if holder.store else _ENTRY_ERROR):
            unclear = max(rest - _SMALL_RESULT * (end - middle), 0)
            entries += unclear
        if self.counted:
            return ByteRange(), entries + leap
        rounds = tuple(n for n in self.marks if n)
        keys = Curve(rounds, tuple(self.marks[n][place][0] - first for n in rounds))
        kept = Curve(rounds, tuple(n * entries / (now - then) for n in keys.values))
        processes = self.first.processes
        each = min(total / processes, self.first.lifetime)
        supply = KeySupply(self._tried, self._whole(iterable), each)
        growth = by_keys(context, self.site, holder, keys, kept, supply)
        gain = (growth.after(each).times(processes) - growth.after(end)).at_least(ByteRange())
        if not holder.store:
            # It may also have been kept for every round.
            gain = gain.at_least(ByteRange(0, 0, gain.best + unclear * total / (end - middle)))
        context.ledger.add_unseen(gain, self.first.owner if self.first.apart else holder.value)
        if holder.kind in ("keys", "items") and not self.first.apart:
            context.scaled_shapes.remember(
                holder.value, ScaledShape((now,), (_length(growth, total),), 1.1)
            )
        self._explain(growth, gain, total)
        return gain, entries + leap

    def _explain(self, growth: Growth, gain: ByteRange, total: float) -> None:
        processes = self.first.processes
        where = f"in each of {processes} workers" if processes > 1 else "in all"
        cause = f"{growth.cause('')}: {format_size(gain.best / processes)} {where}"
        self.context.log.explain(gain.best, cause, growth.basis(total), self.first.statement)

    def _tried(self, rounds: int) -> list[Any]:
        return [value for values in self.values[:rounds] for value in values]

    def _whole(self, iterable: Any) -> Callable[[], Batches]:
        while isinstance(iterable, Rounds) and iterable.over is not None:
            iterable = iterable.over
        for rules in rule_sets():
            if rules.real_items and (batches := rules.real_items(iterable)) is not PASS:
                return batches
        column = as_column(iterable)
        if column is not None and type(column.iloc[0]) not in (dict, tuple, list):
            return whole_columns(self.context, [column])
        return lambda: ((1, values) for values in self.values)


def _length(growth: Growth, total: float) -> float:
    had, each, _ = growth.table
    units = growth.curve.at(total * growth.per_item).best if growth.curve else 0
    return had + min(units, growth.most) * each
