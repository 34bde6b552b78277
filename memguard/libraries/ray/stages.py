"""``stages()``: what each stage of a Ray Data pipeline takes, against what the cluster has."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from memguard import settings
from memguard.libraries.ray import compat
from memguard.libraries.ray.capacity import Capacity, capacity_of
from memguard.libraries.ray.compat import ProbeError
from memguard.libraries.ray.flows import OperatorOutput, PlanProber, ProbedStage
from memguard.libraries.ray.usage import connection
from memguard.records import Stage, Stages

NOT_CONNECTED = "Ray isn't connected, and memguard starts no cluster: call `ray.init()` first"
# Ray Data holds its stages back at this share of the store, unless it is given a limit.
_RAYS_SHARE = 0.5
# A running task may get this many blocks ahead of the executor.
_UNREAD_BLOCKS = 2
# Besides those that it prefetches, a consumer has the block that it uses and one on its way.
_CONSUMED_BLOCKS = 2


@dataclass(frozen=True)
class PipelineMeasurement:
    """A pipeline's stages as they were measured, and what comes out at its end."""

    probed: Sequence[ProbedStage]
    flow: OperatorOutput
    capacity: Capacity
    # What Ray Data allows itself of the store, and of the CPUs.
    store_limit: float = math.inf
    cpu_limit: float = math.inf


def stages(dataset: Any, *, seconds: float = 120) -> Stages:
    """Size each stage of a Ray Data pipeline, from up to three of its tasks.

    Those tasks run on the cluster, with your functions. The rest of the pipeline doesn't, nor does
    any write. A stage that hasn't been measured after ``seconds`` is unknown.
    """
    if not is_dataset(dataset):
        raise TypeError(f"stages() takes a ray.data.Dataset, not {type(dataset).__name__}.")
    seconds = settings.parse_seconds(seconds, "seconds")
    if not (ray := connection()):
        raise RuntimeError(f"{NOT_CONNECTED}.")
    return against_cluster(
        measure_pipeline(dataset, capacity_of(ray), time.monotonic() + seconds, {})
    )


def is_dataset(value: object) -> bool:
    kind = getattr(sys.modules.get("ray.data"), "Dataset", None)
    return kind is not None and issubclass(type(value), kind)


def why_unknown(ray: Any) -> str:
    if compat.is_known(ray):
        return ""
    known = f"{compat.KNOWN_VERSIONS[0]} to {compat.KNOWN_VERSIONS[-1]}"
    return f"memguard can read the plans of Ray {known}, and this is Ray {ray.__version__}"


def measure_pipeline(
    dataset: Any, capacity: Capacity, deadline: float, stand_ins: Mapping[int, float]
) -> PipelineMeasurement:
    if reason := why_unknown(connection()):
        return PipelineMeasurement(
            [ProbedStage("Dataset", OperatorOutput(), reason)], OperatorOutput(), capacity
        )
    with compat.settings_of(dataset.context) as context:
        prober = PlanProber(context, deadline, stand_ins)
        try:
            flow = prober.follow(compat.parts_of(dataset))
        except Exception as error:
            reason = f"its plan couldn't be read ({type(error).__name__}: {str(error)[:200]})"
            reason, flow = str(error) if isinstance(error, ProbeError) else reason, OperatorOutput()
            prober.stages.append(ProbedStage("The rest", flow, reason))
    limits = context.execution_options.resource_limits
    store_limit = min(limits.object_store_memory, capacity.store * _RAYS_SHARE)
    # The samples are blocks in the store, which must not outlive this call.
    probed = [replace(each, flow=replace(each.flow, samples=())) for each in prober.stages]
    return PipelineMeasurement(probed, replace(flow, samples=()), capacity, store_limit, limits.cpu)


def against_cluster(found: PipelineMeasurement, prefetched_rows: float = 0) -> Stages:
    """``prefetched_rows`` are those that the consumer fetches ahead of the batch that it uses."""
    phases: dict[int, list[tuple[ProbedStage, Stage]]] = {}
    result = Stages()
    for each, after in itertools.zip_longest(found.probed, found.probed[1:]):
        tasks = _tasks_at_once(each, found)
        store = each.held
        if each.operator and each.flow.block is not None:
            beside = sum(bool(o.operator) and o.phase == each.phase for o in found.probed)
            consumed = _CONSUMED_BLOCKS * each.flow.block + prefetched_rows * each.flow.row
            if after:
                consumed = after.given * _tasks_at_once(after, found)
            store = _steady_store(each, tasks, found.store_limit / beside, consumed)
        sizes = (each.heap, each.largest_block, store, each.flow.total)
        heap, output, held, total = (None if size is None else round(size) for size in sizes)
        result.append(Stage(each.name, heap, output, held, tasks, total, each.basis))
        phases.setdefault(each.phase, []).append((each, result[-1]))
    result.heap = max(_heap_together(phase, found) for phase in phases.values())
    result.store = max(_store_together(number, phases) for number in phases)
    result.memory, result.object_store = found.capacity.memory, found.capacity.store
    return result


def _tasks_at_once(stage: ProbedStage, found: PipelineMeasurement) -> int:
    if stage.operator is None:
        return 0
    asks, has = stage.operator.options, found.capacity
    room = {"num_cpus": min(has.cpus, found.cpu_limit), "num_gpus": has.gpus, "memory": has.memory}
    slots = [amount / asks[name] for name, amount in room.items() if asks.get(name)]
    most = min(stage.operator.most_tasks, stage.task_count, *slots or [has.cpus])
    return max(int(most), 1) if stage.task_count else 0


def _steady_store(stage: ProbedStage, tasks: int, share: float, consumed: float) -> float:
    """Ray's limit is soft: tasks that have started finish their blocks, whatever it says."""
    block = stage.flow.block or 0
    in_flight = tasks * min(_UNREAD_BLOCKS, stage.blocks_a_task) * block
    held = max(share, in_flight + consumed) + tasks * block
    return held if stage.flow.total is None else min(held, stage.flow.total)


def _heap_together(phase: list[tuple[ProbedStage, Stage]], found: PipelineMeasurement) -> int:
    """Every stage has a worker, and at worst the heaviest have the other CPUs."""
    stages = sorted((s for _, s in phase if s.heap and s.tasks), key=lambda s: -(s.heap or 0))
    spare = max([int(min(found.capacity.cpus, found.cpu_limit)), *(s.tasks for s in stages)])
    spare, heap = max(0, spare - len(stages)), 0
    for stage in stages:
        more = min(spare, stage.tasks - 1)
        spare, heap = spare - more, heap + (stage.heap or 0) * (1 + more)
    return heap


def _store_together(number: int, phases: dict[int, list[tuple[ProbedStage, Stage]]]) -> int:
    own = [(each, stage.store or 0) for each, stage in phases[number]]
    if number < max(phases) or (own[-1][0].held is not None and len(own) > 1):
        # What the stages before it put out is what the last one holds.
        own = [pair for pair in own[:-1] if pair[0].held is not None] + own[-1:]
    carried = phases[number - 1][-1][1].total or 0 if number else 0
    return carried + sum(store for _, store in own)
