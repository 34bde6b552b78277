"""The resident size of a full frame, column by column, from a sample of its rows."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from memguard.sources.runs import RUNS, spread
from memguard.values.objects import deep_bytes

_OBJECTS_MEASURED = 256


@dataclass(frozen=True)
class Footprint:
    """One column at full size."""

    name: Any
    dtype: Any
    # The column's own buffers, in which a Python object is a pointer.
    array: float
    # Python objects, or a category's values, and how many of them there are.
    objects: float = 0
    distinct: float = 0
    is_arrow: bool = False
    is_index: bool = False
    # Whether it has plain Python strings, which a reader may share.
    holds_text: bool = False

    @property
    def total(self) -> float:
        return self.array + self.objects


def distinct_count(keys: Any, rows: float) -> float:
    """How many distinct values ``rows`` rows hold, given those of a sample of runs.

    This is Chao's estimate from the values met in just one run and in just two. Counting runs and
    not rows keeps a sorted column, whose neighbours repeat, from looking as if it had few values.
    """
    codes, values = pd.factorize(keys, use_na_sentinel=False)
    if rows <= len(codes):
        windows = np.array_split(codes, max(1, round(len(codes) / max(rows, 1))))
        return float(np.mean([len(np.unique(window)) for window in spread(windows, 4)]))
    runs = np.arange(len(codes), dtype=np.int64) * RUNS // max(len(codes), 1)
    seen_in = np.bincount(np.unique(codes * RUNS + runs) // RUNS)
    once, twice = int((seen_in == 1).sum()), int((seen_in == 2).sum())
    if not once:
        return float(len(values))
    growth = rows / len(codes) - 1
    if not twice:
        return len(values) + once * growth
    unseen = once * once / (2 * twice)
    return float(len(values) + unseen * -np.expm1(-growth * once / unseen))


def _python_objects(values: Any, rows: int, window: int) -> tuple[float, float]:
    """The count and bytes of the objects. Identity shows which of them the reader shares."""
    identities = np.fromiter(map(id, values), np.int64, len(values))
    count = distinct_count(identities, window) * rows / window
    _, first, repeats = np.unique(identities, return_index=True, return_counts=True)
    # The objects yet to be met are like the rare ones in the sample, not like the common ones.
    rare = first[repeats == 1] if count > 2 * len(first) and (repeats == 1).any() else first
    measured = spread(np.sort(rare).tolist(), _OBJECTS_MEASURED)
    seen: set[int] = set()
    return count, count * sum(deep_bytes(values[at], seen) for at in measured) / len(measured)


def _column(name: Any, values: Any, rows: int, window: int, all_categories: bool) -> Footprint:
    dtype, scale = values.dtype, rows / len(values)
    if isinstance(dtype, pd.CategoricalDtype):
        codes, known = values.array.codes, len(dtype.categories)
        count = known if all_categories else max(known, distinct_count(codes, rows))
        each = dtype.categories.memory_usage(deep=True) / max(known, 1)
        width = max(codes.itemsize, np.min_scalar_type(-int(count) - 1).itemsize)
        return Footprint(name, dtype, rows * width, count * each, count)
    storage = getattr(dtype, "storage", None)
    if dtype == np.dtype(object) or storage == "python":
        objects = np.asarray(values.array)
        count, size = _python_objects(objects, rows, window)
        text = any(isinstance(value, str | bytes) for value in objects[:: len(objects) // 64 + 1])
        return Footprint(name, dtype, rows * 8, size, count, holds_text=text and storage is None)
    return Footprint(name, dtype, values.array.nbytes * scale, is_arrow=storage is not None)


def footprints(
    sample: Any, rows: int, *, shared_within: int | None = None, all_categories: bool = False
) -> list[Footprint]:
    """The columns and index levels of ``sample`` at ``rows`` rows.

    A reader that shares equal strings only within pieces of the file gives their length as
    ``shared_within``. ``all_categories`` says that the sample's categories are complete.
    """
    if not len(sample) or not rows:
        return []
    frame = sample.to_frame() if isinstance(sample, pd.Series) else sample
    window = min(rows, shared_within or sys.maxsize)
    levels = range(0 if isinstance(frame.index, pd.RangeIndex) else frame.index.nlevels)
    index = [
        replace(_column(level.name, level, rows, window, all_categories), is_index=True)
        for level in map(frame.index.get_level_values, levels)
    ]
    # A wide frame is mostly numbers, and those need no look at their values.
    columns = [
        Footprint(name, dtype, rows * dtype.itemsize)
        if isinstance(dtype, np.dtype) and not dtype.hasobject
        else _column(name, frame.iloc[:, at], rows, window, all_categories)
        for at, (name, dtype) in enumerate(frame.dtypes.items())
    ]
    return columns + index


def total_bytes(columns: Sequence[Footprint]) -> int:
    return int(sum(column.total for column in columns))
