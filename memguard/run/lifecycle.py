"""Forecast, verdict, guard and report for one cell or block."""

from __future__ import annotations

import dataclasses
import time
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

from memguard import host, settings, watch
from memguard.errors import MemoryLimitError
from memguard.host import native
from memguard.records import Budget, Fix, Forecast, Outcome, Report, Stop

# Less spare memory than this, in bytes or as a share of what is free, is within a forecast's range.
_LEAST_SPARE, _SPARE_SHARE = 8_000_000, 0.05

_last_report: Report | None = None


def last_report() -> Report | None:
    """The report of the latest guarded cell or block, or None before the first."""
    return _last_report


@dataclass(frozen=True)
class Options:
    limit: str | int | None = None
    dry_run: bool = False
    force: bool = False
    fix: bool = False
    watch_only: bool = False
    rehearse: float | None = None
    # For the always-on mode: a brief forecast, and only of a cell that could come near the limit.
    always_on: bool = False
    # For the dashboard: the run is measured, and `last_report()` doesn't get it.
    unreported: bool = False


class Run:
    """Call ``prepare`` if there is source text, then ``start``, run the code, and ``finish``."""

    def __init__(self, options: Options) -> None:
        """Read the budget. Raises ``OptionError`` for a bad size or time."""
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
        self._notes: list[str] = []
        self._cell = watch.Cell()
        self._session: watch.Session | None = None
        self._error: weakref.ref[MemoryLimitError] | None = None

    def __repr__(self) -> str:
        return "<memguard run in progress>" if self.report is None else repr(self.report)

    def prepare(
        self,
        code: str,
        namespace: dict[str, Any],
        first_line: int = 1,
        remarks: Callable[[Forecast], list[str]] | None = None,
    ) -> bool:
        """Forecast the cell and say whether to run it. Raises ``MemoryLimitError`` to refuse it.

        False means a dry run, whose ``report`` is set. If ``applied`` is set, run that instead.
        ``remarks`` gives notes for a refusal, and for a dry run that foresees one.
        """
        self._cell = watch.Cell(code, first_line, lambda: namespace)
        if self.options.unreported:
            return True
        self.forecast = forecast = self._forecast(code, namespace, first_line)
        if self.options.dry_run:
            if remarks and forecast and forecast.verdict == "exceeds":
                self._notes += remarks(forecast)
            self._conclude("forecast-only")
            return False
        if forecast is None:
            return True
        if self.options.fix and forecast.verdict in ("tight", "exceeds"):
            self.applied = next((fix for fix in forecast.fixes if fix.exact and fix._fits), None)
        if self.applied:
            self._cell = dataclasses.replace(self._cell, code=self.applied.code)
        elif forecast.verdict == "exceeds" and not (self.options.force or self.options.watch_only):
            self._notes += remarks(forecast) if remarks else []
            raise _error(self._conclude("refused"))
        return True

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
        try:
            self._session = watch.begin(
                self.budget,
                cell,
                watch_only=self.options.watch_only,
                budget_read_at=self._budget_read_at,
            )
            self._session.record.expect(self._growth_that_fits(), on_warning)
        except Exception as error:
            self._notes.append(_apology("The guard could not start, so this ran without it", error))

    def before_code(self, code: CodeType | None, namespace: Mapping[str, Any]) -> None:
        """Tell the guard what runs next, such as one statement of a cell, and with which variables.

        None stands for code that it can't see, such as the drawing of a figure.
        """
        if self._session is not None:
            try:
                watch.before_code(self._session, code, namespace)
            except Exception as error:
                self._notes.append(_apology("The guard could refuse no allocation", error))

    def live(self) -> watch.Live:
        """The run so far. Any thread may ask."""
        if self._session is None:
            return watch.Live(0.0, self.budget.used, 0, ((0.0, self.budget.used),))
        return self._session.record.live()

    def is_stop(self, error: BaseException | None) -> bool:
        """Whether ``finish`` would replace ``error``, so that its traceback need not be shown."""
        return self._session is not None and self._session.is_stop(error)

    def finish(self, error: BaseException | None) -> BaseException | None:
        """Disarm the guard and set ``report``. A second call only repeats the answer.

        Returns the ``MemoryLimitError`` to raise in place of ``error``, or although there is none.
        """
        if self.report is not None:
            return self._error() if self._error else None
        stop = None
        if self._session is not None:
            try:
                stop = watch.end(self._session, error)
            except Exception as failure:
                self._notes.append(_apology("The guard failed as it finished", failure))
                stop = self._session.bare_stop() if self._session.is_stop(error) else None
            self._notes += self._session.notes
            self.budget = self._session.budget
        if stop is not None:
            replacement = _error(self._conclude("stopped", stop))
            # Its traceback will lead back to whoever keeps this run.
            self._error = weakref.ref(replacement)
            return replacement
        if isinstance(error, MemoryLimitError) and error.report is not None:
            # A guard inside this one has already dealt with it.
            self._conclude("stopped" if error.report._stop else "failed", error.report._stop)
        else:
            self._conclude("finished" if error is None else "failed")
        return None

    def add_note(self, note: str) -> None:
        self._notes.append(note)

    def make_latest(self) -> None:
        """Have ``last_report()`` give this run's report."""
        global _last_report
        _last_report = self.report

    def _growth_that_fits(self) -> int | None:
        if self.applied:
            return self.applied.peak
        return self.forecast.high if self.forecast and self.forecast.verdict == "fits" else None

    def _read_budget(self) -> None:
        self.budget = watch.within_enclosing_guards(host.budget(self.options.limit))
        self._budget_read_at = time.monotonic()

    def _make_room(self) -> Budget:
        """What the allocators keep for reuse is no reason to refuse a cell, or to call it tight."""
        if self.options.dry_run or host.is_counted_from_usage(self.options.limit):
            return self.budget
        if native.spare_at_most() > max(_LEAST_SPARE, self.budget.free * _SPARE_SHARE):
            native.release_unused()
            self._read_budget()
        return self.budget

    def _forecast(self, code: str, namespace: dict[str, Any], first_line: int) -> Forecast | None:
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
                    )
                return forecasting.forecast_cell(
                    code,
                    namespace,
                    self._make_room(),
                    rehearse=self._rehearse,
                    first_line=first_line,
                    always_fixes=self.options.dry_run,
                )
        except Exception as error:
            self._notes.append(_apology("There is no forecast, because memguard failed", error))
            return None

    def _conclude(self, outcome: Outcome, stop: Stop | None = None) -> Report:
        live = self.live()
        self.report = Report(
            outcome=outcome,
            forecast=self.forecast,
            peak=live.peak,
            kept=live.used - self._session.record.baseline if self._session else 0,
            seconds=live.seconds,
            timeline=live.timeline,
            budget=self.budget,
            notes=tuple(self._notes),
            _applied=self.applied,
            _stop=stop,
        )
        if not self.options.unreported:
            self.make_latest()
        # Whoever keeps the run must not keep the cell's variables with it.
        self._cell = watch.Cell()
        return self.report


def _error(report: Report) -> MemoryLimitError:
    from memguard import views

    return MemoryLimitError(views.error_message(report), report)


def _apology(what: str, error: Exception) -> str:
    reason = " ".join(str(error).split())[:200]
    return f"{what} ({type(error).__name__}: {reason})."
