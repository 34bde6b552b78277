"""Numbers that are read off a scale model: its length, its shape, and counts of its rows."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from memguard.rehearsal.anatomy import is_table, shape_of
from memguard.rehearsal.calls import PASS, Call, Rules
from memguard.rehearsal.numbers import SCALED, at_full_size, calculate, scaled
from memguard.rehearsal.repeats.rounds import lengths_of
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import names

_TOTALS = names("size nbytes nnz")
_ROWS = names("num_rows height")
# These hold no rows of their own, and need no measurement.
_FACADES = names("loc iloc at iat str dt cat plot sparse flat")
_DESCRIPTIONS = names("dtype dtypes ndim name empty itemsize flags attrs schema column_names")


def _length(call: Call, stage: Stage) -> Any:
    (value,) = call.args
    extent = stage.extents.of(value)
    if shape_of(value) is None or extent is None:
        count, total = lengths_of(value, stage.extents)
        return PASS if count is None or total is None else scaled(count, total)
    return scaled(len(value), extent.full[0])


def _attribute(call: Call, stage: Stage) -> Any:
    value, name = call.args
    extent = stage.extents.of(value)
    if name in _DESCRIPTIONS:
        return getattr(value, name)
    if extent is None or not is_table(value):
        return PASS
    if name in _FACADES:
        facade = getattr(value, name)
        if extent.scaled and type(facade).__weakrefoffset__:
            stage.extents.remember(
                facade, Extent(extent.sample, extent.full, extent.doubt, carried=True)
            )
        return facade
    if name == "shape":
        return tuple(scaled(sample, full) for sample, full in extent.axes())
    if name in _TOTALS | _ROWS and isinstance(number := getattr(value, name), int):
        return scaled(number, number * (extent.row_ratio if name in _ROWS else extent.ratio))
    return PASS


def _count(call: Call, stage: Stage) -> Any:
    """`mask.sum()` counts rows, and is used as a length."""
    table = call.receiver if is_table(call.receiver) else call.argument(0, "a")
    extent = stage.extents.of(table) if is_table(table) else None
    if extent is None or not extent.scaled:
        return PASS
    result = stage.measure(call)
    if isinstance(result, int | np.integer):
        return scaled(int(result), int(result) * extent.ratio)
    return result


def _memory_usage(call: Call, stage: Stage) -> Any:
    return call.run() * round(stage.extents.row_ratio(call.receiver))


def _arithmetic(call: Call, stage: Stage) -> Any:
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
