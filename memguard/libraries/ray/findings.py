"""Adds a cell's work on a Ray cluster to what the rehearsal found, which can't see it."""

from __future__ import annotations

import ast
import re
import sys
import time
from dataclasses import dataclass, replace
from typing import Any

from memguard.cells.bindings import DEFINITIONS, binds, binds_or_changes
from memguard.cells.parsing import Cell
from memguard.libraries.ray import built_in_training, stages
from memguard.libraries.ray.capacity import Capacity, capacity_of
from memguard.libraries.ray.needs import ClusterNeed, UseSizer
from memguard.libraries.ray.pipelines import CellPipelines, read_cell
from memguard.libraries.ray.usage import connection
from memguard.rehearsal.model.findings import ByteRange, Findings, StatementSize
from memguard.settings import DefaultSeconds

NOT_TRIED = (
    "sizing it would run your functions on the Ray cluster: allow that with `--rehearse 60`, or "
    "call `memguard.stages(dataset)`"
)
_MODIN = "it uses Modin, whose frames can't be sized without computing them"
_ERROR_FACTOR = 1.25
_TAKE_NOTHING = (*DEFINITIONS, ast.Import, ast.ImportFrom, ast.Pass, ast.Break, ast.Continue)


@dataclass(frozen=True)
class ClusterForecast:
    """A cell's findings with its work on the cluster added, and what they rest on."""

    findings: Findings
    reading: CellPipelines
    needs: list[ClusterNeed]
    capacity: Capacity | None

    @property
    def is_strained(self) -> bool:
        return any(need.strain for need in self.needs)

    @property
    def is_rejected(self) -> bool:
        return bool(self.reading.rejected_trainers)


def outlook_of(
    cell: Cell, namespace: dict[str, Any], rehearsed: Findings, seconds: float | None, free: int
) -> ClusterForecast | None:
    """None for a cell that uses neither Ray Data nor Modin. Only ``seconds`` allow a probe."""
    ray = connection()
    why_not = NOT_TRIED
    # A default time is no consent to run the user's functions on their cluster.
    if seconds and not isinstance(seconds, DefaultSeconds):
        why_not = stages.why_unknown(ray) if ray else stages.NOT_CONNECTED
    modin = _modin_statements(cell, namespace)
    reading = read_cell(cell, namespace, NOT_TRIED)
    if reading.uses and why_not != NOT_TRIED:
        reading = read_cell(cell, namespace, why_not)
    if not ray:
        # Ray would start a cluster as soon as a dataset is made.
        reading.understood.clear()
    if not (reading.uses or reading.understood or reading.rejected_trainers or modin):
        return None
    capacity = capacity_of(ray).within(free) if reading.uses and not why_not else None
    needs = UseSizer(reading, capacity, time.monotonic() + (seconds or 0)).needs()
    sizings = _merged(cell, rehearsed.sizings, reading, needs, capacity)
    sizings |= {index: StatementSize(unknown=_MODIN) for index in modin}
    remarks = (remark for need in needs for remark in (need.strain, need.advice) if remark)
    rejected = [built_in_training.REJECTED] if reading.rejected_trainers else []
    notes = [*rehearsed.notes, *rejected, *dict.fromkeys(remarks)]
    return ClusterForecast(
        replace(rehearsed, sizings=sizings, notes=notes), reading, needs, capacity
    )


def _merged(
    cell: Cell,
    rehearsed: dict[int, StatementSize],
    reading: CellPipelines,
    needs: list[ClusterNeed],
    capacity: Capacity | None,
) -> dict[int, StatementSize]:
    sizings = dict(rehearsed)
    ours = reading.understood | {need.use.index for need in needs}
    # What the cell has kept so far: by the rehearsal's count, from the cluster, and in its store.
    level = fetched = stored = 0.0
    for index, statement in enumerate(cell.statements):
        seen = rehearsed.get(index)
        own = [need for need in needs if need.use.index == index]
        if index in ours:
            sizing = _sizing(own, level + fetched + stored * (not own), capacity)
            fetched += sum(need.driver_kept for need in own)
            if capacity and capacity.is_ours:
                stored = min(stored + sum(need.kept for need in own), capacity.store)
            sizings[index] = sizing = replace(sizing, kept=level + fetched + stored)
            if index not in reading.understood and not sizing.unknown:
                reason = "the rest of this line works on what comes from the cluster"
                sizings[index] = replace(sizing, unknown=reason, floor=True)
        elif seen and not seen.unknown:
            level = seen.kept
            more = ByteRange.within(fetched + stored, _ERROR_FACTOR)
            sizings[index] = replace(seen, peak=seen.peak + more, kept=level + more.best)
        elif index > min(ours, default=index) and isinstance(statement, _TAKE_NOTHING):
            sizings.pop(index, None)
        elif seen is None and index > min(ours, default=index):
            sizings[index] = StatementSize(unknown="it follows work on the Ray cluster")
    return sizings


def _sizing(needs: list[ClusterNeed], level: float, capacity: Capacity | None) -> StatementSize:
    causes = "; ".join(dict.fromkeys(need.cause for need in needs if need.cause))
    if reason := next((need.unknown for need in needs if need.unknown), ""):
        return StatementSize(unknown=f"{causes}; {reason}" if causes else reason)
    peak = ByteRange()
    for need in needs:
        peak = peak.at_least(
            ByteRange.within(need.driver, _ERROR_FACTOR) + _on_this_machine(need, capacity)
        )
    highest = max(needs, key=lambda need: need.heap + need.driver, default=None)
    basis = highest.basis if highest else "it only describes work for the cluster"
    return StatementSize(peak + ByteRange.within(level), basis=basis, cause=causes)


def _on_this_machine(need: ClusterNeed, capacity: Capacity | None) -> ByteRange:
    """A cluster that the kernel started counts against its limit. Any other has its own."""
    if capacity is None or not capacity.is_ours:
        return ByteRange()
    best = need.heap + min(need.store, capacity.store)
    # Idle workers and pages of the store that were used before are counted already.
    return ByteRange(best, need.least_heap / 2, best * _ERROR_FACTOR)


def _modin_statements(cell: Cell, namespace: dict[str, Any]) -> set[int]:
    if "modin" not in sys.modules and "modin" not in cell.text:
        return set()
    of_modin, found = set(), set()
    for node in ast.walk(cell.tree):
        if isinstance(node, ast.Name) and node.id in namespace:
            value = namespace[node.id]
            home = vars(value)["__name__"] if type(value) is type(sys) else type(value).__module__
            of_modin |= {node.id} if home.partition(".")[0] == "modin" else set()
    for index, statement in enumerate(cell.statements):
        if isinstance(statement, ast.Import | ast.ImportFrom):
            is_modin = re.match(r"(import|from) modin\b", ast.unparse(statement))
            bound = binds(statement)
            of_modin = of_modin | bound if is_modin else of_modin - bound
            continue
        own = (part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr))
        names = (node for part in own for node in ast.walk(part) if isinstance(node, ast.Name))
        if any(name.id in of_modin and isinstance(name.ctx, ast.Load) for name in names):
            found.add(index)
            of_modin |= binds_or_changes(statement) if not hasattr(statement, "body") else set()
    return found
