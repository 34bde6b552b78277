"""The notebook's measured cells as plain figures, in bounded space, for the dashboard."""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING, Protocol

from memguard import host
from memguard.records import Forecast, Report
from memguard.run import Run
from memguard.words import shortened

if TYPE_CHECKING:
    from memguard.views.model import CellEntry

MOST_CELLS = 200
_MOST_POINTS = 40
_CODE_WIDTH = 120
_LEAST_CHANGE, _LEAST_SHARE = 5_000_000, 0.005


class Listener(Protocol):
    """What the journal tells of its changes: a dashboard."""

    def cell_began(self) -> None: ...

    def refresh(self) -> None: ...

    def close(self) -> None: ...


class Journal:
    """Keeps the figures of the latest cells and of the running one, and tells its listeners."""

    def __init__(self) -> None:
        self.cells: deque[CellEntry] = deque(maxlen=MOST_CELLS)
        # The latest forecast that had fixes, with its cell's number and the header for those.
        self.fixable: tuple[int | None, Forecast, str] | None = None
        self.listeners: list[Listener] = []
        self.run: Run | None = None
        self._entry: CellEntry  # The running cell's. It is set with `run`.

    def begin(self, entry: CellEntry, run: Run) -> None:
        self._entry, self.run = entry, run
        for listener in self.listeners:
            listener.cell_began()

    def running(self) -> CellEntry | None:
        """The cell that is running, so far. Any thread may ask."""
        if (run := self.run) is None:
            return None
        entry, now = self._entry, run.live()
        points = _thinned(now.timeline)
        return entry._replace(peak=now.peak, seconds=now.seconds, timeline=points or entry.timeline)

    def end(self, entry: CellEntry, report: Report, header: str) -> None:
        self.run = None
        points = _thinned(report.timeline)
        if self.listeners and report.forecast and report.outcome != "finished":
            # A search for fixes imports libraries, which is no change between cells.
            points = (*points, (report.seconds, host.used()))
        self.cells.append(
            entry._replace(
                outcome="interrupted" if report.interrupted and not report.stop else report.outcome,
                peak=report.peak,
                kept=report.kept,
                seconds=report.seconds,
                timeline=points or entry.timeline,
            )
        )
        if report.forecast and report.forecast.fixes:
            self.fixable = entry.number, report.forecast, header
        self.changed()

    def note_level(self, used: int) -> None:
        """Add what has happened to memory since the last entry, while no cell was running."""
        from memguard.views.model import CellEntry

        if not self.cells:
            return
        last = self.cells[-1]
        if not is_noticeable(last.timeline[-1][1], used):
            return
        levels = [level for _, level in last.timeline[-1:]]
        if last.number is None:
            levels = [level for _, level in self.cells.pop().timeline]
        levels = [levels[0], *levels[1:][-_MOST_POINTS:], used]
        # The moments aren't known, so the levels are spread over a nominal second.
        points = tuple((index / len(levels), level) for index, level in enumerate(levels))
        peak, kept = max(levels) - levels[0], used - levels[0]
        self.cells.append(
            CellEntry(
                None, "between cells", outcome="", peak=peak, kept=kept, seconds=1, timeline=points
            )
        )

    def forget_last(self) -> None:
        """Drop the last entry, for a cell whose outcome has changed since it ended."""
        if self.cells:
            self.cells.pop()

    def changed(self) -> None:
        for listener in list(self.listeners):
            listener.refresh()

    def close(self) -> None:
        for listener in list(self.listeners):
            listener.close()


def is_noticeable(before: int, now: int) -> bool:
    """Whether used memory has changed by enough to be shown."""
    return abs(now - before) >= max(_LEAST_CHANGE, before * _LEAST_SHARE)


def _thinned(timeline: tuple[tuple[float, int], ...]) -> tuple[tuple[float, int], ...]:
    # Loading the extension doesn't need the views. A cell imports them before its guard is on.
    from memguard.views.gauge import thin

    return tuple(thin(timeline, _MOST_POINTS))


def summary_line(code: str) -> str:
    """The line that says most about a cell: its first that is no comment, import or cell magic."""
    lines = [line for raw in code[:4000].splitlines() if (line := raw.strip())] or [""]
    telling = (line for line in lines if not line.startswith(("#", "%%", "import ", "from ")))
    return shortened(next(telling, lines[0]), _CODE_WIDTH) + " …" * (len(lines) > 1)
