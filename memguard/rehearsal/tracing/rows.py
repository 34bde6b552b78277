"""Takes a row of an array, or a total of a small one, without measuring: neither needs memory."""

from __future__ import annotations

import types
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.words import names

_TOTALS = names("sum mean min max std var")
_SMALL_CELLS = 100_000
# The fixes go by what was observed, so nothing is skipped before a cell has this many places.
_MANY_SITES = 100


def is_row(array: Any, key: Any, context: RunContext) -> bool:
    return type(key) is int and _may_skip(array, context)


def row(array: Any, position: int, context: RunContext) -> Any:
    shape = context.scaled_shapes.of(array)
    if shape is None or not shape.scaled:
        return array[position]
    result = array[position % len(array) if shape.sample[0] != shape.full[0] else position]
    if array.ndim > 1:
        rest = replace(shape, sample=shape.sample[1:], full=shape.full[1:])
        context.scaled_shapes.remember(result, rest)
    return result


def is_small_total(method: Any, context: RunContext) -> bool:
    """Whether a call of this without arguments makes one number of a few."""
    if type(method) is not types.BuiltinMethodType or method.__name__ not in _TOTALS:
        return False
    array = method.__self__
    shape = context.scaled_shapes.of(array) if _may_skip(array, context) else None
    return shape is not None and shape.full_cells <= _SMALL_CELLS


def _may_skip(array: Any, context: RunContext) -> bool:
    # A sum of whole numbers may be a count of rows, which has a rule.
    if type(array) is not np.ndarray or array.dtype.kind != "f" or not array.size:
        return False
    return len(context.log.findings.observations) > _MANY_SITES and not context.meter.busy
