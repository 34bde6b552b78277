"""Used memory over time, in bounded space. The watcher imports this: standard library only."""

from __future__ import annotations

MOST_POINTS = 400


class Timeline:
    """Keeps the highest sample of each period, and doubles the period whenever it is full."""

    def __init__(self, most: int = MOST_POINTS) -> None:
        self.points: list[tuple[float, int]] = []
        self._most = most
        self._period = 0.005

    def add(self, seconds: float, used: int) -> None:
        self._merge(self.points, seconds, used)
        while len(self.points) > self._most:
            self._period *= 2
            coarser: list[tuple[float, int]] = []
            for point in self.points:
                self._merge(coarser, *point)
            self.points = coarser

    def _merge(self, points: list[tuple[float, int]], seconds: float, used: int) -> None:
        if not points or seconds // self._period > points[-1][0] // self._period:
            points.append((seconds, used))
        elif used >= points[-1][1]:
            points[-1] = (max(seconds, points[-1][0]), used)
