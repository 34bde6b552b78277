"""One run under the guard: whether it must stop, where it did, and clearing up after it."""

from __future__ import annotations

import linecache
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from memguard import host
from memguard.errors import MemoryLimitError
from memguard.host import portable
from memguard.records import Stop
from memguard.sizes import format_size
from memguard.watch import frames, leftovers, refusals, thresholds, workers
from memguard.watch.interrupts import StopTarget, Urgency
from memguard.watch.run_history import RunHistory

_HELPER_TIMEOUT = 2.0
_LEAST_TO_START_A_PROCESS = 0.01
_TIME, _TIMED = re.compile(r"\s*%%time\b.*(?:\n[ \t]*(?=\n))*\n"), ("<timed exec>", "<timed eval>")
_NO_LIBRARY = {*sys.stdlib_module_names, "memguard", "IPython"}

CAUGHT = (
    "The code caught the error of a refused allocation and went on, so its results may be wrong."
    " If it is meant to, `--watch-only` or `watch_only=True` measures it without refusing anything."
)


@dataclass(frozen=True)
class GuardedCode:
    """What the guard knows of the code that it runs."""

    code: str = ""
    first_line: int = 1
    variables: Callable[[], Mapping[str, Any]] = dict
    owns_frame: Callable[[FrameType], bool] | None = None


class Session:
    """The guard's state for one run: its thresholds, its history, and whether it is stopping."""

    def __init__(
        self,
        limits: host.Limits,
        cell: GuardedCode,
        baseline: int,
        *,
        enforce: bool,
        outermost: bool,
    ) -> None:
        self.budget, self.real_limit, self.declared_limit = limits
        self.cell, self.enforce = cell, enforce
        self.target = StopTarget(cell.owns_frame)
        self.began, self._timer = portable.clock(), time.perf_counter()
        self.older = set(workers.descendants(search=False))
        self.history = RunHistory(baseline, outermost=outermost)
        self.thresholds = thresholds.for_limit(self.budget.limit, self.history.baseline)
        self.notes: list[str] = []
        self.stopping = self.has_run_code = False
        self.refused_at: float | None = None
        self._may_have_caught = False
        self.killed_by_watcher = 0
        self._requested: int | None = None
        self._place: tuple[int, str] | None = None
        # Where it was stopped: the innermost library, and the small objects that it had added.
        self.library, self.new_objects = "", 0
        self._objects_before = sys.getallocatedblocks() if enforce else 0
        self._ended: set[int] = set()
        self._variables = leftovers.Snapshot(cell.variables() if enforce else {}, cell.code)

    def note_refusal(
        self, size: int | None, frame: FrameType | None, *, raised: bool = True
    ) -> None:
        """Note the run's first refused allocation. ``raised`` says that the cell could catch it."""
        if self.refused_at is None:
            self.refused_at, self._requested, self._may_have_caught = time.monotonic(), size, raised
            self.note_place(frame)

    def refit(self, ceiling: int) -> None:
        """Follow the trend. ``ceiling`` is what other processes now leave."""
        limit = min(self.budget.limit, ceiling)
        self.history.refit(
            thresholds.for_limit(limit, self.history.baseline).stop if self.enforce else limit
        )

    def note_ceiling(self, ceiling: int) -> None:
        """Lower the budget of a stopped run, if other processes have taken much of it."""
        lost, budget = self.budget.limit - ceiling, self.budget
        if lost > max(50 * thresholds.MB, budget.free // 20):
            self.notes.append(f"Other processes took {format_size(lost)} while this ran.")
            free = max(0, budget.free - lost)
            self.budget = replace(budget, limit=budget.limit - lost, free=free)

    def note_place(self, frame: FrameType | None) -> None:
        if self.target.is_suspended() and frame is not None and not self._place:
            self._note_line((f, f.f_lineno) for f in _awaiting(self.target.task))
        self._note_line((f, f.f_lineno) for f in frames.stack(frame))

    def note_uncaught(self, error: BaseException) -> None:
        """Note a refusal that has ended one of the run's threads."""
        self.note_refusal(refusals.requested(error), None)
        self._may_have_caught = False
        self.note_traceback(error)

    def note_traceback(self, error: BaseException) -> None:
        self._note_line(reversed(list(traceback.walk_tb(error.__traceback__))))

    def end_processes(self) -> None:
        self._ended |= workers.end_all(self.older, self.began)

    def is_stop(self, error: BaseException | None) -> bool:
        """Whether a run that ends with ``error`` was stopped, or swallowed a refusal."""
        errors = list(refusals.chain(error, self.target.earlier_error))
        if not self.enforce or (isinstance(error, MemoryLimitError) and not self.stopping):
            return False
        return self.stopping or bool(self.refused_at) or any(map(refusals.is_refusal, errors))

    def clear_up(self, error: BaseException | None) -> Stop:
        errors = list(refusals.chain(error, self.target.earlier_error))
        for link in reversed(errors):
            self._requested = self._requested or refusals.requested(link)
            self.note_traceback(link)
        if self._may_have_caught and not any(map(refusals.is_refusal, errors)):
            self.notes.append(CAUGHT)
        if note := refusals.inference_note(errors):
            self.notes.append(note)
        self.end_processes()
        workers.reap(self._ended)
        leftovers.release(errors)
        changed, created = self._variables.differences(self.cell.variables())
        return replace(
            self.bare_stop(),
            changed=changed,
            created=created,
            partial_results=leftovers.partial_results(self.cell.variables(), self._variables),
            ended_processes=max(len(self._ended), self.killed_by_watcher),
        )

    def bare_stop(self) -> Stop:
        """What is known of the stop without clearing up."""
        line, code = self._place or (None, "")
        return Stop(line, code, self._requested)

    def wait_for_helpers(self, urgency: Urgency) -> None:
        deadline = time.monotonic() + _HELPER_TIMEOUT
        while self.target.stop_helpers(urgency):
            if time.monotonic() > deadline:
                self.notes.append("A thread that this started is busy or waiting, and was left.")
                return
            time.sleep(0.005)

    def close(self, *, stopped: bool) -> None:
        search = time.perf_counter() > self._timer + _LEAST_TO_START_A_PROCESS
        self.history.close(workers.used(self.older, self.began, search=search))
        self.notes += self.history.trend_watcher.notes(self.history.live().seconds, stopped=stopped)
        self.target.close(stopped=stopped)
        self.cell, self._variables = GuardedCode(), leftovers.Snapshot({})

    def _note_line(self, places: Iterable[tuple[FrameType, int]]) -> None:
        """Keep the first place that is offered in the cell. ``places`` is innermost first."""
        owns = self.cell.owns_frame or frames.is_users
        library = ""
        if self._place is None:
            self.new_objects = max(sys.getallocatedblocks() - self._objects_before, 0)
        timed = None
        for frame, line in places:
            if frame.f_code.co_filename in _TIMED and (header := _TIME.match(self.cell.code)):
                # `%%time` compiles the cell's body by itself.
                timed = self.cell.first_line + header[0].count("\n") + line - 1
            package = frames.module(frame).partition(".")[0]
            if not (library or frames.is_users(frame) or package in _NO_LIBRARY):
                library = package
            if self._place is None and line and owns(frame) and frames.is_users(frame):
                self.library, line = library, timed or line
                # Python's own copy of a cell has IPython's syntax rewritten.
                typed, index = self.cell.code.split("\n"), line - self.cell.first_line
                known = self.cell.code and 0 <= index < len(typed)
                text = typed[index] if known else linecache.getline(frame.f_code.co_filename, line)
                self._place = line, text.strip()


def _awaiting(task: Any) -> list[FrameType]:
    found, coroutine = [], task.get_coro()
    while frame := getattr(coroutine, "cr_frame", None):
        found.append(frame)
        coroutine = coroutine.cr_await
    return found[::-1]
