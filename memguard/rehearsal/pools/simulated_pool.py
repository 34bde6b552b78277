"""Runs a pool's tasks one by one in the rehearsal, and counts them as running side by side."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from memguard.host import allocators
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.holders import name_of, reached_from
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.model.details import PoolUse, StartMethod
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.payloads import Payload
from memguard.rehearsal.model.placeholders import StandIn
from memguard.rehearsal.pools import workers as costs
from memguard.rehearsal.pools.side_effects import ClosureSnapshot, checksums
from memguard.rehearsal.pools.workers import TaskChunk, payload_of
from memguard.sizes import format_size
from memguard.values.tables import CONTAINERS, shape_of, tables_in
from memguard.words import count

_WEIGHED_TASKS = 8
_LIGHT = 1_000_000
# A quick task makes few calls, each short on a sample.
_FEW_CALLS, _SHORT_CALL = 60, 0.004
_WORTH_SHARING = 1_000_000

# The helper process that workers have unless they are forked.
_HELPER = ByteRange.within(12e6, 1.5)
# The share of the next task's pickle that the kernel holds at the worst moment.
_SENDING = ByteRange(0.45, 0.25, 0.85)


class Task(StandIn):
    """What `map` calls for each item. Without a function, the item is joblib's triple."""

    def __init__(self, pool: SimulatedPool, function: Any, chunk: float, *, star: bool) -> None:
        self.pool, self.function, self._chunk, self._star = pool, function, chunk, star

    def __call__(self, item: Any) -> Any:
        if self.function is None:
            return self.pool.run(*item)
        return self.pool.run(self.function, tuple(item) if self._star else (item,), {}, self._chunk)


class SimulatedPool:
    """Stands for a pool's workers, and counts what they take to start and for their tasks."""

    def __init__(self, context: RunContext, call: Call, workers: int, start: StartMethod) -> None:
        self.context, self.workers, self.start = context, int(workers), start
        # Where the cell last called the pool.
        self.site = call.site
        # joblib puts large arrays in shared memory, once for all workers.
        self.maps_arrays = False
        self.tasks_each: int | None = None
        self._started = start in ("running", "thread")
        self._use = PoolUse(start)
        self._tasks = 0
        self._previous: tuple[Any, ...] = ()
        self._weighed: list[tuple[Payload, Payload]] = []
        self._shared = Payload()
        self._quick = self._light = self._makes_containers = False
        self._left = self._left_held = ByteRange()
        self._heap = allocators.small_objects() if start == "fork" else 0
        self._initial = self._starting = ByteRange()
        context.log.observe(replace(call, args=(), kwargs={}), None, self._use)

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Call a function as the cell would."""
        site = self.site
        return self.context.tracing.run(
            True, lambda: self.context.call(site, function, *args, **kwargs)
        )

    def listed(self, iterable: Any) -> Any:
        return iterable if shape_of(iterable) is not None else self.call(list, iterable)

    def each(self, function: Any, items: Any, chunk: float, *, star: bool = False) -> Iterator[Any]:
        self._tasks, self._weighed = 0, []
        results: Iterator[Any] = self.call(map, Task(self, function, chunk, star=star), items)
        return results

    def gather(self, results: Iterator[Any]) -> Any:
        """All the results, as copies in the kernel. What the workers have freed stays theirs."""
        before = self.context.growth()
        gathered = self.call(list, results)
        if self.start != "thread":
            copies = (
                payload_of(gathered, self.context).rebuilt - (self.context.growth() - before).best
            )
            self.context.ledger.add_unseen(ByteRange.within(max(copies, 0), 1.2), gathered)
            more = (self._left - self._left_held).at_least(ByteRange())
            self._left_held += more
            self.hold(more, "the workers hold on to what they used for their tasks")
        return gathered

    def hold(self, amount: ByteRange, cause: str) -> None:
        """Count memory that is taken until the pool ends."""
        self.context.ledger.add_unseen(amount, self.holder)
        self.context.add_working_memory(
            ByteRange(), cause, "what its workers are known to take", amount.best
        )

    @property
    def holder(self) -> object:
        """The object whose end frees the workers' memory. None for workers that stay."""
        return None if self.start in ("loky", "running") else self

    def prepare(self, initializer: Any, arguments: Any) -> None:
        if initializer is None:
            return
        before = self.context.growth()
        self.call(initializer, *arguments)
        if self.start != "thread":
            self._initial = (self.context.growth() - before).at_least(ByteRange())
            sent = 0 if self.start == "fork" else payload_of(tuple(arguments), self.context).rebuilt
            copies = self._initial.times(self.workers - 1) + ByteRange.within(sent * self.workers)
            self.hold(copies, f"each of {self.workers} workers runs `{name_of(initializer)}`")

    def dismiss(self) -> None:
        self.context.ledger.drop_unseen(id(self))
        self.context.ledger.add_unseen(ByteRange() - self._initial)
        self._initial, self._previous = ByteRange(), ()

    def _begin(self, function: Any, operands: tuple[Any, ...]) -> None:
        self._started = True
        if self.start == "fork":
            each = costs.forked_worker([])
        else:
            reached = reached_from({name_of(function): function})
            libraries = ("joblib", "numpy") if self.start == "loky" else ()
            each = costs.spawned_worker([*reached.values(), *operands], libraries)
        helper = ByteRange() if self.start == "fork" else _HELPER
        cause = f"{self.workers} workers take about {format_size(each.best)} each to start"
        self._starting = each.times(self.workers) + helper
        self.hold(self._starting, cause)

    def run(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], chunk: float = 1,
        *, alone: bool = False,
    ) -> Any:  # fmt: skip
        """Run one task. ``chunk`` of them travel to a worker together."""
        context, log = self.context, self.context.log
        operands = (function, *args, *kwargs.values())
        if not self._started:
            self._begin(function, operands)
        self._tasks += 1
        for first in context.meter.first_rounds[-2:] if self.start != "thread" else ():
            first.ran_apart(self.workers, (self.tasks_each or math.inf) * chunk, self.holder)
        weighs = self._tasks <= _WEIGHED_TASKS
        if not weighs and self._light and self._tasks & (self._tasks - 1):
            return self.call(function, *args, **kwargs)
        marks = (checksums(operands), ClosureSnapshot(function)) if self._tasks == 1 else None
        before, outer, log.recent_peak = context.growth(), log.recent_peak, ByteRange()
        began, calls = Clock.now(), context.meter.calls_begun
        result = self.call(function, *args, **kwargs)
        seconds, calls = Clock.now() - began, context.meter.calls_begun - calls
        working = (log.recent_peak.at_least(context.growth()) - before).at_least(ByteRange())
        log.recent_peak = log.recent_peak.at_least(outer)
        if marks is not None:
            given, around = marks
            # A pool may be given several functions.
            self._use.changes_arguments |= given != checksums(operands)
            self._use.changes_shared |= bool(around.changed()) or around.drew_random()
        if weighs:
            self._quick = calls < _FEW_CALLS and seconds < _SHORT_CALL * (calls + 1)
            self._light = working.high < _LIGHT and (self._light or self._tasks <= 2)
            self._weigh(operands, result)
        tasks = max(self._tasks, context.loop_lengths[-1] if context.loop_lengths else 1)
        chunks = 1 if alone else math.ceil(tasks / chunk)
        extra, cause = self._at_once(working, chunk, chunks)
        # The first task doesn't show which of its arguments the others share.
        if self._tasks > 1 or chunks == 1 or tasks == 1:
            log.reach(before + extra)
        if weighs and (self._tasks > 1 or tasks == 1):
            busy, taken = min(self.workers, chunks), (extra + self._starting).best
            overhead = taken - costs.side_by_side(working, busy).best
            self._use.busy, self._use.taken, self._use.overhead = busy, taken, overhead
            log.explain(extra.best, cause, f"tried on the first of {count(tasks)} tasks")
        return result

    def _weigh(self, operands: tuple[Any, ...], result: Any) -> None:
        """Note the size of a task's arguments and result.

        What is the same object as in the last task is sent once for each chunk.
        """
        sizes = [payload_of(value, self.context) for value in operands]
        same = [new is old for new, old in zip(operands, self._previous, strict=False)]
        same = same if len(same) == len(operands) else [True] * len(operands)
        self._previous = operands
        self._shared = sum(itertools.compress(sizes, same), Payload())
        own = sum((size for size, it in zip(sizes, same, strict=True) if not it), Payload())
        self._makes_containers = isinstance(result, CONTAINERS) and not any(tables_in(result))
        self._weighed[: self._tasks == 2] = []
        self._weighed.append((own, payload_of(result, self.context)))
        if self._tasks > 1:
            places = [
                n for n, size in enumerate(sizes) if size.rebuilt > _WORTH_SHARING and same[n]
            ]
            self._use.sent_to_all = places

    def _at_once(self, working: ByteRange, chunk: float, chunks: int) -> tuple[ByteRange, str]:
        """What all the workers, and the sending, add to the kernel's memory at the worst moment."""
        busy = min(self.workers, chunks)
        own, made = (
            sum(part, Payload()).times(1 / len(part)) for part in zip(*self._weighed, strict=True)
        )
        # Results that the rehearsal already has, and the real pool is still working on.
        early = ByteRange.within(made.rebuilt * min(self._tasks - 1, busy - 1))
        each = f"each of {busy} workers needs about {format_size(working.best)} for its task"
        if self.start == "thread":
            return costs.side_by_side(working, busy) - early, each if busy > 1 else ""
        sent, made = self._shared + own.times(chunk), made.times(chunk)
        self._use.sent = sent.rebuilt
        mapped = ByteRange()
        if self.maps_arrays:
            # They stay until the call ends.
            mapped = ByteRange.within(self._shared.buffers + own.buffers * max(self._tasks, busy))
            sent = Payload(0, sent.objects)
        load = TaskChunk(sent, made, working, self._quick)
        piled_up = made.objects * chunks / busy * self._makes_containers
        collected = costs.copied_by_collection(self._heap, piled_up).times(busy)
        self._left = load.left_in_worker().times(busy) + collected
        sending = _SENDING.times(sent.in_transit)
        total = load.in_workers(busy) + sending + mapped + collected - early - self._left_held
        if sent.rebuilt * 2 > working.best and sent.rebuilt > made.rebuilt:
            each = (
                f"{format_size(sent.rebuilt)} of arguments is pickled for each task, and rebuilt "
                f"in each of {busy} workers"
            )
        elif made.rebuilt + made.in_transit > working.best:
            each = f"results of {format_size(made.rebuilt)} are pickled in each of {busy} workers"
        return total, each
