"""The kernel's signal handlers for a rescue, and the idle thread that will save its variables.

A signal may arrive inside malloc, or while another thread has the GIL for good. So the handlers
are machine code, and only the saving thread, which holds no lock, goes on to run Python.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal
import sys
import time
from collections.abc import Callable, Iterable
from typing import Any

from memguard.host import machine_code, native, native_stack
from memguard.host.machine_code import ENTER, RETURN, Function, forever, if_result_is
from memguard.watch import signals
from memguard.watch.rescue_state import RescueState

assert sys.platform == "linux"

CRASHES: tuple[int, ...] = (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS)
WAITING_SECONDS, SILENT_SECONDS, STEP_SECONDS, TOTAL_SECONDS = 5, 30, 600, 900

# Long enough to leave malloc, and short enough to fill only a page or a few.
_RESUMED_NANOSECONDS = 100_000
# So many more such moments let a thread that has taken the GIL go back to its waiting.
_MOMENTS_WITH_THE_GIL = 20
_SA_ONSTACK, _SA_NODEFER, _SS_DISABLE = 0x08000000, 0x40000000, 2
_ALTERNATE_STACK_BYTES = 2**17
_GETTID = 186

SignalSet = ctypes.c_uint64 * 16


class Handlers:
    """The process's one set of handlers. They last for good, and do nothing unless armed."""

    def __init__(self) -> None:
        """Call it on the main thread. Raises ``OSError`` if the system won't allow them."""
        self.on_resume: Callable[[], None] = lambda: None
        # What the machine code points to.
        self._kept: list[Any] = []
        self._pid = os.getpid()
        self._armed: tuple[RescueState, int] | None = None
        self._halt, self._resume = _two_unused_signals()
        self._start_deadline = self._timer(signal.SIGKILL, TOTAL_SECONDS + SILENT_SECONDS, 0)
        self._unblock_halt = self._unblocking(self._halt)
        self._unblock_resume = self._unblocking(self._resume, *CRASHES)
        self._crash_handlers = {number: Function(RETURN) for number in CRASHES}
        self._previous = {number: signals.Action() for number in CRASHES}
        self._callback = ctypes.CFUNCTYPE(None)(self._resumed)
        _install(self._halt, Function(*self._halt_code()).address, blocked=range(1, signal.NSIG))
        _install(self._resume, _address(self._callback), flags=_SA_NODEFER)
        self._saver = self._start_saving_thread()
        self._give_main_thread_a_signal_stack()

    def arm(self, state: RescueState, wake: int) -> None:
        """Have a crash wake the watcher that shares ``state``, through the pipe ``wake``."""
        if self._armed and ctypes.addressof(self._armed[0]) == ctypes.addressof(state):
            return
        self.disarm()
        self._armed = state, os.dup(wake)
        for number, handler in self._crash_handlers.items():
            handler.rewrite(*self._crash_code(number))
            # Another's handler may recover from the signal. If it can't, it most often aborts.
            if _is_fatal(action := signals.action(number)):
                self._previous[number][:] = action
                _install(number, handler.address, flags=_SA_ONSTACK | _SA_NODEFER)
        state.halt_signal, state.resume_signal = self._halt, self._resume
        state.waiting_seconds, state.silent_seconds = WAITING_SECONDS, SILENT_SECONDS
        state.step_seconds, state.total_seconds = STEP_SECONDS, TOTAL_SECONDS
        state.saver = self._saver

    def disarm(self) -> None:
        if self._armed is None or os.getpid() != self._pid:
            return
        (state, wake), self._armed = self._armed, None
        state.saver = 0
        for number, handler in self._crash_handlers.items():
            # A handler that was set since may still pass the signal on to this one.
            handler.rewrite(*self._crash_code(number))
            if signals.action(number)[0] == handler.address:
                signals.set_action(number, self._previous[number])
        os.close(wake)

    def end_process(self, number: int) -> None:
        """End as the signal would have ended it."""
        if number in self._previous:
            signals.set_action(number, self._previous[number])
            signal.raise_signal(number)
        os.kill(self._pid, signal.SIGKILL)

    def _resumed(self) -> None:
        if native.function("syscall", ctypes.c_long, ctypes.c_long)(_GETTID) == self._saver:
            self.on_resume()

    def _halt_code(self) -> list[bytes]:
        halt_again = self._timer(self._halt, 0, _RESUMED_NANOSECONDS)
        resume, received = self._keep(_signal_set([self._resume])), self._keep(ctypes.c_int())
        # A semaphore, which stays at zero until a thread is resumed.
        moments = self._keep((ctypes.c_long * 4)())
        with_the_gil = [
            # Python's own work that is cut short may leave the saver a broken heap.
            _call("sem_trywait", moments),
            if_result_is(0, halt_again, RETURN),
            # It must never go on with that work after the saver has.
            _call("PyEval_SaveThread"),
            forever(_call("pause")),
        ]
        return [
            ENTER,
            self._start_deadline,
            _call("PyGILState_Check"),
            if_result_is(1, *with_the_gil),
            _call("sigwait", resume, received),
            _call("sem_init", moments, 0, _MOMENTS_WITH_THE_GIL),
            halt_again,
            RETURN,
        ]

    def _crash_code(self, number: int) -> list[bytes]:
        previous = ctypes.addressof(self._previous[number])
        die = [_call("sigaction", number, previous, 0), _call("raise", number), RETURN]
        if self._armed is None:
            return [ENTER, *die]
        state, wake = self._armed
        start = ctypes.addressof(state)
        tell_watcher = if_result_is(
            self._pid,
            _call("__errno_location"),
            machine_code.DEREFERENCE,
            machine_code.store_result(start + _offset("crash_errno")),
            _call("syscall", _GETTID),
            machine_code.store_result(start + _offset("crash_thread")),
            # Another handler may have blocked every signal before it passed this one on.
            machine_code.unless_result_is(self._saver, self._unblock_halt),
            self._unblock_resume,
            machine_code.store(start + _offset("crash_signal"), number),
            _call("write", wake, start, 1),
            if_result_is(1, self._start_deadline, forever(_call("pause"))),
        )
        return [ENTER, _call("getpid"), tell_watcher, *die]

    def _unblocking(self, *numbers: int) -> bytes:
        return _call("pthread_sigmask", signal.SIG_UNBLOCK, self._keep(_signal_set(numbers)), 0)

    def _timer(self, number: int, seconds: int, nanoseconds: int) -> bytes:
        """Code that has the process sent a signal after that time."""
        event, timer = (ctypes.c_int * 16)(0, 0, number), ctypes.c_size_t()
        create = native.function("timer_create", ctypes.c_int, ctypes.c_int, *[ctypes.c_void_p] * 2)
        if create is None or create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
            raise OSError("No timer could be made.")
        when = self._keep((ctypes.c_long * 4)(0, 0, seconds, nanoseconds))
        return _call("timer_settime", timer.value, 0, when, 0)

    def _start_saving_thread(self) -> int:
        """Start a thread that Python doesn't know of and that only waits, and give its id."""
        create = native.function("pthread_create", ctypes.c_int, *[ctypes.c_void_p] * 4)
        wait, thread = Function(ENTER, forever(_call("pause"))), ctypes.c_ulong()
        others = signal.valid_signals() - {self._resume, *CRASHES}
        before = signal.pthread_sigmask(signal.SIG_SETMASK, others)
        try:
            if error := create(ctypes.byref(thread), None, wait.address, None):
                raise OSError(error, os.strerror(error))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        # Linux makes the number of a thread's clock from its id.
        return ~(time.pthread_getcpuclockid(thread.value) >> 3)

    def _give_main_thread_a_signal_stack(self) -> None:
        """Without one, no handler can run once the stack has overflowed."""
        change = native.function("sigaltstack", ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
        stack = (ctypes.c_size_t * 3)()
        if not change(None, stack) and stack[1] & _SS_DISABLE:
            self._kept.append(block := native.Reservation(_ALTERNATE_STACK_BYTES))
            change((ctypes.c_size_t * 3)(block.address, 0, _ALTERNATE_STACK_BYTES), None)

    def _keep(self, data: Any) -> int:
        self._kept.append(data)
        return ctypes.addressof(data)


def _is_fatal(action: Any) -> bool:
    """Whether an action ends the process: it is the default, or that of ``faulthandler``."""
    if not action[0]:
        return True
    is_pythons = native_stack.place(action[0]).path == native_stack.interpreter()
    return faulthandler.is_enabled() and is_pythons


def _two_unused_signals() -> list[int]:
    # Libraries take real-time signals from either end of the range.
    middle = range(signal.SIGRTMIN + 12, signal.SIGRTMAX - 8)
    unused = [number for number in middle if not signals.action(number)[0]]
    if len(unused) < 2:
        raise OSError("No signal is free.")
    return unused[:2]


def _install(number: int, handler: int, *, blocked: Iterable[int] = (), flags: int = 0) -> None:
    signals.set_action(number, signals.Action(handler, *_signal_set(blocked), flags))


def _signal_set(numbers: Iterable[int]) -> Any:
    return SignalSet(sum(1 << (number - 1) for number in numbers))


def _offset(field: str) -> int:
    return int(getattr(RescueState, field).offset)


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _call(name: str, *arguments: int) -> bytes:
    return machine_code.call(_address(native.function(name, None)), *arguments)
