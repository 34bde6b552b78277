"""Everything that one run of a cell shares: its scale, its accounts and its findings."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from memguard.rehearsal.accounts.heap import Heap
from memguard.rehearsal.accounts.ledger import Ledger
from memguard.rehearsal.accounts.log import Log
from memguard.rehearsal.accounts.meter import Meter, Trace
from memguard.rehearsal.accounts.tracing import Tracing
from memguard.rehearsal.anatomy import is_table, shallow_bytes, shares_items
from memguard.rehearsal.calls import Call, Ruling
from memguard.rehearsal.clock import Clock
from memguard.rehearsal.findings import Amount, Evidence
from memguard.rehearsal.hooks.hook import Site
from memguard.rehearsal.samples.extents import Extents
from memguard.rehearsal.samples.keys import Keys
from memguard.rehearsal.samples.scale import Scale
from memguard.sources import Cost

_FIRST_STEP = 2_000_000
# How much is sure of working memory that is extended from a sample: a library may work in blocks.
_SURE_SHARE = 1 / 3


@dataclass
class Direction:
    """How one run is to go, and what it may take over from the run before."""

    factor: float
    seconds: float
    memory: int
    # Free memory in the kernel's heap, which the cell will use first.
    spare_heap: int = 0
    # Whether the kernel's malloc still maps blocks of a megabyte, as it does when it is new.
    maps_blocks: bool = False
    lookups_whole: bool = True
    # An earlier run reached the memory cap.
    after_memory: bool = False
    # False where the run is in the user's own process, and may make only pure calls.
    forked: bool = True
    other: Trace = field(default_factory=dict)
    other_factor: float = 0
    # Results of passes over whole columns, which are the same in every run.
    passes: dict[Any, Any] = field(default_factory=dict)


class Stage:
    def __init__(self, direction: Direction, sites: list[Site], words: set[str]) -> None:
        self.direction = direction
        self.sites = sites
        # Every name in the cell and its functions.
        self.words = words
        self.clock = Clock(direction.seconds, forked=direction.forked)
        self.tracing = Tracing()
        self.scale = Scale(direction.factor, lookups_whole=direction.lookups_whole)
        self.extents = Extents()
        self.ledger = Ledger()
        self._heap = Heap(direction.spare_heap)
        runs_ratio = direction.factor / direction.other_factor if direction.other_factor else 1
        self.meter = Meter(self.ledger, self.extents, self.tracing, direction.other, runs_ratio)
        self.log = Log(sites, self.extents)
        self.keys = Keys(self.extents, direction.passes, direction.seconds, self.clock, words)
        # The lengths of the loops that are running, innermost last.
        self.loop_lengths: list[float] = []
        self.loop_deadlines: list[float] = []
        # How many of them may end early, or have no known length.
        self.open_ended_loops = 0
        # What a loop's first round wrote of a reserved array, by the site and the array's id.
        self.first_writes: dict[tuple[int, int], list[range | None]] = {}
        # Files that the cell opened, whose positions tell how far a loop over them has got.
        self.open_files: list[Any] = []
        # How many times thinner the groups are, while a function is applied to each.
        self.thinning: float = 1
        # Set once a step has gone by group sizes, which a sample doesn't have.
        self.counted_groups = False
        # Files that the cell would have written by now.
        self.written: set[str] = set()
        # polars' buffers by their address, and those that each live frame uses, by its id.
        self.native_buffers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.native_frames: dict[int, list[Any]] = {}
        # Calls any function as the cell would; the tracer sets it.
        self.call: Callable[..., Any]
        # The growth, less Python objects, when the running call began. None unless it is native.
        self._call_start: float | None = None

    def measure(self, call: Call, ruling: Ruling | None = None) -> Any:
        """Run a call on the samples, and note what it would take at full size."""
        return self.tracing.run(False, self._measure, call, ruling or Ruling())

    def _measure(self, call: Call, ruling: Ruling) -> Any:
        self.clock.check()
        measured = self.clock.step(lambda: self.meter.measure(call, ruling))
        result = measured.result
        peak = measured.before.at_least(measured.after) + measured.working
        peak -= self._reused_temporary(call, result)
        if call.args and shares_items(call.args[0], result):
            self.ledger.hand_on_unseen(call.args[0], result)
        self._heap.held(measured.heap_before)
        sampled = measured.scaled and ruling.working is None
        unsure = (measured.working - ruling.extra_working).low * (1 - _SURE_SHARE) * sampled
        self.log.reach(peak + self._heap.held(measured.heap_peak))
        self._note_call(peak.low - unsure)
        added = peak.best - measured.before.best
        if added > 0 or ruling.cause:
            how = "tried on a sample and extended" if measured.scaled else "tried at full size"
            # A small result says nothing of what the step's working memory is for.
            telling = added > 1e6 and is_table(result) and self.full_bytes(result) > added / 20
            cause = ruling.cause or (self.log.describe(result) if telling else "")
            self.log.explain(added, cause, ruling.basis or how, evidence=ruling.evidence)
        if measured.scaled or ruling.facts:
            self.log.sight(call, result, ruling.facts)
        return result

    @contextlib.contextmanager
    def in_call(self, *, native: bool) -> Iterator[None]:
        """What is reached in here is one call's, apart from the calls that this one makes."""
        in_native_call = self._call_start is not None
        self._call_start = self._without_objects() if native else None
        try:
            yield
        finally:
            self._call_start = self._without_objects() if in_native_call else None

    def _without_objects(self) -> float:
        return (self.ledger.live() - self.ledger.objects).low

    def _note_call(self, low: float) -> None:
        if self._call_start is not None:
            added = min(low, self.log.certain) - self.ledger.objects.low - self._call_start
            sizing = self.log.sizing()
            sizing.in_one_call = max(sizing.in_one_call, added)

    def growth(self) -> Amount:
        """The cell's growth between two steps."""
        return self.meter.settle() + self._heap.held(self.ledger.in_heap())

    def use_briefly(
        self,
        working: Amount,
        cause: str,
        basis: str,
        added: float = 0,
        evidence: Evidence = Evidence.SAMPLE,
    ) -> None:
        """A step that isn't run takes this much for a moment. It has just kept ``added``."""
        self.log.reach(self.growth() + working)
        self._note_call((self.ledger.live() + working).low)
        self.log.explain(working.best + added, cause, basis, evidence=evidence)

    def read(
        self, cost: Cost, basis: str, added: float, evidence: Evidence = Evidence.SAMPLE
    ) -> None:
        """A reader has just made ``added``, at this cost."""
        # A large step before this one will have freed such a block.
        earlier = (sizing.peak.best for sizing in self.log.findings.sizings.values())
        if cost.if_mapped and self.direction.maps_blocks and max(earlier, default=0) < _FIRST_STEP:
            cost = cost.if_mapped
        in_use, working = self.meter.settle(), Amount(cost.working, cost.low, cost.high)
        self._heap.held(self.ledger.in_heap())
        held = self._heap.read(working, cost.retained, reusable=cost.reusable)
        self.log.reach(in_use + working + held)
        self._note_call((in_use + working).low)
        self.log.explain(working.best + added, cost.cause, basis, evidence=evidence)

    @contextlib.contextmanager
    def off_the_record(self) -> Iterator[None]:
        """What is made and freed in here is the rehearsal's own, not the real cell's."""
        take_back = self.bookmark()
        try:
            yield
        finally:
            take_back()

    def bookmark(self) -> Callable[[], None]:
        """A function that takes back every peak that is reached from now on."""
        sizing = self.log.sizing()
        saved = sizing.peak, sizing.in_one_call, self.log.recent_peak, self._heap.copy()

        def take_back() -> None:
            sizing.peak, sizing.in_one_call, self.log.recent_peak, self._heap = saved

        return take_back

    def doubt_what_follows(self) -> None:
        """From here on the figures rest on a guess, which must not refuse the cell by itself."""
        self.log.certain = self.log.certain_in_cell = min(self.log.certain, self.growth().low)

    def full_bytes(self, table: Any) -> float:
        extent = self.extents.of(table)
        return shallow_bytes(table) * (extent.ratio if extent else 1)

    def close_statement(self) -> None:
        growth = self.tracing.run(False, self.growth)
        self.log.reach(growth)
        self.log.sizing().kept = growth.best

    def _reused_temporary(self, call: Call, result: Any) -> Amount:
        """NumPy writes `a * b + c` into the array that held `a * b`, once that is large."""
        temporaries = self.sites[call.site].temporaries
        if not any(temporaries) or type(result).__name__ != "ndarray" or "matmul" in call.name:
            return Amount()
        if any(is_table(arg) and arg.shape not in (result.shape, ()) for arg in call.args):
            return Amount()
        commutes = call.name in ("__add__", "__mul__", "__and__", "__or__", "__xor__")
        for operand, temporary in list(zip(call.args, temporaries, strict=False))[: 1 + commutes]:
            alike = type(operand) is type(result) and operand.dtype == result.dtype
            reusable = temporary and alike and operand.flags.owndata and operand is not result
            # NumPy takes a Python float for a float64 here, which a float32 can't hold.
            if reusable and all(np.can_cast(np.asarray(a).dtype, result.dtype) for a in call.args):
                return self.ledger.full_bytes(result)
        return Amount()
