"""Interrupting native code, for the libraries whose adapters know how."""

from __future__ import annotations

from typing import Protocol

from memguard import adapters


class NativeInterrupt(Protocol):
    """Interrupts one library's native calls. An adapter's ``guard`` gives it as ``Interrupt``."""

    def prepare(self, *, is_loading: bool = False) -> None:
        """Get ready to interrupt. Called before code runs, and when a native module has loaded."""

    def is_running(self) -> bool:
        """Whether the main thread is in the library, and can be interrupted there."""

    def send(self) -> None:
        """Make the running call raise."""

    def close(self) -> None:
        """Undo what ``prepare`` did."""


def note_signal_handlers(result: object = None) -> None:
    """Note the handlers that libraries set as they load. It suits ``post_run_cell``."""
    for guard in adapters.loaded("guard"):
        guard.remember_handler()


class NativeInterrupts:
    """The interrupts of all the loaded libraries, as one."""

    def __init__(self) -> None:
        self._each: dict[object, NativeInterrupt] = {}

    def prepare(self, *, is_loading: bool = False) -> None:
        for guard in adapters.loaded("guard"):
            if guard not in self._each:
                # A new dict, since the guard's own thread may be reading the old one.
                self._each = {**self._each, guard: guard.Interrupt()}
            self._each[guard].prepare(is_loading=is_loading)

    def is_running(self) -> bool:
        return any(interrupt.is_running() for interrupt in self._each.values())

    def send(self) -> None:
        for interrupt in self._each.values():
            if interrupt.is_running():
                interrupt.send()

    def close(self) -> None:
        for interrupt in self._each.values():
            interrupt.close()
