"""Measures one call on the samples, lines it up with the other run, and extends it to full size."""

from __future__ import annotations

import collections
import datetime
import math
import sys
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from memguard.rehearsal.accounts import reserved
from memguard.rehearsal.accounts.heap import LARGEST_IN_HEAP
from memguard.rehearsal.accounts.ledger import Ledger
from memguard.rehearsal.accounts.tracing import Tracing
from memguard.rehearsal.anatomy import (
    CONTAINERS,
    TEXT,
    is_numeric,
    is_sparse,
    is_table,
    mixes_flags_and_numbers,
    shape_of,
    tables_in,
)
from memguard.rehearsal.calls import Call, Ruling
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.repeats.rounds import FirstRound
from memguard.rehearsal.samples.extents import Extent, Extents

# A loop's later rounds are lined up with the last one recorded.
_RECORDS_PER_SITE = 48
# Growth below this is as likely a cache or a warning as data.
_LOOSE_NOISE = 3_000
_WORKING_DOUBT = 1.25
_MOST_COLUMNS = 256
# These only move objects that exist. Those that they make are passing ones, or a first call's.
_REARRANGING = ("melt", "train_test_split")
_SCALARS = (int, float, bool, str, bytes, type(None), np.generic, type, slice)


class Record(NamedTuple):
    """One measurement, in the bytes of the sample."""

    shapes: tuple[tuple[int, ...], ...]
    # The elements of the scale models that went in and came out.
    weight: float
    working: int
    arrow_working: int
    loose: int


Trace = dict[int, list[Record]]


@dataclass
class Measured:
    result: Any
    # The cell's growth before and after, and the working memory on top of the larger.
    before: Amount
    after: Amount
    working: Amount
    scaled: bool
    # The part that is in blocks small enough for the heap.
    heap_before: float
    heap_peak: float


class Meter:
    def __init__(
        self, ledger: Ledger, extents: Extents, tracing: Tracing, other: Trace, runs_ratio: float
    ) -> None:
        self._tracing = tracing
        self._ledger = ledger
        self._extents = extents
        self._other = other
        self._runs_ratio = runs_ratio
        self._times: collections.Counter[int] = collections.Counter()
        self.trace: Trace = {}
        self.sample_peak = 0
        self.calls_begun = 0
        # Modules whose import was kept out of the measurements.
        self.modules_unseen = 0
        # The most that any step owes to an extension, which a second run would check.
        self.extended = 0.0
        # True while a library runs, and the hook in any function that it calls must stand aside.
        self.busy = False
        # True while the allocators themselves are watched, so that no library's memory is hidden.
        self.in_trial = False
        # The loops that are in their first round.
        self.first_rounds: list[FirstRound] = []

    def settle(self) -> Amount:
        """The cell's growth now."""
        for key in self._extents.sweep():
            self._ledger.drop_unseen(key)
        self._ledger.loose_growth()
        self._ledger.close_pool()
        return self._ledger.live()

    def measure(self, call: Call, ruling: Ruling) -> Measured:
        ledger = self._ledger
        operands = self.extents_of(call)
        before, heap_before = self.settle(), ledger.in_heap()
        start = tracemalloc.get_traced_memory()[0]
        self.calls_begun += 1
        modules = len(sys.modules) - self.modules_unseen
        # Only the standard library's, since NumPy's huge pages fill with few faults.
        faults = reserved.page_faults() if call.library in sys.stdlib_module_names else None
        self._tracing.reset_peak()
        result = self._tracing.run(_may_make_objects(call), self.unhooked, ruling.run or call.run)
        end, peak = tracemalloc.get_traced_memory()[0], self._tracing.peak()
        unused = reserved.unused_part(peak - start, faults)
        self.sample_peak = max(self.sample_peak, peak + ledger.pool.max_memory())
        arrow_working = ledger.pool.max_memory() - ledger.pool.bytes_allocated()

        other = self._other_record(call.site)
        outputs = self._outputs(call, result)
        made = [
            self._extent(value, index, other, operands, ruling)
            for index, value in enumerate(outputs)
        ]
        for value, extent in zip(outputs, made, strict=True):
            self._extents.remember(value, extent)
            if is_table(value) and (extent.scaled or ruling.untouched):
                ledger.add(value, extent, untouched=ruling.untouched)
            elif isinstance(value, TEXT) and extent.scaled and not ruling.untouched:
                # One block, whose size follows from its length.
                width = sys.getsizeof(value) // len(value) if isinstance(value, str) else 1
                missing = (extent.full[0] - len(value)) * min(max(width, 1), 4)
                ledger.drop_unseen(id(value))
                ledger.add_unseen(Amount.within(missing, extent.doubt), value)
        made = [
            self._extents.of(value) or extent for value, extent in zip(outputs, made, strict=True)
        ]
        self._carry(result, operands)

        guides = made if ruling.by_result else (*operands, *made)
        scaled = [extent for extent in guides if extent.scaled]
        weight = sum(extent.cells for extent in scaled)
        full_weight = sum(extent.full_cells for extent in scaled)
        ratio = ruling.ratio or (full_weight / weight if weight else 1)
        doubt = max((extent.doubt for extent in scaled), default=1)
        shapes = tuple(extent.sample for extent in made[:16])
        working = max(0, peak - max(start, end))
        if unused > working:
            ledger.add_unseen(Amount(working - unused, working - unused, 0), result)
        working = max(0, working - unused)
        record = Record(shapes, weight, working, arrow_working, ledger.loose_growth())
        if len(sys.modules) - self.modules_unseen != modules:
            # An import took most of that. The next run won't make it.
            record, self.extended = Record(shapes, 0, 0, 0, 0), math.inf
        if not self._other and self._times[call.site] <= _RECORDS_PER_SITE:
            self.trace.setdefault(call.site, []).append(record)

        kept_ratio = next((extent.row_ratio for extent in made if extent.scaled), None)
        ledger.close_pool(kept_ratio or (1 if made else ratio), doubt)
        if ratio != 1 and ruling.working != Amount() and not isinstance(result, TEXT):
            grown = _scaled_part(record, other, "loose")
            if grown > _LOOSE_NOISE:
                loose_ratio = ruling.ratio or _loose_ratio(made, ratio)
                self.extended = max(self.extended, grown * loose_ratio)
                ledger.scale_loose(grown, Amount.within(grown * loose_ratio, doubt * 1.1))
        extended = ruling.working or _working_memory(record, other, ratio, doubt, ruling)
        if ruling.working is None and ratio != 1:
            self.extended = max(self.extended, extended.best)
        extended = replace(extended.times(ruling.written), high=extended.high)
        extended += ruling.extra_working
        heap_peak = max(heap_before, ledger.in_heap()) + _in_heap(extended.best, call, scaled)
        after = ledger.live()
        return Measured(result, before, after, extended, bool(scaled), heap_before, heap_peak)

    def unhooked(self, run: Callable[[], Any]) -> Any:
        was_busy, self.busy = self.busy, True
        try:
            return run()
        finally:
            self.busy = was_busy

    def extents_of(self, call: Call) -> list[Extent]:
        found = []
        for operand in call.operands():
            inner = operand if type(operand) in (tuple, list) and len(operand) <= 8 else ()
            tables = () if is_table(operand) else tables_in(operand)
            numbers = (item for item in inner if isinstance(item, int))
            parts = (operand, *tables, *numbers, *self._sequences_in(operand))
            found += [self._extents.of(value) for value in parts]
        return [extent for extent in found if extent]

    def _sequences_in(self, operand: Any) -> list[Any]:
        """The scale models of lists among a frame's columns or an array's rows."""
        if type(operand) not in (dict, list, tuple) or len(operand) > _MOST_COLUMNS:
            return []
        items = operand.values() if type(operand) is dict else operand
        sequences = (item for item in items if type(item) in (list, tuple, range))
        return list(filter(self._extents.knows, sequences))

    def _other_record(self, site: int) -> Record | None:
        self._times[site] += 1
        records = self._other.get(site)
        return records[min(self._times[site], len(records)) - 1] if records else None

    def _outputs(self, call: Call, result: Any) -> list[Any]:
        """What a call made, or else the table that it changed in place."""
        if result is None:
            changed = (
                getattr(call.receiver, "obj", None) if _is_indexer(call.receiver) else call.receiver
            )
            return [changed] if is_table(changed) or isinstance(changed, CONTAINERS) else []
        tables = list(tables_in(result))
        if isinstance(result, (*CONTAINERS, *TEXT)) and (not tables or len(result) > 64):
            return [result] if len(result) > 8 else []
        return [table for table in tables if shape_of(table)]

    def _extent(
        self, value: Any, index: int, other: Record | None, operands: list[Extent], ruling: Ruling
    ) -> Extent:
        shape = shape_of(value) or ()
        known = self._extents.of(value) if self._extents.knows(value) else None
        if known and known.sample[0] and not ruling.shape:
            return known
        before = other.shapes[min(index, len(other.shapes) - 1)] if other and other.shapes else None
        ruled = ruling.shape(value) if callable(ruling.shape) else ruling.shape
        extent = self._extents.infer(shape, before, operands, self._runs_ratio, ruled)
        if is_sparse(value):
            inherited = (operand.stored_ratio for operand in operands if operand.stored_ratio)
            extent = replace(
                extent,
                stored_ratio=ruling.ratio
                if ruling.ratio != 1 and ruling.ratio
                else next(inherited, None),
            )
        return replace(extent, doubt=extent.doubt * ruling.doubt)

    def _carry(self, result: Any, operands: list[Extent]) -> None:
        """A groupby, accessor or fitted model stands for the table that it came from."""
        if isinstance(result, (*_SCALARS, *CONTAINERS)) or is_table(result):
            return
        scaled = [extent for extent in operands if extent.scaled]
        if scaled and type(result).__weakrefoffset__ and not isinstance(result, datetime.date):
            source = max(scaled, key=lambda extent: extent.full_cells)
            self._extents.remember(result, replace(source, carried=True))


def _may_make_objects(call: Call) -> bool:
    """scikit-learn keeps plain numbers in arrays, and runs many times faster untraced."""
    if call.name in _REARRANGING:
        return False
    if call.library != "sklearn":
        return True
    tables = [operand for operand in call.args if operand is not None]
    if "transform" in call.name and any(map(mixes_flags_and_numbers, tables)):
        # To see whether its copy shares memory, it turns such a frame into an array of objects.
        return True
    return not tables or not all(is_table(table) and is_numeric(table) for table in tables)


def _in_heap(working: float, call: Call, scaled: list[Extent]) -> float:
    """The part of working memory that is in small blocks. pandas mostly works by column."""
    column = 8 * max((extent.full[0] for extent in scaled), default=0)
    if call.library == "pandas" and column <= LARGEST_IN_HEAP:
        return min(working, max(6 * column, LARGEST_IN_HEAP))
    return working if working <= LARGEST_IN_HEAP else 0


def _is_indexer(value: object) -> bool:
    return type(value).__module__ == "pandas.core.indexing"


def _loose_ratio(made: list[Extent], ratio: float) -> float:
    """Python objects belong to the result's rows where it has as many as its input."""
    rows = [extent.row_ratio for extent in made if extent.scaled]
    return rows[0] if rows and rows[0] > ratio / 4 else ratio


def _scaled_part(record: Record, other: Record | None, measure: str) -> float:
    """The part of a measurement that is proportional to the sample."""
    here: int = getattr(record, measure)
    if other is None or not other.weight or 0.7 < record.weight / other.weight < 1.4:
        return max(0, here - _LOOSE_NOISE) if here > min(16 * _LOOSE_NOISE, record.weight) else 0
    slope = (here - getattr(other, measure)) / (record.weight - other.weight)
    return float(min(max(slope * record.weight, 0), max(here, 0)))


def _working_memory(
    record: Record, other: Record | None, ratio: float, doubt: float, ruling: Ruling
) -> Amount:
    measured = record.working + record.arrow_working
    if ratio == 1:
        return Amount.within(measured)
    scaled = _scaled_part(record, other, "working") + _scaled_part(record, other, "arrow_working")
    if other is None:
        scaled *= 1 - ruling.fixed_share
    linear = measured + scaled * (ratio - 1)
    if ruling.hashing:
        rows, real_table = ruling.hashing
        linear = max(linear - hash_table_bytes(rows) * ratio, 0.3 * linear) + real_table
    amount = Amount.within(linear, _WORKING_DOUBT * doubt)
    if other and other.weight and other.working and max(record.working, other.working) > 400_000:
        growth = record.weight / other.weight
        power = (
            math.log(max(record.working, 1) / other.working) / math.log(growth)
            if not 0.7 < growth < 1.4
            else 1
        )
        if power > 1.6:
            # All pairs of rows, made and dropped inside the call. A library may do it in blocks.
            quadratic = record.working * ratio**2
            return Amount(quadratic, amount.low, quadratic * _WORKING_DOUBT)
    return amount


def hash_table_bytes(keys: float) -> float:
    """pandas' hash tables have 16 bytes a bucket, a power of two of them, at most 77% full."""
    return math.ldexp(16.25, math.ceil(math.log2(max(keys, 4) / 0.77)))
