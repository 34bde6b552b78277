"""Reads a file's key columns whole, to count their values or to sample the file by them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.model.clock import Clock
from memguard.rehearsal.sampling.cohorts import Table
from memguard.rehearsal.sampling.variables import columns_of
from memguard.sources import Load
from memguard.values import lazy_pandas as pd

_PROBE_ROWS, _PROBE_BYTES = 2048, 2**20


def whole_groups(call: Call, source: Load, context: RunContext) -> Callable[[], Any] | None:
    """A function that makes a sample of whole groups; None where plain rows must do."""
    if not (source.can_pick and context.cohorts.from_files and call.library == "pandas"):
        return None
    before = context.meter.settle()
    with context.clock.stopped(2 * context.config.seconds):
        picked = context.tracing.run(False, _pick, call, source, context)
    # What is kept for the sample is no part of the cell.
    context.ledger.add_unseen(before - context.meter.settle(), source)
    return picked


def _pick(call: Call, source: Load, context: RunContext) -> Callable[[], Any] | None:
    scale = context.scale
    if not context.scaled_shapes.stands_for(source.rows):
        probe = columns_of(source.sample(min(_PROBE_ROWS, _PROBE_BYTES // source.row_bytes + 8)))
        if probe is not None and probe.columns.is_unique and probe.columns.nlevels == 1:
            name = call.site, source.rows, str(next(call.operands(), ""))
            batches = functools.partial(whole_columns, source)
            table = Table(name, source.rows, source.row_bytes, probe, batches)
            context.cohorts.choose(table, scale, context.config.passes)
    if source.rows not in scale.drawn or context.cohorts.seconds <= 0:
        return None
    start = Clock.now()
    picked = source.pick(scale.positions(source.rows))
    context.cohorts.seconds -= Clock.now() - start
    # It lives as long as the source, whose memory is left out of account.
    context.attach(source, picked)
    return picked


def whole_columns(source: Load, labels: Sequence[Any]) -> Iterator[list[pd.Series]] | None:
    columns = [source.column(label) for label in labels]
    return None if None in columns else _side_by_side(columns)


def _side_by_side(columns: list[Any]) -> Iterator[list[pd.Series]]:
    """Batches of equal length from columns whose own batches may differ."""
    held: list[Any] = [[] for _ in columns]
    while True:
        held = [
            part if len(part) else next(column, None)
            for part, column in zip(held, columns, strict=True)
        ]
        if any(part is None for part in held):
            return
        length = min(map(len, held))
        yield [_as_series(part[:length]) for part in held]
        held = [part[length:] for part in held]


def _as_series(batch: Any) -> pd.Series:
    if pa.types.is_string(batch.type) or pa.types.is_large_string(batch.type):
        # Without a Python object for every row.
        return pd.Series(pd.arrays.ArrowExtensionArray(batch))
    return batch.to_pandas()
