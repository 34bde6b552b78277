"""Follows a Ray Data plan from its sources, and measures a few tasks of each operator."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from memguard.libraries.ray import compat
from memguard.libraries.ray.compat import Measure, Operator, Piece, PlanPart, ProbeError

_MOST_TASKS = 3
# A source with few tasks may have all its data in one, so that is cut short early.
_BLOCKS_OF_A_LONG_TASK, _BLOCKS_OF_A_TASK = 3, 12
# A task's heap holds for inputs up to this many times the size of those that it was tried on.
_ALIKE = 1.3
_MOST_BUNDLED = 1000


@dataclass(frozen=True)
class OperatorOutput:
    """What an operator puts out over the whole run. Figures are ``None`` where unknown."""

    samples: Sequence[Piece] = ()
    total: float | None = None
    rows: float | None = None
    block: float | None = None
    schema: Any = None
    row: float = 0
    # Why there are no samples.
    lacking: str = ""


@dataclass(frozen=True)
class ProbedStage:
    """One stage, before it is set against a cluster."""

    name: str
    flow: OperatorOutput
    basis: str
    heap: int | None = None
    largest_block: float | None = None
    # Set for a stage whose tasks stream. The others hold ``held`` for as long as the run lasts.
    operator: Operator | None = None
    held: float | None = None
    task_count: float = math.inf
    blocks_a_task: float = 1
    # What one task is given, which stays in the store while it runs.
    given: float = 0
    # Stages that come before one that needs all its input don't run beside those after it.
    phase: int = 0


@dataclass
class PlanProber:
    """Measures the stages of a plan, from its sources on.

    ``stand_ins`` gives, for a source that is only a sample, how many times more there is.
    """

    context: Any
    deadline: float
    stand_ins: Mapping[int, float] = field(default_factory=dict)
    stages: list[ProbedStage] = field(default_factory=list)
    _phase: int = 0

    def follow(self, part: PlanPart) -> OperatorOutput:
        inputs = [self.follow(each) for each in part.inputs]
        if part.kind == "stored":
            return self._stored(part)
        if part.kind == "union":
            return _joined(inputs)
        if part.kind != "maps":
            return self._barrier(part, _joined(inputs))
        flow = inputs[0] if inputs else OperatorOutput()
        for operator in compat.operators_of(part, self.context, self.deadline):
            if operator.row_limit is not None:
                flow = _limited(flow, operator.row_limit)
            else:
                flow = self._add(self._streaming(operator, flow))
        return flow

    def _add(self, stage: ProbedStage) -> OperatorOutput:
        self.stages.append(replace(stage, phase=self._phase))
        return stage.flow

    def _stored(self, part: PlanPart) -> OperatorOutput:
        times = self.stand_ins.get(id(part.steps[0]), 1)
        sizes = [(block.size or 0) * times for block in part.blocks] or [0]
        rows = sum(block.rows or 0 for block in part.blocks) * times
        flow = OperatorOutput(
            _chosen(part.blocks), sum(sizes), rows, sum(sizes) / len(sizes), part.schema
        )
        flow = replace(flow, row=sum(sizes) / max(rows, 1))
        basis = "all of it is in the object store"
        return self._add(ProbedStage(part.name, flow, basis, 0, max(sizes), held=flow.total))

    def _barrier(self, part: PlanPart, flow: OperatorOutput) -> OperatorOutput:
        # Its input and its output are both in the store, until the last task has run.
        held = None if flow.total is None else 2 * flow.total
        if part.kind == "combining":
            held, flow = flow.total, OperatorOutput(lacking=f"it follows `{part.name}`")
        elif part.block_count:
            flow = replace(flow, block=flow.total and flow.total / part.block_count)
        if part.name == "RandomizeBlocks":
            held = flow.total
        basis = "it holds all of its input before it gives a row; its tasks weren't tried"
        self._add(ProbedStage(part.name, flow, basis, None, flow.block, held=held))
        self._phase += 1
        return flow

    def _streaming(self, operator: Operator, before: OperatorOutput) -> ProbedStage:
        if operator.reads == [] or (operator.reads is None and before.rows == 0):
            empty = OperatorOutput((), 0, 0, 0)
            return ProbedStage(
                operator.name, empty, "it has no input", 0, 0, operator, task_count=0
            )
        try:
            if operator.reads is not None:
                return self._read(operator, operator.reads)
            if not before.samples:
                raise ProbeError(before.lacking or "the inputs that were tried gave it no rows")
            return self._map(operator, before)
        except ProbeError as error:
            flow = OperatorOutput(
                lacking=before.lacking or f"it follows `{operator.name}`, which is unknown"
            )
            return ProbedStage(operator.name, flow, str(error), operator=operator)

    def _read(self, operator: Operator, reads: list[Piece]) -> ProbedStage:
        chosen = _chosen(reads)
        most = _BLOCKS_OF_A_TASK if len(reads) > 2 * _MOST_TASKS else _BLOCKS_OF_A_LONG_TASK
        tasks = [[piece.content] for piece in chosen]
        results = compat.probe(operator, self.context, tasks, most, self.deadline)
        measures = [measure for _, measure in results]
        times = None
        if all(measure.complete for measure in measures):
            times = _times(reads, chosen)
        elif all(read.rows for read in reads) and (seen := sum(m.rows for m in measures)):
            times = max(1, sum(read.rows or 0 for read in reads) / seen)
        return _probed(operator, results, times, len(reads))

    def _map(self, operator: Operator, before: OperatorOutput) -> ProbedStage:
        least = min(operator.least_rows, before.rows or math.inf)
        bundles = [_bundle(before.samples, first, least) for first in range(len(before.samples))]
        tasks = [[piece.content for piece in bundle] for bundle in bundles]
        results = compat.probe(operator, self.context, tasks, _BLOCKS_OF_A_TASK, self.deadline)
        given = [sum(piece.size or 0 for piece in bundle) for bundle in bundles]
        typical = max(before.block or 0, sum(given) / len(given), 1)
        count = math.ceil(before.total / typical) if before.total else math.inf
        complete = all(measure.complete for _, measure in results)
        times = before.total / max(sum(given), 1) if before.total and complete else None
        stage = replace(_probed(operator, results, times, count), given=typical)
        if (larger := typical / max(*given, 1)) < _ALIKE:
            return stage
        most = self.context.target_max_block_size or math.inf
        block = min((stage.largest_block or 0) * larger, max(most, stage.largest_block or 0))
        basis = f"tried only on blocks {larger:,.1f} times smaller than its own"
        flow = replace(stage.flow, block=block)
        return replace(stage, flow=flow, basis=basis, heap=None, largest_block=block)


def _probed(
    operator: Operator, results: list[tuple[Any, Measure]], times: float | None, count: float
) -> ProbedStage:
    """``times`` is how many times more the whole run puts out than the tasks that were tried."""
    measures = [measure for _, measure in results]
    sizes = [size for measure in measures for size in measure.sizes] or [0]
    # A task's last block is what was left over. Its first is like most of the bytes.
    samples = [
        Piece(ref, m.sizes[0], round(m.rows * m.sizes[0] / sum(m.sizes)))
        for ref, m in results
        if m.rows and sum(m.sizes)
    ]
    flow = OperatorOutput(
        samples,
        total=None if times is None else sum(sizes) * times,
        rows=None if times is None else sum(measure.rows for measure in measures) * times,
        block=sum(sizes) / len(sizes),
        schema=next((measure.schema for measure in measures if measure.rows), None),
        row=sum(sizes) / max(sum(measure.rows for measure in measures), 1),
    )
    of_all = f" of its {count:,.0f}" if count < math.inf else ""
    basis = f"measured on {len(measures)}{of_all} task{'s' * (count > 1)}"
    if not all(measure.complete for measure in measures):
        basis += f", for the first {max(len(measure.sizes) for measure in measures)} blocks"
    heap = max(measure.heap or 0 for measure in measures) or None
    if heap is None:
        basis += "; Ray measures a task's heap only on Linux"
    blocks = len(sizes) / len(measures)
    return ProbedStage(operator.name, flow, basis, heap, max(sizes), operator, None, count, blocks)


def _chosen(pieces: Sequence[Piece]) -> list[Piece]:
    """A few that are spread out, and the largest; never more than half of several."""
    wanted = max(1, min(_MOST_TASKS, len(pieces) // 2))
    by_size = sorted(pieces, key=lambda piece: piece.size or 0)
    spread = [by_size[len(pieces) * (2 * n + 1) // (2 * wanted)] for n in range(wanted - 1)]
    return [*spread, *by_size[-1:]]


def _times(every: Sequence[Piece], chosen: Sequence[Piece]) -> float:
    """By rows if the source knows them, else by its own idea of bytes, else by tasks."""
    for weight in (lambda p: p.rows, lambda p: p.size):
        if all(weight(piece) is not None for piece in every) and sum(map(weight, chosen)):
            return float(sum(map(weight, every)) / sum(map(weight, chosen)))
    return len(every) / len(chosen)


def _bundle(samples: Sequence[Piece], first: int, least_rows: float) -> list[Piece]:
    """Ray gives a task enough blocks for a whole batch. The samples stand in for them in turn."""
    bundle, rows = [], 0
    for piece in itertools.islice(itertools.cycle(samples), first, first + _MOST_BUNDLED):
        bundle.append(piece)
        rows += piece.rows or 1
        if rows >= least_rows:
            break
    return bundle


def _limited(flow: OperatorOutput, rows: int) -> OperatorOutput:
    sampled = sum(piece.rows or 0 for piece in flow.samples)
    if not sampled or (flow.rows is not None and flow.rows <= rows):
        return flow
    total = rows * sum(piece.size or 0 for piece in flow.samples) / sampled
    return replace(flow, total=total, rows=rows, block=min(flow.block or total, total))


def _joined(flows: Sequence[OperatorOutput]) -> OperatorOutput:
    def added(figures: list[Any]) -> Any:
        return None if None in figures else sum(figures)

    lacking = next((flow.lacking for flow in flows if flow.lacking), "")
    return OperatorOutput(
        () if lacking else [piece for flow in flows for piece in flow.samples[-_MOST_TASKS:]],
        total=added([flow.total for flow in flows]),
        rows=added([flow.rows for flow in flows]),
        block=None if lacking else max(flow.block or 0 for flow in flows),
        schema=flows[0].schema,
        row=max(flow.row for flow in flows),
        lacking=lacking,
    )
