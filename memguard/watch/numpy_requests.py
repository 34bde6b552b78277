"""Deciding which of NumPy's allocations to refuse: those that will be filled and don't fit."""

from __future__ import annotations

import sys
import time
from collections import deque
from types import FrameType
from typing import NamedTuple, Protocol

from memguard.host import mappings, native, portable
from memguard.watch import allowlist, bytecode, frames, thresholds
from memguard.watch.data_limit import DataLimit
from memguard.watch.numpy_allocator import Allocation, NumpyAllocator
from memguard.watch.shared_state import SharedState

# From this size malloc maps each block afresh, and so reuses no page.
_LARGE = 32 * 2**20
_SMALL = 2**20
# A block that is still empty by then isn't about to be filled.
_FILLING_SECONDS = 1.0
_EMPTY = {"empty", "empty_like", "ndarray"}
# Text and objects get zeroed memory, which these then fill.
_CONVERSIONS = {"array", "asarray", "astype"}


class GuardedRuns(Protocol):
    """What the decision needs from the runs that are guarded."""

    def room(self) -> int: ...

    def refuse(self, size: int, frame: FrameType, *, surely_safe: bool) -> bool:
        """Record a refusal, unless the code that asks may not be refused."""

    def check_writes(self, frame: FrameType) -> None: ...


class _Block(NamedTuple):
    """A recent large allocation, whose pages may not have been written yet."""

    address: int
    size: int
    moment: float
    will_fill: bool


class NumpyRequests:
    """The guard's policy for NumPy's allocator: it refuses an array that won't fit."""

    def __init__(
        self, allocator: NumpyAllocator, shared: SharedState, limit: DataLimit, runs: GuardedRuns
    ) -> None:
        self._allocator, self._shared, self._limit, self._runs = allocator, shared, limit, runs
        self._unchecked = self._refusal_threshold = 0
        self._blocks: deque[_Block] = deque(maxlen=8)
        self.follow_limit()

    def follow_limit(self) -> None:
        self._refusal_threshold = thresholds.current(self._shared).refusal

    def should_check(self, size: int) -> bool:
        """Whether an allocation is large, or the small ones since the last check add up.

        The watcher's reading is cheap and a little old, so it only picks what to check.
        """
        self._unchecked += size
        return size >= _LARGE or self._unchecked * 4 > self._refusal_threshold - self._shared.used

    def allocate(self, size: int, allocation: Allocation, *, zeroed: bool) -> int:
        if portable.CHARGES_RESERVATIONS:
            self._unchecked = 0
            return (
                0 if self._refuses_beforehand(size, sys._getframe(1).f_back) else allocation.make()
            )
        self._unchecked, address = 0, allocation.make()
        if over_data_limit := not address:
            with self._limit.lifted():
                address = allocation.make()
        # Above this function is the allocator's callback, and then whoever called NumPy.
        caller = sys._getframe(1).f_back
        if not address or caller is None or self._shared.lifted:
            return address  # Without an address it is the system that refuses.

        end = address + size
        others = [b for b in self._blocks if b.address >= end or b.address + b.size <= address]
        room = self._runs.room()
        if size >= _LARGE:
            self._blocks = deque(others, self._blocks.maxlen)
        if size + sum(block.size for block in others) <= room and size * 16 < room:
            return address
        if (size >= _LARGE or size > room) and mappings.at(end - size // 2):
            return address  # It is spilled.
        # The limit is on only for libraries that fill what they reserve, and take a refusal.
        is_listed = over_data_limit and not frames.is_users(caller)
        will_fill = is_listed or _will_fill(caller, zeroed=zeroed)
        if will_fill and not self._fits(address, size, others):
            if self._runs.refuse(size, caller, surely_safe=over_data_limit):
                # The limit may have moved up to allow for this block.
                with self._limit.lifted():
                    self._allocator.take_back(allocation, size)
                return 0
        elif not will_fill and size + _untouched(others) > room:
            self._runs.check_writes(caller)
        if size >= _LARGE:
            self._blocks.append(_Block(address, size, time.monotonic(), will_fill))
        return address

    def _refuses_beforehand(self, size: int, caller: FrameType | None) -> bool:
        """Decide where an array takes its whole size as soon as it is made, filled or not."""
        if caller is None or self._shared.lifted or size <= self._runs.room():
            return False
        if size >= _SMALL:
            native.release_unused()
        # What the system would refuse by itself stays its own error, which the cell may expect.
        is_ours = self._runs.room() < size <= portable.most_at_once()
        return is_ours and self._runs.refuse(size, caller, surely_safe=False)

    def _fits(self, address: int, size: int, others: list[_Block]) -> bool:
        since = time.monotonic() - _FILLING_SECONDS
        filling = [block for block in others if block.will_fill and block.moment > since]
        if size + sum(block.size for block in filling) <= self._runs.room():
            return True
        if size >= _SMALL:
            native.release_unused()
        fresh = size if size >= _LARGE else native.untouched(address, size)
        return fresh + _untouched(filling) <= self._runs.room()


def _untouched(blocks: list[_Block]) -> int:
    """The bytes of these blocks that have no page yet. A freed block is unmapped, and counts 0."""
    return sum(native.untouched(block.address, block.size) for block in blocks)


def _will_fill(caller: FrameType, *, zeroed: bool) -> bool:
    """Whether an array is a result, and not only space for its caller to use some of."""
    if frames.module(caller).startswith(allowlist.FILL_THEIR_ARRAYS):
        return True
    names, is_operand = bytecode.running_call(caller)
    if is_operand:  # NumPy does such arithmetic in place.
        return True
    if zeroed:
        return "zeros" not in names and not names.isdisjoint(_CONVERSIONS)
    return names.isdisjoint(_EMPTY)
