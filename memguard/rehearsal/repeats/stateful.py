"""What the functions that a loop calls keep as they go: a memo, a vocabulary, a list."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from memguard.rehearsal.findings import Amount
from memguard.rehearsal.repeats.growth import Curve, Growth
from memguard.rehearsal.repeats.holders import Holder, holders_among, name_of, reached_from
from memguard.rehearsal.repeats.keyed import Batches, Supply, by_keys, whole_columns
from memguard.rehearsal.repeats.rounds import FirstRound, Rounds
from memguard.rehearsal.repeats.trials import Items
from memguard.rehearsal.samples.dataset_models import kind_of, source_of, texts_of
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.stage import Stage
from memguard.sizes import format_size

_FEWEST_ROUNDS = 16
# An entry's size is known only roughly. Growth this close to it is all the holder's.
_SLACK = {"vocabulary": 0.4}
_USUAL_SLACK = 0.15
_SMALL_RESULT = 16
_MOST_VALUES = 8


@dataclass
class State:
    """Follows the holders from the end of a loop's first round."""

    stage: Stage
    site: int
    first: FirstRound
    holders: list[Holder] = field(default_factory=list)
    # For each mark: the rounds, and each holder's length and table.
    marks: dict[int, list[tuple[int, int]]] = field(default_factory=dict)
    values: list[list[Any]] = field(default_factory=list)
    # The loop of the generator that this one draws from has added the gain already.
    counted: bool = False

    def find_holders(self, watched: dict[str, Any]) -> None:
        """``watched`` are the loop's own dicts, where it also fills something else."""
        called = {name_of(function): function for function in self.first.functions.values()}
        self.holders = holders_among(reached_from({**watched, **called}))

    def note(self, item: Any) -> None:
        parts = item.values() if type(item) is dict else item if type(item) is tuple else (item,)
        parts = parts if len(parts) <= _MOST_VALUES else ()
        self.values.append([part for part in parts if type(part) in (str, int, float)])

    def mark(self, rounds: int) -> None:
        self.marks[rounds] = [(holder.length(), holder.table_bytes()) for holder in self.holders]

    def grower(self, middle: int, end: int, apart_from: list[Any]) -> int | None:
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
    ) -> tuple[Amount, float]:
        """Add what a holder will gain. ``measured`` is the growth over the ``span`` of rounds.

        Returns that gain, and the part of ``measured`` that is the holder's.
        """
        stage, holder, (middle, end) = self.stage, self.holders[place], span
        (first, _), (then, old_table), (now, table) = (self.marks[n][place] for n in (1, *span))
        leap = table - old_table
        entries = min(holder.entry_bytes() * (now - then), max(measured - leap, 0))
        rest = measured - leap - entries
        unclear = 0.0
        if rest < entries * _SLACK.get(holder.kind, _USUAL_SLACK):
            unclear = max(rest - _SMALL_RESULT * (end - middle), 0)
            entries += unclear
        if self.counted:
            return Amount(), entries + leap
        rounds = tuple(n for n in self.marks if n)
        keys = Curve(rounds, tuple(self.marks[n][place][0] - first for n in rounds))
        kept = Curve(rounds, tuple(n * entries / (now - then) for n in keys.values))
        processes = self.first.processes
        each = min(total / processes, self.first.lifetime)
        supply = Supply(self._tried, self._whole(iterable), each)
        growth = by_keys(stage, self.site, holder, keys, kept, supply)
        gain = (growth.after(each).times(processes) - growth.after(end)).at_least(Amount())
        if holder.kind != "vocabulary":
            # It may also have been kept for every round.
            gain = gain.at_least(Amount(0, 0, gain.best + unclear * total / (end - middle)))
        stage.ledger.add_unseen(gain, self.first.owner if self.first.apart else holder.value)
        if holder.kind in ("keys", "items") and not self.first.apart:
            stage.extents.remember(holder.value, Extent((now,), (_length(growth, total),), 1.1))
        self._explain(growth, gain, total)
        return gain, entries + leap

    def _explain(self, growth: Growth, gain: Amount, total: float) -> None:
        processes = self.first.processes
        where = f"in each of {processes} workers" if processes > 1 else "in all"
        cause = f"{growth.cause('')}: {format_size(gain.best / processes)} {where}"
        self.stage.log.explain(gain.best, cause, growth.basis(total), self.first.statement)

    def _tried(self, rounds: int) -> list[Any]:
        return [value for values in self.values[:rounds] for value in values]

    def _whole(self, iterable: Any) -> Callable[[], Batches]:
        while isinstance(iterable, Rounds) and iterable.over is not None:
            iterable = iterable.over
        iterable = iterable.source if kind_of(iterable) == "Column" else iterable
        if kind_of(iterable) == "Dataset":
            rows = source_of(iterable).rows
            return Items(len(rows), math.inf, repr, lambda at: texts_of(rows, at)).batches
        column = as_column(iterable)
        if column is not None and type(column.iloc[0]) not in (dict, tuple, list):
            return whole_columns(self.stage, [column])
        return lambda: ((1, values) for values in self.values)


def _length(growth: Growth, total: float) -> float:
    had, each, _ = growth.table
    units = growth.curve.at(total * growth.per_item).best if growth.curve else 0
    return had + min(units, growth.most) * each
