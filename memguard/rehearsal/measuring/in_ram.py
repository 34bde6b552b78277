"""Counts the part of a cell's growth that spilling can't move: all but large arrays."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class _OpenCall:
    """A running call: the growth and the objects that aren't its own, and its peak."""

    level: float
    objects: float
    works_in_arrays: bool
    peak: float = 0


class InRam:
    """Follows the growth call by call. What is freed counts as arrays, which errs high."""

    def __init__(self) -> None:
        self.kept = 0.0
        self._calls: list[_OpenCall] = []

    def begin_call(self, level: float, objects: float, *, works_in_arrays: bool) -> None:
        self.kept = max(0, min(self.kept, level))
        self._calls.append(_OpenCall(level, objects, works_in_arrays))

    def reach(self, level: float) -> None:
        if self._calls:
            call = self._calls[-1]
            call.peak = max(call.peak, level - call.level)

    def end_call(self, level: float, objects: float, arrays: float) -> float:
        """The call's working memory, unless that is arrays. It has returned ``arrays`` bytes."""
        call = self._calls.pop()
        gained, new_objects = level - call.level, objects - call.objects
        if self._calls:
            self._calls[-1].level += gained
            self._calls[-1].objects += new_objects
        others = new_objects if call.works_in_arrays else max(new_objects, gained - arrays)
        self.kept = max(0, self.kept + others)
        return 0 if call.works_in_arrays else max(call.peak - max(gained, 0), 0)

    def add_rounds(self, rest: float, share: float) -> float:
        """Count a share of what a loop's other rounds keep, and return all that is then in RAM."""
        if self._calls:
            self._calls[-1].level += rest
        self.kept += max(rest, 0) * min(max(share, 0), 1)
        return self.kept
