"""Counts the memory that a rehearsal holds at each moment, and what it stands for at full size."""

from __future__ import annotations

import collections
import contextlib
import operator
import tracemalloc
import weakref
from dataclasses import astuple, dataclass
from typing import Any

import pyarrow as pa

from memguard.rehearsal.measuring.heap import LARGEST_IN_HEAP
from memguard.rehearsal.measuring.reported import ReportedBlocks
from memguard.rehearsal.measuring.untraced import Untraced
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values import lazy_pandas as pd
from memguard.values.tables import Array, arrays_in, owner_of

# Python's allocator rounds each object up, which tracemalloc doesn't see.
_OBJECT_OVERHEAD = 1.08
# A smaller release between steps is the interpreter's own.
_NOISE = 16_000
# Arrow buffers point to their pool, so a pool must outlive them all.
_ARROW_POOLS: list[Any] = []
# Loose memory that didn't grow with the sample is this much as likely to be what was released.
_UNSCALED_WEIGHT = 0.3


@dataclass
class _FollowedBuffer:
    """A NumPy buffer of a sample, and the memory that it stands for."""

    reference: object
    # What tracemalloc counts for it; 0 if it is older than the tracing.
    traced: int
    resident: ByteRange
    in_heap: float = 0
    # All of an `np.zeros`, written to or not.
    reserved: float = 0


class Ledger:
    """Adds up the cell's growth, from four kinds of memory.

    NumPy buffers of samples are followed one by one. Arrow's are counted by a pool for each
    step. An adapter may report its library's blocks. All else is loose, traced or not: scaled if it
    grew with the sample, else as it is.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, _FollowedBuffer] = {}
        self.reported = ReportedBlocks()
        self._traced = 0
        self.untraced = Untraced()
        self._resident = ByteRange()
        self._pools: list[tuple[Any, ByteRange]] = []
        self._parent_pool = pa.system_memory_pool()
        self.pool = self._new_pool()
        self._loose_sample = 0.0
        self._loose_full = ByteRange()
        self._loose_seen = self._loose_at_opening = 0
        # The part of those two that no release is charged to.
        self.pinned = (0.0, ByteRange())
        # What a loop's remaining rounds would add, or a native library holds, by its holder's id.
        self._unseen: dict[int, ByteRange] = {}
        self._references: dict[int, object] = {}
        self._opening = ByteRange()
        self._in_heap = 0.0
        self._in_heap_at_opening = 0.0

    def open(self) -> None:
        """Start counting from here."""
        self._loose_seen = self._loose_at_opening = self.loose()
        self._opening = self.live()
        self._in_heap_at_opening = self.in_heap()

    def live(self) -> ByteRange:
        total = self._resident + self.reported.live + self._loose_full - self._opening
        total += ByteRange.within(self.loose() - self._loose_sample + self.pool.bytes_allocated())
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
    def objects(self) -> ByteRange:
        """What the Python objects of the samples stand for."""
        return self._loose_full

    def in_use(self) -> int:
        """What the samples really take, outside Arrow."""
        return tracemalloc.get_traced_memory()[0] + round(self.untraced.kept)

    def loose(self) -> int:
        return self.in_use() - self._traced

    def add(self, table: Any, scaled_shape: ScaledShape, *, untouched: bool = False) -> None:
        """Follow the buffers of a table that are new."""
        extra_columns = _extra_columns(table, scaled_shape)
        for part in arrays_in(table):
            owner = owner_of(part)
            if id(owner) in self._buffers or not owner.flags.owndata:
                continue
            if extra_columns is None:
                ratio = scaled_shape.ratio
            else:
                ratio = scaled_shape.row_ratio * extra_columns.get(owner.dtype, 1)
            # A view of something older that has kept its size, such as a broadcast constant.
            if (ratio != 1 or untouched) and (owner.size >= part.size or part is owner):
                self._follow(owner, ratio, scaled_shape.error_factor, untouched)

    def _follow(self, owner: Array, ratio: float, error_factor: float, untouched: bool) -> None:
        key, full = id(owner), owner.nbytes * ratio
        traced = owner.nbytes if tracemalloc.is_tracing() else 0
        resident = ByteRange() if untouched else ByteRange.within(full, error_factor)
        reference = weakref.ref(owner, lambda _: self._release(key))
        in_heap = resident.best if full <= LARGEST_IN_HEAP else 0
        self._buffers[key] = _FollowedBuffer(reference, traced, resident, in_heap, full * untouched)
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

    def touch(self, table: Any, share: ByteRange) -> None:
        """Count that share of a table's reserved pages as written to."""
        for part in arrays_in(table):
            buffer = self._buffers.get(id(owner_of(part)))
            if buffer and buffer.reserved:
                now, left = buffer.resident, ByteRange.within(buffer.reserved) - buffer.resident
                touched = ByteRange(*map(operator.mul, astuple(share), astuple(left)))
                self._set_resident(buffer, now + touched)

    def confirm(self, array: Array, size: float) -> None:
        """Raise the low end of an array's written bytes, which were a guess, to ``size``."""
        if buffer := self._buffers.get(id(owner_of(array))):
            sure = min(size, buffer.resident.best)
            self._set_resident(buffer, buffer.resident.at_least(ByteRange.within(sure)))

    def _set_resident(self, buffer: _FollowedBuffer, resident: ByteRange) -> None:
        self._resident += resident - buffer.resident
        buffer.resident = resident

    def full_bytes(self, array: Array) -> ByteRange:
        buffer = self._buffers.get(id(owner_of(array)))
        return buffer.resident if buffer else ByteRange.within(array.nbytes)

    def _new_pool(self) -> Any:
        pool = pa.proxy_memory_pool(self._parent_pool)
        _ARROW_POOLS.append(pool)
        pa.set_memory_pool(pool)
        return pool

    def close_pool(self, ratio: float = 1, error_factor: float = 1) -> None:
        """Count what Arrow has allocated since the last call ``ratio`` times over."""
        if self.pool.max_memory():
            self._pools.append((self.pool, ByteRange.within(ratio, error_factor)))
            self.pool = self._new_pool()

    def loose_growth(self) -> int:
        """The growth of loose memory since the last call; a release leaves the scaled part."""
        now = self.loose()
        growth, self._loose_seen = now - self._loose_seen, now
        pinned_sample, pinned_full = self.pinned
        if growth < -_NOISE and (sample := self._loose_sample - pinned_sample) > 0:
            # It may also have been garbage that never grew with the sample.
            unscaled = max(0, now - growth - self._loose_at_opening - self._loose_sample)
            share = min(1, -growth / (sample + unscaled * _UNSCALED_WEIGHT))
            self._loose_sample -= sample * share
            self._loose_full -= (self._loose_full - pinned_full).times(share)
        return growth

    def set_aside(self, size: int, holder: object) -> None:
        """While ``holder`` lives, no release is of these loose bytes: they are its own."""
        self._loose_at_opening += size
        weakref.finalize(holder, self._take_back, size)

    def _take_back(self, size: int) -> None:
        self._loose_at_opening -= size

    def pin_loose(self) -> None:
        """Charge no later release to what is loose now: a long loop frees its own garbage."""
        self.pinned = (self._loose_sample, self._loose_full)

    def scale_loose(self, sample: float, full: ByteRange, *, rounded: bool = False) -> None:
        """Count ``sample`` of the loose bytes as ``full``."""
        self._loose_sample += sample
        self._loose_full += full if rounded else full.times(_OBJECT_OVERHEAD)

    def add_unseen(self, amount: ByteRange, holder: object = None) -> None:
        """Count memory that the rehearsal doesn't hold, for as long as ``holder`` lives."""
        key = id(holder)
        self._unseen[key] = self._unseen.get(key, ByteRange()) + amount
        self._resident += amount
        with contextlib.suppress(TypeError):
            self._references[key] = weakref.ref(holder, lambda _: self.drop_unseen(key))

    def hand_on_unseen(self, giver: object, taker: object) -> None:
        """Move unseen memory to ``taker``, which holds the same objects and may live longer."""
        if id(giver) in self._unseen and giver is not taker:
            self.add_unseen(self.drop_unseen(id(giver)), taker)

    def drop_unseen(self, key: int) -> ByteRange:
        self._references.pop(key, None)
        amount = self._unseen.pop(key, ByteRange())
        self._resident -= amount
        return amount


def _extra_columns(table: Any, scaled_shape: ScaledShape) -> dict[Any, float] | None:
    """The factor on a frame's commonest dtype that makes up for the columns its sample lacks."""
    if not isinstance(table, pd.DataFrame):
        return None
    if scaled_shape.sample[1] == scaled_shape.full[1]:
        return {}
    counts = collections.Counter(table.dtypes)
    extra = scaled_shape.full[1] - scaled_shape.sample[1]
    return {dtype: 1 + extra / number for dtype, number in counts.most_common(1)}
