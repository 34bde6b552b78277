"""Gives the real value too for a sample's length, its shape, and counts of its rows."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.loops.rounds import lengths_of
from memguard.rehearsal.model.calls import PASS, Call, Rules
from memguard.rehearsal.model.scaled_numbers import SCALED, at_full_size, calculate, scaled
from memguard.values.tables import is_table, shape_of
from memguard.words import names

_TOTALS = names("size nbytes nnz")
_ROWS = names("num_rows height")
# These hold no rows of their own, and need no measurement.
_ACCESSORS = names("loc iloc at iat str dt cat plot sparse flat")
_DESCRIPTIONS = names("dtype dtypes ndim name empty itemsize flags attrs schema column_names")


def _length(call: Call, context: RunContext) -> Any:
    (value,) = call.args
    scaled_shape = context.scaled_shapes.of(value)
    if shape_of(value) is None or scaled_shape is None:
        count, total = lengths_of(value, context.scaled_shapes)
        return PASS if count is None or total is None else scaled(count, total)
    return scaled(len(value), scaled_shape.full[0])


def _attribute(call: Call, context: RunContext) -> Any:
    value, name = call.args
    scaled_shape = context.scaled_shapes.of(value)
    if name in _DESCRIPTIONS:
        return getattr(value, name)
    if scaled_shape is None or not is_table(value):
        return PASS
    if name in _ACCESSORS:
        accessor = getattr(value, name)
        if scaled_shape.scaled and type(accessor).__weakrefoffset__:
            context.scaled_shapes.remember(accessor, replace(scaled_shape, carried=True))
        return accessor
    if name == "shape":
        return tuple(scaled(sample, full) for sample, full in scaled_shape.axes())
    if name in _TOTALS | _ROWS and isinstance(number := getattr(value, name), int):
        return scaled(
            number, number * (scaled_shape.row_ratio if name in _ROWS else scaled_shape.ratio)
        )
    return PASS


def _count(call: Call, context: RunContext) -> Any:
    """Scale a count of rows such as `mask.sum()`, which may be used as a length."""
    table = call.receiver if is_table(call.receiver) else call.first_argument()
    scaled_shape = context.scaled_shapes.of(table) if is_table(table) else None
    if scaled_shape is None or not scaled_shape.scaled:
        return PASS
    result = context.measure(call)
    if isinstance(result, int | np.integer):
        return scaled(int(result), int(result) * scaled_shape.ratio)
    return result


def _memory_usage(call: Call, context: RunContext) -> Any:
    return call.run() * round(context.scaled_shapes.row_ratio(call.receiver))


def _arithmetic(call: Call, context: RunContext) -> Any:
    values = call.args
    if (
        call.name in ("min", "max", "prod")
        and len(values) == 1
        and type(values[0]) in (tuple, list)
    ):
        values = tuple(values[0])
    numbers = all(isinstance(value, int | float) for value in values)
    if call.kwargs or not numbers or not any(type(value) in SCALED for value in values):
        return PASS
    if call.name == "prod":
        return calculate(lambda *factors: math.prod(factors), *values)
    if call.name in ("log", "log2", "log10", "str", "format"):
        return call.function(*map(at_full_size, values))
    if call.name in ("min", "max") and len(values) == 1:
        return values[0]
    return calculate(call.function, *values)


RULES: Rules = [
    ("builtins", "len", _length),
    ("*", "__getattr__", _attribute),
    ("pandas", "memory_usage", _memory_usage),
    ("numpy pandas", "sum count count_nonzero", _count),
    (
        "builtins math numpy",
        "int float round abs min max ceil floor sqrt prod log log2 log10 str",
        _arithmetic,
    ),
]
