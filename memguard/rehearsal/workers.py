"""What worker processes take: their start, and the copies of whatever is sent to them."""

from __future__ import annotations

import functools
import pickle
import sys
import types
from dataclasses import dataclass
from typing import Any

from memguard.host import allocators
from memguard.rehearsal.anatomy import CONTAINERS, TEXT, is_table, library_of, object_bytes
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.functions import own_functions_of
from memguard.rehearsal.holders import is_pipeline
from memguard.rehearsal.stage import Stage

# A fork copies the pages that it writes to, and counting references is writing.
_FORK = Amount(5e6, 2.5e6, 9e6)
# The share of the kernel's objects that a fork copies once it has collected garbage in full.
_COLLECTED = 0.7
# Python collects in full when the objects that stay have grown by a quarter.
_FULL_COLLECTION = 0.25
_INTERPRETER = 9e6
_IMPORTS = {
    "numpy": 9e6, "pandas": 42e6, "scipy": 20e6, "sklearn": 75e6, "joblib": 6e6, "spacy": 70e6,
    "datasets": 85e6, "torch": 170e6,
}  # fmt: skip
_PIPELINE_BYTES = 12e6
_FEW = 16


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
        return Payload(0, sys.getsizeof(value) * ratio)
    if isinstance(value, CONTAINERS):
        items = list(value.values() if isinstance(value, dict) else value)
        some = items[:: max(1, len(items) // _FEW)] if depth < 4 else []
        parts = sum((payload_of(item, stage, depth + 1) for item in some), Payload())
        keys = 60 * len(items) * isinstance(value, dict)
        own = Payload(0, sys.getsizeof(value) + keys)
        return (own + parts.times(len(items) / max(len(some), 1))).times(ratio)
    if isinstance(value, functools.partial):
        parts = (payload_of(p, stage) for p in (value.func, *value.args, *value.keywords.values()))
        return sum(parts, Payload())
    if isinstance(value, types.MethodType):
        return payload_of(value.__self__, stage, depth)
    if is_pipeline(value):
        return Payload(0, _PIPELINE_BYTES)
    if library_of(value) == "sklearn":
        return Payload(len(pickle.dumps(value)))
    if not isinstance(value, types.FunctionType | type) and any(own_functions_of(value)):
        return payload_of(getattr(value, "__dict__", {}), stage, depth + 1)
    return Payload(0, 32)


def forked_worker(stage: Stage, kept: float = 0) -> Amount:
    """What a fork copies of the kernel. ``kept`` is how many bytes of containers it piles up."""
    heap = allocators.small_objects() if stage.direction.forked else 0
    collected = heap * _COLLECTED
    likely = kept > heap * _FULL_COLLECTION
    return _FORK + Amount(collected * likely, 0, collected * (likely or 0.15))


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
