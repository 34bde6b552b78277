"""What worker processes take: their start, and the copies of whatever is sent to them."""

from __future__ import annotations

import functools
import pickle
import sys
import types
from dataclasses import dataclass
from typing import Any

from memguard.host import allocators
from memguard.rehearsal.accounts.heap import LARGEST_IN_HEAP
from memguard.rehearsal.anatomy import CONTAINERS, TEXT, is_table, library_of, object_bytes
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.functions import own_functions_of
from memguard.rehearsal.repeats.holders import is_pipeline
from memguard.rehearsal.stage import Stage

# A fork copies the pages that it writes to, and counting references is writing.
FORK = Amount(4e6, 2e6, 8e6)
# The share of the kernel's objects that a fork copies once it has collected garbage in full.
_COLLECTED = 0.7
# Python collects in full when the objects that stay have grown by a quarter.
_FULL_COLLECTION = 0.25
_INTERPRETER = 9e6
_IMPORTS = {
    "numpy": 9e6, "pandas": 32e6, "scipy": 20e6, "sklearn": 75e6, "joblib": 6e6, "spacy": 70e6,
    "datasets": 85e6, "torch": 170e6,
}  # fmt: skip
_PIPELINE_BYTES = 12e6
_FEW = 16
# How much of one worker's need each of the others has at the worst moment.
_IN_STEP = Amount(0.95, 0.55, 1)


@dataclass(frozen=True)
class Payload:
    """A value at full size, as it crosses a pipe."""

    buffers: float = 0
    objects: float = 0

    def __add__(self, other: Payload) -> Payload:
        return Payload(self.buffers + other.buffers, self.objects + other.objects)

    def times(self, factor: float) -> Payload:
        return Payload(self.buffers * factor, self.objects * factor)

    @property
    def rebuilt(self) -> float:
        return self.buffers + self.objects

    @property
    def in_transit(self) -> float:
        """The pickle and the pickler's own copies, beside the value."""
        return 2 * self.buffers + self.objects * 0.8


def payload_of(value: Any, stage: Stage, depth: int = 0) -> Payload:
    extent = stage.extents.of(value)
    ratio = extent.ratio if extent and not extent.carried else 1
    if is_table(value):
        return Payload(stage.full_bytes(value), object_bytes(value) * ratio)
    if isinstance(value, TEXT):
        return Payload(0, (sys.getsizeof(value) + 8) * ratio)
    if isinstance(value, CONTAINERS):
        items = list(value.values() if isinstance(value, dict) else value)
        some = items[:: max(1, len(items) // _FEW)] if depth < 4 else []
        parts = sum((payload_of(item, stage, depth + 1) for item in some), Payload())
        # The keys of a record are shared with the other records.
        keys = 60 * len(items) * (isinstance(value, dict) and len(items) > 4 * _FEW)
        own = Payload(0, sys.getsizeof(value) + keys)
        return (own + parts.times(len(items) / max(len(some), 1))).times(ratio)
    if isinstance(value, functools.partial):
        bound = (value.func, *value.args, *value.keywords.values())
        return sum((payload_of(part, stage) for part in bound), Payload())
    if isinstance(value, types.MethodType):
        return payload_of(value.__self__, stage, depth)
    if is_pipeline(value):
        return Payload(0, _PIPELINE_BYTES)
    if library_of(value) == "sklearn":
        return Payload(len(pickle.dumps(value)))
    if not isinstance(value, types.FunctionType | type) and any(own_functions_of(value)):
        return payload_of(getattr(value, "__dict__", {}), stage, depth + 1)
    return Payload(0, 32)


def kernel_objects(stage: Stage) -> float:
    return allocators.small_objects() if stage.direction.forked else 0


def copied_by_collection(heap: float, piled_up: float) -> Amount:
    """What a fork copies of the kernel's objects, if it makes that many bytes of containers."""
    collected = heap * _COLLECTED
    likely = piled_up > heap * _FULL_COLLECTION
    return Amount(collected * likely, 0, collected * (1.2 if likely else 0.1))


@dataclass(frozen=True)
class Load:
    """One chunk of tasks, at full size."""

    sent: Payload
    made: Payload
    working: Amount
    # It takes no longer than a few passes over its data.
    quick: bool

    @property
    def peak(self) -> Amount:
        """A worker holds its task, and beside it the pickle, its working memory or its result's."""
        passing = max(self.sent.rebuilt, self.made.rebuilt + self.made.in_transit)
        return Amount.within(self.sent.rebuilt) + self.working.at_least(Amount.within(passing))

    def in_workers(self, busy: int) -> Amount:
        usual = Amount.within(self.sent.rebuilt)
        usual += self.working.at_least(Amount.within(self.made.rebuilt))
        others = Amount.within(busy - 1)
        if self.quick and self.sent.rebuilt > LARGEST_IN_HEAP:
            # Tasks go through one pipe, and a quick one is done before the next has arrived.
            overlap = 0.15 + self.working.best / self.sent.rebuilt / 3
            others = Amount(*(min(n, busy - 1) for n in (overlap, 0, 2 * overlap + 0.5)))
        return self.peak + _product(_product(usual, others), _IN_STEP)

    def left_in_worker(self) -> Amount:
        """Blocks small enough for the heap stay there when they are freed."""
        small = max(self.sent.buffers, self.made.buffers) <= LARGEST_IN_HEAP
        if not small or self.working.best > 4 * LARGEST_IN_HEAP + self.made.objects:
            return Amount()
        return _product(self.peak, Amount(0.55, 0.25, 0.8))


def side_by_side(one: Amount, workers: int) -> Amount:
    return one + _product(one, _IN_STEP).times(workers - 1)


def _product(one: Amount, other: Amount) -> Amount:
    return Amount(one.best * other.best, one.low * other.low, one.high * other.high)


def spawned_worker(values: list[Any], also: tuple[str, ...] = ()) -> Amount:
    """A new interpreter, with the libraries that these values come from."""
    libraries = set(also)
    for value in values:
        named = isinstance(value, types.ModuleType)
        home = value.__name__ if named else getattr(value, "__module__", None)
        libraries |= {str(home).partition(".")[0], library_of(value)}
    sizes = sorted(
        (_IMPORTS[library] for library in libraries if library in _IMPORTS), reverse=True
    )
    # They have much in common.
    return Amount.within(_INTERPRETER + sum(sizes[:1]) + sum(sizes[1:]) * 0.5, 1.3)
