"""Everything that one run of a cell shares: its scale, its accounts and its findings."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from memguard.adapters import SMALLEST_SPILLED, traits_of
from memguard.rehearsal.measuring.allocation_tracing import AllocationTracing
from memguard.rehearsal.measuring.heap import Heap
from memguard.rehearsal.measuring.ledger import Ledger
from memguard.rehearsal.measuring.log import Log
from memguard.rehearsal.measuring.meter import Meter, Trace
from memguard.rehearsal.model.calls import Call, SizeOverride
from memguard.rehearsal.model.clock import STEP_SHARE, Clock
from memguard.rehearsal.model.findings import ByteRange, Evidence
from memguard.rehearsal.model.sites import Site
from memguard.rehearsal.sampling.cohorts import Cohorts
from memguard.rehearsal.sampling.keys import Keys
from memguard.rehearsal.sampling.scale import Scale
from memguard.rehearsal.sampling.shapes import ScaledShapes
from memguard.sources import Cost
from memguard.sources.text import TextFile
from memguard.values.tables import is_table, library_of, shallow_bytes, shares_items, tables_in

State = TypeVar("State")
_FIRST_STEP = 2_000_000
# How much is sure of working memory that is extended from a sample: a library may work in blocks.
_SURE_SHARE = 1 / 3


@dataclass
class RunConfig:
    """How one run is to go, and what it may take over from the run before."""

    factor: float
    seconds: float
    memory: int
    # Free memory in the kernel's heap, which the cell will use first.
    spare_heap: int = 0
    # Whether the kernel's malloc still maps blocks of a megabyte, as it does when it is new.
    maps_blocks: bool = False
    lookups_whole: bool = True
    # The statements that reached the memory cap in an earlier run, by their index.
    capped: frozenset[int] = frozenset()
    # Plots are really drawn.
    draws: bool = False
    # It is the last run, which checks the others, so a step or a loop may take most of the time.
    is_check: bool = False
    other: Trace = field(default_factory=dict)
    other_factor: float = 0
    # Results of passes over whole columns, which are the same in every run.
    passes: dict[Any, Any] = field(default_factory=dict)

    def new_scale(self) -> Scale:
        return Scale(self.factor, lookups_whole=self.lookups_whole)


class RunContext:
    """What a rule works through: it measures a call, and records what the call takes."""

    def __init__(
        self, config: RunConfig, scale: Scale, cohorts: Cohorts, sites: list[Site]
    ) -> None:
        self.config = config
        self.sites = sites
        self.clock = Clock(config.seconds, 1 if config.is_check else STEP_SHARE)
        self.tracing = AllocationTracing()
        self.scale = scale
        self.cohorts = cohorts
        self.scaled_shapes = ScaledShapes()
        self.ledger = Ledger()
        self._heap = Heap(config.spare_heap)
        runs_ratio = config.factor / config.other_factor if config.other_factor else 1
        self.meter = Meter(self.ledger, self.scaled_shapes, self.tracing, config.other, runs_ratio)
        self.log = Log(sites, self.scaled_shapes)
        self.keys = Keys(self.scaled_shapes, config.passes, config.seconds, self.clock, cohorts)
        # Models of values that something else also holds, so that dropping them frees nothing.
        self.pinned: list[Any] = []
        # The lengths of the loops that are running, innermost last.
        self.loop_lengths: list[float] = []
        self.loop_deadlines: list[float] = []
        # How many of them may end early, or have no known length.
        self.open_ended_loops = 0
        # What a loop's first round wrote of a reserved array, by the site and the array's id.
        self.first_writes: dict[tuple[int, int], list[range | None]] = {}
        # Files that the cell opened, whose positions tell how far a loop over them has got.
        self.open_files: list[Any] = []
        # The file that the latest text to stand for a whole one is the head of, by the text's id.
        self.heads: dict[int, TextFile] = {}
        # Changes the calls of a function that a library is calling back, to suit its sample.
        self.adjust_callbacks: Callable[[Call], Call] | None = None
        # Set once a step has gone by group sizes, which a sample doesn't have.
        self.counted_groups = False
        # Files that the cell would have written by now.
        self.written: set[str] = set()
        # Set once a step has been sized but not computed, so that later values are wrong.
        self.made_up_values = False
        # Undoes what adapters have set up for this run.
        self.cleanup = contextlib.ExitStack()
        self.cut_a_loop = False
        # Set once a plot that may take much memory has been left undrawn.
        self.should_draw = False
        self._states: dict[type, Any] = {}
        self._attached: dict[tuple[int, type], tuple[Any, object]] = {}
        # Calls any function as the cell would; the tracer sets it.
        self.call: Callable[..., Any]
        # The growth, less Python objects, when the running call began. None unless it is native.
        self._call_start: float | None = None

    def state_of(self, kind: type[State]) -> State:
        """This run's one instance of a class, in which an adapter keeps what it must remember."""
        if kind not in self._states:
            self._states[kind] = kind()
        state: State = self._states[kind]
        return state

    def attach(self, value: object, record: object) -> None:
        """Remember something about a library's object while it lives, without changing it."""
        key = id(value), type(record)
        self._attached[key] = record, weakref.ref(value, lambda _: self._attached.pop(key, None))

    def attached(self, value: object, kind: type[State]) -> State | None:
        """The record of that class which a rule has attached to the object, if any."""
        record: State | None = self._attached.get((id(value), kind), (None,))[0]
        return record

    def head_of(self, text: object) -> TextFile | None:
        """The file that a string or bytes stand for, if they are the head of one."""
        return self.heads.get(id(text)) if self.scaled_shapes.knows(text) else None

    def measure(self, call: Call, override: SizeOverride | None = None) -> Any:
        """Run a call on the samples, and note what it would take at full size."""
        return self.tracing.run(False, self._measure, call, override or SizeOverride())

    def _measure(self, call: Call, override: SizeOverride) -> Any:
        measured = self.clock.step(lambda: self.meter.measure(call, override))
        result = measured.result
        peak = measured.before.at_least(measured.after) + measured.working
        peak -= self._reused_temporary(call, result)
        if call.args and shares_items(call.args[0], result):
            self.ledger.hand_on_unseen(call.args[0], result)
        self._heap.held(measured.heap_before)
        sampled = measured.scaled and override.working is None
        unsure = (measured.working - override.extra_working).low * (1 - _SURE_SHARE) * sampled
        self.log.reach(peak + self._heap.held(measured.heap_peak))
        self._note_call(peak.low - unsure)
        added = peak.best - measured.before.best
        if added > 0 or override.cause:
            how = "tried on a sample and extended" if measured.scaled else "tried at full size"
            # A small result says nothing of what the step's working memory is for.
            telling = added > 1e6 and is_table(result) and self.full_bytes(result) > added / 20
            cause = override.cause or (self.log.describe(result) if telling else "")
            self.log.explain(added, cause, override.basis or how, evidence=override.evidence)
        if measured.scaled or override.details:
            self.log.observe(call, result, *override.details)
        return result

    @contextlib.contextmanager
    def in_call(self, *, native: bool, most_in_objects: float = math.inf) -> Iterator[list[Any]]:
        """What is reached in here is one call's, apart from the calls that this one makes.

        The call's result belongs in the list that this gives.
        """
        in_native_call, in_ram = self._call_start is not None, self.log.in_ram
        works_in_arrays = not most_in_objects
        live, objects = self.ledger.live(), self.ledger.objects
        self._call_start = (live - objects).low if native else None
        in_ram.begin_call(live.best, objects.best, works_in_arrays=works_in_arrays)
        results: list[Any] = []
        try:
            yield results
        finally:
            live, objects = self.ledger.live(), self.ledger.objects
            self._call_start = (live - objects).low if in_native_call else None
            arrays = 0 if works_in_arrays else sum(map(self.spillable_bytes, results))
            unsure = in_ram.end_call(live.best, objects.best, arrays)
            self.log.hold_in_ram(in_ram.kept, min(unsure, most_in_objects))

    def spillable_bytes(self, value: Any) -> float:
        """The size of the tables in a value that are large enough to spill, of a kind that can."""
        tables = (each for each in tables_in(value) if traits_of(library_of(each)).spills)
        return sum(size for size in map(self.full_bytes, tables) if size >= SMALLEST_SPILLED)

    def _note_call(self, low: float) -> None:
        if self._call_start is not None:
            added = min(low, self.log.certain) - self.ledger.objects.low - self._call_start
            sizing = self.log.sizing()
            sizing.in_one_call = max(sizing.in_one_call, added)

    def growth(self) -> ByteRange:
        """The cell's growth between two steps."""
        return self.meter.settle() + self._heap.held(self.ledger.in_heap())

    def add_working_memory(
        self,
        working: ByteRange,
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
        if cost.if_mapped and self.config.maps_blocks and max(earlier, default=0) < _FIRST_STEP:
            cost = cost.if_mapped
        in_use, working = self.meter.settle(), ByteRange(cost.working, cost.low, cost.high)
        self._heap.held(self.ledger.in_heap())
        held = self._heap.read(working, cost.retained, reusable=cost.reusable)
        self.log.reach(in_use + working + held)
        self._note_call((in_use + working).low)
        self.log.explain(working.best + added, cost.cause, basis, evidence=evidence)

    @contextlib.contextmanager
    def uncounted(self) -> Iterator[None]:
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

    def mark_rest_as_guessed(self) -> None:
        """From here on the figures rest on a guess, which must not refuse the cell by itself."""
        self.log.certain = self.log.certain_in_cell = min(self.log.certain, self.growth().low)

    def full_bytes(self, table: Any) -> float:
        extent = self.scaled_shapes.of(table)
        return shallow_bytes(table) * (extent.ratio if extent else 1)

    def close_statement(self) -> None:
        growth = self.tracing.run(False, self.growth)
        self.log.reach(growth + self.ledger.reported.take_working())
        self.log.sizing().kept = growth.best
        self.log.hold_in_ram(min(self.log.in_ram.kept, growth.best))

    def _reused_temporary(self, call: Call, result: Any) -> ByteRange:
        """NumPy writes `a * b + c` into the array that held `a * b`, once that is large."""
        temporaries = self.sites[call.site].temporaries
        if not any(temporaries) or type(result).__name__ != "ndarray" or "matmul" in call.name:
            return ByteRange()
        if any(is_table(arg) and arg.shape not in (result.shape, ()) for arg in call.args):
            return ByteRange()
        commutes = call.name in ("__add__", "__mul__", "__and__", "__or__", "__xor__")
        for operand, temporary in list(zip(call.args, temporaries, strict=False))[: 1 + commutes]:
            alike = type(operand) is type(result) and operand.dtype == result.dtype
            reusable = temporary and alike and operand.flags.owndata and operand is not result
            # NumPy takes a Python float for a float64 here, which a float32 can't hold.
            if reusable and all(np.can_cast(np.asarray(a).dtype, result.dtype) for a in call.args):
                return self.ledger.full_bytes(result)
        return ByteRange()
