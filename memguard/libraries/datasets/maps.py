"""Sizes `Dataset.map` and `filter`: batches, output, what the function keeps, and workers."""

from __future__ import annotations

import glob
import inspect
import math
import os
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.libraries.datasets import compat
from memguard.libraries.datasets.samples import (
    Source,
    arrow_rows,
    heaviest_stretch,
    mean_bytes,
    row_bytes,
    sample_of,
    some_rows,
    source_of,
    texts_of,
)
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops import trials
from memguard.rehearsal.loops.growth import Growth
from memguard.rehearsal.loops.holders import name_of, reached_from
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.clock import Clock, Stopwatch
from memguard.rehearsal.model.details import BatchedMap, KeptState, MapBehaviour
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.model.payloads import Payload
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.pools.side_effects import ClosureSnapshot
from memguard.rehearsal.pools.workers import forked_worker, payload_of, product, spawned_worker
from memguard.sizes import format_size
from memguard.values.tables import Array
from memguard.words import count

_IN_MEMORY = {
    "num_proc": None, "keep_in_memory": True, "load_from_cache_file": False,
    "cache_file_name": None, "new_fingerprint": compat.FINGERPRINT,
}  # fmt: skip
_FIRST_ROWS, _MOST_ROWS = 8, 1024
_PROBE_BYTES = 16_000_000
_PROBE_SHARE = 0.1
# A batch that needs less is not worth a closer look.
_SLIGHT = 10_000_000
# Rows this many times the size of those that were tried are tried too.
_HEAVIER, _STRETCH_ROWS = 2, 256
_SHARDS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
# Arrow's allocator, the progress bar, and the writer.
_ANY_MAP = ByteRange(6e6, 1e6, 14e6)
# What a worker touches of datasets, dill and Arrow, and the process that relays the results.
_WORKER, _MANAGER = ByteRange(7e6, 3e6, 16e6), ByteRange(6e6, 3e6, 14e6)

# The copies of an output that stays in memory, on its way back from the workers.
_RETURNED_COPIES = ByteRange(2.5, 1.2, 4)


@dataclass(frozen=True)
class _MapTrial:
    """What a map took, and gave, on a few rows."""

    output: Any
    rows: int
    # For each row that is held at once, and whatever their number.
    row_working: float
    fixed_working: float
    # How many times larger the average row's output is than that of the rows in ``output``.
    output_ratio: float = 1


class _Mapping:
    """One call of `map` or `filter`, which can be tried on any of its rows."""

    def __init__(self, call: Call, context: RunContext) -> None:
        self.call, self.context = call, context
        method = getattr(type(call.receiver), call.name)
        try:
            bound = inspect.signature(method).bind(call.receiver, *call.args, **call.kwargs)
        except TypeError as error:
            raise CannotRehearse(f"it raised TypeError: {error}", final=True) from None
        self.given = {name: at_full_size(value) for name, value in bound.arguments.items()}
        del self.given["self"]
        self.function = self.given.get("function")
        self.source = source_of(call.receiver)
        self.batched = bool(self.given.get("batched")) or call.name == "filter"
        processes = min(self.given.get("num_proc") or 0, self.source.length)
        self.workers = int(processes if processes > 1 or compat.starts_one_worker() else 0)
        self.shard = self.source.length / max(self.workers, 1)
        size = self.given.get("batch_size" if self.batched else "writer_batch_size", 1000)
        self.at_once = min(size if size and size > 0 else math.inf, self.shard)
        self.on_disk = not self.given.get("keep_in_memory") and (
            self.source.on_disk or bool(self.given.get("cache_file_name"))
        )

    def on(self, rows: Any, **changed: Any) -> Any:
        return getattr(rows, self.call.name)(**{**self.given, **_IN_MEMORY, **changed})

    def run(self, positions: Array) -> Any:
        """Call the function as `map` would, which takes longer to set up than most batches do."""
        given, rows, result = self.given, some_rows(self.source.rows, positions), None
        columns = given.get("input_columns")
        columns = [columns] if isinstance(columns, str) else columns
        size = int(self.at_once) if given.get("batched") else 0
        places = positions.tolist()
        for number, inputs in enumerate(rows.iter(size) if size else rows):
            args = [inputs[name] for name in columns] if columns else [inputs]
            if given.get("with_indices"):
                args.append(places[number * size :][:size] if size else places[number])
            args += [0] * bool(given.get("with_rank"))
            result = self.function and self.function(*args, **given.get("fn_kwargs") or {})
        return result

    def values(self, positions: Array) -> list[Any]:
        return texts_of(self.source.rows, positions)

    def _probe(self, rows: Any, **changed: Any) -> trials.Probe:
        """Resident memory that doesn't recur without tracing is stray, and isn't extended."""
        first = trials.probe(self.context, lambda: self.on(rows, **changed))
        if not first.untraced:
            return first
        second = trials.probe(self.context, lambda: self.on(rows, **changed), objects=False)
        stray = min(max(first.passing - second.passing, 0), first.untraced)
        return trials.Probe(
            first.result, first.working - stray, first.passing - stray, first.untraced - stray
        )

    def _probe_seconds(self) -> float:
        return (self.context.clock.deadline - Clock.now()) * _PROBE_SHARE

    def measure(self, items: trials.TrialItems) -> _MapTrial:
        """Measure two batches of a few rows, and then of as many as time and memory allow."""
        seconds = self._probe_seconds()
        found: list[tuple[float, float, float]] = []
        size, first_untraced = min(_FIRST_ROWS, items.count), 0.0
        while True:
            rows, watch = some_rows(self.source.rows, items.positions(0, size)), Stopwatch()
            held = min(max(size // 2, 1) if self.at_once < self.shard else size, self.at_once)
            option = {"batch_size" if self.batched else "writer_batch_size": int(held)}
            probe = self._probe(rows, **option)
            first_untraced = first_untraced if found else probe.untraced
            found.append((held, probe.working, watch.seconds()))
            growth = min(
                4 * len(found), seconds / found[-1][2], _PROBE_BYTES / max(probe.passing, 1)
            )
            larger = int(min(size * growth, _MOST_ROWS, items.count))
            slight = probe.working / held * self.at_once < _SLIGHT and size > _FIRST_ROWS
            if larger < 2 * size or len(found) == 3 or slight:
                break
            size = larger
        (few, little, _), (many, much, _) = found[0], found[-1]
        # The first probe also copies the pages that it is the first to touch.
        little -= max(first_untraced - probe.untraced, 0)
        each = max(much - little, 0) / (many - few) if many > few else much / many
        measured = _MapTrial(probe.result, size, each, max(much - each * many, 0))
        return self._with_heavy_rows(
            measured, mean_bytes(self.source.rows, items.positions(0, size))
        )

    def _with_heavy_rows(self, measured: _MapTrial, tried: float) -> _MapTrial:
        """Correct a measurement for the dataset's largest rows.

        The largest batch decides the peak. Memory is taken to follow the size of the rows.
        """
        dataset = self.source.rows
        stretch, average = heaviest_stretch(dataset, int(min(self.at_once, _STRETCH_ROWS)))
        heavy, few = mean_bytes(dataset, stretch), stretch[:_FIRST_ROWS]
        probed = mean_bytes(dataset, few)
        if min(heavy, probed) <= tried * _HEAVIER:
            return measured
        watch, base, base_bytes = Stopwatch(), measured.fixed_working, 0.0
        probe = self._probe(some_rows(dataset, few))
        # An allocator's next block is a large part of what a few rows take.
        growth = min(self._probe_seconds() / watch.seconds(), _PROBE_BYTES / max(probe.passing, 1))
        if growth >= 2 and len(stretch) > len(few):
            base, base_bytes = probe.working, len(few) * probed
            few = stretch[: int(len(few) * growth)]
            probe, probed = self._probe(some_rows(dataset, few)), mean_bytes(dataset, few)
        each = max(probe.working - base, 0) / max(len(few) * probed - base_bytes, probed) * heavy
        light, made = (
            row_bytes(output) * len(output) / given if len(output) else 0
            for output, given in ((measured.output, measured.rows), (probe.result, len(few)))
        )
        share = max(average - tried, 0) / max(probed - tried, 1)
        ratio = 1 + share * (made / light - 1) if light else 1
        return replace(
            measured, row_working=max(each, measured.row_working), output_ratio=max(ratio, 1)
        )

    def ignores_batches(self, items: trials.TrialItems) -> bool:
        """Whether rows come out the same when they are batched otherwise."""
        if not self.given.get("batched"):
            return True
        if self.given.get("drop_last_batch"):
            return False
        # One row comes twice, for a function that looks for duplicates.
        positions = items.positions(0, min(7, items.count))
        rows = some_rows(self.source.rows, np.append(positions, positions[0]))
        whole, split = (self.on(rows, batch_size=size) for size in (len(rows), 1))
        one, other = (arrow_rows(part, np.arange(len(part))) for part in (whole, split))
        # Texts that are joined into blocks may give none from so few rows, which shows nothing.
        return bool(one.equals(other)) and (len(whole) > 0 or self.call.name == "filter")


def map_or_filter(call: Call, context: RunContext) -> Any:
    mapping = _Mapping(call, context)
    source, function = mapping.source, mapping.function
    if inspect.iscoroutinefunction(function):
        raise CannotRehearse("its function awaits results")
    if not len(source.rows):
        return call.receiver
    if _may_be_cached(mapping):
        context.mark_rest_as_guessed()
        context.log.note("A map whose result is already in the cache takes no memory at all.")
    items = trials.TrialItems(len(source.rows), mapping.shard, mapping.run, mapping.values)
    with trials.apart(context):
        around = ClosureSnapshot(function)
    growth = trials.growth_of(context, call.site, function, items)
    with trials.apart(context):
        measured = mapping.measure(items)
        key = ("behaviour", context.sites[call.site])
        if key not in context.config.passes:
            ignores_batches = context.tracing.run(False, mapping.ignores_batches, items)
            context.config.passes[key] = MapBehaviour(
                ignores_batches, around.changed(), around.drew_random()
            )
    output = measured.output
    length = source.length * len(output) / measured.rows
    error_factor = 1 if len(output) == measured.rows else 1 + 2 / math.sqrt(len(output) + 1)
    if call.name == "filter":
        output, size, error_factor = (
            output if len(output) else source.rows,
            length * 8,
            error_factor * 1.1,
        )
    else:
        size = row_bytes(output) * length * measured.output_ratio if len(output) else 0
    on_disk = mapping.on_disk or (call.name == "filter" and source.on_disk)
    result = sample_of(Source(output, max(length, 1), on_disk), context, error_factor)
    made, behaviour = ByteRange.within(size, 1.05 * error_factor), context.config.passes[key]
    context.log.observe(
        call, None, _count_memory(mapping, growth, measured, made, result, behaviour)
    )
    return result


def _count_memory(
    mapping: _Mapping,
    growth: Growth,
    measured: _MapTrial,
    output: ByteRange,
    result: Any,
    behaviour: MapBehaviour,
) -> BatchedMap:
    """Count the map's memory, and describe it for the rewrites."""
    context, workers, name = mapping.context, mapping.workers, name_of(mapping.function)
    processes = max(workers, 1)
    state = growth.after(mapping.shard)
    batch = ByteRange.within(measured.row_working * mapping.at_once, 1.25)
    working = batch + ByteRange.within(measured.fixed_working)
    held = ByteRange() if mapping.on_disk else output
    filling = ByteRange(*map(_while_doubling, (held.best, held.low, held.high))) - held
    started = copies = ByteRange()
    if workers:
        started, copies = _workers(mapping, held)
        filling = ByteRange()
    peak = (state + working).times(processes) + held + filling + started + copies + _ANY_MAP
    each = f"in each of {workers} workers" if workers > 1 else "in all"
    option = "batch_size" if mapping.batched else "writer_batch_size"
    causes = {
        "state": (
            state.best * processes,
            f"{growth.cause(name)}: {format_size(state.best)} {each}",
        ),
        "batch": (
            working.best * processes,
            f"{count(mapping.at_once)} rows are held at once (`{option}`): "
            f"{format_size(working.best)} {each}",
        ),
        "output": (held.best * 1.5, f"its output of {format_size(held.best)} stays in memory"),
        "copies": (copies.best, f"data in memory is pickled to and from {workers} workers"),
        "started": (started.best, f"{workers} workers each copy a part of the kernel"),
    }
    largest = max(causes, key=lambda cause: causes[cause][0])
    context.add_working_memory(peak, causes[largest][1], growth.basis(mapping.source.length))
    context.ledger.add_unseen(held, result)
    if not workers:
        context.ledger.add_unseen(state)
    return BatchedMap(
        cause=largest,
        state=KeptState(growth.holder, growth.kind, causes["state"][0], plain_results=True),
        behaviour=behaviour,
        batch_bytes=causes["batch"][0],
        start_bytes=started.best,
        workers=workers,
        rows=mapping.source.length,
        at_once=mapping.at_once,
        batch_option=option,
        on_disk=mapping.on_disk,
        starts_one_worker=compat.starts_one_worker(),
        state_by_shards={n: growth.after(mapping.shard / n).high * processes for n in _SHARDS},
    )


def _while_doubling(size: float) -> float:
    """The peak of a buffer that grows to that size.

    Arrow's buffer is there twice whenever it passes a power of two.
    """
    return max(size, math.ldexp(2, int(math.log2(size)))) if size >= 1 else 0


def _workers(mapping: _Mapping, held: ByteRange) -> tuple[ByteRange, ByteRange]:
    """What starting the workers takes, and what is copied to and from them."""
    context, workers = mapping.context, mapping.workers
    given = payload_of(mapping.function, context) + payload_of(
        mapping.given.get("fn_kwargs"), context
    )
    reached = list(reached_from({"": mapping.function}).values())
    if sys.modules["multiprocess"].get_start_method(allow_none=True) == "spawn":
        each = spawned_worker(reached, ("datasets",))
        given += sum((payload_of(value, context) for value in reached[1:]), Payload())
    else:
        each = forked_worker(reached) + _WORKER
    if not mapping.source.on_disk:
        given += Payload(row_bytes(mapping.source.rows) * mapping.shard)
    sent = ByteRange.within(given.rebuilt * workers + given.in_transit, 1.5)
    returned = product(held, _RETURNED_COPIES)
    return each.times(workers) + _MANAGER, sent + returned


def _may_be_cached(mapping: _Mapping) -> bool:
    """Whether the result may be in the cache.

    Only the real function and variables give the name of the cache's file.
    """
    wanted = mapping.given.get("load_from_cache_file")
    if not (sys.modules["datasets"].is_caching_enabled() if wanted is None else wanted):
        return False
    if named := mapping.given.get("cache_file_name"):
        return bool(glob.glob(glob.escape(os.path.splitext(named)[0]) + "*"))
    own = {file["filename"] for file in mapping.source.rows.cache_files}
    folders = (glob.escape(os.path.dirname(path)) for path in sorted(own)[:1])
    return any(set(glob.glob(os.path.join(folder, "cache-*.arrow"))) - own for folder in folders)
