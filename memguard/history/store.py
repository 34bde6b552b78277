"""Keeps the latest runs in memory, by the cell's text and what it read."""

from __future__ import annotations

import functools
import os
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from memguard.cells.inputs import CellNames
from memguard.cells.parsing import MAX_CHARACTERS, Cell, parse_cell
from memguard.history import figures, files
from memguard.history.figures import PastRun, Rehearsed, Start
from memguard.history.variables import Inputs
from memguard.host import pages
from memguard.records import Forecast, Report
from memguard.values import holdings

MOST_CELLS = 500
# For one cell: with other files, and with and without its old outputs.
_MOST_RUNS = 4
# A run under both of these isn't worth a look at folders, outputs or the allocator.
_SMALL_PEAK, _SHORT_SECONDS = 10_000_000, 0.05
_MODULE_BYTES = 200_000
_MOST_OUTPUTS = 200

# By the cell and its variables, then by its files and the outputs that were there. Oldest first.
_runs: dict[int, dict[tuple[int, int], PastRun]] = {}


class CellHistory:
    """One cell as it is about to run: it finds the earlier runs, and adds this one to them."""

    def __init__(self, code: str, namespace: dict[str, Any]) -> None:
        self.cell, self._names, text = _read(code)
        inputs = Inputs(self._names, namespace)
        self._key, self._texts = hash((text, os.getcwd(), inputs.digest)), list(inputs.texts)
        old = self._output_sizes(namespace)
        self._old_outputs = hash(frozenset(old))
        early = sum(size for name, size in old.items() if name in self._names.early_outputs)
        self._start = Start(sum(old.values()), early, 0, None)
        self.begin()

    @classmethod
    def of(cls, code: str, namespace: dict[str, Any]) -> CellHistory | None:
        """None for a cell that doesn't parse, or reads a variable that can't be described."""
        try:
            return cls(code, namespace) if len(code) <= MAX_CHARACTERS else None
        except Exception:
            return None

    def most_taken(self) -> int:
        """The highest peak of the cell on such variables, whatever its files were."""
        return max((run.peak for run in _runs.get(self._key, {}).values()), default=0)

    def revise(
        self, forecast: Forecast, firm: Callable[[], float], *, corrected: bool = False
    ) -> Forecast:
        """Put the rehearsal's forecast right, if the cell has run on inputs of this size.

        ``firm`` gives the least that the rehearsal is sure of.
        """
        rehearsed = Rehearsed(forecast.peak, sum(s.kept is None for s in forecast.steps), corrected)
        self._start = replace(self._start, spare=pages.resident_spare(), rehearsed=rehearsed)
        if not (runs := _runs.get(self._key)):
            return forecast
        digest = files.files_named(self._texts).digest
        alike = [(run, old) for (named, old), run in list(runs.items()) if named == digest]
        alike.sort(key=lambda pair: (pair[0].finished, pair[1] == self._old_outputs))
        return figures.revised(forecast, firm(), alike[-1][0], self._start) if alike else forecast

    def begin(self) -> None:
        """Note that the cell starts now."""
        self._began, self._modules = time.time(), len(sys.modules)

    def record(self, report: Report, variables: Mapping[str, Any]) -> None:
        """Keep what the run took. ``variables`` are those that it has left."""
        start, once = self._start, 0
        if report.peak > _SMALL_PEAK or report.seconds > _SHORT_SECONDS:
            made = sum(self._output_sizes(variables).values()) - start.outputs
            once = min(max(report.kept - made, 0), report.peak)
            if start.rehearsed is None:
                # The spare memory wasn't read before the run. It was at most this.
                start = replace(start, spare=pages.resident_spare() + max(made - report.kept, 0))
        elif start.rehearsed is None and files.needs_a_search(self._texts):
            return
        imports = max(len(sys.modules) - self._modules, 0) * _MODULE_BYTES
        named = files.files_named(self._texts)
        if named.changed_at >= self._began:
            # What it has written may spare it all of its work, or be what it reads.
            imports, once = min(imports, once), report.peak
        run = PastRun(start, report.outcome == "finished", report.peak, report.kept, once, imports)
        _keep(self._key, (named.digest, self._old_outputs), run)

    def _output_sizes(self, variables: Mapping[str, Any]) -> dict[str, int]:
        present = [name for name in self._names.outputs if name in variables]
        return {
            name: holdings.size_unless_small(variables[name]) for name in present[:_MOST_OUTPUTS]
        }


@functools.lru_cache(maxsize=16)
def _read(code: str) -> tuple[Cell, CellNames, int]:
    """A cell, its names, and a digest of its text without blank lines and lines of comment."""
    lines = (line.rstrip() for line in code.split("\n"))
    kept = tuple(line for line in lines if line and not line.lstrip().startswith("#"))
    cell = parse_cell(code)
    return cell, CellNames(cell.tree), hash(kept)


def _keep(key: int, place: tuple[int, int], run: PastRun) -> None:
    runs = _runs[key] = _runs.pop(key, {})
    earlier = runs.pop(place, run)
    runs[place] = run if run.finished or run.peak > earlier.peak else earlier
    if len(runs) > _MOST_RUNS:
        del runs[next(iter(runs))]
    if len(_runs) > MOST_CELLS:
        del _runs[next(iter(_runs))]
