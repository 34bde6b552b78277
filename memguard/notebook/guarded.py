"""One guarded cell: its run, and the card that goes with it."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import CodeType, FrameType
from typing import Any

from memguard.errors import MemoryLimitError
from memguard.notebook.failing import in_one_line, interrupt
from memguard.notebook.flags import as_usage_error
from memguard.notebook.header import FlaggedCell
from memguard.notebook.journal import summary_line
from memguard.notebook.live import FIRST_FRAME_SECONDS, screen_for
from memguard.notebook.state import ExtensionState
from memguard.records import Forecast, Report
from memguard.run import Run, last_report
from memguard.views import card as cards
from memguard.views.model import Card, CellEntry

# A cell without the magic should leave no trace, so only a forecast this long is shown.
_UNASKED_FORECAST_SECONDS = 2.0


class GuardedCell:
    """Runs one cell under the guard, and shows its card.

    Call ``prepare``; if it gives a cell, ``start``, run that cell, and ``finish``.

    A cell without the magic keeps a card only if it is refused, stopped, fixed or over the limit.
    """

    def __init__(
        self, shell: Any, cell: FlaggedCell, state: ExtensionState, *, is_trivial: bool = False
    ) -> None:
        self._shell, self._cell, self._state = shell, cell, state
        self._number = shell.displayhook.prompt_count
        self._screen = screen_for(shell)
        self._silent = cell.flags is None
        self.is_finished = self._reported_failure = self._is_resumed = False
        self._stop: BaseException | None = None
        # The verdict and the fixes, while more of those are sought.
        self._so_far: Forecast | None = None
        with as_usage_error():
            options, self._header = state.options_for(cell, is_trivial=is_trivial)
            self._run = Run(options)

    def prepare(self) -> FlaggedCell | None:
        """The cell to run, which may be a fix, or None for a dry run. Raises for a refusal."""
        cell, run = self._cell, self._run
        try:
            with as_usage_error():
                go_on = run.prepare(
                    cell.code,
                    self._shell.user_ns,
                    cell.first_line,
                    self._remarks,
                    on_progress=self._on_progress,
                )
        except MemoryLimitError as refusal:
            self._conclude(refusal)
            raise
        except KeyboardInterrupt:
            run.give_up(self._so_far)
            self._conclude(None)
            is_whole = cell.flags is not None or cell.first_line == 1
            where = "" if is_whole else f" from line {cell.first_line} on"
            raise interrupt(f"none of the cell ran{where}; it was still being forecast.") from None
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
            self._verdict == "tight" and self._screen.can_replace
        )
        with self._reporting_failures():
            if warns or not self._silent:
                card = cards.running(run.budget, run.forecast, run.applied, self._header)
                self._screen.open(card, run.live)
            else:
                self._screen.clear()
            self._state.journal.begin(self._entry(), run)
        on_warning = self._screen.warn if self._cell.flags is None else None
        run.start(_owner_of(filename), lambda: self._shell.user_ns, on_warning)

    def before_code(self, code: CodeType | None) -> None:
        """Tell the guard of the next top-level statement, or with None of any other work."""
        if not self.is_finished:
            self._run.before_code(code, self._shell.user_ns)

    def is_stop(self, error: BaseException | None) -> bool:
        return not self.is_finished and self._run.is_stop(error)

    def finish(self, error: BaseException | None) -> BaseException | None:
        """End the run and show its card. Returns the cell's new error, if it was stopped."""
        if not self.is_finished:
            self._stop = self._run.finish(error, self._on_search) or self._stop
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

    def _on_progress(self, so_far: Forecast | None) -> None:
        self._so_far = so_far
        if so_far is None:
            delay = _UNASKED_FORECAST_SECONDS if self._silent else FIRST_FRAME_SECONDS
            with self._reporting_failures():
                self._screen.animate(
                    lambda seconds: cards.forecasting(self._so_far, seconds), delay
                )

    def _on_search(self) -> None:
        with suppress(RuntimeError, MemoryError):  # There may be no room for a thread.
            self._screen.animate(cards.seeking_fixes)

    def _remarks(self, forecast: Forecast) -> list[str]:
        from memguard.notebook.variables import remarks_on_refusal

        with self._reporting_failures():
            return remarks_on_refusal(self._shell, forecast, self._run.options.limit)
        return []

    def _entry(self) -> CellEntry:
        run = self._run
        forecast = run.applied or run.forecast
        return CellEntry(
            self._number,
            summary_line(self._cell.code),
            forecast=forecast.peak if forecast else None,
            at_least=not run.applied and self._verdict == "unknown",
            timeline=((0.0, run.budget.used),),
        )

    def _conclude(self, error: BaseException | None) -> None:
        state, own = self._state, self._run.report
        # Where a guard inside the cell stopped it, that guard's limit is the one to explain.
        report = getattr(error, "report", None) or own
        card = None
        with self._reporting_failures():
            card = self._card(report, error) if report else None
        if not self._silent or (card and not card.quiet):
            state.report, state.header = own, self._header
        elif own is last_report():
            state.silent_report = own
        with self._reporting_failures():
            if report and report.forecast:
                state.remember_fixes(report.forecast, self._header)
            self._screen.close(card, at_the_end=bool(report and report.outcome == "stopped"))
            if card and report and error:  # The card has said the rest.
                in_one_line(error, f"MemoryLimitError: {cards.error_line(report)}")
        with self._reporting_failures():
            if own:
                state.journal.end(self._entry(), own, self._header)

    def _card(self, report: Report, error: BaseException | None) -> Card | None:
        if self._run.options.unreported and not self._is_resumed:
            return None
        if report.interrupted and report.outcome == "forecast-only":
            return cards.of(report, self._header) if report.forecast else None
        # Only a cell that is watched and not guarded can pass the limit.
        least = 0 if self._verdict in ("tight", "exceeds") else cards.QUIET_BYTES
        if not self._silent or error or report.peak > max(report.budget.free, least):
            return cards.of(report, self._header)
        notes = self._state.not_yet_said(report.notes)
        return Card("memguard", " ".join(notes), quiet=True) if notes else None

    @contextmanager
    def _reporting_failures(self) -> Iterator[None]:
        """Print an error in drawing the card, once, and go on: it is no reason to fail the cell."""
        try:
            yield
        except Exception as error:
            if not self._reported_failure:
                print(f"memguard could not show its card: {error!r}", file=sys.stderr)
            self._reported_failure = True


def _owner_of(filename: str | None) -> Callable[[FrameType], bool]:
    """Picks the frames of the cell with this name, and of its drawing."""
    drawing = GuardedCell.draw.__code__
    return lambda frame: frame.f_code.co_filename == filename or frame.f_code is drawing
