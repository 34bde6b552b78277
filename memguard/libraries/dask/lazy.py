"""Sizes a Dask DataFrame query by doing its steps with pandas on a sample."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import sys
from collections.abc import Iterator
from typing import Any

from memguard import readers
from memguard.libraries.dask import compat
from memguard.libraries.dask.block import dask_client
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, CannotTell, SizeOverride
from memguard.rehearsal.model.findings import ByteRange, CannotRehearse
from memguard.rehearsal.rules import own_readers
from memguard.rehearsal.rules.adapter_failures import reported
from memguard.rehearsal.rules.lazy_plans import EagerResult, EagerRunner, QueryStep
from memguard.sizes import MB
from memguard.values import lazy_pandas as pd
from memguard.values.objects import object_bytes
from memguard.words import names

NAME = "Dask"

_READERS = names("read_csv read_table read_parquet")
_AS_IN_PANDAS = names("merge concat to_datetime to_timedelta to_numeric")
_WRITES = names("to_csv to_parquet")
_COMPUTING = names("compute head tail len") | _WRITES
_UNCHANGED = names("compute repartition shuffle optimize clear_divisions")
_SHUFFLES = names("merge join sort_values set_index shuffle drop_duplicates")
# These need each group whole.
_WHOLE_GROUPS = ("median", "apply", "transform", "shift")
_TUNING = names(
    "blocksize sample sample_rows assume_missing enforce split_row_groups calculate_divisions "
    "aggregate_files ignore_metadata_file split_out split_every shuffle_method npartitions "
    "broadcast meta compute chunksize sort_function partition_size"
)
_BLOCK = 64 * MB
_PARQUET_BLOCK = 256 * 2**20
# Outside `on_dask`, each local shuffle keeps this much before it uses the disk.
_SHUFFLE_BUFFER = 1000 * MB
# Fitted to benchmarks/handoff.py: a fixed part, and copies of a partition that a task holds.
_START, _A_THREAD, _A_WORKER = 25 * MB, 25 * MB, 25 * MB
_SHUFFLED_COPIES, _HELD_SHARE = 1.5, 0.35
_COPIES, _TEXT_COPIES = 3.0, 5.0
# How far off that may be, and how much lower again where there are no workers.
_ERROR, _LOCAL_LOW = 1.35, 1.5


class _OnDask:
    """The threads of the `on_dask` block that a run is in; None outside one."""

    threads: int | None = None


def enter_block(call: Call, context: RunContext) -> Any:
    return _block(call, context) if (call.library, call.name) == ("memguard", "on_dask") else PASS


@contextlib.contextmanager
def _block(call: Call, context: RunContext) -> Iterator[None]:
    context.state_of(_OnDask).threads = int(call.kwargs.get("threads", 2))
    try:
        yield
    finally:
        context.state_of(_OnDask).threads = None


def is_collection(value: object) -> bool:
    kind = type(value)
    return kind.__module__.startswith("dask.") and kind.__name__ in ("DataFrame", "Series")


def node_of(value: Any) -> QueryStep | None:
    if not is_collection(value):
        return None
    return QueryStep("earlier", Call(0, print, "dask", "earlier", None, (lambda: value,), {}))


def column_bytes(table: Any) -> dict[Any, float]:
    if getattr(table, "ndim", 1) == 1:
        return {None: getattr(table, "nbytes", 0) + object_bytes(table)}
    return dict(table.memory_usage(index=False, deep=True))


def copy_of(result: EagerResult, call: Call, context: RunContext) -> Any:
    return own_readers.copy_of(call, context, result.value, result.rows)


def settle(
    result: Any, size: float, left: ByteRange, working: ByteRange, context: RunContext
) -> ByteRange:
    """Count nothing more: the result is pandas' own, which the ledger follows already."""
    return working


def engages(call: Call) -> bool:
    if call.name == "len":
        return any(map(is_collection, call.args))
    if not call.module.startswith("dask.dataframe"):
        return False
    known = call.name in _READERS | _AS_IN_PANDAS | {"from_pandas"}
    return is_collection(call.receiver) or (known and call.receiver is None)


def computes(node: QueryStep) -> bool:
    if node.name == "persist":
        raise CannotRehearse("Dask decides what `persist` keeps in memory")
    asked = node.call.kwargs.get("compute", True) if node.call else True
    return node.name in _COMPUTING and bool(asked)


def eager(call: Call, owner: Any, runner: EagerRunner) -> tuple[Any, float]:
    with reported(call, runner.context):
        return _step(call, owner, runner)


def _step(call: Call, owner: Any, runner: EagerRunner) -> tuple[Any, float]:
    name, options = call.name, {k: v for k, v in call.kwargs.items() if k not in _TUNING}
    if name == "earlier":
        return _earlier(call.args[0](), runner)
    if name in _UNCHANGED and owner is not None:
        return owner, call.kwargs.get("npartitions") or 0
    if name in _WRITES:
        runner.method(
            call.site,
            owner.head(0),
            "to_csv",
            call.optional_argument(("path", "filename")) or call.first_argument(),
        )
        return None, 0
    if name == "map_partitions":
        function, *args = call.args or [options.pop("func", None)]
        return runner.context.call(call.site, function, owner, *args, **options), 0
    if owner is not None:
        if not hasattr(owner, name):
            raise CannotTell
        return runner.method(call.site, owner, name, *call.args, **options), 0
    if name in _READERS:
        return _read(call, options, runner)
    if name == "from_pandas":
        return call.argument("data"), call.argument("npartitions") or 1
    if name in _AS_IN_PANDAS:
        return runner.perform(Call.of(call.site, getattr(pd, name), call.args, options)), 0
    if call.library not in ("numpy", "pandas", "dask") and name != "len" and name[:2] != "__":
        raise CannotRehearse(f"`{name}` may compute a Dask frame in its own way")
    return runner.perform(call), 0


def _read(call: Call, options: dict[str, Any], runner: EagerRunner) -> tuple[Any, float]:
    parquet = call.name == "read_parquet"
    source = call.args[0] if call.args else options.pop("path" if parquet else "urlpath")
    listed = map(os.fspath, source if isinstance(source, list | tuple) else [source])
    paths = [found for path in listed for found in sorted(glob.glob(path)) or [path]]
    reader = getattr(pd, call.name)
    if len(paths) == 1:
        table = runner.perform(Call.of(call.site, reader, (paths[0],), options))
    else:
        table = runner.perform(Call.of(call.site, readers.read_many, (paths, reader), options))
    if parquet:
        return table, _parquet_pieces(paths, call.kwargs.get("split_row_groups", "infer"))
    size = call.kwargs.get("blocksize", "default")
    size = _BLOCK if size == "default" else sys.modules["dask.utils"].parse_bytes(size or 10**15)
    files = [os.path.getsize(path) for path in paths]
    return table, sum(files) / max(min(max(files), size), 1)


def _parquet_pieces(paths: list[str], split: Any) -> float:
    """How many times the table is as long as its longest partition."""
    from memguard.sources.row_groups import row_groups  # It loads Arrow's datasets.

    groups = row_groups(paths)
    if isinstance(split, str):
        split = max(1, int(_PARQUET_BLOCK / max(groups.largest_bytes, 1)))
    longest = (
        min(groups.longest * int(split), groups.longest_file) if split else groups.longest_file
    )
    return groups.rows / max(longest, 1)


def _earlier(frame: Any, runner: EagerRunner) -> tuple[Any, float]:
    """Sample a frame from an earlier cell. Dask runs its steps on a sample of its files."""
    if (plan := compat.parquet_plan(frame)) is None:
        raise CannotRehearse(
            "of a Dask frame from an earlier cell, only Parquet with row-wise steps can be sized"
        )
    options = {"columns": plan.columns, "filters": plan.filters}
    reading = Call(0, pd.read_parquet, "pandas", "read_parquet", None, (plan.path,), {})
    table, _ = _read(reading, options, runner)
    context = runner.context
    ratio = context.scaled_shapes.row_ratio(table)
    override = SizeOverride(
        lambda: plan.computed_on(table),
        lambda result: (len(result) * ratio,),
        1.05,
        ByteRange(),
        ratio=ratio,
    )
    return context.measure(reading, override), frame.npartitions


def labels_in(arguments: list[Any]) -> set[Any] | None:
    """The columns that arguments name. A function may use any."""
    if any(callable(given) and not isinstance(given, type) for given in arguments):
        return None
    texts = [given for given in arguments if isinstance(given, str)]
    return {*texts, *(word for text in texts for word in text.split())}


def working(steps: list[EagerResult], context: RunContext) -> ByteRange:
    """What computing takes beside the result. Workers count as if they were on this machine."""
    client, last = dask_client(), steps[-1]
    # A cluster object keeps this up to date, so the scheduler needn't be asked.
    known = getattr(getattr(client, "cluster", None), "scheduler_info", {})
    workers = list(known.get("workers", {}).values())
    threads = sum(worker["nthreads"] for worker in workers)
    threads = threads or context.state_of(_OnDask).threads or os.cpu_count() or 1
    threads = min(threads, math.ceil(max(step.pieces for step in steps)))
    task = max(map(_task_bytes, steps))
    shuffled = [table.size for step in steps if _shuffles(step) for table in step.tables]
    if client is not None:
        # Workers keep a shuffle's output until their own limit makes them spill it.
        room = sum((worker.get("memory_limit") or math.inf) * _HELD_SHARE for worker in workers)
        buffered = _A_WORKER * len(workers) + min(_SHUFFLED_COPIES * sum(shuffled), room)
    else:
        buffered = (
            0
            if context.state_of(_OnDask).threads
            else sum(min(size, _SHUFFLE_BUFFER) for size in shuffled)
        )
    # The result's partitions are held while they are joined.
    parts = last.size if last.node.name == "compute" and last.pieces > 1 else 0
    engine = ByteRange.within(_START + threads * (_A_THREAD + task) + buffered, _ERROR)
    low = 0 if client else engine.low / _LOCAL_LOW
    return ByteRange(engine.best, low, engine.high) + ByteRange.within(parts)


def _shuffles(step: EagerResult) -> bool:
    tables = step.tables
    spread = bool(tables) and all(table.pieces > 1 for table in tables)
    joined = len(tables) > 1 or step.node.name not in ("merge", "join")
    return spread and ((step.node.name in _SHUFFLES and joined) or _needs_whole_groups(step))


def _needs_whole_groups(step: EagerResult) -> bool:
    call = step.node.call
    words = (
        f"{step.node.name} {call.args} {call.kwargs}" if call and "agg" in step.node.name else ""
    )
    grouped = bool(step.inputs) and "GroupBy" in type(step.inputs[0].value).__name__
    return grouped and (step.node.name in _WHOLE_GROUPS or "median" in words)


def _task_bytes(step: EagerResult) -> float:
    if step.node.name in ("read_csv", "read_table"):
        # A block's text is held with its parser's buffers, whichever columns are kept.
        return _TEXT_COPIES * sum(step.columns.values()) / step.pieces
    pieces = min(step.pieces, max(step.rows, 1)) if _needs_whole_groups(step) else step.pieces
    return _COPIES * (step.size + sum(table.size for table in step.tables)) / pieces
