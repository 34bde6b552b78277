"""What worker processes take: their start, and the copies of whatever is sent to them."""

from __future__ import annotations

import functools
import sys
import types
from dataclasses import dataclass
from typing import Any

from memguard.cells.functions import own_functions_of
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.holders import word_store_of
from memguard.rehearsal.measuring.heap import LARGEST_IN_HEAP
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.payloads import Payload
from memguard.rehearsal.model.rule_sets import WorkerCosts, rule_sets
from memguard.values.objects import object_bytes
from memguard.values.tables import CONTAINERS, TEXT, is_table, library_of

# A fork copies the pages that it writes to, and counting references is writing.
_FORK = ByteRange(4e6, 2e6, 8e6)
# The share of the kernel's objects that a fork copies once it has collected garbage in full.
_COLLECTED = 0.7
# Python collects in full when the objects that stay have grown by a quarter.
_FULL_COLLECTION = 0.25
_INTERPRETER = 9e6
# What importing a library takes, where no rule set says.
_IMPORTS = {"numpy": 9e6, "pandas": 32e6, "joblib": 6e6, "torch": 170e6}
_FEW = 16
# How much of one worker's need each of the others has at the worst moment.
_IN_STEP = ByteRange(0.95, 0.55, 1)

# The range's high end for what a fork copies, where a full collection is likely and where it isn't.
_COLLECTED_HIGH, _UNCOLLECTED_HIGH = 1.2, 0.1
# The busy workers beside the first, where tasks are quick: a fixed part, and a part for each copy
# of its arguments that a task needs to work in.
_OVERLAP, _OVERLAP_PER_COPY = 0.15, 1 / 3
# The share of a task's peak that stays in its worker's heap.
_LEFT_IN_HEAP = ByteRange(0.55, 0.25, 0.8)
# Libraries have much in common, so all but the largest import add only this share.
_FURTHER_IMPORTS = 0.5
# A key of a large dict, and any object that isn't looked into.
_KEY_BYTES, _OBJECT_BYTES = 60, 32


def payload_of(value: Any, context: RunContext, depth: int = 0) -> Payload:
    """What a value takes at full size when it is sent to a worker."""
    scaled_shape = context.scaled_shapes.of(value)
    ratio = scaled_shape.ratio if scaled_shape and not scaled_shape.carried else 1
    if is_table(value):
        return Payload(context.full_bytes(value), object_bytes(value) * ratio)
    if isinstance(value, TEXT):
        return Payload(0, (sys.getsizeof(value) + 8) * ratio)
    if isinstance(value, CONTAINERS):
        items = list(value.values() if isinstance(value, dict) else value)
        some = items[:: max(1, len(items) // _FEW)] if depth < 4 else []
        parts = sum((payload_of(item, context, depth + 1) for item in some), Payload())
        # The keys of a record are shared with the other records.
        keys = _KEY_BYTES * len(items) * (isinstance(value, dict) and len(items) > 4 * _FEW)
        own = Payload(0, sys.getsizeof(value) + keys)
        return (own + parts.times(len(items) / max(len(some), 1))).times(ratio)
    if isinstance(value, functools.partial):
        bound = (value.func, *value.args, *value.keywords.values())
        return sum((payload_of(part, context) for part in bound), Payload())
    if isinstance(value, types.MethodType):
        return payload_of(value.__self__, context, depth)
    for costs in _library_costs():
        if payload := costs.payload(value):
            return payload
    if not isinstance(value, types.FunctionType | type) and any(own_functions_of(value)):
        return payload_of(getattr(value, "__dict__", {}), context, depth + 1)
    return Payload(0, _OBJECT_BYTES)


def _library_costs() -> list[WorkerCosts]:
    return [rules.in_workers for rules in rule_sets() if rules.in_workers]


def forked_worker(values: list[Any]) -> ByteRange:
    """What a fork that uses these values copies of the kernel."""
    stores = set(filter(None, map(word_store_of, values)))
    return sum((store.fork_bytes for store in stores), _FORK)


def copied_by_collection(heap: float, piled_up: float) -> ByteRange:
    """What a fork copies of the kernel's objects, if it makes that many bytes of containers."""
    collected = heap * _COLLECTED
    likely = piled_up > heap * _FULL_COLLECTION
    return ByteRange(
        collected * likely, 0, collected * (_COLLECTED_HIGH if likely else _UNCOLLECTED_HIGH)
    )


@dataclass(frozen=True)
class TaskChunk:
    """One chunk of tasks, at full size."""

    sent: Payload
    made: Payload
    working: ByteRange
    # It takes no longer than a few passes over its data.
    quick: bool

    @property
    def peak(self) -> ByteRange:
        """One worker's peak: its task, and the pickle, its working memory or its result's."""
        passing = max(self.sent.rebuilt, self.made.rebuilt + self.made.in_transit)
        return ByteRange.within(self.sent.rebuilt) + self.working.at_least(
            ByteRange.within(passing)
        )

    def in_workers(self, busy: int) -> ByteRange:
        """The peak of that many busy workers together."""
        usual = ByteRange.within(self.sent.rebuilt)
        usual += self.working.at_least(ByteRange.within(self.made.rebuilt))
        others = ByteRange.within(busy - 1)
        if self.quick and self.sent.rebuilt > LARGEST_IN_HEAP:
            # Tasks go through one pipe, and a quick one is done before the next has arrived.
            overlap = _OVERLAP + _OVERLAP_PER_COPY * self.working.best / self.sent.rebuilt
            others = ByteRange(*(min(n, busy - 1) for n in (overlap, 0, 2 * overlap + 0.5)))
        return self.peak + product(product(usual, others), _IN_STEP)

    def left_in_worker(self) -> ByteRange:
        """What a worker keeps afterwards: blocks small enough for the heap stay there."""
        small = max(self.sent.buffers, self.made.buffers) <= LARGEST_IN_HEAP
        if not small or self.working.best > 4 * LARGEST_IN_HEAP + self.made.objects:
            return ByteRange()
        return product(self.peak, _LEFT_IN_HEAP)


def side_by_side(one: ByteRange, workers: int) -> ByteRange:
    return one + product(one, _IN_STEP).times(workers - 1)


def product(one: ByteRange, other: ByteRange) -> ByteRange:
    return ByteRange(one.best * other.best, one.low * other.low, one.high * other.high)


def spawned_worker(values: list[Any], also: tuple[str, ...] = ()) -> ByteRange:
    """What a new interpreter takes, with the libraries that these values come from."""
    libraries = set(also)
    for value in values:
        named = isinstance(value, types.ModuleType)
        home = value.__name__ if named else getattr(value, "__module__", None)
        libraries |= {str(home).partition(".")[0], library_of(value)}
    imports = _IMPORTS | {costs.library: costs.import_bytes for costs in _library_costs()}
    sizes = sorted((imports[name] for name in libraries if name in imports), reverse=True)
    return ByteRange.within(_INTERPRETER + sum(sizes[:1]) + sum(sizes[1:]) * _FURTHER_IMPORTS, 1.3)
