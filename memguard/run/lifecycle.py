"""Forecast, verdict, guard and report for one cell or block."""

from __future__ import annotations

import dataclasses
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

from memguard import host, settings, spilling, watch
from memguard.errors import MemoryLimitError
from memguard.host import native
from memguard.records import Budget, Fix, Forecast, Outcome, Report, Stop
from memguard.run.options import Options

if TYPE_CHECKING:
    from memguard.forecasting import OnProgress
    from memguard.history import CellHistory
    from memguard.spilling.placement import Placement

# Less spare memory than this, in bytes or as a share of what is free, is within a forecast's range.
_LEAST_SPARE, _SPARE_SHARE = 8_000_000, 0.05

_last_report: Report | None = None


def last_report() -> Report | None:
    """The report of the latest guarded cell or block, or None before the first."""
    return _last_report


class Run:
    """One cell's or block's way from its forecast to its report.

    Call ``prepare`` if there is source text, then ``start``, run the code, and ``finish``.
    """

    def __init__(self, options: Options) -> None:
        """Read the budget. Raises ``OptionError`` for a bad size, time or folder."""
        self._notes: list[str] = []
        if options.spill and (obstacle := spilling.obstacle()):
            self._notes.append(obstacle)
            swaps = spilling.swaps_by_itself() and (options.limit or settings.limit()) is None
            options = dataclasses.replace(
                options, spill=False, watch_only=options.watch_only or swaps
            )
        self._spill_folder = spilling.folder() if options.spill else None
        self._placement: Placement | None = None
        self.options = options
        self.budget: Budget
        self._read_budget()
        self.forecast: Forecast | None = None
        self.applied: Fix | None = None
        self.report: Report | None = None
        self._rehearse = (
            settings.rehearse()
            if options.rehearse is None
            else settings.parse_seconds(options.rehearse, "rehearse")
        )
        self._namespace: Callable[[], dict[str, Any]] | None = None
        self._cell = watch.GuardedCode()
        self._history: CellHistory | None = None
        self._session: watch.Session | None = None
        self._error: weakref.ref[MemoryLimitError] | None = None
        self._is_interrupted = False
        # The file of the first top-level statement, and the line of the latest one from there.
        self._filename, self._line_reached = "", 0

    def __repr__(self) -> str:
        return "<memguard run in progress>" if self.report is None else repr(self.report)

    def prepare(
        self,
        code: str,
        namespace: dict[str, Any],
        first_line: int = 1,
        remarks: Callable[[Forecast], list[str]] | None = None,
        afterwards: Callable[[], dict[str, Any]] | None = None,
        on_progress: OnProgress = lambda so_far: None,
    ) -> bool:
        """Forecast the cell and say whether to run it. Raises ``MemoryLimitError`` to refuse it.

        False means a dry run, whose ``report`` is set. If ``applied`` is set, run that instead.
        ``remarks`` gives notes for a refusal, and for a dry run that foresees one.
        ``afterwards`` gives the variables after a stop, where ``namespace`` is only a copy.
        ``on_progress`` follows the forecast.
        """
        self._cell = watch.GuardedCode(code, first_line, lambda: namespace)
        if not self.options.forecasts:
            return True
        with suppress(Exception), watch.unguarded():
            from memguard.history import CellHistory

            self._history = CellHistory.of(code, namespace)
        if self.options.unreported:
            return True
        self._namespace = afterwards or self._cell.variables  # type: ignore[assignment]
        self.forecast = forecast = self._forecast(code, namespace, first_line, on_progress)
        if self.options.dry_run:
            if remarks and forecast and forecast.verdict == "exceeds":
                self._notes += remarks(forecast)
            self._conclude("forecast-only")
            return False
        if forecast is None:
            return True
        if self.options.fix and forecast.verdict in ("tight", "exceeds"):
            self.applied = next((fix for fix in forecast.fixes if fix.exact and fix.fits), None)
        if self.applied:
            self._history = None
            self._cell = dataclasses.replace(self._cell, code=self.applied.code)
        elif forecast.verdict == "exceeds" and not self._runs_anyway():
            self._notes += remarks(forecast) if remarks else []
            raise _error(self._conclude("refused"))
        return True

    def give_up(self, so_far: Forecast | None) -> None:
        """Set ``report`` for a cell that was interrupted while it was being forecast."""
        self.forecast, self.applied, self._is_interrupted = self.forecast or so_far, None, True
        self._conclude("forecast-only")

    def start(
        self,
        is_cell_frame: Callable[[FrameType], bool] | None = None,
        variables: Callable[[], Mapping[str, Any]] | None = None,
        on_warning: Callable[[str], None] | None = None,
    ) -> None:
        """Arm the guard, from the thread that will run the code.

        A stop is raised only under a frame that ``is_cell_frame`` picks, and names its line.
        ``variables`` gives the names to search for partial results, if not ``prepare``'s namespace.
        ``on_warning`` gets trend warnings, in another thread, in place of the log and the report.
        """
        self._cell = cell = dataclasses.replace(
            self._cell,
            variables=variables or self._cell.variables,
            owns_frame=is_cell_frame or self._cell.owns_frame,
        )
        if self._history:
            self._history.begin()
        try:
            self._session = watch.begin(
                self._limits._replace(budget=self.budget),
                cell,
                watch_only=self.options.watch_only,
                budget_read_at=self._budget_read_at,
            )
            self._session.history.expect(self._growth_that_fits(), on_warning)
        except Exception as error:
            self._notes.append(
                _failure_note("The guard could not start, so this ran without it", error)
            )
        try:
            self._start_spilling()
        except BaseException as interrupt:  # Nobody else would yet finish the run.
            self.finish(interrupt)
            raise

    def before_code(self, code: CodeType | None, namespace: Mapping[str, Any]) -> None:
        """Tell the guard what runs next, such as one statement of a cell, and with which variables.

        None stands for code that it can't see, such as the drawing of a figure.
        """
        if code is not None:
            self._filename = self._filename or code.co_filename
            if code.co_filename == self._filename:
                lines = (line for start, _, line in code.co_lines() if line and start)
                self._line_reached = next(lines, self._line_reached)
        if self._session is not None:
            try:
                watch.before_code(self._session, code, namespace)
            except Exception as error:
                self._notes.append(_failure_note("The guard could refuse no allocation", error))

    def live(self) -> watch.Live:
        """The run so far. Any thread may ask."""
        if self._session is None:
            return watch.Live(0.0, self.budget.used, 0, ((0.0, self.budget.used),))
        live = self._session.history.live()
        for placement in spilling.placements[-1:]:
            return live._replace(
                on_disk=placement.now_on_disk(), is_thrashing=placement.is_thrashing()
            )
        return live

    def is_stop(self, error: BaseException | None) -> bool:
        """Whether ``finish`` would replace ``error``, so that its traceback need not be shown."""
        return self._session is not None and self._session.is_stop(error)

    def finish(
        self, error: BaseException | None, on_search: Callable[[], None] | None = None
    ) -> BaseException | None:
        """Disarm the guard and set ``report``. A second call only repeats the answer.

        Returns the ``MemoryLimitError`` to raise in place of ``error``, or although there is none.
        ``on_search`` is called as the search for fixes begins, after a stop. If it is given, the
        user sees that search, and an interrupt only ends it.
        """
        if self.report is not None:
            return self._error() if self._error else None
        stop = None
        if self._session is None:
            self._end_spilling()
        else:
            try:
                try:
                    self._end_spilling()
                finally:
                    stop = watch.end(self._session, error)
            except Exception as failure:
                self._notes.append(_failure_note("The guard failed as it finished", failure))
                stop = self._session.bare_stop() if self._session.is_stop(error) else None
            self._notes += self._session.notes
            self.budget = self._session.budget
        if stop is not None:
            stop = self._with_effects(stop, error)
            try:
                self._diagnose(stop, on_search)
            except KeyboardInterrupt:
                if on_search is None:
                    raise
                self._is_interrupted = True
            replacement = _error(self._conclude("stopped", stop))
            # Its traceback will lead back to whoever keeps this run.
            self._error = weakref.ref(replacement)
            return replacement
        if isinstance(error, MemoryLimitError) and error.report is not None:
            # A guard inside this one has already dealt with it.
            self._conclude("stopped" if error.report.stop else "failed", error.report.stop)
        else:
            self._is_interrupted = _is_interrupt(error)
            self._conclude("finished" if error is None else "failed")
        return None

    def add_note(self, note: str) -> None:
        self._notes.append(note)

    def make_latest(self) -> None:
        """Have ``last_report()`` give this run's report."""
        global _last_report
        _last_report = self.report

    def _runs_anyway(self) -> bool:
        return self.options.force or self.options.watch_only or self.options.spill

    def _start_spilling(self) -> None:
        if self._spill_folder is None:
            return
        allowance, forecast = spilling.allowance(self.budget.free), self.forecast
        if forecast and forecast.verdict == "fits" and not forecast.on_disk:
            allowance = max(allowance, forecast.high)
        try:
            self._placement = spilling.begin(self._spill_folder, allowance)
        except Exception as error:
            self._notes.append(_failure_note("Nothing could be spilled", error))

    def _end_spilling(self) -> None:
        if self._placement:
            spilling.end(self._placement)
            watch.add_notes(self._placement.notes())
            if self._placement.most_on_disk:
                self._history = None  # Its peak says nothing of a plain run's.

    def _with_effects(self, stop: Stop, error: BaseException | None) -> Stop:
        # Memory may be too short even for this, and the text may not parse by itself.
        with suppress(Exception), watch.unguarded():
            from memguard.run.effects import with_effects

            return with_effects(stop, self._cell, self._line_reached, ran_to_the_end=error is None)
        return stop

    def _diagnose(self, stop: Stop, on_search: Callable[[], None] | None) -> None:
        """Seek fixes from what the stopped run has shown."""
        if not (self._namespace and self._session) or self.applied:
            return
        if on_search:
            on_search()
        try:
            from memguard.run.diagnosis import forecast_with_fixes

            with watch.unguarded():
                self.forecast = forecast_with_fixes(
                    self._session,
                    stop,
                    self._cell,
                    self._namespace(),
                    self.forecast,
                    rehearse=self._rehearse,
                    spill=self.options.spill,
                )
        except Exception as error:
            self._notes.append(_failure_note("No fixes were sought, since memguard failed", error))

    def _growth_that_fits(self) -> int | None:
        if self.applied:
            return self.applied.peak
        return self.forecast.high if self.forecast and self.forecast.verdict == "fits" else None

    def _read_budget(self) -> None:
        limits = host.limits(host.used(search=not self.options.always_on), self.options.limit)
        self._limits = watch.within_enclosing_guards(limits)
        self.budget = self._limits.budget
        self._budget_read_at = time.monotonic()

    def _make_room(self) -> Budget:
        """Release what the allocators keep for reuse, if it is much, and give the new budget.

        Such memory is no reason to refuse a cell, or to call it tight.
        """
        if self.options.dry_run or host.is_counted_from_usage(self.options.limit):
            return self.budget
        if native.spare_at_most() > max(_LEAST_SPARE, self.budget.free * _SPARE_SHARE):
            native.release_unused()
            self._read_budget()
        return self.budget

    def _forecast(
        self, code: str, namespace: dict[str, Any], first_line: int, on_progress: OnProgress
    ) -> Forecast | None:
        try:
            from memguard import forecasting

            with watch.unguarded():
                if self.options.always_on:
                    return forecasting.forecast_if_near(
                        code,
                        namespace,
                        self.budget,
                        rehearse=self._rehearse,
                        first_line=first_line,
                        always_fixes=self.options.fix,
                        make_room=self._make_room,
                        history=self._history,
                        spill=self.options.spill,
                        on_progress=on_progress,
                    )
                return forecasting.forecast_cell(
                    code,
                    namespace,
                    self._make_room(),
                    rehearse=self._rehearse,
                    first_line=first_line,
                    always_fixes=self.options.dry_run,
                    history=self._history,
                    spill=self.options.spill,
                    on_progress=on_progress,
                )
        except Exception as error:
            self._notes.append(
                _failure_note("There is no forecast, because memguard failed", error)
            )
            return None

    def _conclude(self, outcome: Outcome, stop: Stop | None = None) -> Report:
        live = self.live()
        self.report = Report(
            outcome=outcome,
            forecast=self.forecast,
            peak=live.peak,
            kept=live.used - self._session.history.baseline if self._session else 0,
            seconds=live.seconds,
            timeline=live.timeline,
            budget=self.budget,
            notes=tuple(self._notes),
            applied_fix=self.applied,
            stop=stop,
            interrupted=self._is_interrupted,
        )
        if not self.options.unreported:
            self.make_latest()
        if self._history and self._session:
            # A record is only a help, and the cell may have left its variables in any state.
            with suppress(Exception), watch.unguarded():
                self._history.record(self.report, self._cell.variables())
        # Whoever keeps the run must not keep the cell's variables with it.
        self._cell, self._namespace = watch.GuardedCode(), None
        return self.report


def _is_interrupt(error: BaseException | None) -> bool:
    """A kernel interrupts a cell that awaits by cancelling its task."""
    cancelled = getattr(sys.modules.get("asyncio"), "CancelledError", KeyboardInterrupt)
    return isinstance(error, (KeyboardInterrupt, cancelled))


def _error(report: Report) -> MemoryLimitError:
    from memguard import views

    return MemoryLimitError(views.error_message(report), report)


def _failure_note(what: str, error: Exception) -> str:
    reason = " ".join(str(error).split())[:200]
    return f"{what} ({type(error).__name__}: {reason})."
