"""Reserving the address space that allocators hold spare, so that the limit covers it.

Memory that is mapped needs no leave from RLIMIT_DATA, and one small Parquet read makes Arrow's
allocator map a gigabyte. Near the limit the guard takes that space itself, without touching it.
"""

from __future__ import annotations

import functools
import itertools
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from memguard import settings
from memguard.host import native, proc
from memguard.watch.data_limit import DataLimit

_ARENA = 2**30
# Blocks are taken from the largest size down, so that few are needed. What is smaller is left.
_SIZES = (2**29, 2**27, 30 * 2**20, 2**23, 2**22)
_MOST_BLOCKS = 5000


def arrow_spare() -> int:
    """An upper bound of what Arrow's allocators have mapped and aren't using."""
    return sum(_ARENA + p.max_memory() - p.bytes_allocated() for p in native.arrow_pools())


def _arrow_is_busy() -> bool:
    """Whether Arrow's threads are allocating just now.

    A scan may be reading ahead, and would be refused during the probe.
    """
    before = [pool.bytes_allocated() for pool in native.arrow_pools()]
    if any(before):
        time.sleep(0.001)
    return before != [pool.bytes_allocated() for pool in native.arrow_pools()]


class SpareAddressFiller:
    """Takes the allocators' spare address space in untouched blocks, until it is released."""

    def __init__(self, limit: DataLimit) -> None:
        self._limit = limit
        self._blocks: list[Any] = []
        self._arrows_default: Any = None
        # Trimming malloc costs the run a fault for each page that it would have reused.
        self._from_malloc = False

    def fill(self, room: int) -> None:
        """Fill whatever spare space could carry a run past ``room``."""
        own = proc.status(os.getpid())
        if own is None or own.data - own.anon < room // 4:
            return
        sources: list[Callable[[int], Any]] = []
        if from_arrow := arrow_spare() > room // 2:
            allocate = sys.modules["pyarrow"].allocate_buffer
            sources += [functools.partial(allocate, memory_pool=p) for p in native.arrow_pools()]
        if own.data - own.anon > room and native.malloc_spare() > room // 2:
            sources.append(native.Reservation)
        if may_fill := bool(sources) and not _arrow_is_busy():
            # Otherwise the blocks would hold pages that the run could have reused.
            self._from_malloc |= native.Reservation in sources
            native.release_unused(malloc=native.Reservation in sources)
        if from_arrow:
            # Only now: whichever pool is asked to release, pyarrow asks its default one.
            self._use_system_pool()
        if may_fill:
            with native.small_pages():
                self._allocate_blocks(sources)

    def _allocate_blocks(self, sources: list[Callable[[int], Any]]) -> None:
        for source, size in itertools.product(sources, _SIZES):
            with self._limit.no_new_mappings(but_for=_SIZES[-1] * 3 // 4), suppress(MemoryError):
                while len(self._blocks) < _MOST_BLOCKS:
                    self._blocks.append(block := source(size))
                    # The block may lie on pages that the allocator had kept.
                    native.discard(block.address, size)

    def release(self) -> None:
        if had_blocks := bool(self._blocks):
            with native.small_pages():
                self._blocks = []
        if self._arrows_default is not None:
            arrow = sys.modules["pyarrow"]
            if arrow.default_memory_pool().backend_name == "system":
                arrow.set_memory_pool(self._arrows_default)
            self._arrows_default = None
        if had_blocks:
            native.release_unused(malloc=self._from_malloc)
        self._from_malloc = False

    def _use_system_pool(self) -> None:
        """Switch Arrow to the system's allocator, unless the user has chosen one.

        It maps only what is asked for, where Arrow's own would add an arena.
        """
        arrow = sys.modules["pyarrow"]
        chosen = "ARROW_DEFAULT_MEMORY_POOL" in os.environ or not settings.arrow_system_pool()
        if not chosen and arrow.default_memory_pool().backend_name != "system":
            self._arrows_default = arrow.default_memory_pool()
            arrow.set_memory_pool(arrow.system_memory_pool())
