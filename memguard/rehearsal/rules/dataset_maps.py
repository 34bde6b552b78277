"""`Dataset.map` and `filter`: working memory, output, what the function keeps, and workers."""

from __future__ import annotations

import glob
import inspect
import math
import os
import sys
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.rehearsal.anatomy import Array
from memguard.rehearsal.calls import Call
from memguard.rehearsal.clock import Clock, Stopwatch
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.numbers import at_full_size
from memguard.rehearsal.parallel.side_effects import Surroundings
from memguard.rehearsal.parallel.workers import FORK, Payload, payload_of, spawned_worker
from memguard.rehearsal.repeats import trials
from memguard.rehearsal.repeats.growth import Growth
from memguard.rehearsal.repeats.holders import is_pipeline, name_of, reached_from
from memguard.rehearsal.samples.dataset_models import (
    FINGERPRINT,
    Source,
    arrow_rows,
    heaviest_stretch,
    mean_bytes,
    model_of,
    row_bytes,
    some_rows,
    source_of,
    texts_of,
)
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count
from memguard.sizes import format_size

_IN_MEMORY = {
    "num_proc": None, "keep_in_memory": True, "load_from_cache_file": False,
    "cache_file_name": None, "new_fingerprint": FINGERPRINT,
}  # fmt: skip
_FIRST_ROWS, _MOST_ROWS = 8, 1024
_PROBE_BYTES = 12_000_000
_PROBE_SHARE = 0.1
# A batch that needs less is not worth a closer look.
_SLIGHT = 10_000_000
# Rows this many times the size of those that were tried are tried too.
_HEAVIER, _STRETCH_ROWS = 2, 256
_SHARDS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256)
# Arrow's allocator, the progress bar, and the writer.
_ANY_MAP = Amount(6e6, 1e6, 14e6)
# What a worker touches of datasets, dill and Arrow, and the process that relays the results.
_WORKER, _MANAGER = Amount(7e6, 3e6, 16e6), Amount(6e6, 3e6, 14e6)
# spaCy writes all over its tables and the heap's free blocks, which copies their pages.
_PIPELINE = Amount(12e6, 4e6, 18e6)


@dataclass(frozen=True)
class _Measured:
    output: Any
    rows: int
    # For each row that is held at once, and whatever their number.
    row_working: float
    fixed_working: float
    # How many times larger the average row's output is than that of the rows in ``output``.
    output_ratio: float = 1


class _Mapping:
    def __init__(self, call: Call, stage: Stage) -> None:
        self.call, self.stage = call, stage
        method = getattr(type(call.receiver), call.name)
        bound = inspect.signature(method).bind(call.receiver, *call.args, **call.kwargs)
        self.given = {name: at_full_size(value) for name, value in bound.arguments.items()}
        del self.given["self"]
        self.function = self.given.get("function")
        self.source = source_of(call.receiver)
        self.batched = bool(self.given.get("batched")) or call.name == "filter"
        processes = min(self.given.get("num_proc") or 0, self.source.length)
        # Before datasets 4.1, one process meant the kernel itself.
        self.workers = int(processes if processes > 1 or _spawns_one_worker() else 0)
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

    def measure(self, items: trials.Items) -> _Measured:
        """Two batches of a few rows, and then of as many as time and memory allow."""
        seconds = (self.stage.clock.deadline - Clock.now()) * _PROBE_SHARE
        found: list[tuple[float, float, float]] = []
        size = min(_FIRST_ROWS, items.count)
        while True:
            rows, watch = some_rows(self.source.rows, items.positions(0, size)), Stopwatch()
            held = min(max(size // 2, 1) if self.at_once < self.shard else size, self.at_once)
            option = {"batch_size" if self.batched else "writer_batch_size": int(held)}
            probe = trials.probe(self.stage, lambda: self.on(rows, **option))  # noqa: B023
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
        each = max(much - little, 0) / (many - few) if many > few else much / many
        measured = _Measured(probe.result, size, each, max(much - each * many, 0))
        return self._with_heavy_rows(
            measured, mean_bytes(self.source.rows, items.positions(0, size))
        )

    def _with_heavy_rows(self, measured: _Measured, tried: float) -> _Measured:
        """The largest batch decides the peak. Memory is taken to follow the size of the rows."""
        dataset = self.source.rows
        stretch, average = heaviest_stretch(dataset, int(min(self.at_once, _STRETCH_ROWS)))
        heavy, few = mean_bytes(dataset, stretch), stretch[:_FIRST_ROWS]
        probed = mean_bytes(dataset, few)
        if min(heavy, probed) <= tried * _HEAVIER:
            return measured
        rows = some_rows(dataset, few)
        probe = trials.probe(self.stage, lambda: self.on(rows))
        each = max(probe.working - measured.fixed_working, 0) / len(few) * heavy / probed
        light, made = (
            row_bytes(output) * len(output) / given if len(output) else 0
            for output, given in ((measured.output, measured.rows), (probe.result, len(few)))
        )
        share = max(average - tried, 0) / (probed - tried)
        ratio = 1 + share * (made / light - 1) if light else 1
        return replace(
            measured, row_working=max(each, measured.row_working), output_ratio=max(ratio, 1)
        )

    def ignores_batches(self, items: trials.Items) -> bool:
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


def map_or_filter(call: Call, stage: Stage) -> Any:
    mapping = _Mapping(call, stage)
    source, function = mapping.source, mapping.function
    if inspect.iscoroutinefunction(function):
        raise Halt("its function awaits results")
    if not len(source.rows):
        return call.receiver
    if _may_be_cached(mapping):
        stage.doubt_what_follows()
        stage.log.note("A map whose result is already in the cache takes no memory at all.")
    items = trials.Items(len(source.rows), mapping.shard, mapping.run, mapping.values)
    with trials.apart(stage):
        around = Surroundings(function)
    growth = trials.growth_of(stage, call.site, function, items)
    with trials.apart(stage):
        measured = mapping.measure(items)
        key = ("behaviour", stage.sites[call.site])
        if key not in stage.direction.passes:
            stage.direction.passes[key] = {
                "ignores_batches": mapping.ignores_batches(items),
                "changed": around.changed(),
                "draws_random": around.drew_random(),
            }
    output = measured.output
    length = source.length * len(output) / measured.rows
    doubt = 1 if len(output) == measured.rows else 1 + 2 / math.sqrt(len(output) + 1)
    if call.name == "filter":
        output, size, doubt = output if len(output) else source.rows, length * 8, doubt * 1.1
    else:
        size = row_bytes(output) * length * measured.output_ratio if len(output) else 0
    on_disk = mapping.on_disk or (call.name == "filter" and source.on_disk)
    result = model_of(Source(output, max(length, 1), on_disk), stage, doubt)
    facts = _account(mapping, growth, measured, Amount.within(size, 1.05 * doubt), result)
    stage.log.sight(call, None, {**facts, **stage.direction.passes[key]})
    return result


def _account(
    mapping: _Mapping, growth: Growth, measured: _Measured, output: Amount, result: Any
) -> dict[str, object]:
    stage, workers, name = mapping.stage, mapping.workers, name_of(mapping.function)
    processes = max(workers, 1)
    state = growth.after(mapping.shard)
    batch = Amount.within(measured.row_working * mapping.at_once, 1.25)
    working = batch + Amount.within(measured.fixed_working)
    held = Amount() if mapping.on_disk else output
    filling = Amount(*map(_while_doubling, (held.best, held.low, held.high))) - held
    started = copies = Amount()
    if workers:
        started, copies = _workers(mapping, held)
        filling = Amount()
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
    stage.use_briefly(peak, causes[largest][1], growth.basis(mapping.source.length))
    stage.ledger.add_unseen(held, result)
    if not workers:
        stage.ledger.add_unseen(state)
    parts = {cause: size for cause, (size, _) in causes.items()}
    return {
        **parts, "cause": largest, "holder": growth.holder, "holder_kind": growth.kind,
        "workers": workers, "rows": mapping.source.length, "at_once": mapping.at_once,
        "batch_option": option, "on_disk": mapping.on_disk, "from_disk": mapping.source.on_disk,
        "plain_results": True, "one_worker": _spawns_one_worker(),
        "state_by_shards": {n: growth.after(mapping.shard / n).high * processes for n in _SHARDS},
    }  # fmt: skip


def _while_doubling(size: float) -> float:
    """Arrow's buffer is there twice whenever it passes a power of two."""
    return max(size, math.ldexp(2, int(math.log2(size)))) if size >= 1 else 0


def _workers(mapping: _Mapping, held: Amount) -> tuple[Amount, Amount]:
    """What starting the workers takes, and what is copied to and from them."""
    stage, workers = mapping.stage, mapping.workers
    given = payload_of(mapping.function, stage) + payload_of(mapping.given.get("fn_kwargs"), stage)
    reached = list(reached_from({"": mapping.function}).values())
    if sys.modules["multiprocess"].get_start_method(allow_none=True) == "spawn":
        each = spawned_worker(reached, ("datasets",))
        given += sum((payload_of(value, stage) for value in reached[1:]), Payload())
    else:
        each = FORK + _WORKER + _PIPELINE.times(any(map(is_pipeline, reached)))
    if not mapping.source.on_disk:
        given += Payload(row_bytes(mapping.source.rows) * mapping.shard)
    sent = Amount.within(given.rebuilt * workers + given.in_transit, 1.5)
    returned = Amount(held.best * 2.5, held.low * 1.2, held.high * 4)
    return each.times(workers) + _MANAGER, sent + returned


def _spawns_one_worker() -> bool:
    version = sys.modules["datasets"].__version__.split(".")
    return (int(version[0]), int(version[1])) >= (4, 1)


def _may_be_cached(mapping: _Mapping) -> bool:
    """Only the real function and variables give the name of the cache's file."""
    wanted = mapping.given.get("load_from_cache_file")
    if not (sys.modules["datasets"].is_caching_enabled() if wanted is None else wanted):
        return False
    if named := mapping.given.get("cache_file_name"):
        return bool(glob.glob(glob.escape(os.path.splitext(named)[0]) + "*"))
    own = {file["filename"] for file in mapping.source.rows.cache_files}
    folders = (glob.escape(os.path.dirname(path)) for path in sorted(own)[:1])
    return any(set(glob.glob(os.path.join(folder, "cache-*.arrow"))) - own for folder in folders)
