"""How much more address space this process may take."""

from __future__ import annotations

import math
import os
import sys

from memguard.host import proc


def address_room() -> float:
    """What this process may still map, under the guard or a ``ulimit``."""
    if sys.platform != "linux":
        return math.inf
    import resource

    try:  # Not `getrlimit`, from which the guard hides its own limit.
        data, total = (
            resource.prlimit(0, k)[0] for k in (resource.RLIMIT_DATA, resource.RLIMIT_AS)
        )
    except OSError:
        return math.inf
    if total != resource.RLIM_INFINITY:
        return 0
    own = None if data == resource.RLIM_INFINITY else proc.status(os.getpid())
    return math.inf if own is None else data - own.data
