"""Measures one call on the samples, lines it up with the other run, and extends it to full size."""

from __future__ import annotations

import collections
import datetime
import math
import sys
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from memguard.adapters import traits_of
from memguard.host.resident import touched
from memguard.rehearsal.measuring import reserved
from memguard.rehearsal.measuring.allocation_tracing import AllocationTracing
from memguard.rehearsal.measuring.heap import LARGEST_IN_HEAP
from memguard.rehearsal.measuring.heirs import Heirs
from memguard.rehearsal.measuring.ledger import Ledger
from memguard.rehearsal.model.calls import Call, SizeOverride
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.rule_sets import rule_sets
from memguard.rehearsal.sampling.provenance import Provenance, provenance_of_call
from memguard.rehearsal.sampling.shapes import ScaledShape, ScaledShapes
from memguard.rehearsal.sampling.wrappers import indexer_of
from memguard.values.tables import (
    CONTAINERS,
    TEXT,
    is_sparse,
    is_table,
    shape_of,
    tables_in,
)

# A loop's later rounds are lined up with the last one recorded.
_RECORDS_PER_SITE = 48
# Growth below this is as likely a cache or a warning as data.
_LOOSE_NOISE = 3_000
_WORKING_ERROR = 1.25
_MOST_COLUMNS = 256
# These only move objects that exist. Those that they make are passing ones, or a first call's.
_REARRANGING = ("melt", "train_test_split")
_SCALARS = (int, float, bool, str, bytes, type(None), np.generic, type, slice)
_MOST_RECORDED_RESULTS = 16
# A container of more tables than this is sized as one result.
_MOST_RESULTS = 64
_LOOSE_ERROR = 1.1
# With no other run to compare, growth above this is taken to come from the sample.
_SURELY_SCALED = 16 * _LOOSE_NOISE
# Two runs whose sizes have a ratio between these are too alike to show how a call grows.
_ALIKE_SIZES = (0.7, 1.4)
# At least this share of a call's working memory is something other than its hash table.
_LEAST_BESIDE_HASHING = 0.3
# Working memory is quadratic if it grows by more than this power, and is above this many bytes.
_QUADRATIC_POWER, _QUADRATIC_BYTES = 1.6, 400_000
_LINEAR_POWER = 1.25
_CLEARLY_SEEN = 2_000_000
# With one run, this much untraced memory is taken to be what a library sets up for any size.
_SETTING_UP = 2_000_000
# pandas is taken to work on this many columns at once.
_WORKING_COLUMNS = 6
# pandas' hash tables have a power of two of buckets, and grow when they are this full.
_BUCKET_BYTES, _FULLEST_TABLE = 16.25, 0.77


class SampleMeasurement(NamedTuple):
    """One measurement, in the bytes of the sample."""

    shapes: tuple[tuple[int, ...], ...]
    # The elements of the samples that went in and came out.
    weight: float
    working: int
    arrow_working: int
    loose: int
    # Of the longest sample that went in. A short table stops growing once it is whole.
    rows: int = 0
    # The parts of ``working`` and of ``loose`` that only resident memory showed.
    untraced: int = 0
    untraced_kept: int = 0
    # A smaller run has shown that its working memory isn't quadratic.
    is_linear: bool = False


Trace = dict[int, list[SampleMeasurement]]


class CallListener(Protocol):
    """Is told of each call that a loop makes in its first round."""

    def saw(self, function: Any, args: tuple[Any, ...]) -> None: ...

    def ran_apart(self, processes: int, lifetime: float, owner: object) -> None: ...


@dataclass
class Measured:
    """A call's result, and what the call would take at full size."""

    result: Any
    # The cell's growth before and after, and the working memory on top of the larger.
    before: ByteRange
    after: ByteRange
    working: ByteRange
    scaled: bool
    # The part that is in blocks small enough for the heap.
    heap_before: float
    heap_peak: float


class Meter:
    """Measures calls, and gives their results the shapes that they stand for."""

    def __init__(
        self,
        ledger: Ledger,
        scaled_shapes: ScaledShapes,
        tracing: AllocationTracing,
        other: Trace,
        runs_ratio: float,
    ) -> None:
        self._tracing = tracing
        self._ledger = ledger
        self._heirs = Heirs(ledger)
        self._scaled_shapes = scaled_shapes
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
        # The same for untraced memory, which only a large sample shows well.
        self.extended_untraced = 0.0
        # True while a library runs, so that no function that it calls back is measured apart.
        self.busy = False
        # The loops that are in their first round.
        self.first_rounds: list[CallListener] = []
        # Of the calls in functions that a library has called back. Its result takes this over.
        self.callback_provenance = Provenance.NONE

    def settle(self) -> ByteRange:
        """The cell's growth now."""
        self._heirs.release(self._scaled_shapes.sweep())
        self._ledger.untraced.settle()
        self.sample_peak = max(self.sample_peak, self._ledger.in_use())
        self._ledger.loose_growth()
        self._ledger.close_pool()
        return self._ledger.live()

    def measure(self, call: Call, override: SizeOverride) -> Measured:
        ledger = self._ledger
        operands = self.scaled_shapes_of(call)
        before, heap_before = self.settle(), ledger.in_heap()
        start = tracemalloc.get_traced_memory()[0]
        self.calls_begun += 1
        modules = len(sys.modules) - self.modules_unseen
        # Only the standard library's, since NumPy's huge pages fill with few faults.
        faults = touched() if call.library in sys.stdlib_module_names else None
        untraced = ledger.untraced
        kept_before = untraced.kept
        reading = untraced.begin() if _may_be_untraced(call, override) else None
        self._tracing.reset_peak()
        ledger.reported.begin_call()
        result = self._tracing.run(_may_make_objects(call), self.unhooked, override.run or call.run)
        end, peak = tracemalloc.get_traced_memory()[0], self._tracing.peak()
        unused = reserved.unused_part(peak - start, faults)
        traced_peak = peak - start + ledger.pool.max_memory()
        untraced_working = round(untraced.end(reading, traced_peak)) if reading else 0
        untraced_kept = round(max(untraced.kept - kept_before, 0))
        untraced_peak = untraced_working + untraced_kept
        self.sample_peak = max(
            self.sample_peak, start + traced_peak + round(kept_before + untraced_peak)
        )
        for_one_row = ByteRange()
        if override.by_row:
            # What native code takes for a row is free for the next, so it isn't extended.
            for_one_row, untraced_working = ByteRange.within(untraced_working), 0
            untraced_peak = untraced_kept
        # Changing a table in place frees its old buffers last, which may predate the tracing.
        in_place = call.kwargs.get("inplace") is True
        arrow_working = ledger.pool.max_memory() - (
            0 if in_place else ledger.pool.bytes_allocated()
        )

        other = self._other_record(call.site)
        if other and self._runs_ratio > 1 and (noise := other.untraced - untraced_working) > 0:
            # No call takes less for more data. The smaller run's pages were only being copied.
            other = other._replace(working=other.working - noise, untraced=untraced_working)
        outputs = self._outputs(call, result)
        made = [
            self._full_shape(value, index, other, operands, override)
            for index, value in enumerate(outputs)
        ]
        unrecorded = tracemalloc.get_traced_memory()[0]
        for value, scaled_shape in zip(outputs, made, strict=True):
            self._scaled_shapes.remember(value, scaled_shape)
            if is_table(value) and (scaled_shape.scaled or override.untouched):
                ledger.add(value, scaled_shape, untouched=override.untouched)
            elif isinstance(value, TEXT) and scaled_shape.scaled and not override.untouched:
                # One block, whose size follows from its length.
                width = sys.getsizeof(value) // len(value) if isinstance(value, str) else 1
                missing = (scaled_shape.full[0] - len(value)) * min(max(width, 1), 4)
                ledger.drop_unseen(id(value))
                ledger.add_unseen(ByteRange.within(missing, scaled_shape.error_factor), value)
        made = [
            self._scaled_shapes.of(value) or scaled_shape
            for value, scaled_shape in zip(outputs, made, strict=True)
        ]
        self._carry(result, operands)
        self._pass_on_provenance(call, operands, [*outputs, result])
        # The tables of those records double now and then, which must not be scaled as the call's.
        for_records = max(tracemalloc.get_traced_memory()[0] - unrecorded, 0)

        guides = made if override.by_result else (*operands, *made)
        scaled = [scaled_shape for scaled_shape in guides if scaled_shape.scaled]
        weight = sum(scaled_shape.cells for scaled_shape in scaled)
        full_weight = sum(scaled_shape.full_cells for scaled_shape in scaled)
        ratio = override.ratio or (full_weight / weight if weight else 1)
        error_factor = max((scaled_shape.error_factor for scaled_shape in scaled), default=1)
        shapes = tuple(scaled_shape.sample for scaled_shape in made[:_MOST_RECORDED_RESULTS])
        working = max(0, peak - (start if in_place else max(start, end)))
        if unused > working:
            ledger.add_unseen(ByteRange(working - unused, working - unused, 0), result)
        working = max(0, working - unused) + untraced_working
        self.extended_untraced = max(self.extended_untraced, untraced_peak * (ratio - 1))
        record = SampleMeasurement(
            shapes,
            weight,
            working,
            arrow_working,
            ledger.loose_growth() - for_records,
            _longest(operands),
            untraced_working,
            untraced_kept,
        )
        if other and _taken(record) > _SURELY_SCALED and _power(record, other) < _LINEAR_POWER:
            record = record._replace(is_linear=True)
        if len(sys.modules) - self.modules_unseen != modules:
            # An import took most of that. The next run won't make it.
            record, self.extended = SampleMeasurement(shapes, 0, 0, 0, 0), math.inf
        if self._times[call.site] <= _RECORDS_PER_SITE:
            self.trace.setdefault(call.site, []).append(record)

        kept_ratio = next(
            (scaled_shape.row_ratio for scaled_shape in made if scaled_shape.scaled), None
        )
        ledger.close_pool(kept_ratio or (1 if made else ratio), error_factor)
        if ratio != 1 and override.working != ByteRange() and not isinstance(result, TEXT):
            grown = _scaled_part(record, other, "loose")
            if grown > _LOOSE_NOISE:
                loose_ratio = override.ratio or _loose_ratio(made, ratio)
                self.extended = max(self.extended, grown * loose_ratio)
                full = ByteRange.within(grown * loose_ratio, error_factor * _LOOSE_ERROR)
                if reading and not made and (holder := _holder(call, result)) is not None:
                    ledger.add_unseen(full - ByteRange.within(grown), holder)
                else:
                    ledger.scale_loose(grown, full)
        extended = override.working or _working_memory(record, other, ratio, error_factor, override)
        if override.working is None and ratio != 1:
            self.extended = max(self.extended, extended.best)
        extended = replace(extended.times(override.written), high=extended.high)
        extended += for_one_row + override.extra_working + ledger.reported.take_working()
        heap_peak = max(heap_before, ledger.in_heap()) + _in_heap(extended.best, call, scaled)
        after = ledger.live()
        return Measured(result, before, after, extended, bool(scaled), heap_before, heap_peak)

    def unhooked(self, run: Callable[[], Any]) -> Any:
        """Run a library's code, without measuring the calls in functions that it calls back."""
        was_busy, self.busy = self.busy, True
        try:
            return run()
        finally:
            self.busy = was_busy

    def scaled_shapes_of(self, call: Call) -> list[ScaledShape]:
        found = []
        for operand in call.operands():
            inner = operand if type(operand) in (tuple, list) and len(operand) <= 8 else ()
            tables = () if is_table(operand) else tables_in(operand)
            numbers = (item for item in inner if isinstance(item, int))
            parts = (operand, *tables, *numbers, *self._sequences_in(operand))
            found += [self._scaled_shapes.of(value) for value in parts]
        return [scaled_shape for scaled_shape in found if scaled_shape]

    def _sequences_in(self, operand: Any) -> list[Any]:
        """The samples of lists among a frame's columns or an array's rows."""
        if type(operand) not in (dict, list, tuple) or len(operand) > _MOST_COLUMNS:
            return []
        items = operand.values() if type(operand) is dict else operand
        sequences = (item for item in items if type(item) in (list, tuple, range))
        return list(filter(self._scaled_shapes.knows, sequences))

    def _other_record(self, site: int) -> SampleMeasurement | None:
        self._times[site] += 1
        records = self._other.get(site)
        return records[min(self._times[site], len(records)) - 1] if records else None

    def _outputs(self, call: Call, result: Any) -> list[Any]:
        """What a call made, or else the table that it changed in place."""
        if result is None:
            _, changed = indexer_of(call.receiver)
            return [changed] if is_table(changed) or isinstance(changed, CONTAINERS) else []
        tables = list(tables_in(result))
        if isinstance(result, (*CONTAINERS, *TEXT)) and (not tables or len(result) > _MOST_RESULTS):
            return [result] if len(result) > 8 else []
        return [table for table in tables if shape_of(table)]

    def _full_shape(
        self,
        value: Any,
        index: int,
        other: SampleMeasurement | None,
        operands: list[ScaledShape],
        override: SizeOverride,
    ) -> ScaledShape:
        shape = shape_of(value) or ()
        known = self._scaled_shapes.of(value) if self._scaled_shapes.knows(value) else None
        if known and known.sample[0] and not override.shape:
            return known
        before = other.shapes[min(index, len(other.shapes) - 1)] if other and other.shapes else None
        given = override.shape(value) if callable(override.shape) else override.shape
        runs_ratio = self._runs_ratio
        if (
            other
            and other.rows
            and runs_ratio > 4
            and 1 < _longest(operands) / other.rows < runs_ratio
        ):
            runs_ratio = _longest(operands) / other.rows
        scaled_shape = self._scaled_shapes.infer(shape, before, operands, runs_ratio, given)
        if is_sparse(value):
            inherited = (operand.stored_ratio for operand in operands if operand.stored_ratio)
            scaled_shape = replace(
                scaled_shape,
                stored_ratio=override.ratio
                if override.ratio != 1 and override.ratio
                else next(inherited, None),
            )
        return replace(scaled_shape, error_factor=scaled_shape.error_factor * override.error_factor)

    def _pass_on_provenance(
        self, call: Call, operands: list[ScaledShape], results: list[Any]
    ) -> None:
        provenance = provenance_of_call(call.name) | self.callback_provenance
        self.callback_provenance = Provenance.NONE
        for operand in operands:
            provenance |= operand.provenance
        for result in results:
            self._scaled_shapes.mark(result, provenance)

    def _carry(self, result: Any, operands: list[ScaledShape]) -> None:
        """Give a groupby, accessor or fitted model the shape of the table that it came from."""
        if isinstance(result, (*_SCALARS, *CONTAINERS)) or is_table(result):
            return
        scaled = [scaled_shape for scaled_shape in operands if scaled_shape.scaled]
        kind = type(result)
        is_object = kind.__weakrefoffset__ or getattr(kind, "__slots__", None)
        if scaled and is_object and not isinstance(result, datetime.date):
            source = max(scaled, key=lambda scaled_shape: scaled_shape.full_cells)
            self._scaled_shapes.remember(result, replace(source, carried=True))


def _holder(call: Call, result: Any) -> Any:
    """The library's object that keeps what a call has added, if its end can be noticed."""
    holder = call.receiver if result is None else result
    return holder if type(holder).__weakrefoffset__ else None


def _longest(operands: list[ScaledShape]) -> int:
    return max((operand.sample[0] for operand in operands if operand.scaled), default=0)


def _may_be_untraced(call: Call, override: SizeOverride) -> bool:
    """Whether a call may take memory that only the system counts, and no rule has sized."""
    if override.working is not None or override.extra_working.best:
        return False
    if call.library in sys.stdlib_module_names or traits_of(call.library).memory_is_visible:
        # What it calls back may be any library's.
        return any(callable(arg) and not isinstance(arg, type) for arg in call.args[:1])
    return True


def _may_make_objects(call: Call) -> bool:
    """Whether a call must run with Python's objects traced, which is many times slower."""
    plain = (rules.makes_no_objects and rules.makes_no_objects(call) for rules in rule_sets())
    return call.name not in _REARRANGING and not any(plain)


def _in_heap(working: float, call: Call, scaled: list[ScaledShape]) -> float:
    """The part of working memory that is in small blocks. pandas mostly works by column."""
    column = 8 * max((scaled_shape.full[0] for scaled_shape in scaled), default=0)
    if call.library == "pandas" and column <= LARGEST_IN_HEAP:
        return min(working, max(_WORKING_COLUMNS * column, LARGEST_IN_HEAP))
    return working if working <= LARGEST_IN_HEAP else 0


def _loose_ratio(made: list[ScaledShape], ratio: float) -> float:
    """The ratio for a call's Python objects: its result's, unless that has far fewer rows."""
    rows = [scaled_shape.row_ratio for scaled_shape in made if scaled_shape.scaled]
    return rows[0] if rows and rows[0] > ratio / 4 else ratio


def _are_alike(record: SampleMeasurement, other: SampleMeasurement) -> bool:
    return _ALIKE_SIZES[0] < record.weight / other.weight < _ALIKE_SIZES[1]


def _scaled_part(record: SampleMeasurement, other: SampleMeasurement | None, measure: str) -> float:
    """The part of a measurement that is proportional to the sample."""
    here: int = getattr(record, measure)
    if other is None or not other.weight or _are_alike(record, other):
        untraced = {"working": record.untraced, "loose": record.untraced_kept}.get(measure, 0)
        here -= min(untraced, _SETTING_UP)
        return max(0, here - _LOOSE_NOISE) if here > min(_SURELY_SCALED, record.weight) else 0
    slope = (here - getattr(other, measure)) / (record.weight - other.weight)
    return float(min(max(slope * record.weight, 0), max(here, 0)))


def _taken(record: SampleMeasurement) -> int:
    """Whether garbage counts as working or as kept depends on when it was collected."""
    return record.working + max(record.loose, 0)


def _working_memory(
    record: SampleMeasurement,
    other: SampleMeasurement | None,
    ratio: float,
    error_factor: float,
    override: SizeOverride,
) -> ByteRange:
    measured = record.working + record.arrow_working
    if ratio == 1:
        return ByteRange.within(measured)
    scaled = _scaled_part(record, other, "working") + _scaled_part(record, other, "arrow_working")
    if other is None:
        scaled *= 1 - override.fixed_share
    linear = measured + scaled * (ratio - 1)
    if override.hashing:
        rows, real_table = override.hashing
        linear = (
            max(linear - hash_table_bytes(rows) * ratio, _LEAST_BESIDE_HASHING * linear)
            + real_table
        )
    amount = ByteRange.within(linear, _WORKING_ERROR * error_factor)
    if other and record.untraced < _CLEARLY_SEEN:
        # So little may be only the pages that the child copied from the kernel.
        doubtful = min(_scaled_part(record, other, "untraced"), scaled) * (ratio - 1)
        amount = replace(amount, low=max(amount.low - doubtful, min(amount.low, measured)))
    if (
        other
        and not (other.is_linear or override.by_row)
        and max(record.working, other.working) > _QUADRATIC_BYTES
        # A little untraced memory goes unseen, and then seems to come from nowhere.
        and (not record.untraced or min(record.untraced, other.untraced) > _CLEARLY_SEEN)
        and _power(record, other) > _QUADRATIC_POWER
    ):
        # All pairs of rows, made and dropped inside the call. A library may do it in blocks.
        quadratic = record.working * ratio**2
        return ByteRange(quadratic, amount.low, quadratic * _WORKING_ERROR)
    return amount


def _power(record: SampleMeasurement, other: SampleMeasurement) -> float:
    """The power of the samples' size by which a call's memory has grown between two runs."""
    if not (record.weight and other.weight and other.working) or _are_alike(record, other):
        return 1
    return math.log(max(_taken(record), 1) / _taken(other)) / math.log(record.weight / other.weight)


def hash_table_bytes(keys: float) -> float:
    """The size of pandas' hash table for that many keys."""
    return math.ldexp(_BUCKET_BYTES, math.ceil(math.log2(max(keys, 4) / _FULLEST_TABLE)))
