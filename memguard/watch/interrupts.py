"""Getting a stop into the thread, the task and the helper threads that run a cell."""

from __future__ import annotations

import ctypes
import enum
import itertools
import operator
import sys
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import Any

from memguard.host import native_stack
from memguard.watch import frames, native_callers, refusals, tracing, workers
from memguard.watch.refusals import Stopped

_RETRY_SECONDS = 0.02
_STUCK_SECONDS = 1.0
_THREAD_POOLS = ("concurrent.futures.thread", "multiprocessing.pool")


class Urgency(enum.IntEnum):
    """How close a run is to the limit, which decides what risk a stop may take."""

    AT_STOP_THRESHOLD = 0
    PAST_REFUSAL_THRESHOLD = 1
    # The system is about to kill the kernel, so that no stop can make things worse.
    LAST_CHANCE = 2


class StopTarget:
    """Raises a stop in the thread, task and helper threads of one run, where that is safe.

    The thread and the asyncio task are those that make this object.
    """

    def __init__(self, owns_frame: Callable[[FrameType], bool] | None) -> None:
        self.owns_frame = owns_frame
        self.thread = threading.get_ident()
        self.task = _current_task()
        # A run that starts inside an `except` block has not caused that error.
        self.earlier_error = sys.exc_info()[1]
        # Nor will a stop pass through the native calls that are already under way.
        self.older_calls = frozenset(native_stack.addresses() or ())
        # Whether a KeyboardInterrupt may be what a library made of the stop.
        self.was_interrupted = False
        self.helpers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._busy_threads = {
            ident for ident, frame in sys._current_frames().items() if _runs_main_module(frame)
        }
        self._older_tasks = weakref.WeakSet(_all_tasks() if self.task else ())
        self._attempts, self._last_attempt, self._waiting_since = 0, 0.0, 0.0
        self._cancelled = self._closed = False
        self._first_handled: BaseException | None = None

    def includes_current_thread(self) -> bool:
        ident = threading.get_ident()
        return ident == self.thread or any(helper.ident == ident for helper in list(self.helpers))

    def may_raise(self, frame: FrameType, handling: BaseException | None, urgency: Urgency) -> bool:
        """Whether a stop can be raised in this target's thread, which is at ``frame``."""
        if time.monotonic() < self._last_attempt + _RETRY_SECONDS or frames.in_the_guard(frame):
            return False
        stack = frames.stack(frame)
        is_here = threading.get_ident() == self.thread
        callers = native_callers.on_this_thread(self.older_calls) if is_here else None
        if not self._is_in_run(stack) or not _is_survivable(stack, callers, urgency):
            return False
        # A second exception would cut short a library's cleaning up while its threads still work.
        unwinding = self._is_unwinding(handling)
        if unwinding and self._first_handled is None:
            self._first_handled = handling
        # Unless this is a loop that tries again, and so handles one error after another.
        again = not any(e is self._first_handled for e in refusals.chain(handling, None))
        cleaning_up = _is_joining_pool(stack) or _is_finalizing(stack)
        if (unwinding and not (again and frames.is_users(frame))) or cleaning_up:
            self._waiting_since = self._waiting_since or time.monotonic()
            stuck = time.monotonic() > self._waiting_since + _STUCK_SECONDS
            if not (stuck and workers.unblock_pools(stack)) and not (
                urgency and frames.is_users(frame)
            ):
                return False
        self._attempts += 1
        self.was_interrupted = True
        self._last_attempt, self._waiting_since = time.monotonic(), 0.0
        return True

    def is_survivable_here(self, frame: FrameType) -> bool:
        """Whether a stop may be raised in this thread, as it passes the refusal threshold."""
        callers = native_callers.on_this_thread(self.older_calls)
        return _is_survivable(frames.stack(frame), callers, Urgency.PAST_REFUSAL_THRESHOLD)

    def raise_here(self, frame: FrameType) -> None:
        if self._attempts > 2:
            # This gets past a bare `except:` in a loop. Python ends the tracing once it has raised.
            tracing.stop()
            tracing.StatementTracer(_raise_stop).start()
        raise Stopped

    def raise_there(self, urgency: Urgency) -> None:
        """Stop the thread from another one, if that is safe just now."""
        frame = sys._current_frames().get(self.thread)
        if frame is None or not self.may_raise(frame, _handled_in(self.thread), urgency):
            return
        if not _raise_at(self.thread, frame):
            self._attempts -= 1

    def cancel_task(self) -> None:
        """Wake the run's task if it is waiting while something else takes the memory."""

        def cancel() -> None:
            if not self._closed and not self._cancelled and self.is_suspended():
                self._cancelled = self.task.cancel()

        if self.task and not self._cancelled:
            with suppress(RuntimeError):  # The loop is closed.
                self.task.get_loop().call_soon_threadsafe(cancel)

    def is_suspended(self) -> bool:
        return self.task is not None and not getattr(self.task.get_coro(), "cr_running", True)

    def stop_helpers(self, urgency: Urgency) -> bool:
        """Stop the threads that work for the run. Returns whether any still does."""
        started = {helper.ident for helper in list(self.helpers)}
        working = False
        for ident, frame in sys._current_frames().items():
            stack = frames.stack(frame)
            in_pool = any(frames.module(f) in _THREAD_POOLS for f in stack)
            borrowed = in_pool and ident not in self._busy_threads and _runs_main_module(frame)
            if ident == self.thread or not (ident in started or borrowed):
                continue
            if any(map(frames.is_users, stack)):
                working = True
                busy = frames.in_the_guard(frame) or _is_finalizing(stack)
                busy = busy or not _is_survivable(stack, None, urgency)
                busy = busy or self._is_unwinding(_handled_in(ident))
                if not busy and _raise_at(ident, frame):
                    workers.fail_thread_pool(ident)
            _drop_queued_work(stack if ident in started else [])
        return working

    def close(self, *, stopped: bool) -> None:
        self._closed = True
        if self._cancelled and hasattr(self.task, "uncancel"):
            self.task.uncancel()
        # Only in a kernel's task is it certain that new tasks in the user's code are the cell's.
        if stopped and self.task and not _is_users_task(self.task):
            for task in _all_tasks():
                if task not in self._older_tasks and _is_users_task(task):
                    task.cancel()
        self.owns_frame = self.earlier_error = self._first_handled = None

    def _is_in_run(self, stack: list[FrameType]) -> bool:
        if self.is_suspended():
            # The loop itself must never get the exception, but a task that the run made may.
            task = sys.modules["asyncio"].current_task(self.task.get_loop())
            is_new = task is not None and task not in self._older_tasks and _is_users_task(task)
            return is_new and task.get_coro().cr_running
        if self.owns_frame is None:
            return self._attempts == 0 or frames.is_users(stack[0])
        return any(map(self.owns_frame, stack))

    def _is_unwinding(self, handling: BaseException | None) -> bool:
        errors = refusals.chain(handling, self.earlier_error)
        return any(isinstance(error, Stopped) or refusals.is_refusal(error) for error in errors)


def _is_survivable(stack: list[FrameType], callers: set[str] | None, urgency: Urgency) -> bool:
    """Whether a stop may pass these native ``callers``, which are None if they can't be seen."""
    callers = native_callers.suspected(stack) if callers is None else callers
    if not callers or urgency is Urgency.LAST_CHANCE:
        return True
    # A library that takes a function of the user's has to expect errors from it.
    return bool(urgency) and frames.is_users(stack[0]) and native_callers.FFI not in callers


def _current_task() -> Any:
    with suppress(KeyError, RuntimeError, AttributeError):
        return sys.modules["asyncio"].current_task()
    return None


def _all_tasks() -> set[Any]:
    with suppress(RuntimeError):
        return set(sys.modules["asyncio"].all_tasks())
    return set()


def _is_users_task(task: Any) -> bool:
    code = getattr(task.get_coro(), "cr_code", None)
    return code is not None and frames.is_users_file(code.co_filename)


def _runs_main_module(frame: FrameType) -> bool:
    return any(frames.module(f) == "__main__" and frames.is_users(f) for f in frames.stack(frame))


def _is_joining_pool(stack: list[FrameType]) -> bool:
    return any(
        frames.module(f) == _THREAD_POOLS[0] and f.f_code.co_name == "shutdown" for f in stack
    )


def _is_finalizing(stack: list[FrameType]) -> bool:
    """Whether the stack is in a finalizer or a weak reference's callback.

    Python would print an exception raised there and go on, with the object half released.
    """
    return any(
        f.f_code.co_name == "__del__" or frames.module(f) in ("weakref", "_weakrefset")
        for f in stack
    )


def _drop_queued_work(stack: list[FrameType]) -> None:
    """Fail the tasks that an executor's worker with this stack has yet to start.

    Leaving an executor's block waits for every task that was submitted.
    """
    for frame in stack:
        if frames.module(frame) == _THREAD_POOLS[0] and frame.f_code.co_name == "_worker":
            queue, sentinels = frame.f_locals["work_queue"], 0
            with suppress(Exception):
                while True:
                    item = queue.get_nowait()
                    if item is None:
                        sentinels += 1
                    elif item.future.set_running_or_notify_cancel():
                        item.future.set_exception(Stopped())
            for _ in range(sentinels):
                queue.put(None)


def _handled_in(thread: int) -> BaseException | None:
    handled: Any = sys._current_exceptions().get(thread)
    error: BaseException | None = handled[1] if isinstance(handled, tuple) else handled
    return error


def _raise_at(thread: int, frame: FrameType) -> bool:
    """Stop a thread only if it is still at ``frame``. Past its task, a pool's thread would die."""
    # As iterators, the look and the call both happen in C, and the thread can't run between them.
    now = map(operator.methodcaller("get", thread), itertools.starmap(sys._current_frames, [()]))
    arguments = ctypes.c_ulong(thread), ctypes.py_object(Stopped)
    calls = itertools.compress([arguments], map(operator.is_, now, [frame]))
    return any(itertools.starmap(ctypes.pythonapi.PyThreadState_SetAsyncExc, calls))


def _raise_stop(frame: FrameType) -> None:
    raise Stopped
