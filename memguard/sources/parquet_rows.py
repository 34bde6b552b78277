"""Rows from all over a Parquet source, for a bounded amount of decoding.

A row group can be read only from its start, and its first row costs a whole page of every column.
So a large source is sampled from the upper parts of some of its row groups.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.sources.arrow_rows import take
from memguard.sources.parquet_layout import Group, ParquetLayout, batch_rows
from memguard.sources.runs import RUNS, Positions, positions, spread, stretched

PAGE_BYTES = 2**20
# Bytes to decode for a sample, and bytes of pages to hold at once.
_DECODED_BYTES = 24 * 2**20
_OPEN_BYTES = 3 * 2**20
# Starting to read a column of a row group takes as long as decoding this many bytes.
_START_BYTES = 2**15
# Rows decoded for each that is kept, at most.
_DEPTH = 16
_FILTERED_ROWS = 2_000_000
_MATCHES_KEPT = 2**17
# How far a filter's share is taken to vary between row groups, where only one was scanned.
_ASSUMED_SCATTER = 0.1
_ROW = "__memguard_row"

Plan = list[tuple[Group, Positions]]


@dataclass(frozen=True)
class Matches:
    """What a filter lets through."""

    share: float
    error: float
    # Where the rows that pass lie, in the groups that were looked at.
    places: Plan


class ParquetRows:
    """The chosen columns of a layout, after a filter."""

    def __init__(self, layout: ParquetLayout, names: Sequence[str], condition: Any) -> None:
        self.layout, self.names, self.condition = layout, list(names), condition
        # An expression doesn't list its fields, but its text has them.
        text = "" if condition is None else str(condition)
        self.tested = [name for name in layout.schema.names if name in text]
        self.stored = layout.stored(list(dict.fromkeys([*names, *self.tested])))

    def decoded_bytes(self, names: Sequence[str]) -> float:
        """Roughly what a row of these columns takes once decoded."""
        kinds = [self.layout.schema.field(name).type for name in names]
        return sum(
            kind.bit_width / 8 if pa.types.is_primitive(kind) else max(self.stored[name].pages, 16)
            for name, kind in zip(names, kinds, strict=True)
        )

    @cached_property
    def matches(self) -> Matches:
        groups = self.layout.groups
        if self.condition is None or not groups:
            return Matches(1.0, 0.0, [])
        budget = int(min(_FILTERED_ROWS, _DECODED_BYTES / max(self.decoded_bytes(self.tested), 1)))
        looked_at = spread(groups, 4 * RUNS if self.layout.rows <= budget else RUNS // 2)
        depth = budget if self.layout.rows <= budget else budget // len(looked_at)
        places, shares, scanned, passed = [], [], 0, 0
        for group in looked_at:
            rows = min(group.rows, depth)
            found = np.concatenate([kept for _, kept in self._passing(group, self.tested, rows)])
            places.append((group, found[:_MATCHES_KEPT].copy()))
            shares.append(len(found) / rows)
            scanned, passed = scanned + rows, passed + len(found)
        share = float(np.average(shares, weights=[group.rows for group in looked_at]))
        places = [(group, found) for group, found in places if len(found)]
        if scanned == self.layout.rows or passed == scanned:
            return Matches(share, 0.0, places)
        if not passed:
            return Matches(1 / scanned, 1.0, [])
        scatter = (
            np.std(shares) / share / np.sqrt(len(shares)) if len(shares) > 1 else _ASSUMED_SCATTER
        )
        return Matches(share, float(min(1.0, 2 * scatter + 2 / np.sqrt(passed))), places)

    def _passing(self, group: Group, names: list[str], rows: int) -> Iterator[tuple[Any, Any]]:
        """Batches after the filter, each with the positions of its rows in the group."""
        names = names or self.layout.schema.names[:1]
        done = 0
        for table in self.layout.batches(group, names, rows, batch_rows(self._width(names))):
            numbered = table.append_column(_ROW, [np.arange(done, done + len(table))])
            kept = numbered if self.condition is None else numbered.filter(self.condition)
            yield kept, kept[_ROW].to_numpy()
            done += len(table)

    def _width(self, names: Sequence[str]) -> float:
        return self.decoded_bytes([name for name in names if name in self.stored])

    def column(self, name: str) -> Iterator[Any]:
        names = list(dict.fromkeys([name, *self.tested]))
        for group in self.layout.groups:
            for table, _ in self._passing(group, names, group.rows):
                yield from table[name].chunks

    def read(self, count: int) -> dict[str, Any]:
        """``count`` rows of each column."""
        names = list(dict.fromkeys(self.names))
        sets = [names]
        if self._visits(names) < min(RUNS, len(self.layout.groups)):
            # Keys, dates and text decide the size of later steps, and floats don't. Where a wide
            # table can't be read at many places, they still can.
            schema = self.layout.schema
            floats = [name for name in names if pa.types.is_floating(schema.field(name).type)]
            sets = [floats, [name for name in names if name not in floats]]
        columns: dict[str, Any] = {}
        for chosen in filter(None, sets):
            columns |= self._read(chosen, self._plan(chosen, count), count)
        return columns

    def at(self, wanted: Positions) -> dict[str, Any]:
        """The rows of each column at these sorted positions, where there is no filter."""
        groups = self.layout.groups
        ends = np.cumsum([group.rows for group in groups])
        picks = zip(groups, ends, np.split(wanted, np.searchsorted(wanted, ends[:-1])), strict=True)
        plan = [(group, places - end + group.rows) for group, end, places in picks if len(places)]
        return self._read(list(dict.fromkeys(self.names)), plan, len(wanted))

    def _read(self, names: list[str], plan: Plan, count: int) -> dict[str, Any]:
        files = {part: part.open() for part in {group.part for group, _ in plan}}
        columns: dict[str, Any] = {}
        for together in self._packs(names):
            pieces = [
                self._take(files[group.part], group, together, places) for group, places in plan
            ]
            table = pa.concat_tables(pieces).combine_chunks()
            if len(table) < count:
                table = take(table, stretched(len(table), count))
            columns.update(zip(together, table.columns, strict=True))
        return columns

    def _page_bytes(self, name: str) -> float:
        """What the first row of a group costs: a dictionary and a page, or all there is."""
        typical = self.layout.rows / len(self.layout.groups)
        return min(self.stored[name].pages * typical, 1.5 * PAGE_BYTES) + _START_BYTES

    def _visits(self, names: list[str]) -> int:
        return max(1, int(_DECODED_BYTES / max(sum(map(self._page_bytes, names)), 1)))

    def _packs(self, names: list[str]) -> Iterator[list[str]]:
        pack, size = [], 0.0
        for name in names:
            pack.append(name)
            size += self._page_bytes(name)
            if size >= _OPEN_BYTES:
                yield pack
                pack, size = [], 0.0
        if pack:
            yield pack

    def _plan(self, names: list[str], count: int) -> Plan:
        """Which rows to take: those of `positions`, if they can be reached within the budget."""
        candidates: Sequence[tuple[Group, Any]] = self.matches.places or [
            (group, range(group.rows)) for group in self.layout.groups
        ]
        available = sum(len(places) for _, places in candidates)
        needed = -(-count * len(candidates) // available)
        visits = max(self._visits(names), needed)
        if visits < RUNS or needed > RUNS:
            candidates = spread(candidates, visits)
        visited = min(len(candidates), max(RUNS, needed))
        # A cell that reads many files asks for small samples, and gets them sooner.
        row_bytes = max(self.decoded_bytes(names), 1)
        budget = np.clip(_DEPTH * count * row_bytes, _DECODED_BYTES / 24, _DECODED_BYTES / 2)
        depth = int(budget / row_bytes / visited)
        share = count / sum(len(places) for _, places in candidates)
        reachable = []
        for _, places in candidates:
            within = (
                min(depth, len(places)) if isinstance(places, range) else (places < depth).sum()
            )
            reachable.append(int(min(len(places), max(within, np.ceil(share * len(places))))))
        wanted = positions(sum(reachable), count)
        ends = np.cumsum(reachable)
        plan = []
        for at, picks in enumerate(np.split(wanted, np.searchsorted(wanted, ends[:-1]))):
            if len(picks):
                group, places = candidates[at]
                picks = picks - (ends[at] - reachable[at])
                plan.append((group, picks if isinstance(places, range) else places[picks]))
        return plan

    def _take(self, file: Any, group: Group, names: list[str], places: Positions) -> Any:
        pieces, done = [], 0
        size = batch_rows(self.decoded_bytes(names))
        for table in self.layout.batches(group, names, int(places[-1]) + 1, size, file):
            first, last = np.searchsorted(places, [done, done + len(table)])
            if last > first:
                pieces.append(take(table, places[first:last] - done))
            done += len(table)
        return pa.concat_tables(pieces)
