"""Describes a training table for the boosters' formulas, and their results for the user."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from memguard.libraries.boosters.formulas import (
    TrainingMemory,
    TrainingTable,
    lightgbm_float_bytes,
    needs_doubles,
)
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.findings import CannotRehearse
from memguard.sizes import format_size
from memguard.values import lazy_pandas as pd
from memguard.values import tables
from memguard.values.tables import Array
from memguard.words import count, quoted

_COLUMNS_SEEN = 96
_ROWS_SEEN = 1024


def some_rows(table: Any, most: int) -> Any:
    rows = (tables.shape_of(table) or (0,))[0]
    if rows <= most:
        return table
    return tables.take_rows(table, np.arange(most, dtype=np.int64) * rows // most)


def only_block(frame: pd.DataFrame) -> Array | None:
    """The one NumPy array that holds all of a frame's values, if there is one."""
    from memguard.libraries.pandas.compat import blocks_of  # It loads pandas.

    blocks = blocks_of(frame)
    return blocks[0] if len(blocks) == 1 and isinstance(blocks[0], np.ndarray) else None


def table_of(data: Any, context: RunContext) -> TrainingTable:
    scaled_shape = context.scaled_shapes.of(data) if tables.is_table(data) else None
    if scaled_shape is None or len(scaled_shape.full) != 2:
        raise CannotRehearse("its training data isn't a table in memory")
    rows, columns = scaled_shape.full
    if tables.is_sparse(data):
        nonzero = scaled_shape.full_cells / max(rows * columns, 1)
        values = min(_distinct(data.tocsr().data[:_ROWS_SEEN]), nonzero * rows / 3 + 1)
        return TrainingTable(rows, columns, (data.dtype.name,), "sparse", (values + 1,), nonzero)
    arrays, dtypes, whole = _columns(data)
    step = math.ceil(scaled_shape.sample[0] / _ROWS_SEEN)
    seen = [
        _numbers(values[::step]) for values in arrays[:: math.ceil(len(arrays) / _COLUMNS_SEEN)]
    ]
    nonzero = float(np.mean([np.count_nonzero(values) / len(values) for values in seen]))
    present = float(np.mean([np.count_nonzero(values == values) / len(values) for values in seen]))
    distinct = [_distinct(values) for values in seen]
    if columns > scaled_shape.sample[1] * 1.01:
        # The columns that the sample lacks are those of a one-hot encoding.
        nonzero *= scaled_shape.sample[1] / columns
        distinct += [2] * min(round(len(seen) * (columns / scaled_shape.sample[1] - 1)), 10_000)
    layout = "array" if whole else "frame"
    return TrainingTable(rows, columns, tuple(dtypes), layout, tuple(distinct), nonzero, present)


def _columns(data: Any) -> tuple[list[Any], list[str], bool]:
    """The columns, their dtypes, and whether a booster can read them where they are."""
    if isinstance(data, np.ndarray):
        return list(np.asarray(data).T), [_plain(data.dtype).name], bool(data.flags.forc)
    from memguard.readers.parts import arrays_of  # It loads pandas.

    if not isinstance(data, pd.DataFrame):
        return arrays_of(some_rows(data, _ROWS_SEEN).to_pandas()), ["float32"], True
    arrays, block = arrays_of(data), only_block(data)
    whole = block is not None and block.dtype.kind == "f" and bool(block.flags.forc)
    return arrays, [_dtype_name(values) for values in arrays], whole


def _plain(dtype: Any) -> np.dtype[Any]:
    plain = getattr(dtype, "numpy_dtype", getattr(dtype, "subtype", dtype))
    return plain if isinstance(plain, np.dtype) and plain.kind in "biuf" else np.dtype(float)


def _dtype_name(values: Any) -> str:
    if isinstance(values, pd.Categorical):
        return "float64" if values.isna().any() else values.codes.dtype.name
    return str(_plain(values.dtype).name)


def _numbers(values: Any) -> Array:
    if values.dtype.kind not in "biuf":
        return np.asarray(pd.factorize(values)[0], float)
    if isinstance(values, np.ndarray):
        return values
    return np.asarray(values.to_numpy(float, na_value=np.nan))


def _distinct(values: Array) -> float:
    """Chao's estimate, from the values that were met once and twice."""
    counts = np.unique(values, return_counts=True)[1]
    once, twice = np.count_nonzero(counts == 1), np.count_nonzero(counts == 2)
    return float(len(counts) + once * (once - 1) / (2 * (twice + 1)))


def building_cause(library: str, table: TrainingTable, need: TrainingMemory, data: Any) -> str:
    shape = f"{count(table.rows)} rows x {count(table.columns)} columns"
    parts = []
    if need.copy:
        width = lightgbm_float_bytes(table) if library == "LightGBM" else 4
        why = _why_doubles(table, data) if width == 8 else ""
        parts.append(f"copies {shape} to float{width * 8} ({format_size(need.copy)}{why})")
    if need.binning > 0.1 * need.building:
        parts.append(f"takes {format_size(need.binning)} to choose the bins")
    if not need.copy:
        parts.append(f"stores {shape} again ({format_size(need.data_set)})")
    return f"{library} {' and '.join(parts)}"


def _why_doubles(table: TrainingTable, data: Any) -> str:
    if not isinstance(data, pd.DataFrame):
        return ""
    pairs = zip(data.columns, table.dtypes, strict=True)
    wide = [label for label, dtype in pairs if needs_doubles(dtype)]
    return f", because of {quoted(wide)}" if len(wide) < len(table.dtypes) / 2 else ""


def training_cause(library: str, table: TrainingTable, need: TrainingMemory) -> str:
    if need.histograms > need.training:
        return (
            f"{library} keeps a histogram of {count(table.columns)} columns for every leaf "
            f"({format_size(need.histograms)})"
        )
    return f"{library} bins {count(table.rows)} rows x {count(table.columns)} columns to train"
