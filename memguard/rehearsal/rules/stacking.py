"""Rules for reshaping and splitting tables, and for joining them end to end."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.details import LostCategories
from memguard.rehearsal.model.scaled_numbers import SCALED, at_full_size
from memguard.rehearsal.rules.positions import scale_slice
from memguard.values import lazy_pandas as pd
from memguard.values.tables import is_table, shape_of

_NEW_SHAPE = ("shape", "newshape", "new_shape")


def _reshape(call: Call, context: RunContext) -> Any:
    method = call.receiver is not None
    values = call.receiver if method else call.first_argument()
    scaled_shape = context.scaled_shapes.of(values)
    given = call.args if method else (call.argument(_NEW_SHAPE),)
    if scaled_shape is None or not scaled_shape.scaled or not given:
        return PASS
    shape = list(given[0]) if np.iterable(given[0]) else list(given)
    known = math.prod(at_full_size(length) for length in shape if length != -1)
    full = tuple(
        scaled_shape.full_cells / known if length == -1 else at_full_size(length)
        for length in shape
    )
    for place, length in enumerate(shape):
        if type(length) not in SCALED and length != -1:
            shape[place] = next((n for n, real in scaled_shape.axes() if real == length), length)
    rest = math.prod(length for length in shape if length != -1)
    if (scaled_shape.cells % rest if -1 in shape else scaled_shape.cells != rest) or not rest:
        # The lengths don't divide the sample. The longest gives way, and the values are cut to fit.
        shape = [round(length) for length in full]
        for axis in sorted(range(len(shape)), key=lambda axis: -shape[axis]):
            shape[axis] = max(
                1, min(shape[axis], int(scaled_shape.cells * shape[axis] // math.prod(shape)))
            )
        return SizeOverride(lambda: values.reshape(-1)[: math.prod(shape)].reshape(shape), full)
    order = call.kwargs.get("order", "C")
    return SizeOverride(
        lambda: np.reshape(values, [int(length) for length in shape], order=order), full
    )


def _split(call: Call, context: RunContext) -> Any:
    values = call.first_argument()
    scaled_shape = context.scaled_shapes.of(values)
    places = call.optional_argument("indices_or_sections")
    if scaled_shape is None or not scaled_shape.scaled or call.optional_argument("axis", 0) != 0:
        return PASS
    if np.iterable(places):
        places = [
            scale_slice(slice(None, place), scaled_shape.sample[0], scaled_shape.full[0])[0].stop
            for place in places
        ]
    elif at_full_size(places) > scaled_shape.sample[0]:
        return PASS
    places = at_full_size(places)
    return SizeOverride(
        lambda: np.array_split(values, places), lambda part: (len(part) * scaled_shape.row_ratio,)
    )


def _join_rows(call: Call, context: RunContext) -> Any:
    """Size a concatenation: along the axis that is joined, the real lengths add up."""
    parts = call.first_argument()
    if call.name == "append" and call.library == "numpy":
        parts = parts, call.argument(("values", "b"))
    tables = (
        [part for part in (parts.values() if isinstance(parts, dict) else parts) if shape_of(part)]
        if isinstance(parts, list | tuple | dict)
        else []
    )
    scaled_shapes = [
        scaled_shape for table in tables if (scaled_shape := context.scaled_shapes.of(table))
    ]
    listed = context.scaled_shapes.row_ratio(parts)
    if not scaled_shapes or (
        listed == 1 and not any(scaled_shape.scaled for scaled_shape in scaled_shapes)
    ):
        return PASS
    flat = all(len(scaled_shape.sample) == 1 for scaled_shape in scaled_shapes)
    default = {"hstack": 0 if flat else 1, "column_stack": 1, "append": None}.get(call.name, 0)
    axis = call.optional_argument("axis", default)
    axis = int(axis == "columns") if isinstance(axis, str) else axis
    if axis is None:
        return SizeOverride(
            shape=(sum(scaled_shape.full_cells for scaled_shape in scaled_shapes) * listed,)
        )

    def shape(result: Any) -> tuple[float | None, ...]:
        lengths: list[float | None] = [None] * len(shape_of(result) or ())
        along = axis % len(lengths)
        lengths[along] = listed * sum(
            e.full[along]
            if len(e.full) == len(lengths) or (call.library == "pandas" and along == 0)
            else 1
            for e in scaled_shapes
        )
        if (
            along
            and hasattr(result, "iloc")
            and len(result) > max(e.sample[0] for e in scaled_shapes)
        ):
            # Aligned on an index: samples share fewer labels than the real tables do.
            lengths[0] = max(scaled_shape.full[0] for scaled_shape in scaled_shapes)
        return tuple(lengths)

    rows = sum(scaled_shape.full[0] for scaled_shape in scaled_shapes) * listed
    cause = (
        f"copies {round(len(tables) * listed):,} pieces, {round(rows):,} rows in all, while they "
        "are still held"
    )
    override = SizeOverride(shape=shape, cause=cause if axis == 0 else "")
    if axis == 0 and call.library == "pandas" and (lost := _lost_categories(tables)):
        override.details.append(LostCategories(lost))
    result = context.measure(call, override)
    if axis == 0 and isinstance(result, pd.DataFrame) and listed == 1:
        context.keys.stack(tables, result, round(rows))
    return result


def _lost_categories(parts: list[Any]) -> list[str]:
    """The columns that are categorical in every frame, but whose categories differ."""
    if not all(isinstance(part, pd.DataFrame) and part.columns.is_unique for part in parts):
        return []
    first = parts[0].dtypes.items()
    labels = [c for c, dtype in first if type(c) is str and isinstance(dtype, pd.CategoricalDtype)]
    dtypes = {c: [part[c].dtype if c in part else None for part in parts] for c in labels}
    return [
        label
        for label, each in dtypes.items()
        if all(isinstance(dtype, pd.CategoricalDtype) and not dtype.ordered for dtype in each)
        and any(dtype != each[0] for dtype in each)
    ]


def _stack(call: Call, context: RunContext) -> Any:
    """Give an array that is made of a list an entry for each item of the real list."""
    parts = call.args[0] if call.args else None
    if type(parts) is not list or (ratio := context.scaled_shapes.row_ratio(parts)) == 1:
        return PASS
    axis = {"stack": call.optional_argument("axis", 0), "dstack": -1}.get(call.name, 0)

    def shape(result: Any) -> tuple[float | None, ...]:
        along = axis % result.ndim
        return (*(None,) * along, result.shape[along] * ratio)

    # Arrays are copied straight in, with a little bookkeeping for each.
    return SizeOverride(shape=shape, ratio=ratio if parts and is_table(parts[0]) else None)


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
