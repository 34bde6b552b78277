"""Where a run is stopped, and the address-space limit that backs that up. Standard library only.

A signal stops Python code at the *stop* line. One allocation can be filled faster than anyone can
poll, so listed code is refused what would take it past the *wall*, a little higher. RLIMIT_DATA
counts address space, not used memory, and so has to slide as the two drift apart.
"""

from __future__ import annotations

from typing import NamedTuple

from memguard.host.proc import Status
from memguard.watch.board import Board, Refusable

MB = 10**6

_LARGEST_RESERVE = 450 * MB
# However little is free, a cell may use this much: enough to delete or save what it has.
GRACE = 8 * MB


class Lines(NamedTuple):
    stop: int
    wall: int
    limit: int


def reserve(room: int) -> int:
    """How much of ``room`` a run may not use."""
    return min(_LARGEST_RESERVE, max(room // 6, min(70 * MB, room // 4), 0))


def lines(limit: int, baseline: int) -> Lines:
    kept_back = reserve(limit - baseline)
    stop = max(limit - kept_back, baseline + GRACE)
    wall = max(limit - kept_back * 2 // 5, stop + GRACE)
    return Lines(stop, wall, max(limit, wall))


def current_lines(board: Board) -> Lines:
    return lines(min(board.limit, board.ceiling), board.baseline)


def real_lines(board: Board) -> Lines:
    return lines(min(board.real_limit, board.ceiling), board.baseline)


def would_kill(board: Board, growth: int) -> bool:
    """Whether the system itself would end the kernel for growing by this much."""
    return board.used + growth > board.ceiling and not board.has_swap


def refusal_level(board: Board, used: int) -> int | None:
    """The used memory that an allocation must not pass, if any is to be refused just now."""
    if board.refusable == Refusable.AT_ANY_LIMIT:
        return current_lines(board).wall
    if board.refusable == Refusable.AT_REAL_LIMIT:
        return real_lines(board).wall
    # Any other code may crash of it. That is worth the risk only with a kill moments away.
    at = lines(board.ceiling, board.baseline)
    is_near = used >= (at.stop + at.wall) // 2
    return (at.wall + at.limit) // 2 if is_near and not board.has_swap else None


def data_limit(board: Board, own: Status) -> int | None:
    """The soft RLIMIT_DATA for this moment, or None for no limit of the guard's."""
    used = own.used + board.children
    level = refusal_level(board, used)
    if level is None:
        return None
    room, reserved = level - used, own.data - own.anon
    board.older_reservations = min(board.older_reservations, reserved)
    # Listed code goes on to fill what it has reserved, as a list is filled with its items.
    pending = reserved - board.older_reservations
    if board.refusable == Refusable.AT_ANY_LIMIT:
        room -= pending
    elif board.refusable:
        # Some of a library's is only thread stacks, and arenas that its allocator keeps.
        room -= max(0, min(pending - board.stacks, room // 2))
        room = max(room, board.stacks) if used < current_lines(board).stop else room
    return max(own.data + room + board.slack, board.granted, 1)
