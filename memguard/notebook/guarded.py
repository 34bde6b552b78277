"""One guarded cell: its run, and the card that goes with it."""

from __future__ import annotations

import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

from memguard.errors import MemoryLimitError
from memguard.notebook.flags import as_usage_error
from memguard.notebook.header import Cell
from memguard.notebook.journal import gist
from memguard.notebook.live import screen_for
from memguard.notebook.state import State
from memguard.records import Forecast, Report
from memguard.run import Run
from memguard.views import card as cards
from memguard.views.model import Card, CellEntry


class GuardedCell:
    """Call ``prepare``; if it gives a cell, ``start``, run that cell, and ``finish``.

    A cell without the magic keeps a card only if it is refused, stopped, fixed or over the limit.
    """

    def __init__(self, shell: Any, cell: Cell, state: State) -> None:
        self._shell, self._cell, self._state = shell, cell, state
        self._number = shell.displayhook.prompt_count
        self._screen = screen_for(shell)
        self._silent = cell.flags is None
        self.is_finished = self._apologised = self._is_resumed = False
        self._stop: BaseException | None = None
        with as_usage_error():
            options, self._header = state.options_for(cell)
            self._run = Run(options)

    def prepare(self) -> Cell | None:
        """The cell to run, which may be a fix, or None for a dry run. Raises for a refusal."""
        cell, run = self._cell, self._run
        try:
            with as_usage_error():
                go_on = run.prepare(cell.code, self._shell.user_ns, cell.first_line, self._remarks)
        except MemoryLimitError as refusal:
            self._conclude(refusal)
            raise
        if not go_on:
            self._conclude(None)
            return None
        return replace(cell, code=run.applied.code) if run.applied else cell

    def start(self, filename: str) -> None:
        run = self._run
        if run.applied:
            self._silent = False
        # Most tight cells fit, so that warning is given only where it can be taken back.
        warns = self._verdict == "exceeds" or (
            self._verdict == "tight" and self._screen.can_take_back
        )
        with self._only_a_note():
            if warns or not self._silent:
                card = cards.running(run.budget, run.forecast, run.applied, self._header)
                self._screen.open(card, run.live)
            self._state.journal.begin(self._entry(), run)
        on_warning = self._screen.warn if self._cell.flags is None else None
        run.start(_owner_of(filename), lambda: self._shell.user_ns, on_warning)

    def before_code(self, code: CodeType | None) -> None:
        """Call before each top-level statement, and with None before any other work."""
        if not self.is_finished:
            self._run.before_code(code, self._shell.user_ns)

    def is_stop(self, error: BaseException | None) -> bool:
        return not self.is_finished and self._run.is_stop(error)

    def finish(self, error: BaseException | None) -> BaseException | None:
        """Returns the error in which the cell must end instead, if it was stopped."""
        if not self.is_finished:
            self._stop = self._run.finish(error) or self._stop
            report = self._run.report
            inner = report and report.outcome == "stopped" and not self._run.options.unreported
            if self._stop is None and inner:
                self._stop = error  # from a guard inside the cell
            self.is_finished = True
            self._conclude(self._stop)
        return self._stop

    def resumed(self) -> GuardedCell:
        """A started run under the same limit, for what this finished cell has left to draw."""
        budget, later = self._run.budget, copy.copy(self)
        later.is_finished, later._is_resumed, later._stop = False, True, None
        # In bytes, since a limit such as +500MB would count afresh.
        options = replace(self._run.options, limit=budget.limit, rehearse=0, unreported=True)
        later._run = Run(options)
        later._run.budget = replace(later._run.budget, source=budget.source)
        later._run.start(_owner_of(None), on_warning=self._screen.warn)
        return later

    def draw(self, work: Callable[[], Any]) -> Any:
        """Do work that follows the cell's last line, where a stop can reach it."""
        __tracebackhide__ = True
        self.before_code(None)
        return work()

    def finish_drawing(
        self, error: BaseException | None, *, is_outcome: bool
    ) -> BaseException | None:
        """As ``finish``. A resumed run is reported only if it is stopped, and ``is_outcome``."""
        run = self._run
        if run.is_stop(error):
            run.add_note(cards.STOPPED_IN_DRAWING)
        if not self._is_resumed:
            return self.finish(error)
        stop = run.finish(error)
        if stop and is_outcome:
            run.make_latest()
            self._state.journal.forget_last()
            self._conclude(stop)
        return stop

    @property
    def _verdict(self) -> str | None:
        return self._run.forecast.verdict if self._run.forecast else None

    def _remarks(self, forecast: Forecast) -> list[str]:
        from memguard.notebook.variables import remarks_on_refusal

        with self._only_a_note():
            return remarks_on_refusal(self._shell, forecast, self._run.options.limit)
        return []

    def _entry(self) -> CellEntry:
        run = self._run
        forecast = run.applied or run.forecast
        return CellEntry(
            self._number,
            gist(self._cell.code),
            forecast=forecast.peak if forecast else None,
            at_least=not run.applied and self._verdict == "unknown",
            timeline=((0.0, run.budget.used),),
        )

    def _conclude(self, error: BaseException | None) -> None:
        state, own = self._state, self._run.report
        # Where a guard inside the cell stopped it, that guard's limit is the one to explain.
        report = getattr(error, "report", None) or own
        card = None
        with self._only_a_note():
            card = self._card(report, error) if report else None
        if self._silent and (card is None or card.quiet):
            state.silent_report = own
        else:
            state.report, state.header = own, self._header
        with self._only_a_note():
            self._screen.close(card)
            if card and report and error:
                # The card has said the rest. A partial, so that the error can still be pickled.
                line = f"MemoryLimitError: {cards.error_line(report)}"
                vars(error)["_render_traceback_"] = functools.partial(list, [line])
        with self._only_a_note():
            if own:
                state.journal.end(self._entry(), own)

    def _card(self, report: Report, error: BaseException | None) -> Card | None:
        if self._run.options.unreported and not self._is_resumed:
            return None
        # Only a cell that is watched and not guarded can pass the limit.
        least = 0 if self._verdict in ("tight", "exceeds") else cards.QUIET_BYTES
        if not self._silent or error or report.peak > max(report.budget.free, least):
            return cards.of(report, self._header)
        notes = self._state.not_yet_said(report.notes)
        return Card("memguard", " ".join(notes), quiet=True) if notes else None

    @contextmanager
    def _only_a_note(self) -> Iterator[None]:
        """A card that can't be drawn is no reason to fail the cell."""
        try:
            yield
        except Exception as error:
            if not self._apologised:
                print(f"memguard could not show its card: {error!r}", file=sys.stderr)
            self._apologised = True


def _owner_of(filename: str | None) -> Callable[[FrameType], bool]:
    """Picks the frames of the cell with this name, and of its drawing."""
    drawing = GuardedCell.draw.__code__
    return lambda frame: frame.f_code.co_filename == filename or frame.f_code is drawing
