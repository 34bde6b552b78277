"""Refusing allocations: by an address-space limit for listed statements, and in NumPy for all."""

from __future__ import annotations

import _imp
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import CodeType, FrameType
from typing import Any

from memguard.watch import (
    ballast,
    frames,
    kernel_messages,
    line_source,
    lines,
    listed_calls,
    native_callers,
    numpy_allocator,
    refusals,
    reserved,
    statements,
    tracing,
)
from memguard.watch.board import Board, Refusable
from memguard.watch.cpp_allocations import NewHandler
from memguard.watch.data_limit import DataLimit
from memguard.watch.numpy_requests import Requests
from memguard.watch.patches import Patches
from memguard.watch.session import Session

_SMALL = 2**20
_LEAST_BALLAST_ROOM = 100 * 10**6
# The packages whose threads are in every kernel, and allocate next to nothing.
_KERNEL = {
    *("IPython", "ipykernel", "jupyter_client", "memguard", "tornado", "tqdm", "zmq"),
    *("_pydev_bundle", "_pydevd_bundle", "debugpy", "pydevd"),
}


class Allocations:
    """On from the first enforcing run's start to the last one's end."""

    def __init__(
        self,
        board: Board,
        limit: DataLimit,
        room: Callable[[], int],
        sessions: Callable[[], list[Session]],
        on_load: Callable[[], None],
    ) -> None:
        """``room`` is what is left below the wall, and ``sessions`` are the enforcing runs.

        ``on_load`` is called whenever a native module has loaded.
        """
        self._on_load = on_load
        self._board, self._limit, self.room, self._sessions = board, limit, room, sessions
        self._patches = Patches()
        self._listed_calls = listed_calls.Wrappers(self._limit_for_call)
        self._new_handler = NewHandler(board, limit)
        self._ballast = ballast.Ballast(limit)
        self._ballast_room: int | None = None
        self._is_on = self._may_limit = self._needs_numpy = False
        self._numpy: numpy_allocator.Allocator | None = None
        self._requests: Requests | None = None

    @property
    def watches_numpy(self) -> bool:
        return self._numpy is not None

    def start(self, *, may_limit: bool) -> None:
        """For each run. Nothing is known of its code yet."""
        if not self._is_on:
            self._is_on, self._may_limit = True, may_limit
            for name in ("create_dynamic", "exec_dynamic"):
                self._patches.wrap(_imp, name, self._loading)
            if may_limit:
                kernel_messages.keep_room(self._patches, self._limit)
        self.allow(Refusable.NO)
        self.tick(afresh=True)

    def end(self, *, in_fork: bool = False) -> None:
        if self._numpy:
            self._numpy.remove()
        if self._may_limit and not in_fork:
            self._limit.remove()
            self._ballast.drop()
        self._new_handler.remove()
        self._listed_calls.remove()
        self._patches.undo()
        self._is_on, self._numpy, self._requests, self._ballast_room = False, None, None, None

    def before_code(self, code: CodeType | None, variables: Mapping[str, Any]) -> None:
        """Prepare for the code that this thread runs next."""
        self._limit.ensure_headroom()
        tracing.stop()
        found = statements.Statement()
        # The variables may be half built, or changed by another thread.
        with suppress(Exception):
            found = statements.examine(code, variables) if code else found
        refusable = found.refusable if self._may_limit and _runs_alone() else Refusable.NO
        may_fill = bool(found.arrays) and reserved.exceed(found.arrays, self.room())
        may_hide = refusable and found.catches
        # A refusal that could be caught unseen would change the cell's result silently.
        self.allow(Refusable.NO if may_hide and sys.gettrace() else refusable, found.slack)
        self.tick(afresh=True)
        if may_fill or may_hide:
            self._trace(may_fill=may_fill, may_hide=bool(may_hide))

    def allow(self, refusable: Refusable, slack: int = 0) -> None:
        if not self._is_on:
            return
        # An exact address-space limit refuses arrays too, at no cost.
        self._needs_numpy = refusable is not Refusable.AT_ANY_LIMIT or slack > 0
        self._watch_numpy()
        if not self._may_limit:
            return
        if refusable is Refusable.AT_REAL_LIMIT:
            self._new_handler.install()
        else:
            self._new_handler.remove()
        self._limit.apply(refusable, slack if refusable else 0)
        if self._ballast_room is None and self._needs_limit_soon():
            self.take_ballast()

    def tick(self, *, afresh: bool = False) -> None:
        """Put back the hook and the wrappers that have stepped aside to save time."""
        if self._numpy and self._requests:
            self._numpy.credit()
            self._requests.follow_limit()
        if self._is_on and self._may_limit:
            self._listed_calls.install(afresh=afresh)

    def needs_ballast(self) -> bool:
        """Whether the room has shrunk to where Arrow's spare space could carry the run past it."""
        if not self._needs_limit_soon():
            return False
        room = self.room()
        shrunk = _LEAST_BALLAST_ROOM < room < (self._ballast_room or 0) * 2 // 3
        return shrunk and ballast.arrow_spare() > room // 2

    def take_ballast(self) -> None:
        """For the run's own thread: while it probes, other large allocations would fail."""
        self._ballast_room = self.room()
        self._ballast.take(self._ballast_room)

    def refuse(self, size: int, frame: FrameType, *, surely_safe: bool) -> bool:
        session = self._session()
        if session is None:
            return False
        is_ending = session.stopping or session.refused_at
        if is_ending and size < _SMALL and session.target.thread == threading.get_ident():
            return False  # It needs small arrays to clean up.
        callers = native_callers.on_this_thread(session.target.older_calls, beyond="numpy")
        is_unlisted = native_callers.suspected([frame]) if callers is None else callers
        if is_unlisted and not (surely_safe or lines.would_kill(self._board, size)):
            return False
        session.note_refusal(size, frame)
        return True

    def check_writes(self, frame: FrameType) -> None:
        if tracer := tracing.current():
            tracer.on_line = self._before_line
        elif frames.is_users(frame):
            self._trace(may_fill=True, may_hide=False)

    def _trace(self, *, may_fill: bool, may_hide: bool) -> None:
        def goes_on(frame: FrameType) -> bool:
            # Speed doesn't matter to a cell that is heading for a stop.
            own = filter(frames.is_users, frames.stack(frame))
            if tracer.on_line and any(reserved.would_exceed(each, self.room()) for each in own):
                return True
            if may_hide:
                self.allow(Refusable.NO)
            return False

        on_line = self._before_line if may_fill else None
        tracer = tracing.Tracer(on_line, self._on_error if may_hide else None, goes_on)
        tracer.start()

    def _needs_limit_soon(self) -> bool:
        """Whether the address-space limit is on, and backs up the tightest limit."""
        board = self._board
        is_real = board.real_limit <= board.limit
        return board.refusable == Refusable.AT_ANY_LIMIT or bool(board.refusable and is_real)

    def _session(self) -> Session | None:
        """The run of this thread, or for a library's own thread the latest."""
        sessions = self._sessions()[::-1]
        own = (session for session in sessions if session.target.includes_current_thread())
        return next(own, sessions[0] if sessions else None)

    def _watch_numpy(self) -> None:
        if self._numpy and not self._needs_numpy:
            self._numpy.remove()
            self._numpy = None
        elif self._is_on and self._needs_numpy and (allocator := numpy_allocator.find()):
            self._requests = self._requests or Requests(allocator, self._board, self._limit, self)
            self._requests.follow_limit()
            self._numpy = allocator
            allocator.install(self._requests)

    def _loading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        """Native code reserves its arenas as it loads, and may hang if it can't."""

        def call(*args: Any) -> Any:
            try:
                with self._limit.lifted():
                    return load(*args)
            except BaseException as error:
                frames.hide_from(error)
                raise
            finally:
                if self._numpy is None:
                    self._watch_numpy()
                self._on_load()

        return call

    def _limit_for_call(
        self, refusable: Refusable, size: float
    ) -> AbstractContextManager[None] | None:
        """The address-space limit for a listed call, if it could come near and has none yet."""
        board = self._board
        limit = board.real_limit if refusable is Refusable.AT_REAL_LIMIT else board.limit
        if not self._is_on or board.lifted or size * 2 <= min(limit, board.ceiling) - board.used:
            return None
        if not refusable:
            self._watch_numpy()
            return nullcontext()
        return self._limited(refusable) if refusable > board.refusable and _runs_alone() else None

    @contextmanager
    def _limited(self, refusable: Refusable) -> Iterator[None]:
        before = Refusable(self._board.refusable), self._board.slack
        self.allow(refusable)
        try:
            yield
        except Exception as error:
            self._limit.ensure_headroom()
            self._note_error(error, sys._getframe())
            raise
        finally:
            self.allow(*before)

    def _before_line(self, frame: FrameType) -> None:
        session = self._session()
        size = reserved.growth(frame)
        if session and size and size > self.room() and session.target.is_survivable_here(frame):
            session.note_refusal(size, frame, raised=False)
            session.stopping = True
            raise refusals.Stopped

    def _on_error(self, error: BaseException, frame: FrameType) -> None:
        self._limit.ensure_headroom()
        passed = [f for f, _ in traceback.walk_tb(error.__traceback__) if frames.is_users(f)]
        if passed[-1:] == [frame]:
            self._note_error(error, frame)

    def _note_error(self, error: BaseException, frame: FrameType) -> None:
        """Record an error that came of the guard's limit, so that catching it is of no use."""
        if (session := self._session()) and refusals.is_refusal(error):
            size = refusals.requested(error)
            asked = size or line_source.largest_size(frame)
            if not (asked and self._limit.system_refuses(asked)):
                session.note_refusal(size, frame)


def _runs_alone() -> bool:
    """Whether no other thread is in the user's code or a library's, which the limit would hit."""
    others = sys._current_frames()
    # Kept here, this frame would be a cycle, and hold its callers' variables.
    del others[threading.get_ident()]
    for stack in map(frames.stack, others.values()):
        packages = [frames.module(frame).partition(".")[0] for frame in stack]
        is_working = packages[0] not in sys.stdlib_module_names
        if any(map(frames.is_users, stack)) or (is_working and _KERNEL.isdisjoint(packages)):
            return False
    return True
