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
    frames,
    kernel_messages,
    line_source,
    listed_calls,
    native_callers,
    numpy_allocator,
    refusals,
    reserved,
    spare_addresses,
    statements,
    thresholds,
    tracing,
)
from memguard.watch.cpp_allocations import NewHandler
from memguard.watch.data_limit import DataLimit
from memguard.watch.numpy_requests import NumpyRequests
from memguard.watch.patches import Patches
from memguard.watch.session import Session
from memguard.watch.shared_state import Refusable, SharedState

_SMALL = 2**20
_LEAST_ROOM_TO_FILL = 100 * 10**6


class Allocations:
    """Switches the address-space limit and NumPy's hook to suit the code that runs next.

    It is on from the first enforcing run's start to the last one's end.
    """

    def __init__(
        self,
        shared: SharedState,
        limit: DataLimit,
        room: Callable[[], int],
        sessions: Callable[[], list[Session]],
        on_load: Callable[[], None],
    ) -> None:
        """``room`` gives what is left below the refusal threshold; ``sessions`` the enforcing runs.

        ``on_load`` is called whenever a native module has loaded.
        """
        self._on_load = on_load
        self._shared, self._limit, self.room, self._sessions = shared, limit, room, sessions
        self._patches = Patches()
        self._listed_calls = listed_calls.Wrappers(self._limit_for_call)
        self._new_handler = NewHandler(shared, limit)
        self._filler = spare_addresses.SpareAddressFiller(limit)
        self._room_when_filled: int | None = None
        self._is_on = self._may_limit = self._needs_numpy = False
        self._numpy: numpy_allocator.NumpyAllocator | None = None
        self._requests: NumpyRequests | None = None

    @property
    def watches_numpy(self) -> bool:
        return self._numpy is not None

    def start(self, *, may_limit: bool) -> None:
        """Turn on for a run that begins. Nothing is known of its code yet."""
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
            self._filler.release()
        self._new_handler.remove()
        self._listed_calls.remove()
        self._patches.undo()
        self._is_on, self._numpy, self._requests, self._room_when_filled = False, None, None, None

    def before_code(self, code: CodeType | None, variables: Mapping[str, Any]) -> None:
        """Prepare for the code that this thread runs next."""
        self._limit.ensure_headroom()
        tracing.stop()
        found = statements.Statement()
        # The variables may be half built, or changed by another thread.
        with suppress(Exception):
            found = statements.examine(code, variables) if code else found
        refusable = found.refusable if self._may_limit and frames.runs_alone() else Refusable.NO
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
        if self._room_when_filled is None and self._needs_limit_soon():
            self.fill_spare_addresses()

    def tick(self, *, afresh: bool = False) -> None:
        """Reinstall the hook and the wrappers that have removed themselves to save time."""
        if self._numpy and self._requests:
            self._numpy.credit()
            self._requests.follow_limit()
        if self._is_on:
            self._listed_calls.install(afresh=afresh)

    def needs_refill(self) -> bool:
        """Whether the room has shrunk to where Arrow's spare space could carry the run past it."""
        if not self._needs_limit_soon():
            return False
        room = self.room()
        shrunk = _LEAST_ROOM_TO_FILL < room < (self._room_when_filled or 0) * 2 // 3
        return shrunk and spare_addresses.arrow_spare() > room // 2

    def fill_spare_addresses(self) -> None:
        """Reserve the address space that allocators hold spare, so that the limit covers it.

        Call it from the run's own thread: while it probes, other large allocations would fail.
        """
        self._room_when_filled = self.room()
        self._filler.fill(self._room_when_filled)

    def refuse(self, size: int, frame: FrameType, *, surely_safe: bool) -> bool:
        session = self._session()
        if session is None:
            return False
        is_ending = session.stopping or session.refused_at
        if is_ending and size < _SMALL and session.target.thread == threading.get_ident():
            return False  # It needs small arrays to clean up.
        callers = native_callers.on_this_thread(session.target.older_calls, beyond="numpy")
        is_unlisted = native_callers.suspected([frame]) if callers is None else callers
        if is_unlisted and not (surely_safe or thresholds.would_kill(self._shared, size)):
            return False
        session.note_refusal(size, frame)
        self._shared.has_refused = 1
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
        tracer = tracing.StatementTracer(on_line, self._on_error if may_hide else None, goes_on)
        tracer.start()

    def _needs_limit_soon(self) -> bool:
        """Whether the address-space limit is on, and backs up the tightest limit."""
        shared = self._shared
        is_real = shared.real_limit <= shared.limit
        return shared.refusable == Refusable.AT_ANY_LIMIT or bool(shared.refusable and is_real)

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
            self._requests = self._requests or NumpyRequests(
                allocator, self._shared, self._limit, self
            )
            self._requests.follow_limit()
            self._numpy = allocator
            allocator.install(self._requests)

    def _loading(self, load: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap the loader of native modules, so that it runs without the limit.

        Native code reserves its arenas as it loads, and may hang if it can't.
        """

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
        shared = self._shared
        limit = shared.real_limit if refusable is Refusable.AT_REAL_LIMIT else shared.limit
        if not self._is_on or shared.lifted or size * 2 <= min(limit, shared.ceiling) - shared.used:
            return None
        if not (refusable and self._may_limit):
            self._watch_numpy()
            return nullcontext()
        return (
            self._limited(refusable)
            if refusable > shared.refusable and frames.runs_alone()
            else None
        )

    @contextmanager
    def _limited(self, refusable: Refusable) -> Iterator[None]:
        before = Refusable(self._shared.refusable), self._shared.slack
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
