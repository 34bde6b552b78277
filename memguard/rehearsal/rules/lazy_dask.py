"""A Dask DataFrame query as pandas' steps on a sample, and what computing it takes."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

from memguard import lean
from memguard.lean.handoff import dask_client
from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.calls import Call, Ruling
from memguard.rehearsal.findings import Amount, Halt
from memguard.rehearsal.rules.lazy_plans import Node, Played, Player
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import names
from memguard.sizes import MB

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

# The threads of the `on_dask` block that a run is in.
_threads: weakref.WeakKeyDictionary[Stage, int] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def block(call: Call, stage: Stage) -> Iterator[None]:
    _threads[stage] = int(call.kwargs.get("threads", 2))
    try:
        yield
    finally:
        _threads.pop(stage, None)


def is_collection(value: object) -> bool:
    kind = type(value)
    return kind.__module__.startswith("dask.") and kind.__name__ in ("DataFrame", "Series")


def starts(call: Call) -> bool:
    if not call.module.startswith("dask.dataframe"):
        return False
    known = call.name in _READERS | _AS_IN_PANDAS | {"from_pandas"}
    return is_collection(call.receiver) or (known and call.receiver is None)


def computes(node: Node) -> bool:
    if node.name == "persist":
        raise Halt("Dask decides what `persist` keeps in memory")
    asked = node.call.kwargs.get("compute", True) if node.call else True
    return node.name in _COMPUTING and bool(asked)


def eager(call: Call, owner: Any, player: Player) -> tuple[Any, float]:
    name, options = call.name, {k: v for k, v in call.kwargs.items() if k not in _TUNING}
    if name == "earlier":
        return _earlier(call.args[0](), player)
    if name in _UNCHANGED and owner is not None:
        return owner, call.kwargs.get("npartitions") or 0
    if name in _WRITES:
        player.method(call.site, owner.head(0), "to_csv", next(call.operands()))
        return None, 0
    if name == "map_partitions":
        return player.stage.call(call.site, call.args[0], owner, *call.args[1:], **options), 0
    if owner is not None:
        return player.method(call.site, owner, name, *call.args, **options), 0
    if name in _READERS:
        return _read(call, options, player)
    if name == "from_pandas":
        return call.argument(0, "data"), call.argument(1, "npartitions") or 1
    if name in _AS_IN_PANDAS:
        return player.perform(Call.of(call.site, getattr(pd, name), call.args, options)), 0
    if call.library not in ("numpy", "pandas", "dask") and name != "len" and name[:2] != "__":
        raise Halt(f"`{name}` may compute a Dask frame in its own way")
    return player.perform(call), 0


def _read(call: Call, options: dict[str, Any], player: Player) -> tuple[Any, float]:
    parquet = call.name == "read_parquet"
    source = call.args[0] if call.args else options.pop("path" if parquet else "urlpath")
    listed = map(os.fspath, source if isinstance(source, list | tuple) else [source])
    paths = [found for path in listed for found in sorted(glob.glob(path)) or [path]]
    reader = getattr(pd, call.name)
    if len(paths) == 1:
        table = player.perform(Call.of(call.site, reader, (paths[0],), options))
    else:
        table = player.perform(Call.of(call.site, lean.read_many, (paths, reader), options))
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


def _earlier(frame: Any, player: Player) -> tuple[Any, float]:
    """A frame from an earlier cell. Dask runs its steps on a sample in place of its files."""
    steps = list(frame.expr.walk())
    reads = [step for step in steps if not step.dependencies()]
    kinds = [{kind.__name__ for kind in type(step).__mro__} for step in steps]
    by_rows = all(kind & {"Blockwise", "ReadParquet"} for kind in kinds)
    opaque = any(kind & {"MapPartitions", "Apply", "Map"} for kind in kinds)
    if len(reads) != 1 or "ReadParquet" not in type(reads[0]).__name__ or not by_rows or opaque:
        raise Halt(
            "of a Dask frame from an earlier cell, only Parquet with row-wise steps can be sized"
        )
    (read,) = reads
    options = {"columns": list(read.columns), "filters": read.operand("filters")}
    reading = Call(0, pd.read_parquet, "pandas", "read_parquet", None, (read.operand("path"),), {})
    table, _ = _read(reading, options, player)
    stage, dask = player.stage, sys.modules["dask.dataframe"]
    ratio = stage.extents.row_ratio(table)

    def run() -> Any:
        small = frame.expr.substitute(read, dask.from_pandas(table, npartitions=1, sort=False).expr)
        return type(frame)(small).compute(scheduler="sync")

    ruling = Ruling(run, lambda result: (len(result) * ratio,), 1.05, Amount(), ratio=ratio)
    return stage.measure(reading, ruling), frame.npartitions


def labels_in(arguments: list[Any]) -> set[Any] | None:
    """The columns that arguments name. A function may use any."""
    if any(callable(given) and not isinstance(given, type) for given in arguments):
        return None
    texts = [given for given in arguments if isinstance(given, str)]
    return {*texts, *(word for text in texts for word in text.split())}


def working(steps: list[Played], stage: Stage) -> Amount:
    """What computing takes beside the result. Workers count as if they were on this machine."""
    client, last = dask_client(), steps[-1]
    # A cluster object keeps this up to date, so the scheduler needn't be asked.
    known = getattr(getattr(client, "cluster", None), "scheduler_info", {})
    workers = list(known.get("workers", {}).values())
    threads = sum(worker["nthreads"] for worker in workers)
    threads = threads or _threads.get(stage) or os.cpu_count() or 1
    threads = min(threads, math.ceil(max(step.pieces for step in steps)))
    task = max(map(_task_bytes, steps))
    shuffled = [table.size for step in steps if _shuffles(step) for table in step.tables]
    if client is not None:
        # Workers keep a shuffle's output until their own limit makes them spill it.
        room = sum((worker.get("memory_limit") or math.inf) * _HELD_SHARE for worker in workers)
        buffered = _A_WORKER * len(workers) + min(_SHUFFLED_COPIES * sum(shuffled), room)
    else:
        buffered = 0 if stage in _threads else sum(min(size, _SHUFFLE_BUFFER) for size in shuffled)
    # The result's partitions are held while they are joined.
    parts = last.size if last.node.name == "compute" and last.pieces > 1 else 0
    engine = Amount.within(_START + threads * (_A_THREAD + task) + buffered, 1.35)
    return Amount(engine.best, 0 if client else engine.low / 1.5, engine.high) + Amount.within(
        parts
    )


def _shuffles(step: Played) -> bool:
    tables = step.tables
    spread = bool(tables) and all(table.pieces > 1 for table in tables)
    joined = len(tables) > 1 or step.node.name not in ("merge", "join")
    return spread and ((step.node.name in _SHUFFLES and joined) or _needs_whole_groups(step))


def _needs_whole_groups(step: Played) -> bool:
    call = step.node.call
    words = (
        f"{step.node.name} {call.args} {call.kwargs}" if call and "agg" in step.node.name else ""
    )
    grouped = bool(step.inputs) and "GroupBy" in type(step.inputs[0].value).__name__
    return grouped and (step.node.name in _WHOLE_GROUPS or "median" in words)


def _task_bytes(step: Played) -> float:
    if step.node.name in ("read_csv", "read_table"):
        # A block's text is held with its parser's buffers, whichever columns are kept.
        return _TEXT_COPIES * sum(step.columns.values()) / step.pieces
    pieces = min(step.pieces, max(step.rows, 1)) if _needs_whole_groups(step) else step.pieces
    return _COPIES * (step.size + sum(table.size for table in step.tables)) / pieces
