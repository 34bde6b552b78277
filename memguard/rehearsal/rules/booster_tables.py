"""A training table as the boosters' formulas take it, and the words for what they find."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from memguard.rehearsal import anatomy
from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import Array
from memguard.rehearsal.boosters import Need, Table, lightgbm_float_bytes, needs_doubles
from memguard.rehearsal.findings import Halt
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, quoted
from memguard.sizes import format_size

_COLUMNS_SEEN = 96
_ROWS_SEEN = 1024


def some_rows(table: Any, most: int) -> Any:
    rows = (anatomy.shape_of(table) or (0,))[0]
    if rows <= most:
        return table
    return anatomy.take_rows(table, np.arange(most) * rows // most)


def table_of(data: Any, stage: Stage) -> Table:
    extent = stage.extents.of(data) if anatomy.is_table(data) else None
    if extent is None or len(extent.full) != 2:
        raise Halt("its training data isn't a table in memory")
    rows, columns = extent.full
    if anatomy.is_sparse(data):
        nonzero = extent.full_cells / max(rows * columns, 1)
        values = min(_distinct(data.tocsr().data[:_ROWS_SEEN]), nonzero * rows / 3 + 1)
        return Table(rows, columns, (data.dtype.name,), "sparse", (values + 1,), nonzero)
    arrays, dtypes, whole = _columns(data)
    step = math.ceil(extent.sample[0] / _ROWS_SEEN)
    seen = [
        _numbers(values[::step]) for values in arrays[:: math.ceil(len(arrays) / _COLUMNS_SEEN)]
    ]
    nonzero = float(np.mean([np.count_nonzero(values) / len(values) for values in seen]))
    present = float(np.mean([np.count_nonzero(values == values) / len(values) for values in seen]))
    distinct = [_distinct(values) for values in seen]
    if columns > extent.sample[1] * 1.01:
        # The columns that the sample lacks are those of a one-hot encoding.
        nonzero *= extent.sample[1] / columns
        distinct += [2] * min(round(len(seen) * (columns / extent.sample[1] - 1)), 10_000)
    layout = "array" if whole else "frame"
    return Table(rows, columns, tuple(dtypes), layout, tuple(distinct), nonzero, present)


def _columns(data: Any) -> tuple[list[Any], list[str], bool]:
    """The columns, their dtypes, and whether a booster can read them where they are."""
    if isinstance(data, np.ndarray):
        return list(np.asarray(data).T), [_plain(data.dtype).name], bool(data.flags.forc)
    from memguard.lean.parts import arrays_of  # It loads pandas.

    if not isinstance(data, pd.DataFrame):
        return arrays_of(some_rows(data, _ROWS_SEEN).to_pandas()), ["float32"], True
    arrays, first = arrays_of(data), data._mgr.blocks[0].values
    one_block = len(data._mgr.blocks) == 1 and isinstance(first, np.ndarray)
    whole = one_block and first.dtype.kind == "f" and first.flags.forc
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


def building_cause(library: str, table: Table, need: Need, data: Any) -> str:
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


def _why_doubles(table: Table, data: Any) -> str:
    if not isinstance(data, pd.DataFrame):
        return ""
    pairs = zip(data.columns, table.dtypes, strict=True)
    wide = [label for label, dtype in pairs if needs_doubles(dtype)]
    return f", because of {quoted(wide)}" if len(wide) < len(table.dtypes) / 2 else ""


def training_cause(library: str, table: Table, need: Need) -> str:
    if need.histograms > need.training:
        return (
            f"{library} keeps a histogram of {count(table.columns)} columns for every leaf "
            f"({format_size(need.histograms)})"
        )
    return f"{library} bins {count(table.rows)} rows x {count(table.columns)} columns to train"
