"""One cell under the magic: its run, and the card that goes with it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from IPython.core.error import UsageError

from memguard.errors import MemoryLimitError, OptionError
from memguard.notebook import flags
from memguard.notebook.header import Cell
from memguard.notebook.live import screen_for
from memguard.records import Report
from memguard.run import Run
from memguard.views import card as cards


@dataclass
class History:
    """What the magic remembers from one cell to the next."""

    report: Report | None = None
    header: str = ""

    def header_for_fixes_of(self, report: Report) -> list[str]:
        """A report from ``guard()`` has fixes that don't belong under the magic."""
        return [self.header] if report is self.report else []


class GuardedCell:
    """Call ``prepare``; if it gives a cell, ``start``, run that cell, and ``finish``."""

    def __init__(self, shell: Any, cell: Cell, history: History) -> None:
        self._shell, self._cell, self._history = shell, cell, history
        self._screen = screen_for(shell)
        self._finished = self._apologised = False
        self._stop: BaseException | None = None
        with _as_usage_error():
            options = flags.parse(cell.flags)
            self._run = Run(options)
        self._header = flags.header_for_fix(options)

    def prepare(self) -> Cell | None:
        """The cell to run, which may be a fix, or None for a dry run. Raises for a refusal."""
        cell, run = self._cell, self._run
        try:
            with _as_usage_error():
                go_on = run.prepare(cell.code, self._shell.user_ns, cell.first_line)
        except MemoryLimitError as refusal:
            self._conclude(refusal)
            raise
        if not go_on:
            self._conclude(None)
            return None
        return replace(cell, code=run.applied.code) if run.applied else cell

    def start(self, filename: str) -> None:
        run = self._run
        with self._only_a_note():
            card = cards.running(run.budget, run.forecast, run.applied, self._header)
            self._screen.open(card, run.live)
        run.start(lambda frame: frame.f_code.co_filename == filename)

    def is_stop(self, error: BaseException | None) -> bool:
        return self._run.is_stop(error)

    def finish(self, error: BaseException | None) -> BaseException | None:
        """Returns the error in which the cell must end instead, if it was stopped."""
        if not self._finished:
            self._stop = self._run.finish(error) or self._stop
            report = self._run.report
            if self._stop is None and report and report.outcome == "stopped":
                self._stop = error  # from a guard inside the cell
            self._finished = True
            self._conclude(self._stop)
        return self._stop

    def _conclude(self, error: BaseException | None) -> None:
        # Where a guard inside the cell stopped it, that guard's limit is the one to explain.
        report = getattr(error, "report", None) or self._run.report
        self._history.report, self._history.header = self._run.report, self._header
        card = None
        with self._only_a_note():
            card = cards.of(report, self._header) if report else None
        with self._only_a_note():
            self._screen.close(card)
            if card and report and error:
                # The card has said the rest. A partial, so that the error can still be pickled.
                line = f"MemoryLimitError: {cards.error_line(report)}"
                vars(error)["_render_traceback_"] = functools.partial(list, [line])

    @contextmanager
    def _only_a_note(self) -> Iterator[None]:
        """A card that can't be drawn is no reason to fail the cell."""
        try:
            yield
        except Exception as error:
            if not self._apologised:
                print(f"memguard could not show its card: {error!r}", file=sys.stderr)
            self._apologised = True


@contextmanager
def _as_usage_error() -> Iterator[None]:
    try:
        yield
    except OptionError as error:
        raise UsageError(str(error)) from None
