"""A ``dtype`` map for a read or a frame, proved on every row of it."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd

from memguard.readers.calls import quiet
from memguard.readers.chunking import streams_of
from memguard.readers.narrow_types import ValueRange, check_bits, name_of, numbers_in
from memguard.readers.parquet_stream import ParquetStream
from memguard.readers.parts import Dtype, arrays_of
from memguard.readers.streams import Stream
from memguard.readers.whole_tables import PARQUET_FAILURES, reads_in

_FIRST_ROWS = 1000


class _ColumnsSeen:
    """The dtypes that each column has had, and the extent of its values."""

    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.dtypes: dict[Hashable, set[Dtype]] = defaultdict(set)
        self.extents: dict[Hashable, ValueRange] = defaultdict(ValueRange)
        self.unproved: set[Hashable] = set()

    def is_late(self) -> bool:
        return time.monotonic() > self.deadline


def narrow_dtypes(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    min_bits: int = 32,
    seconds: float | None = None,
) -> dict[Hashable, str]:
    """Narrower dtypes that keep every value, for a read or ``read_many`` of CSV or Parquet.

    Holds only what is proved within ``seconds``: Parquet's integers by their statistics, and the
    rest by reading whole columns. Columns that the call gives a dtype or a converter are left out.
    """
    check_bits(min_bits)
    evidence = _ColumnsSeen(time.monotonic() + (math.inf if seconds is None else seconds))
    try:
        reader, sources, options = reads_in(function, args, kwargs)
        paths = list(sources)
        options = {k: v for k, v in options.items() if k not in ("chunksize", "iterator")}
        given = [options.get("dtype") or {}, options.get("converters") or {}]
        by_name = all(type(one) is dict and all(isinstance(k, str) for k in one) for one in given)
        if reader not in (pd.read_csv, pd.read_table, pd.read_parquet) or not by_name:
            return {}
        if any(hasattr(path, "read") for path in paths):  # Reading would use it up.
            return {}
        with quiet():
            held = [_examine(s, evidence) for s in streams_of(paths, None, reader, options, None)]
    except (*PARQUET_FAILURES, TimeoutError):
        return {}
    narrowed = {}
    for label, extent in evidence.extents.items():
        dtypes = evidence.dtypes[label]
        if label in evidence.unproved or any(label in one for one in given):
            continue
        # pandas gives the dtype of "a" to a repeated "a" too, which it calls "a.1".
        if f"{label}.1" in evidence.dtypes or not all(numbers_in(d) is not None for d in dtypes):
            continue
        if not all(label in labels for labels in held):
            dtypes = {*dtypes, np.dtype(np.float64)}  # It is null in the files that lack it.
        if len(dtypes) > 1 and not all(isinstance(dtype, np.dtype) for dtype in dtypes):
            continue
        dtype = np.result_type(*dtypes) if len(dtypes) > 1 else next(iter(dtypes))
        if dtype.kind == "f" and any(one.kind in "iu" for one in dtypes):
            extent.exact_in_float32 &= max(-extent.low, extent.high) <= 2**24
        if (narrow := extent.narrowest(dtype, min_bits=min_bits)) != dtype:
            narrowed[label] = name_of(narrow)
    return narrowed


def narrow_dtypes_of(
    frame: pd.DataFrame, labels: Collection[Hashable], seconds: float
) -> dict[Hashable, str]:
    """The 32-bit dtypes that keep every value of these columns, as far as ``seconds`` allow."""
    deadline = time.monotonic() + seconds
    narrowed = {}
    for label, values in zip(frame.columns, arrays_of(frame), strict=True):
        if label in labels and numbers_in(values.dtype) is not None and time.monotonic() < deadline:
            extent = ValueRange()
            # Most columns of floats are ruled out by their first rows.
            extent.cover(values[:_FIRST_ROWS])
            if extent.narrowest(values.dtype) != values.dtype:
                extent.cover(values)
            if (narrow := extent.narrowest(values.dtype)) != values.dtype:
                narrowed[label] = name_of(narrow)
    return narrowed


def _examine(stream: Stream, evidence: _ColumnsSeen) -> set[Hashable]:
    """Add one file to the evidence, and give its columns."""
    if isinstance(stream, ParquetStream):
        _examine_parquet(stream, evidence)
        return set(stream.plan.template.columns)
    with closing(stream.frames()) as frames:
        for frame in frames:
            if evidence.is_late():
                raise TimeoutError
            for label, values in zip(frame.columns, arrays_of(frame), strict=True):
                if len(values):
                    evidence.dtypes[label].add(values.dtype)
                if numbers_in(values.dtype) is not None:
                    evidence.extents[label].cover(values)
    return set(frame.columns)


def _examine_parquet(stream: ParquetStream, evidence: _ColumnsSeen) -> None:
    plan = stream.plan
    unread = {}
    for name, (label, dtype) in zip(plan.fields, plan.template.dtypes.items(), strict=True):
        evidence.dtypes[label].add(dtype)
        stored = numbers_in(dtype)
        if stored is None or stored == np.float32:
            # Floats that are narrow already have no bounds here, so nothing joined to them has.
            evidence.unproved.add(label)
        elif stored.kind in "iu" and (bounds := plan.stated_bounds(name)) is not None:
            evidence.extents[label].widen(*bounds)
        else:
            unread[name] = label
    if unread and not evidence.is_late():
        plan.apply_filters()
    for name, label in unread.items():
        extent = evidence.extents[label]
        for table in () if evidence.is_late() else stream.tables([name]):
            (values,) = arrays_of(plan.to_pandas(table))
            evidence.dtypes[label].add(values.dtype)
            extent.cover(values)
            if evidence.is_late() or not extent.exact_in_float32:
                break
        if evidence.is_late():
            evidence.unproved.add(label)
