"""Arrow's buffers survive a refusal, but its C++ containers end the process.

C++ calls a handler whenever ``new`` fails, and then tries again. The guard's handler makes just
enough room, and has the run stopped as soon as that is safe.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from memguard.host import native, proc
from memguard.watch import frames
from memguard.watch.board import Board
from memguard.watch.clamp import Clamp

_FIRST_STEP = 2**21
_CRASH_PRONE = ("pyarrow", "pandas", "datasets", "memguard")


class NewHandler:
    def __init__(self, board: Board, clamp: Clamp, on_refusal: Callable[[], None]) -> None:
        self._board, self._clamp, self._on_refusal = board, clamp, on_refusal
        self._step, self._mapped = _FIRST_STEP, 0
        self._set: Any = None
        self._callback = ctypes.CFUNCTYPE(None)(self._on_failure)

    def install(self) -> None:
        if self._set is None and "pyarrow.lib" in sys.modules:
            self._set = False  # Finding it loads a library, which leads back here.
            self._set = native.new_handler_setter()
            if self._set and (previous := self._set(self._callback)):
                self._set(previous)  # Someone else's stays in place.
                self._set = False

    def remove(self) -> None:
        if self._set:
            self._set(None)
        self._set, self._step, self._mapped = None, _FIRST_STEP, 0

    def _on_failure(self) -> None:
        # Not even a small object can be made until the limit is off. These two lines make none.
        self._board.lifted = 1
        self._clamp.lift_unnoticed()
        try:
            self._make_room(sys._getframe().f_back)
        except MemoryError:  # The watcher was just moving the limit. `new` will call again.
            return

    def _make_room(self, caller: FrameType | None) -> None:
        # Arrow's own threads have no frames, and its compiled methods have their caller's.
        crash_prone = (
            caller is None
            or frames.is_users(caller)
            or frames.module(caller).startswith(_CRASH_PRONE)
        )
        own = proc.status(os.getpid())
        mapped = own.data if own else 0
        # The size of the request isn't told, so the room grows until something is mapped.
        unmet = abs(mapped - self._mapped) < _FIRST_STEP // 2
        self._step, self._mapped = self._step * 5 // 4 if unmet else _FIRST_STEP, mapped
        self._on_refusal()
        if not crash_prone or self._step > self._board.ceiling - self._board.used:
            self.remove()  # With no handler `new` throws, which most libraries expect.
        self._clamp.leave_room(self._step)
