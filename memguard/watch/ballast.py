"""Closing the address space that allocators already hold.

Memory that is mapped needs no leave from RLIMIT_DATA, and one small Parquet read makes Arrow's
allocator map a gigabyte. Near the limit the guard takes that space itself, without touching it.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from memguard.host import native, proc
from memguard.watch.clamp import Clamp

ARENA = 2**30
_PIECE = 16 * 2**20
_MOST_PIECES = 20_000


def arrow_spare() -> int:
    """An upper bound of what Arrow's allocators have mapped and aren't using."""
    return sum(ARENA + p.max_memory() - p.bytes_allocated() for p in native.arrow_pools())


def _arrow_is_busy() -> bool:
    """A scan may be reading ahead on its own threads, and would be refused during the probe."""
    before = [pool.bytes_allocated() for pool in native.arrow_pools()]
    if any(before):
        time.sleep(0.001)
    return before != [pool.bytes_allocated() for pool in native.arrow_pools()]


def take(clamp: Clamp, room: int) -> list[Any]:
    """Blocks that fill whatever spare space could carry a run past ``room``."""
    own = proc.status(os.getpid())
    if own is None or own.data - own.anon < room // 4:
        return []
    sources: list[Callable[[], Any]] = []
    if arrow_spare() > room // 2:
        allocate = sys.modules["pyarrow"].allocate_buffer
        sources += [lambda pool=pool: allocate(_PIECE, pool) for pool in native.arrow_pools()]  # type: ignore[misc]
    if own.data - own.anon > room and native.malloc_spare() > room // 2:
        sources.append(lambda: native.Reservation(_PIECE))
    pieces: list[Any] = []
    if not sources or _arrow_is_busy():
        return []
    # Otherwise the blocks would hold pages that the run could have reused.
    native.release_unused()
    for source in sources:
        with clamp.no_new_mappings(but_for=_PIECE // 2), suppress(MemoryError):
            while len(pieces) < _MOST_PIECES and (piece := source()):
                pieces.append(piece)
    return pieces
