"""The levels at which a run is stopped or refused memory. Standard library only.

A signal stops Python code at the *stop* threshold. One allocation can be filled faster than anyone
can poll, so listed code is refused what would take it past the *refusal* threshold, a little
higher. RLIMIT_DATA counts address space, not used memory, and so has to move as the two drift
apart.
"""

from __future__ import annotations

from typing import NamedTuple

from memguard.host.proc import Status
from memguard.watch.shared_state import Refusable, SharedState

MB = 10**6
# The fastest that memory is filled, in bytes a second. It sets how long it is safe to look away.
FILL_RATE = 20e9

_LARGEST_RESERVE = 450 * MB
# However little is free, a cell may use this much: enough to delete or save what it has.
GRACE = 8 * MB


class Thresholds(NamedTuple):
    """The levels of used memory at which a run is stopped, is refused memory, and is over."""

    stop: int
    refusal: int
    limit: int


def reserve(room: int) -> int:
    """How much of ``room`` a run may not use."""
    return min(_LARGEST_RESERVE, max(room // 6, min(70 * MB, room // 4), 0))


def for_limit(limit: int, baseline: int) -> Thresholds:
    """The thresholds of a run that began with ``baseline`` used."""
    kept_back = reserve(limit - baseline)
    stop = max(limit - kept_back, baseline + GRACE)
    refusal = max(limit - kept_back * 2 // 5, stop + GRACE)
    return Thresholds(stop, refusal, max(limit, refusal))


def current(shared: SharedState) -> Thresholds:
    """The thresholds of the tightest limit of any kind."""
    return for_limit(min(shared.limit, shared.ceiling), shared.baseline)


def real(shared: SharedState) -> Thresholds:
    """The thresholds of the tightest limit that isn't only the user's own."""
    return for_limit(min(shared.real_limit, shared.ceiling), shared.baseline)


def would_kill(shared: SharedState, growth: int) -> bool:
    """Whether the system itself would end the kernel for growing by this much."""
    return shared.used + growth > shared.ceiling and not shared.has_swap


def refusal_level(shared: SharedState, used: int) -> int | None:
    """The used memory that an allocation must not pass, if any is to be refused just now."""
    if shared.refusable == Refusable.AT_ANY_LIMIT:
        return current(shared).refusal
    if shared.refusable == Refusable.AT_REAL_LIMIT:
        return real(shared).refusal
    # Any other code may crash of it. That is worth the risk only with a kill moments away.
    at = for_limit(shared.ceiling, shared.baseline)
    is_near = used >= (at.stop + at.refusal) // 2
    return (at.refusal + at.limit) // 2 if is_near and not shared.has_swap else None


def data_limit(shared: SharedState, own: Status) -> int | None:
    """The soft RLIMIT_DATA for this moment, or None for no limit of the guard's."""
    used = own.used + shared.children
    level = refusal_level(shared, used)
    if level is None:
        return None
    room, reserved = level - used, own.data - own.anon
    shared.older_reservations = min(shared.older_reservations, reserved)
    # Listed code goes on to fill what it has reserved, as a list is filled with its items.
    pending = reserved - shared.older_reservations
    if shared.refusable == Refusable.AT_ANY_LIMIT:
        room -= pending
    elif shared.refusable:
        # Some of a library's is only thread stacks, and arenas that its allocator keeps.
        room -= max(0, min(pending - shared.stacks, room // 2))
        room = max(room, shared.stacks) if used < current(shared).stop else room
    return max(own.data + room + shared.slack, shared.granted, 1)
