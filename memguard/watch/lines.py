"""Where a run is stopped, and the address-space limit that backs that up. Standard library only.

A signal stops Python code at the *stop* line. One allocation can be filled faster than anyone can
poll, so RLIMIT_DATA is kept just large enough to reach the *wall*, a little higher. It counts
address space, not used memory, and so has to slide as the two drift apart.
"""

from __future__ import annotations

from typing import NamedTuple

from memguard.host.proc import Status
from memguard.watch.board import Board

MB = 10**6

_LARGEST_RESERVE = 450 * MB
# However little is free, a cell may use this much: enough to delete or save what it has.
_GRACE = 8 * MB
# Below the stop line, libraries that can't survive a refusal get this much for their buffers.
_BUFFERS = (36 * MB, 64 * MB)


class Lines(NamedTuple):
    stop: int
    wall: int
    limit: int


def reserve(room: int) -> int:
    """How much of ``room`` a run may not use."""
    return min(_LARGEST_RESERVE, max(room // 6, min(70 * MB, room // 4), 0))


def lines(limit: int, baseline: int) -> Lines:
    kept_back = reserve(limit - baseline)
    stop = max(limit - kept_back, baseline + _GRACE)
    wall = max(limit - kept_back * 2 // 5, stop + _GRACE)
    return Lines(stop, wall, max(limit, wall))


def current_lines(board: Board) -> Lines:
    return lines(min(board.limit, board.ceiling), board.baseline)


def account(board: Board, own: Status, *, guarded: bool) -> None:
    """Update ``pending``: address space that this run reserved and has yet to fill.

    Thread stacks don't count, nor what an allocator keeps after freeing, nor anything that was
    reserved while the limit was lifted.
    """
    started = own.threads - board.last_threads
    mapped = own.data - board.last_data - max(0, started) * board.stack
    slack = mapped - (own.anon - board.last_used)
    if slack < 0:
        board.pending = max(0, board.pending + slack)
    elif guarded:
        board.pending += min(slack, max(0, mapped))
    board.unstarted_threads = max(0, board.unstarted_threads - max(0, started))
    board.last_data, board.last_used, board.last_threads = own.data, own.anon, own.threads


def data_limit(board: Board, own: Status, *, guarded: bool) -> int:
    """The soft RLIMIT_DATA for this moment."""
    at, used = current_lines(board), own.used + board.children
    promised = max(0, board.pending - board.spare) - board.untouched

    def left_under(level: int) -> int:
        """What is promised may be filled alongside, as a list is with its items."""
        return level - used - max(0, min(promised, (level - used) // 2))

    if used < at.stop:
        least = _BUFFERS[0] + board.unstarted_threads * board.stack
        least = max(least, min(left_under(at.limit), _BUFFERS[1]))
        # Passing a limit that is only the user's own is better than crashing a library.
        least = min(least, left_under(board.ceiling - (at.limit - at.wall)))
        soft = own.data + max(at.wall - used - promised, least, _GRACE)
    else:
        soft = own.data + max(left_under(at.wall), _GRACE // 2)
        if guarded:
            # Room that was granted afresh at every reading would let the process creep on.
            soft = min(soft, board.soft)
        if board.unwinding:
            soft = max(soft, min(board.unwinding, own.data) + _GRACE)
    soft = max(soft, board.granted)
    return soft if board.own_soft < 0 else min(soft, board.own_soft)
