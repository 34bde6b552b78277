"""Seeks fixes after a stop, going by how much memory the run had taken, and of which kinds."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from memguard import adapters, forecasting, spilling
from memguard.records import Forecast, Stop
from memguard.spilling.forecasts import StoppedRun
from memguard.watch import GuardedCode, Session

# One of Python's small objects, on average.
_OBJECT_BYTES = 80
# A rehearsal is made only if this much is left under the limit.
_ROOM_TO_REHEARSE = 150_000_000


def forecast_with_fixes(
    session: Session,
    stop: Stop,
    cell: GuardedCode,
    namespace: dict[str, Any],
    earlier: Forecast | None,
    *,
    rehearse: float | None,
    spill: bool,
) -> Forecast:
    """The ``earlier`` forecast or else a new one, with fixes that suit the stopped run."""
    has_room = session.budget.limit - session.history.live().used >= _ROOM_TO_REHEARSE
    return forecasting.forecast_after_stop(
        cell.code,
        namespace,
        session.budget,
        _measured(session, stop, namespace),
        earlier,
        rehearse=rehearse if has_room else 0,
        first_line=cell.first_line,
        spill=spill,
    )


def _measured(session: Session, stop: Stop, variables: Mapping[str, Any]) -> StoppedRun:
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
