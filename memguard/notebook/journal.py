"""The notebook's measured cells as plain figures, in bounded space, for the dashboard."""

from __future__ import annotations

from collections import deque
from typing import Protocol

from memguard.records import Report
from memguard.run import Run
from memguard.views.gauge import thin
from memguard.views.model import CellEntry

MOST_CELLS = 200
_MOST_POINTS = 40
_CODE_WIDTH = 120


class Listener(Protocol):
    def cell_began(self) -> None: ...

    def refresh(self) -> None: ...

    def close(self) -> None: ...


class Journal:
    def __init__(self) -> None:
        self.cells: deque[CellEntry] = deque(maxlen=MOST_CELLS)
        # The latest report that had fixes, and its cell's number.
        self.fixable: tuple[int, Report] | None = None
        self.listeners: list[Listener] = []
        self.run: Run | None = None
        self._entry = CellEntry(0, "")

    def begin(self, entry: CellEntry, run: Run) -> None:
        self._entry, self.run = entry, run
        for listener in self.listeners:
            listener.cell_began()

    def running(self) -> CellEntry | None:
        """The cell that is running, so far. Any thread may ask."""
        if (run := self.run) is None:
            return None
        entry, now = self._entry, run.live()
        points = tuple(thin(now.timeline, _MOST_POINTS))
        return entry._replace(peak=now.peak, seconds=now.seconds, timeline=points or entry.timeline)

    def end(self, entry: CellEntry, report: Report) -> None:
        self.run = None
        points = tuple(thin(report.timeline, _MOST_POINTS))
        self.cells.append(
            entry._replace(
                outcome=report.outcome,
                peak=report.peak,
                kept=report.kept,
                seconds=report.seconds,
                timeline=points or entry.timeline,
            )
        )
        if report.forecast and report.forecast.fixes:
            self.fixable = entry.number, report
        self.changed()

    def forget_last(self) -> None:
        """For a cell whose outcome has changed since it ended."""
        if self.cells:
            self.cells.pop()

    def changed(self) -> None:
        for listener in list(self.listeners):
            listener.refresh()

    def close(self) -> None:
        for listener in list(self.listeners):
            listener.close()


def gist(code: str) -> str:
    """The line that says most about a cell: its first that is no comment, import or cell magic."""
    lines = [line for raw in code[:4000].splitlines() if (line := raw.strip())] or [""]
    telling = (line for line in lines if not line.startswith(("#", "%%", "import ", "from ")))
    return next(telling, lines[0])[:_CODE_WIDTH] + " …" * (len(lines) > 1)
