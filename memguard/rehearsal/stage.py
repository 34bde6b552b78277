"""Everything that one run of a cell shares: its scale, its accounts and its findings."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from memguard.rehearsal.anatomy import is_table, shallow_bytes
from memguard.rehearsal.calls import Call, Ruling
from memguard.rehearsal.extents import Extents
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.heap import Heap
from memguard.rehearsal.hook import Site
from memguard.rehearsal.keys import Keys
from memguard.rehearsal.ledger import Ledger
from memguard.rehearsal.log import Log
from memguard.rehearsal.meter import Meter, Trace
from memguard.rehearsal.scale import Scale


@dataclass
class Direction:
    """How one run is to go, and what it may take over from the run before."""

    factor: float
    seconds: float
    lookups_whole: bool = True
    # False where the run is in the user's own process, and may make only pure calls.
    forked: bool = True
    other: Trace = field(default_factory=dict)
    other_factor: float = 0
    # Results of passes over whole columns, which are the same in every run.
    passes: dict[Any, Any] = field(default_factory=dict)


class Stage:
    def __init__(self, direction: Direction, sites: list[Site]) -> None:
        self.direction = direction
        self.sites = sites
        self.deadline = time.monotonic() + direction.seconds
        self.postponed = 0.0
        self.scale = Scale(direction.factor, lookups_whole=direction.lookups_whole)
        self.extents = Extents()
        self.ledger = Ledger()
        self.heap = Heap()
        runs_ratio = direction.factor / direction.other_factor if direction.other_factor else 1
        self.meter = Meter(self.ledger, self.extents, direction.other, runs_ratio)
        self.log = Log(sites, self.extents)
        self.keys = Keys(self.extents, direction.passes, direction.seconds, self.postpone)
        # The lengths of the loops that are running, innermost last.
        self.loop_lengths: list[float] = []
        # Files that the cell opened, whose positions tell how far a loop over them has got.
        self.open_files: list[Any] = []
        # How many times thinner the groups are, while a function is applied to each.
        self.thinning: float = 1
        # Set once a step has gone by group sizes, which a sample doesn't have.
        self.counted_groups = False
        # Files that the cell would have written by now.
        self.written: set[str] = set()
        # The cell makes rows from a span of time, so the real ends of a time column matter.
        self.builds_ranges = False
        # Calls any function as the cell would; the tracer sets it.
        self.call: Callable[..., Any]

    def postpone(self, seconds: float) -> None:
        """Time spent on a whole column doesn't count against the run."""
        self.deadline += seconds
        self.postponed += seconds
        if self.direction.forked:
            from memguard.rehearsal.containment import extend_time

            extend_time(seconds)

    def check_time(self) -> None:
        if not self.direction.forked and time.monotonic() > self.deadline:
            raise Halt("the time for the rehearsal ran out", final=True)

    def measure(self, call: Call, ruling: Ruling | None = None) -> Any:
        """Run a call on the samples, and note what it would take at full size."""
        ruling = ruling or Ruling()
        self.check_time()
        measured = self.meter.measure(call, ruling)
        result = measured.result
        peak = measured.before.at_least(measured.after) + measured.working
        peak -= self._reused_temporary(call, result)
        self.log.reach(self.heap.resident(peak, measured.working))
        added = peak.best - measured.before.best
        if added > 0 or ruling.cause:
            how = "tried on a sample and extended" if measured.scaled else "tried at full size"
            cause = ruling.cause or (self.log.describe(result) if added > 1e6 else "")
            self.log.explain(added, cause, ruling.basis or how)
        if measured.scaled or ruling.facts:
            self.log.sight(call, result, ruling.facts)
        return result

    def growth(self) -> Amount:
        """The cell's growth between two steps."""
        return self.heap.resident(self.meter.settle(), Amount())

    def use_briefly(self, working: Amount, cause: str, basis: str, added: float = 0) -> None:
        """A step that isn't run takes this much for a moment. It has just kept ``added``."""
        self.log.reach(self.heap.resident(self.meter.settle() + working, working))
        self.log.explain(working.best + added, cause, basis)

    def full_bytes(self, table: Any) -> float:
        extent = self.extents.of(table)
        return shallow_bytes(table) * (extent.ratio if extent else 1)

    def close_statement(self) -> None:
        growth = self.growth()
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
            if temporary and alike and operand.flags.owndata and operand is not result:
                return self.ledger.full_bytes(result)
        return Amount()
