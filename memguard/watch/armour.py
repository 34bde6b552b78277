"""All that is changed in the process while the address-space limit is on, and undone after."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress

from memguard.watch import ballast, exemptions, hash_tables, refusals
from memguard.watch.board import Board
from memguard.watch.clamp import Clamp
from memguard.watch.cpp_allocations import NewHandler
from memguard.watch.patches import Patches
from memguard.watch.polars_calls import PolarsCalls

_LEAST_ROOM = 100 * 10**6


class Armour:
    def __init__(
        self, board: Board, clamp: Clamp, on_refusal: Callable[[BaseException | None], None]
    ) -> None:
        self._board, self._clamp, self._on_refusal = board, clamp, on_refusal
        self.polars = PolarsCalls(clamp)
        self.tripwire = refusals.Tripwire()
        self._patches = Patches()
        self._new_handler = NewHandler(board, clamp, self._notify)
        self._ballast = ballast.Ballast(clamp)
        self._ballast_room = 0
        self._probing = False
        self._module_count = len(sys.modules)
        self._room: Callable[[], int] | None = None

    def put_on(self, room: Callable[[], int]) -> None:
        is_outermost, self._room = self._room is None, room
        exemptions.exempt_loaders(self._patches, self._clamp, self._cover_libraries)
        self._cover_libraries()
        if is_outermost:
            self._patches.count_references()
        self._clamp.engage()
        self.tripwire.set()
        self.take_ballast()

    def take_off(self, *, in_fork: bool = False) -> None:
        if not in_fork:
            self._clamp.disengage()
            self._ballast.drop()
        self._room = None
        self.tripwire.clear()
        self._new_handler.remove()
        self._patches.take_back_copies()
        self._patches.undo()
        self.polars.close()

    def cover_new_imports(self) -> None:
        """For the parts of a library that are imported after its last native module."""
        if self._module_count != len(sys.modules):
            self._module_count = len(sys.modules)
            self._cover_libraries()

    def needs_ballast(self) -> bool:
        """Whether the room has shrunk to where Arrow's spare space could carry the run past it."""
        room = self._room() if self._room else 0
        shrunk = _LEAST_ROOM < room < self._ballast_room * 2 // 3
        return shrunk and ballast.arrow_spare() > room // 2

    def take_ballast(self) -> None:
        """For the run's own thread: while it probes, other large allocations would fail."""
        if self._room is None or self._probing:
            return
        self._probing, self._ballast_room = True, self._room()
        try:
            self._ballast.take(self._ballast_room)
        finally:
            self._probing = False

    def _cover_libraries(self) -> None:
        if self._room is None:
            return
        # This runs in the middle of imports, and a half-loaded library is no reason to fail one.
        with suppress(Exception):
            exemptions.exempt_calls(self._patches, self._clamp)
            refusals.report_subclasses(self._patches, self._notify)
            self.polars.exempt(self._patches)
            hash_tables.exempt(self._patches, self._clamp, self._room)
            self._new_handler.install()
            if exemptions.uses_a_gpu():
                self._board.spare = sys.maxsize
            elif ballast.arrow_maps_arenas() and self._room() > ballast.ARENA:
                # It may map another and never fill it.
                self._board.spare = max(self._board.spare, ballast.ARENA)

    def _notify(self, error: BaseException | None = None) -> None:
        if not self._probing:
            self._on_refusal(error)
