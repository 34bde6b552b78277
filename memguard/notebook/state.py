"""What the extension remembers from one cell to the next, and how that applies to a cell."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from memguard.notebook import flags
from memguard.notebook.header import Cell
from memguard.notebook.journal import Journal
from memguard.records import Report
from memguard.run import Options, last_report

_MOST_NOTES = 50


@dataclass
class State:
    # The last report that had a card, and the header for its fixes.
    report: Report | None = None
    header: str = ""
    # The last report of a cell that the always-on mode had nothing to say about.
    silent_report: Report | None = None
    # The options of `%memguard on`, while it is on.
    always: Options | None = None
    journal: Journal = field(default_factory=Journal)
    _notes_said: set[str] = field(default_factory=set)

    @property
    def covers_every_cell(self) -> bool:
        """Whether a cell without the magic is guarded, or measured for the dashboard."""
        return self.always is not None or bool(self.journal.listeners)

    def options_for(self, cell: Cell) -> tuple[Options, str]:
        """How to run a cell, and the header for its fixes. Raises for a wrong flag."""
        if cell.flags is None:
            return self.always or Options(watch_only=True, unreported=True), "%%memguard"
        own = flags.parse(cell.flags)
        limit = self.limit if own.limit is None else own.limit
        return replace(own, limit=limit), flags.header_for_fix(own)

    @property
    def limit(self) -> str | int | None:
        return self.always.limit if self.always else None

    def report_to_fix(self) -> Report | None:
        """The latest report, passing over the cells that were guarded in silence."""
        report = last_report()
        return self.report or report if report is self.silent_report else report

    def header_for_fixes_of(self, report: Report) -> list[str]:
        """A report from ``guard()`` has fixes that don't belong under the magic."""
        return [self.header] if report is self.report else []

    def not_yet_said(self, notes: tuple[str, ...]) -> tuple[str, ...]:
        """What holds for every cell, such as a facility that is missing, is said once."""
        if len(self._notes_said) > _MOST_NOTES:
            return ()
        fresh = tuple(note for note in notes if note not in self._notes_said)
        self._notes_said.update(fresh)
        return fresh
