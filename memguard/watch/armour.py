"""All that is changed in the process while the address-space limit is on, and undone after."""

from __future__ import annotations

import sys
from collections.abc import Callable

from memguard.watch import ballast, exemptions, refusals
from memguard.watch.board import Board
from memguard.watch.clamp import Clamp
from memguard.watch.patches import Patches
from memguard.watch.polars_calls import PolarsCalls


class Armour:
    def __init__(
        self, board: Board, clamp: Clamp, on_refusal: Callable[[BaseException], None]
    ) -> None:
        self._board, self._clamp, self._on_refusal = board, clamp, on_refusal
        self.polars = PolarsCalls(clamp)
        self.tripwire = refusals.Tripwire()
        self._patches = Patches()
        self._ballast = ballast.Ballast(clamp)
        self._ballast_room: int | None = None
        self._probing = False
        self._room: Callable[[], int] | None = None

    def put_on(self, room: Callable[[], int]) -> None:
        self._room = room
        exemptions.exempt_loaders(self._patches, self._clamp, self._cover_libraries)
        self._cover_libraries()
        self._clamp.engage()
        self._ballast_room = None
        self.tripwire.set()
        self.take_ballast()

    def take_off(self, *, in_fork: bool = False) -> None:
        if not in_fork:
            self._clamp.disengage()
            self._ballast.drop()
        self._room = None
        self.tripwire.clear()
        self._patches.undo()
        self.polars.close()

    def needs_ballast(self) -> bool:
        """Whether the room has shrunk enough, or Arrow has arrived, to look at the allocators."""
        if self._room is None:
            return False
        return self._ballast_room is None or 100 * 10**6 < self._room() < self._ballast_room // 3

    def take_ballast(self) -> None:
        """For the run's own thread: while it probes, other large allocations would fail."""
        if self._room is None or self._probing:
            return
        self._probing, self._ballast_room = True, self._room()
        try:
            self._ballast.take(self._ballast_room)
        finally:
            self._probing = False
        # A large room lets Arrow map another arena, which it may never fill.
        may_map_arena = "pyarrow" in sys.modules and self._ballast_room > ballast.ARENA
        spare = ballast.ARENA if may_map_arena else 0
        self._board.spare = 2**60 if exemptions.uses_a_gpu() else max(self._board.spare, spare)

    def _cover_libraries(self) -> None:
        if self._room is None:
            return
        exemptions.exempt_calls(self._patches, self._clamp)
        refusals.report_subclasses(self._patches, self._notify)
        self.polars.exempt(self._patches)

    def _notify(self, error: BaseException) -> None:
        if not self._probing:
            self._on_refusal(error)
