"""Gathers a run's measurements into findings, statement by statement."""

from __future__ import annotations

import math
import os
from typing import Any

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import is_sparse, is_table, library_of, shallow_bytes
from memguard.rehearsal.calls import Call
from memguard.rehearsal.findings import Amount, Evidence, Findings, Glimpse, Sighting, Sizing
from memguard.rehearsal.hooks.hook import Site
from memguard.rehearsal.numbers import at_full_size
from memguard.rehearsal.samples.extents import Extents
from memguard.rehearsal.words import count

# A step that adds less than this isn't worth explaining.
_NOTABLE = 5_000_000


class Log:
    def __init__(self, sites: list[Site], extents: Extents) -> None:
        self._sites = sites
        self._extents = extents
        self.findings = Findings()
        self.current = 0
        # The highest growth since a loop last reset it.
        self.recent_peak = Amount()
        # Growth beyond this is in a branch that the real cell may not take.
        self.certain = self.certain_in_cell = math.inf
        self.statements_run: set[int] = set()
        self._explained: dict[int, float] = {}

    def sizing(self, index: int | None = None) -> Sizing:
        return self.findings.sizings.setdefault(self.current if index is None else index, Sizing())

    def reach(self, peak: Amount, index: int | None = None) -> None:
        peak = Amount(peak.best, min(peak.low, self.certain), peak.high)
        sizing = self.sizing(index)
        sizing.peak = sizing.peak.at_least(peak)
        self.recent_peak = self.recent_peak.at_least(peak)

    def explain(
        self,
        added: float,
        cause: str,
        basis: str,
        index: int | None = None,
        evidence: Evidence = Evidence.SAMPLE,
    ) -> None:
        """The call that adds most to a statement gives it its cause and basis."""
        index = self.current if index is None else index
        if added > self._explained.get(index, -1):
            self._explained[index] = added
            sizing = self.sizing(index)
            sizing.cause = cause if added >= _NOTABLE else ""
            sizing.basis, sizing.evidence = basis, evidence

    def note(self, text: str) -> None:
        if text not in self.findings.notes:
            self.findings.notes.append(text)

    def sight(self, call: Call, result: Any, facts: dict[str, object]) -> None:
        site = self._sites[call.site]
        seen = self.findings.sightings.get((site.home, site.span))
        if seen:
            seen.times += 1
            return
        given: dict[Any, Any] = dict(enumerate(call.args))
        given.update(call.kwargs)
        operands = list(call.operands())[: len(call.args) + 1][:4]
        self.findings.sightings[site.home, site.span] = Sighting(
            call.library,
            call.name,
            tuple(self.glimpse(operand) for operand in operands),
            self.glimpse(result),
            {key: _data(value) for key, value in given.items() if _is_data(value)},
            facts=facts,
        )

    def forget_sighting(self, call: Call) -> None:
        site = self._sites[call.site]
        self.findings.sightings.pop((site.home, site.span), None)

    def glimpse(self, value: Any) -> Glimpse | None:
        extent = self._extents.of(value) if is_table(value) or type(value) is list else None
        if extent is None:
            return None
        columns: tuple[object, ...] = ()
        dtypes: tuple[str, ...] = (
            (str(value.dtype),) if hasattr(type(value), "dtype") or is_sparse(value) else ()
        )
        if isinstance(value, pd.DataFrame) and value.shape[1] <= 2000:
            columns = tuple(
                label if _is_data(label) else str(label) for label in value.columns.tolist()
            )
            names = {id(block.dtype): str(block.dtype) for block in value._mgr.blocks}
            dtypes = tuple(names.get(id(dtype)) or str(dtype) for dtype in value._mgr.get_dtypes())
        kind = f"{library_of(value)}.{type(value).__name__}"
        shape = tuple(round(length) for length in extent.full)
        return Glimpse(kind, shape, round(shallow_bytes(value) * extent.ratio), columns, dtypes)

    def describe(self, result: Any) -> str:
        """What a step makes, for a step that no rule explains."""
        extent = self._extents.of(result) if is_table(result) else None
        if extent is None:
            return ""
        lengths = [count(length) for length in extent.full]
        if isinstance(result, pd.DataFrame):
            columns = "column" if extent.full[1] == 1 else "columns"
            return f"makes a frame of {lengths[0]} rows x {lengths[1]} {columns}"
        if isinstance(result, pd.Series):
            return f"makes a column of {lengths[0]} rows"
        kind = f"{result.dtype} array" if hasattr(result, "dtype") else "table"
        return f"makes a {' x '.join(lengths)} {'sparse matrix' if is_sparse(result) else kind}"


def _is_data(value: Any, depth: int = 0) -> bool:
    if isinstance(value, list | tuple | dict):
        items = (
            (*value, *value.values()) if isinstance(value, dict) and len(value) <= 2000 else value
        )
        return depth < 3 and len(value) <= 2000 and all(_is_data(item, depth + 1) for item in items)
    if isinstance(value, str):
        return len(value) <= 10_000
    return value is None or isinstance(value, int | float) or library_of(value) == "pathlib"


def _data(value: Any) -> Any:
    if isinstance(value, dict):
        return {_data(key): _data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_data(item) for item in value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    return float(at_full_size(value)) if isinstance(value, float) else at_full_size(value)
