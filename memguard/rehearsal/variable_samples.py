"""Puts samples in the place of variables, and counts each as the whole that it stands for."""

from __future__ import annotations

import copy
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.sampling.shapes import ScaledShape
from memguard.rehearsal.sampling.variables import (
    BATCH_ROWS,
    MOST_OBJECTS,
    Whole,
    columns_of,
    grouping_of,
    parts_of,
    regroup,
)
from memguard.values import lazy_pandas as pd
from memguard.values import tables

# A batch of long texts has fewer rows, since hashing makes an object of each.
_BATCH_BYTES = 8_000_000

# Gives those rows of the whole value, in one or more parts, with the named columns.
ReadRows = Callable[[slice, Sequence[Any]], Iterable[Any]]


def adopt(sample: Any, whole: Whole, read: ReadRows | None, context: RunContext) -> None:
    """Count a sample, which must have just been made, as the whole that it stands for."""
    extent = ScaledShape(tables.shape_of(sample) or (), whole.shape)
    context.scaled_shapes.remember(sample, extent)
    context.ledger.add(sample, extent, untouched=whole.written < 1)
    context.ledger.touch(sample, ByteRange.within(whole.written))
    context.ledger.close_pool(extent.row_ratio)
    if whole.pinned:
        context.pinned.append(sample)
    if read is None:
        return
    add_origin = functools.partial(_add_origin, whole.shape[0], read, context)
    if "pandas" not in sys.modules and type(sample) in (np.ndarray, list):
        if math.prod(whole.shape[1:]) == 1:
            context.keys.postpone(functools.partial(add_origin, sample.copy()))
    elif extent.sample[1:] == whole.shape[1:]:
        add_origin(sample)


def with_samples(value: Any, samples: dict[int, Any], depth: int = 0) -> Any:
    """The value, or a copy that holds samples. ``samples`` has them by the id of the whole."""
    if id(value) in samples:
        return samples[id(value)]
    if grouping := grouping_of(value):
        changed = regroup(with_samples(grouping[0], samples), *grouping[1:])
    else:
        parts = parts_of(value, depth)
        inner = {key: with_samples(part, samples, depth + 1) for key, part in parts.items()}
        if all(inner[key] is part for key, part in parts.items()):
            return value
        if isinstance(value, tuple):
            changed = getattr(value, "_make", tuple)(inner.values())
        else:
            changed = copy.copy(value)
            held = changed if isinstance(value, list | dict) else vars(changed)
            for key, sample in inner.items():
                held[key] = sample
    samples[id(value)] = changed
    return changed


def _add_origin(length: int, read: ReadRows, context: RunContext, sample: Any) -> None:
    columns = columns_of(sample)
    if columns is None:
        return
    dtypes = dict(zip(columns.columns, columns.dtypes, strict=True))
    text_bytes = {
        label: columns.iloc[:, place].array.nbytes / max(len(columns), 1)
        for place, (label, dtype) in enumerate(zip(columns.columns, columns.dtypes, strict=True))
        if getattr(dtype, "storage", "") == "pyarrow"
    }

    def batches(labels: Sequence[Any]) -> Iterator[list[pd.Series]]:
        row_bytes = sum(text_bytes.get(label, 0) for label in labels)
        size = max(1, min(BATCH_ROWS, int(_BATCH_BYTES / max(row_bytes, 1))))
        starts = list(range(0, length, size))
        if any(pd.api.types.is_object_dtype(dtypes[label]) for label in labels):
            starts = starts[:: math.ceil(length / MOST_OBJECTS)]
        # In a scattered order, so that a pass that is cut short has seen all parts.
        for start in sorted(starts, key=lambda start: start / size * 0.618 % 1):
            for rows in read(slice(start, min(start + size, length)), labels):
                part = columns_of(rows, labels)
                yield [part[label] for label in labels]  # type: ignore[index]

    context.keys.add_origin(columns, length, batches)
