"""Gives one length to samples that stand for equally long tables, but came about differently."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.values.tables import is_table, shape_of, take_rows

# Full lengths are estimates, so they are taken to be equal within this factor.
_EQUAL = 1.05


def evened(call: Call, context: RunContext) -> Call | None:
    """The call with such samples as long as its first; None if there are no such."""

    def shape(value: Any) -> ScaledShape | None:
        found = context.scaled_shapes.of(value) if is_table(value) or type(value) is list else None
        return found if found and found.sample and found.sample[0] and found.scaled else None

    first = next(filter(None, map(shape, call.operands())), None)

    def even(value: Any) -> Any:
        own = shape(value)
        if not (first and own) or own.sample[0] == first.sample[0]:
            return value
        if not 1 / _EQUAL < own.full[0] / first.full[0] < _EQUAL:
            return value
        resized = take_rows(
            value, np.arange(first.sample[0], dtype=np.int64) * own.sample[0] // first.sample[0]
        )
        full = (first.full[0], *own.full[1:])
        context.scaled_shapes.remember(resized, ScaledShape(shape_of(resized) or (), full))
        return resized

    args = tuple(map(even, call.args))
    keywords = {name: even(value) for name, value in call.kwargs.items()}
    pairs = zip((*args, *keywords.values()), (*call.args, *call.kwargs.values()), strict=True)
    is_changed = any(new is not old for new, old in pairs)
    return replace(call, args=args, kwargs=keywords) if is_changed else None
