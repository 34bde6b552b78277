"""Letting C++ have small blocks at the limit. Arrow's buffers survive a refusal, but they don't.

C++ calls a handler whenever ``new`` fails, and then tries again. The guard's handler hands out the
reserve in small steps, until the allocation that fails is one that Arrow or Python checks.
"""

from __future__ import annotations

import ctypes
import sys
from typing import Any

from memguard.host import native
from memguard.watch import thresholds
from memguard.watch.data_limit import DataLimit
from memguard.watch.shared_state import SharedState

_STEP = 2**20


class NewHandler:
    """C++'s new-handler, which raises the address-space limit by a step each time it is called."""

    def __init__(self, shared: SharedState, limit: DataLimit) -> None:
        self._shared, self._limit = shared, limit
        self._steps_left = 0
        self._set: Any = None
        self._callback = ctypes.CFUNCTYPE(None)(self._on_failure)

    def install(self) -> None:
        if "pyarrow.lib" not in sys.modules or not (setter := native.new_handler_setter()):
            return
        at = thresholds.real(self._shared)
        self._steps_left = (at.limit - at.refusal) * 2 // 3 // _STEP
        if self._set is None:
            self._set = setter
            if previous := setter(self._callback):  # Someone else's stays in place.
                setter(previous)
                self._set = None

    def remove(self) -> None:
        setter, self._set = self._set, None
        if setter:
            setter(None)

    def _on_failure(self) -> None:
        try:
            self._limit.grant(_STEP)
            self._steps_left -= 1
            if self._steps_left <= 0:
                self.remove()  # With no handler `new` throws, which most libraries expect.
        except MemoryError:  # The watcher was just moving the limit. `new` will call again.
            return
