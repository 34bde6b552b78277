"""Reshaping, splitting and joining tables end to end."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import is_table, shape_of
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.numbers import SCALED, at_full_size
from memguard.rehearsal.rules.positions import scale_slice
from memguard.rehearsal.stage import Stage

_KEYED = {"merge", "join", "groupby", "get_dummies", "pivot", "pivot_table", "crosstab", "resample"}


def _reshape(call: Call, stage: Stage) -> Any:
    method = call.receiver is not None
    values = call.receiver if method else call.args[0]
    extent = stage.extents.of(values)
    given = call.args if method else (call.argument(1, "shape", call.kwargs.get("newshape")),)
    shape = list(given[0]) if isinstance(given[0], tuple | list) else list(given)
    if extent is None or not extent.scaled:
        return PASS
    known = math.prod(at_full_size(length) for length in shape if length != -1)
    full = tuple(
        extent.full_cells / known if length == -1 else at_full_size(length) for length in shape
    )
    for place, length in enumerate(shape):
        if type(length) not in SCALED and length != -1:
            shape[place] = next((n for n, real in extent.axes() if real == length), length)
    rest = math.prod(length for length in shape if length != -1)
    if (extent.cells % rest if -1 in shape else extent.cells != rest) or not rest:
        # The lengths don't divide the sample. The longest gives way, and the values are cut to fit.
        shape = [round(length) for length in full]
        for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
            shape[axis] = max(
                1, min(shape[axis], int(extent.cells * shape[axis] // math.prod(shape)))
            )
        return Ruling(lambda: values.reshape(-1)[: math.prod(shape)].reshape(shape), full)
    order = call.kwargs.get("order", "C")
    return Ruling(lambda: np.reshape(values, [int(length) for length in shape], order=order), full)


def _split(call: Call, stage: Stage) -> Any:
    extent = stage.extents.of(call.args[0])
    places = call.argument(1, "indices_or_sections")
    if extent is None or not extent.scaled or call.argument(2, "axis", 0) != 0:
        return PASS
    if isinstance(places, list):
        places = [
            scale_slice(slice(None, place), extent.sample[0], extent.full[0])[0].stop
            for place in places
        ]
    elif at_full_size(places) > extent.sample[0]:
        return PASS
    places = at_full_size(places)
    return Ruling(
        lambda: np.array_split(call.args[0], places), lambda part: (len(part) * extent.row_ratio,)
    )


def _join_rows(call: Call, stage: Stage) -> Any:
    """Along the axis that is joined, the lengths add up."""
    parts = call.argument(0, "objs", call.kwargs.get("arrays"))
    if call.name == "append" and call.library == "numpy":
        parts = call.args[:2]
    tables = (
        [part for part in (parts.values() if isinstance(parts, dict) else parts) if shape_of(part)]
        if isinstance(parts, list | tuple | dict)
        else []
    )
    extents = [extent for table in tables if (extent := stage.extents.of(table))]
    listed = stage.extents.row_ratio(parts)
    if not extents or (listed == 1 and not any(extent.scaled for extent in extents)):
        return PASS
    flat = all(len(extent.sample) == 1 for extent in extents)
    default = {"hstack": 0 if flat else 1, "column_stack": 1, "append": None}.get(call.name, 0)
    axis = call.kwargs.get(
        "axis", call.args[1] if call.name == "concatenate" and len(call.args) > 1 else default
    )
    axis = int(axis == "columns") if isinstance(axis, str) else axis
    if axis is None:
        return Ruling(shape=(sum(extent.full_cells for extent in extents) * listed,))

    def shape(result: Any) -> tuple[float | None, ...]:
        lengths: list[float | None] = [None] * len(shape_of(result) or ())
        along = axis % len(lengths)
        lengths[along] = listed * sum(
            e.full[along]
            if len(e.full) == len(lengths) or (call.library == "pandas" and along == 0)
            else 1
            for e in extents
        )
        if along and hasattr(result, "iloc") and len(result) > max(e.sample[0] for e in extents):
            # Aligned on an index: samples share fewer labels than the real tables do.
            lengths[0] = max(extent.full[0] for extent in extents)
        return tuple(lengths)

    rows = sum(extent.full[0] for extent in extents) * listed
    cause = (
        f"copies {round(len(tables) * listed):,} pieces, {round(rows):,} rows in all, while they "
        "are still held"
    )
    ruling = Ruling(shape=shape, cause=cause if axis == 0 else "")
    result = stage.measure(call, ruling)
    if axis == 0 and isinstance(result, pd.DataFrame) and listed == 1 and stage.words & _KEYED:
        stage.keys.stack(tables, result, round(rows))
    return result


def _stack(call: Call, stage: Stage) -> Any:
    """The new axis has an entry for each item of the real list."""
    parts = call.args[0] if call.args else None
    if type(parts) is not list or (ratio := stage.extents.row_ratio(parts)) == 1:
        return PASS
    axis = {"stack": call.argument(1, "axis", 0), "dstack": -1}.get(call.name, 0)

    def shape(result: Any) -> tuple[float | None, ...]:
        along = axis % result.ndim
        return (*(None,) * along, result.shape[along] * ratio)

    # Arrays are copied straight in, with a little bookkeeping for each.
    return Ruling(shape=shape, ratio=ratio if parts and is_table(parts[0]) else None)


RULES: Rules = [
    ("numpy pandas", "stack dstack array asarray DataFrame Series", _stack),
    ("numpy", "reshape", _reshape),
    ("numpy", "split array_split", _split),
    (
        "numpy pandas pyarrow scipy",
        "concat concatenate vstack hstack column_stack append concat_tables",
        _join_rows,
    ),
]
