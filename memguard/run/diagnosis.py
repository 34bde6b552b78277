"""What kind of memory a stopped run had taken, which tells whether spilling would help it."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from memguard import adapters, spilling
from memguard.records import Stop
from memguard.spilling.forecasts import StoppedRun
from memguard.watch import Session

# One of Python's small objects, on average.
_OBJECT_BYTES = 80


def measured(session: Session, stop: Stop, variables: Mapping[str, Any]) -> StoppedRun:
    """What the run took, and of which kinds, going by what it left and where it stopped."""
    live = session.history.live()
    taken = live.peak + (stop.requested or 0)
    objects = min(session.new_objects * _OBJECT_BYTES, live.peak)
    if stop.ended_processes or "numpy" not in sys.modules or spilling.obstacle():
        return StoppedRun(taken, taken, taken)
    from memguard.spilling.variables import movable_bytes

    kept = max(live.used - session.history.baseline, 0)
    left = (variables[name] for name, _ in stop.partial_results if name in variables)
    # Only the array libraries say how much they were refused.
    in_arrays = adapters.traits_of(session.library).spills if session.library else stop.requested
    others = max(kept - movable_bytes(left), 0) + (0 if in_arrays else taken - kept)
    return StoppedRun(taken, objects, max(others, objects))
