"""Gathers a run's measurements into findings, statement by statement."""

from __future__ import annotations

import functools
import math
import os
from typing import Any

import numpy as np

from memguard import failures
from memguard.rehearsal.measuring.in_ram import InRam
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.findings import (
    ByteRange,
    CallObservation,
    Evidence,
    Findings,
    StatementSize,
    TableSummary,
)
from memguard.rehearsal.model.scaled_numbers import at_full_size
from memguard.rehearsal.model.sites import Site
from memguard.rehearsal.sampling.shapes import ScaledShapes
from memguard.values import lazy_pandas as pd
from memguard.values.tables import is_sparse, is_table, library_of, shallow_bytes
from memguard.words import count

# A step that adds less than this isn't worth explaining.
_NOTABLE = 5_000_000
_MOST_FAILURES = 3
# The most columns, items and characters that an observation keeps of a value.
_MOST_ITEMS, _MOST_CHARACTERS = 2000, 10_000
# NumPy is slow to name a dtype.
_numpy_name = functools.cache(str)


class Log:
    """Records each statement's peak and its cause, and the calls that the fixes go by."""

    def __init__(self, sites: list[Site], scaled_shapes: ScaledShapes) -> None:
        self._sites = sites
        self._scaled_shapes = scaled_shapes
        self.findings = Findings()
        self.current = 0
        self.in_ram = InRam()
        # The highest growth since a loop last reset it.
        self.recent_peak = ByteRange()
        # Growth beyond this is in a branch that the real cell may not take.
        self.certain = self.certain_in_cell = math.inf
        self.statements_run: set[int] = set()
        self._explained: dict[int, float] = {}
        self._changed: dict[int, StatementSize] = {}

    def sizing(self, index: int | None = None) -> StatementSize:
        index, sizings = self.current if index is None else index, self.findings.sizings
        if index not in sizings:
            sizings[index] = StatementSize()
        self._changed[index] = sizings[index]
        return sizings[index]

    def news(self) -> Findings:
        """The statements that may have changed since the last call, without the observations."""
        changed, self._changed = self._changed, {}
        return Findings(changed, {}, self.findings.notes, self.findings.failures)

    def reach(self, peak: ByteRange, index: int | None = None) -> None:
        peak = ByteRange(peak.best, min(peak.low, self.certain), peak.high)
        step = self.sizing(index)
        step.peak = step.peak.at_least(peak)
        self.recent_peak = self.recent_peak.at_least(peak)
        self.in_ram.reach(peak.best)

    def hold_in_ram(self, kept: float, unsure: float = 0, index: int | None = None) -> None:
        """Note what can't be spilled, and working memory that may or may not be arrays."""
        step = self.sizing(index)
        step.in_ram = step.in_ram.at_least(ByteRange(kept + unsure / 2, kept, kept + unsure))

    def explain(
        self,
        added: float,
        cause: str,
        basis: str,
        index: int | None = None,
        evidence: Evidence = Evidence.SAMPLE,
    ) -> None:
        """Set a statement's cause and basis, if this call adds the most to it so far."""
        index = self.current if index is None else index
        if added > self._explained.get(index, -1):
            self._explained[index] = added
            step = self.sizing(index)
            step.cause = cause if added >= _NOTABLE else ""
            step.basis, step.evidence = basis, evidence

    def note(self, text: str) -> None:
        if text not in self.findings.notes:
            self.findings.notes.append(text)

    def failure(self, what: str, error: BaseException) -> None:
        """Keep a report of a bug of memguard's own. A loop may meet the same one many times."""
        if len(self.findings.failures) < _MOST_FAILURES:
            self.findings.failures.append(failures.describe(what, error))

    def observe(self, call: Call, result: Any, *details: object) -> None:
        site = self._sites[call.site]
        seen = self.findings.observations.get((site.home, site.span))
        if seen:
            seen.times += 1
            return
        given: dict[Any, Any] = dict(enumerate(call.args))
        given.update(call.kwargs)
        operands = list(call.operands())[: len(call.args) + 1][:4]
        self.findings.observations[site.home, site.span] = CallObservation(
            call.library,
            call.name,
            tuple(self.summarise_table(operand) for operand in operands),
            self.summarise_table(result),
            {key: _data(value) for key, value in given.items() if _is_data(value)},
            details=list(details),
        )

    def forget_observation(self, call: Call) -> None:
        site = self._sites[call.site]
        self.findings.observations.pop((site.home, site.span), None)

    def summarise_table(self, value: Any) -> TableSummary | None:
        scaled_shape = (
            self._scaled_shapes.of(value) if is_table(value) or type(value) is list else None
        )
        if scaled_shape is None:
            return None
        columns: tuple[object, ...] = ()
        dtypes: tuple[str, ...] = (
            (_name_of(value.dtype),) if hasattr(type(value), "dtype") or is_sparse(value) else ()
        )
        if isinstance(value, pd.DataFrame) and value.shape[1] <= _MOST_ITEMS:
            columns = tuple(
                label if _is_data(label) else str(label) for label in value.columns.tolist()
            )
            dtypes = tuple(map(_name_of, value.dtypes.tolist()))
        kind = f"{library_of(value)}.{type(value).__name__}"
        shape = tuple(round(length) for length in scaled_shape.full)
        size = round(shallow_bytes(value) * scaled_shape.ratio)
        return TableSummary(kind, shape, size, columns, dtypes, scaled_shape.error_factor)

    def describe(self, result: Any) -> str:
        """What a step makes, for a step that no rule explains."""
        scaled_shape = self._scaled_shapes.of(result) if is_table(result) else None
        if scaled_shape is None:
            return ""
        lengths = [count(length) for length in scaled_shape.full]
        if isinstance(result, pd.DataFrame):
            columns = "column" if scaled_shape.full[1] == 1 else "columns"
            return f"makes a frame of {lengths[0]} rows x {lengths[1]} {columns}"
        if isinstance(result, pd.Series):
            return f"makes a column of {lengths[0]} rows"
        kind = f"{result.dtype} array" if hasattr(result, "dtype") else "table"
        return f"makes a {' x '.join(lengths)} {'sparse matrix' if is_sparse(result) else kind}"


def _name_of(dtype: Any) -> str:
    return _numpy_name(dtype) if isinstance(dtype, np.dtype) else str(dtype)


def _is_data(value: Any, depth: int = 0) -> bool:
    if isinstance(value, list | tuple | dict):
        items = (
            (*value, *value.values())
            if isinstance(value, dict) and len(value) <= _MOST_ITEMS
            else value
        )
        return (
            depth < 3
            and len(value) <= _MOST_ITEMS
            and all(_is_data(item, depth + 1) for item in items)
        )
    if isinstance(value, str):
        return len(value) <= _MOST_CHARACTERS
    return value is None or isinstance(value, int | float) or library_of(value) == "pathlib"


def _data(value: Any) -> Any:
    if isinstance(value, dict):
        return {_data(key): _data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_data(item) for item in value)
    if isinstance(value, str | os.PathLike):
        return str(value)
    return float(at_full_size(value)) if isinstance(value, float) else at_full_size(value)
