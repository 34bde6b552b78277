"""Picking xarray's rows by position, where a position means a row of the real array."""

from __future__ import annotations

from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, SizeOverride
from memguard.rehearsal.model.rule_sets import RuleSet
from memguard.rehearsal.rules.positions import scale_slice


def _isel(call: Call, context: RunContext) -> Any:
    table = call.receiver
    shape = context.scaled_shapes.of(table)
    rows = next(
        (name for name, size in table.sizes.items() if shape and size == shape.sample[0]), ""
    )
    given = {**(call.argument("indexers") or {}), **call.kwargs}
    given.pop("indexers", None)
    if not (shape and shape.scaled and isinstance(given.get(rows), slice)):
        return PASS
    picked, length = scale_slice(given[rows], shape.sample[0], shape.full[0])
    return SizeOverride(lambda: table.isel(**{**given, rows: picked}), shape=(length,))


RULE_SET = RuleSet([("xarray", "isel", _isel)])
