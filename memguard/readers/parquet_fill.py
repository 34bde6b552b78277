"""Parquet read straight into a frame's blocks, a slice of a column at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Event
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.host.native import release_unused
from memguard.readers.arrow_values import copy_values
from memguard.readers.concat import Pile, join_indexes
from memguard.readers.narrow_types import narrow_to
from memguard.readers.parquet_plan import ParquetPlan
from memguard.readers.parquet_shards import BATCH_ROWS, ParquetShard, ShardReader, rows_of
from memguard.readers.parquet_text import is_text, read_text
from memguard.readers.parts import (
    UNKNOWN_PANDAS,
    Array,
    Block,
    Dtype,
    NotLean,
    arrays_of,
    blocks_of,
    frame_of,
)
from memguard.readers.progress import LoadProgress
from memguard.values import pandas_compat

_TASK_VALUES = 2 * 1024**2
_TASKS_A_FILE = 64
# What a thread holds while it decodes, measured.
WORKER_BYTES = 6 * 1024**2
_MAX_WORKERS = 16
_GROUP_BYTES = 16 * 1024**2
_GROUPS = 16


def read(plan: ParquetPlan) -> pd.DataFrame:
    plan.apply_filters()
    if not plan.rows or plan.bare is not None:
        raise NotLean("there are no rows, or no columns")
    flat = _flat_dtypes(plan)
    with LoadProgress(plan.name, plan.rows * len(plan.fields), " values") as progress:
        # What needs room to convert goes first, while the blocks take none.
        index = plan.index()
        blocks = blocks_of(_other_columns(plan, flat, progress), plan.rows)
        blocks += _fill([plan], flat, progress)
    frame = frame_of(blocks, index, plan.template.columns)
    frame.attrs = plan.template.attrs
    return frame


def are_alike(plans: Sequence[ParquetPlan]) -> bool:
    """Whether these reads can fill the same blocks."""
    first, flat = plans[0], plans[0].flat_fields()
    return all(
        plan.rows
        and plan.bare is None
        and plan.template.columns.identical(first.template.columns)
        and plan.flat_fields() == flat
        for plan in plans
    )


def read_together(plans: Sequence[ParquetPlan], *, ignore_index: bool) -> pd.DataFrame | None:
    """The concatenation of several reads, or None if they differ too much to share blocks."""
    for plan in plans:
        plan.apply_filters()
    if not are_alike(plans):
        return None
    each = [_flat_dtypes(plan) for plan in plans]
    # Integers become floats where any part has a null, and booleans become objects.
    flat = {
        position: next((one[position] for one in each if one[position] != dtype), dtype)
        for position, dtype in plans[0].flat_fields().items()
        if all(position in one for one in each)
    }
    rows, width = sum(plan.rows for plan in plans), len(plans[0].fields)
    others = [position for position in range(width) if position not in flat]
    with LoadProgress(f"{len(plans)} files", rows * width, " values") as progress:
        indexes = [pd.RangeIndex(p.rows) if ignore_index else p.index() for p in plans]
        index = join_indexes(indexes, ignore_index=ignore_index)
        del indexes
        pile, done = Pile(), 0
        for plan in plans if others else ():
            columns = _other_columns(plan, flat, progress, done)
            renumbered = {k: columns[position] for k, position in enumerate(others)}
            blocks = blocks_of(renumbered, plan.rows)
            pile.add(frame_of(blocks, pd.RangeIndex(plan.rows), pd.Index(others)))
            done += plan.rows * len(others)
        blocks = _blocks_at(pile.concat(ignore_index=True), others) if others else []
        blocks += _fill(plans, flat, progress)
    frame = frame_of(blocks, index, plans[0].template.columns)
    if all(plan.template.attrs == plans[0].template.attrs for plan in plans):
        frame.attrs = plans[0].template.attrs
    return frame


def workers_for(block_bytes: int) -> int:
    """As many threads as Arrow would use, if their buffers stay small beside the result."""
    return int(min(pa.cpu_count(), _MAX_WORKERS, max(2, block_bytes // (25 * WORKER_BYTES))))


def converted_groups(plan: ParquetPlan, flat: Collection[int]) -> list[tuple[list[int], int]]:
    """The columns that pandas converts, largest first, in groups with their size in Arrow."""
    sizes = {
        position: plan.stored_bytes(name)
        for position, name in enumerate(plan.fields)
        if position not in flat and not is_text(plan, position)
    }
    room = max(_GROUP_BYTES, sum(sizes.values()) // _GROUPS)
    groups: list[tuple[list[int], int]] = []
    for position in sorted(sizes, key=lambda k: -sizes[k]):
        if groups and groups[-1][1] + sizes[position] <= room:
            groups[-1] = [*groups[-1][0], position], groups[-1][1] + sizes[position]
        else:
            groups.append(([position], sizes[position]))
    return groups


def _flat_dtypes(plan: ParquetPlan) -> dict[int, Dtype]:
    flat = plan.flat_fields()
    for position, dtype in list(flat.items()):
        if position in plan.narrowed:
            flat[position] = plan.narrowed[position]
            if not isinstance(flat[position], np.dtype):
                del flat[position]
        elif dtype.kind in "biu" and _has_nulls(plan, plan.fields[position]):
            if dtype.kind == "b":
                del flat[position]
            else:
                flat[position] = np.dtype(np.float64)
    return flat


def _has_nulls(plan: ParquetPlan, name: str) -> bool:
    if (stated := plan.stated_nulls(name)) is not None:
        return stated
    for shard in plan.shards:
        with ShardReader(shard) as reader:
            if any(a.null_count for (a,) in reader.batches([plan.schema.field(name)], BATCH_ROWS)):
                return True
    return False


def _other_columns(
    plan: ParquetPlan, flat: dict[int, Dtype], progress: LoadProgress, done: int = 0
) -> dict[int, list[Array]]:
    columns = {}
    for positions, size in converted_groups(plan, flat):
        names = [plan.fields[position] for position in positions]
        # What Arrow's threads free stays with them, and a partition's value needs no decoding.
        table = plan.read(names, threads=not plan.partitions.issuperset(names))
        arrays = arrays_of(plan.to_pandas(table))
        del table
        for position in reversed(positions):
            values = arrays.pop()
            if position in plan.narrowed:
                values = narrow_to(values, plan.narrowed[position], plan.fields[position])
            columns[position] = [_writable(values)]
        del values
        if size > _GROUP_BYTES // 4:
            release_unused()
        progress.reach(done + len(columns) * plan.rows)
    stop = Event()
    sizes = {k: plan.stored_bytes(name) for k, name in enumerate(plan.fields) if is_text(plan, k)}
    # The largest go first, so that the threads finish together.
    text, size = sorted(sizes, key=lambda k: -sizes[k]), sum(sizes.values())
    # Threads would only queue to make Python objects.
    threads = plan.threads and all(plan.empty_columns[k].dtype != object for k in text)
    tasks = [partial(read_text, plan, position, stop) for position in text]
    with _running(tasks, size if threads else 0, stop) as results:
        for position, values in zip(text, results, strict=True):
            columns[position] = [values]
            progress.reach(done + len(columns) * plan.rows)
    return dict(sorted(columns.items()))


def _writable(values: Array) -> Array:
    """Arrow may lend its own memory, which is read-only."""
    return values.copy() if isinstance(values, pd.Categorical) else values


def _blocks_at(frame: pd.DataFrame, positions: list[int]) -> list[Block]:
    blocks = pandas_compat.blocks_of(frame)
    return [(block.values, [positions[k] for k in block.positions]) for block in blocks]


def _fill(
    plans: Sequence[ParquetPlan], flat: dict[int, Dtype], progress: LoadProgress
) -> list[Block]:
    rows = sum(plan.rows for plan in plans)
    blocks, targets = _allocate(flat, rows)
    stop = Event()
    tasks: list[Callable[[], int]] = []
    start = 0
    for plan in plans:
        fields = [plan.schema.field(plan.fields[position]) for position in flat]
        narrowed = {plan.fields[position] for position in plan.narrowed}
        for shard in plan.shards:
            slices = [targets[position][start : start + shard.rows] for position in flat]
            start += shard.rows
            # A task is long enough to be worth opening the file for, and no longer.
            width = max(-(-len(fields) // _TASKS_A_FILE), _TASK_VALUES // shard.stored_rows, 1)
            for k in range(0, len(fields), width):
                chosen = slice(k, k + width)
                tasks.append(partial(_copy, shard, fields[chosen], slices[chosen], narrowed, stop))
    size = sum(target.nbytes for target in targets.values())
    done = rows * (len(plans[0].fields) - len(flat))
    with _running(tasks, size if plans[0].threads else 0, stop) as counts:
        for count in counts:
            progress.reach(done := done + count)
    return blocks


@contextmanager
def _running(tasks: Sequence[Callable[[], Any]], size: int, stop: Event) -> Iterator[Iterator[Any]]:
    """The tasks' results in order, from threads if they make enough bytes to be worth it."""
    if size <= WORKER_BYTES or len(tasks) < 2:
        yield (task() for task in tasks)
        return
    pool = ThreadPoolExecutor(workers_for(size), "memguard-parquet")
    try:
        yield pool.map(lambda task: task(), tasks)
    finally:
        stop.set()
        pool.shutdown(cancel_futures=True)
    release_unused()


def _allocate(flat: dict[int, Dtype], rows: int) -> tuple[list[Block], dict[int, Array]]:
    """Empty blocks, and each column's place in them."""
    groups: dict[Dtype, list[int]] = defaultdict(list)
    blocks: list[Block] = []
    targets = {}
    for position, dtype in flat.items():
        if isinstance(dtype, np.dtype):
            groups[dtype].append(position)
        else:  # A zoned column is a block by itself, over instants in UTC.
            targets[position] = np.empty(rows, dtype.base)
            if (zoned := pandas_compat.zoned_view(targets[position], dtype)) is None:
                raise NotLean(UNKNOWN_PANDAS)
            blocks.append((zoned, [position]))
    for dtype, positions in groups.items():
        block = np.empty((len(positions), rows), dtype)
        blocks.append((block, positions))
        targets |= dict(zip(positions, block, strict=True))
    return blocks, targets


def _copy(
    shard: ParquetShard,
    fields: list[pa.Field],
    targets: list[Array],
    narrowed: set[str],
    stop: Event,
) -> int:
    width = max(BATCH_ROWS // shard.stored_rows, 1)  # Short columns are read several at a time.
    # The positions that pass a filter take room too.
    batch_rows = BATCH_ROWS if shard.mask is None else BATCH_ROWS // 2
    with ShardReader(shard) as reader:
        for k in range(0, len(fields), width):
            done, some = 0, fields[k : k + width]
            for arrays, rows in reader.unfiltered(some, batch_rows):
                if stop.is_set():
                    return 0
                start, done = done, done + len(arrays[0] if rows is None else rows)
                for field, array, target in zip(some, arrays, targets[k : k + width], strict=True):
                    if not copy_values(array, rows, place := target[start:done]):
                        place[:] = _values(rows_of(array, rows), place.dtype, field.name, narrowed)
            if done != shard.rows:
                raise NotLean("its metadata miscounts the rows")
    return shard.rows * len(fields)


def _values(array: pa.Array, dtype: Dtype, name: str, narrowed: set[str]) -> Array:
    values = array.to_numpy(zero_copy_only=False)
    if values.dtype == dtype or dtype.kind not in "biu":
        return values
    if name not in narrowed:
        raise NotLean("its statistics miscount the nulls")
    return narrow_to(values, dtype, name)
