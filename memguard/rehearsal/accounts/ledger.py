"""The memory that a rehearsal holds at each moment, and what it stands for at full size."""

from __future__ import annotations

import collections
import contextlib
import operator
import tracemalloc
import weakref
from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.accounts.heap import LARGEST_IN_HEAP
from memguard.rehearsal.anatomy import Array, arrays_in, owner_of
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.samples.extents import Extent

# Python's allocator rounds each object up, which tracemalloc doesn't see.
_OBJECT_OVERHEAD = 1.08
# A smaller release between steps is the interpreter's own.
_NOISE = 16_000
# Arrow buffers point to their pool, so a pool must outlive them all.
_ARROW_POOLS: list[Any] = []


@dataclass
class _Buffer:
    reference: object
    # What tracemalloc counts for it; 0 if it is older than the tracing.
    traced: int
    resident: Amount
    in_heap: float = 0
    # All of an `np.zeros`, written to or not.
    reserved: float = 0


class Ledger:
    """Three accounts, which together are the cell's growth.

    NumPy buffers of scale models are followed one by one. Arrow's are counted by a pool for each
    step. Whatever else tracemalloc sees is loose: scaled if it grew with the sample, else as it is.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, _Buffer] = {}
        self._traced = 0
        self._resident = Amount()
        self._pools: list[tuple[Any, Amount]] = []
        self._parent_pool = pa.system_memory_pool()
        self.pool = self._new_pool()
        self._loose_sample = 0.0
        self._loose_full = Amount()
        self._loose_seen = self._loose_at_opening = 0
        # The part of those two that no release is charged to.
        self.pinned = (0.0, Amount())
        # What a loop's remaining rounds would add, or a native library holds, by its holder's id.
        self._unseen: dict[int, Amount] = {}
        self._references: dict[int, object] = {}
        self._opening = Amount()
        self._in_heap = 0.0
        self._in_heap_at_opening = 0.0

    def open(self) -> None:
        """Start counting from here."""
        self._loose_seen = self._loose_at_opening = self.loose()
        self._opening = self.live()
        self._in_heap_at_opening = self.in_heap()

    def live(self) -> Amount:
        total = self._resident + self._loose_full - self._opening
        total += Amount.within(self.loose() - self._loose_sample + self.pool.bytes_allocated())
        self._pools = [entry for entry in self._pools if entry[0].bytes_allocated()]
        for pool, ratio in self._pools:
            total += ratio.times(pool.bytes_allocated())
        return total

    def in_heap(self) -> float:
        """The growth of what lies in small blocks, which Arrow's columns mostly do."""
        arrow = sum(
            size
            for pool, ratio in self._pools
            if (size := pool.bytes_allocated() * ratio.best) <= 2 * LARGEST_IN_HEAP
        )
        return float(self._in_heap + arrow - self._in_heap_at_opening)

    @property
    def objects(self) -> Amount:
        """What the Python objects of the samples stand for."""
        return self._loose_full

    def loose(self) -> int:
        return tracemalloc.get_traced_memory()[0] - self._traced

    def add(self, table: Any, extent: Extent, *, untouched: bool = False) -> None:
        """Follow the buffers of a table that are new."""
        extra_columns = _extra_columns(table, extent)
        for part in arrays_in(table):
            owner = owner_of(part)
            if id(owner) in self._buffers or not owner.flags.owndata:
                continue
            if extra_columns is None:
                ratio = extent.ratio
            else:
                ratio = extent.row_ratio * extra_columns.get(owner.dtype, 1)
            # A view of something older that has kept its size, such as a broadcast constant.
            if (ratio != 1 or untouched) and (owner.size >= part.size or part is owner):
                self._follow(owner, ratio, extent.doubt, untouched)

    def _follow(self, owner: Array, ratio: float, doubt: float, untouched: bool) -> None:
        key, full = id(owner), owner.nbytes * ratio
        traced = owner.nbytes if tracemalloc.is_tracing() else 0
        resident = Amount() if untouched else Amount.within(full, doubt)
        reference = weakref.ref(owner, lambda _: self._release(key))
        in_heap = resident.best if full <= LARGEST_IN_HEAP else 0
        self._buffers[key] = _Buffer(reference, traced, resident, in_heap, full * untouched)
        self._in_heap += in_heap
        self._traced += traced
        self._resident += resident

    def _release(self, key: int) -> None:
        buffer = self._buffers.pop(key)
        self._traced -= buffer.traced
        self._in_heap -= buffer.in_heap
        self._resident -= buffer.resident

    def has_untouched(self, table: Any) -> bool:
        """Whether any of a table's pages may still be only reserved."""
        buffers = (self._buffers.get(id(owner_of(part))) for part in arrays_in(table))
        return any(buffer and buffer.reserved > buffer.resident.low for buffer in buffers)

    def touch(self, table: Any, share: Amount) -> None:
        """A write makes that share of a table's reserved pages resident."""
        for part in arrays_in(table):
            buffer = self._buffers.get(id(owner_of(part)))
            if buffer and buffer.reserved:
                now, left = buffer.resident, Amount.within(buffer.reserved) - buffer.resident
                touched = Amount(*map(operator.mul, astuple(share), astuple(left)))
                self._set_resident(buffer, now + touched)

    def confirm(self, array: Array, size: float) -> None:
        """This many of an array's reserved bytes, which was a guess, are sure to be written."""
        if buffer := self._buffers.get(id(owner_of(array))):
            sure = min(size, buffer.resident.best)
            self._set_resident(buffer, buffer.resident.at_least(Amount.within(sure)))

    def _set_resident(self, buffer: _Buffer, resident: Amount) -> None:
        self._resident += resident - buffer.resident
        buffer.resident = resident

    def full_bytes(self, array: Array) -> Amount:
        buffer = self._buffers.get(id(owner_of(array)))
        return buffer.resident if buffer else Amount.within(array.nbytes)

    def _new_pool(self) -> Any:
        pool = pa.proxy_memory_pool(self._parent_pool)
        _ARROW_POOLS.append(pool)
        pa.set_memory_pool(pool)
        return pool

    def close_pool(self, ratio: float = 1, doubt: float = 1) -> None:
        """What Arrow has allocated since the last call stands for ``ratio`` times as much."""
        if self.pool.max_memory():
            self._pools.append((self.pool, Amount.within(ratio, doubt)))
            self.pool = self._new_pool()

    def loose_growth(self) -> int:
        """The growth of loose memory since the last call; a release leaves the scaled part."""
        now = self.loose()
        growth, self._loose_seen = now - self._loose_seen, now
        pinned_sample, pinned_full = self.pinned
        if growth < -_NOISE and (sample := self._loose_sample - pinned_sample) > 0:
            # It may also have been garbage that never grew with the sample.
            unscaled = max(0, now - growth - self._loose_at_opening - self._loose_sample)
            share = min(1, -growth / (sample + unscaled * 0.3))
            self._loose_sample -= sample * share
            self._loose_full -= (self._loose_full - pinned_full).times(share)
        return growth

    def pin_loose(self) -> None:
        """What a long loop releases is its own garbage, and not what was there before it."""
        self.pinned = (self._loose_sample, self._loose_full)

    def scale_loose(self, sample: float, full: Amount, *, rounded: bool = False) -> None:
        """``sample`` of the loose bytes stand for ``full``."""
        self._loose_sample += sample
        self._loose_full += full if rounded else full.times(_OBJECT_OVERHEAD)

    def add_unseen(self, amount: Amount, holder: object = None) -> None:
        """Memory that the rehearsal doesn't hold. It goes when ``holder`` does."""
        key = id(holder)
        self._unseen[key] = self._unseen.get(key, Amount()) + amount
        self._resident += amount
        with contextlib.suppress(TypeError):
            self._references[key] = weakref.ref(holder, lambda _: self.drop_unseen(key))

    def hand_on_unseen(self, giver: object, taker: object) -> None:
        """``taker`` holds the same objects, and may outlive ``giver``."""
        if id(giver) in self._unseen and giver is not taker:
            self.add_unseen(self.drop_unseen(id(giver)), taker)

    def drop_unseen(self, key: int) -> Amount:
        self._references.pop(key, None)
        amount = self._unseen.pop(key, Amount())
        self._resident -= amount
        return amount


def _extra_columns(table: Any, extent: Extent) -> dict[Any, float] | None:
    """For a frame: the columns that its sample lacks are taken to have its commonest dtype."""
    if isinstance(table, np.ndarray):
        return None
    if not isinstance(table, pd.DataFrame) or extent.sample[1] == extent.full[1]:
        return {}
    counts: collections.Counter[Any] = collections.Counter()
    for block in table._mgr.blocks:
        counts[block.dtype] += len(block.mgr_locs)
    extra = extent.full[1] - extent.sample[1]
    return {dtype: 1 + extra / number for dtype, number in counts.most_common(1)}
