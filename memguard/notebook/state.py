"""What the extension remembers from one cell to the next, and how that applies to a cell."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from memguard.notebook import flags
from memguard.notebook.header import FlaggedCell
from memguard.notebook.journal import Journal
from memguard.records import Forecast, Report
from memguard.run import Options, last_report

_MOST_NOTES, _MOST_CARDS = 50, 500
_ONLY_MEASURED = Options(watch_only=True, unreported=True)


@dataclass
class ExtensionState:
    """The always-on mode's options, the last report and the journal of one shell."""

    # The last report that had a card, and the header for its fixes.
    report: Report | None = None
    header: str = ""
    # The last report of a cell that the always-on mode had nothing to say about.
    silent_report: Report | None = None
    # The options of `%memguard on`, while it is on.
    always: Options | None = None
    journal: Journal = field(default_factory=Journal)
    # The cells that each card offers, by the card's id, oldest first.
    offered: dict[str, list[str]] = field(default_factory=dict)
    _notes_said: set[str] = field(default_factory=set)

    @property
    def covers_every_cell(self) -> bool:
        """Whether a cell without the magic is guarded, or measured for the dashboard."""
        return self.always is not None or bool(self.journal.listeners)

    def options_for(self, cell: FlaggedCell, *, is_trivial: bool = False) -> tuple[Options, str]:
        """How to run a cell, and the header for its fixes. Raises for a wrong flag."""
        if cell.flags is None:
            return self.always if self.always and not is_trivial else _ONLY_MEASURED, "%%memguard"
        own = flags.parse(cell.flags)
        limit = self.limit if own.limit is None else own.limit
        return replace(own, limit=limit), flags.header_for_fix(own)

    @property
    def limit(self) -> str | int | None:
        return self.always.limit if self.always else None

    def remember_fixes(self, forecast: Forecast, header: str) -> None:
        """Keep a card's fixes for its `%memguard fix` command."""
        from memguard.views.offers import card_id, cell_for

        if forecast.fixes:
            self.offered.pop(key := card_id(forecast, header), None)
            self.offered[key] = [cell_for(fix, header) for fix in forecast.fixes]
        if len(self.offered) > _MOST_CARDS:
            del self.offered[next(iter(self.offered))]

    def report_to_fix(self) -> Report | None:
        """The latest report, passing over the cells that were guarded in silence."""
        report = last_report()
        return self.report or report if report is self.silent_report else report

    def header_for_fixes_of(self, report: Report) -> str | None:
        """The magic's line to put above a fix. A report from ``guard()`` gets none."""
        return self.header if report is self.report else None

    def not_yet_said(self, notes: tuple[str, ...]) -> tuple[str, ...]:
        """The notes that haven't been shown yet. One that holds for every cell is said once."""
        if len(self._notes_said) > _MOST_NOTES:
            return ()
        fresh = tuple(note for note in notes if note not in self._notes_said)
        self._notes_said.update(fresh)
        return fresh
