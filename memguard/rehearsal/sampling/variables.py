"""Takes samples of the large variables that a cell can reach. It only reads them."""

from __future__ import annotations

import collections
import itertools
import math
import sys
import types
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from memguard.cells.functions import own_functions_of
from memguard.cells.keys import Labels
from memguard.cells.summary import CellSummary
from memguard.host.pages import resident_share
from memguard.rehearsal.sampling.cohorts import Cohorts, Table
from memguard.rehearsal.sampling.keys import as_column
from memguard.rehearsal.sampling.scale import ALWAYS_WHOLE, Scale, spread_positions
from memguard.rehearsal.sampling.wrappers import cached_columns, selection_of
from memguard.values import lazy_pandas as pd
from memguard.values import tables
from memguard.values.objects import object_bytes
from memguard.values.tables import is_table, shape_of, take_rows

BATCH_ROWS = 1 << 18
# Reading a Python object in a fork copies its page, so fewer of those are read.
MOST_OBJECTS = 600_000
# A smaller array may lie in the heap, whose pages are resident anyway.
_WORTH_PROBING = 32 << 20
_PROBE_ROWS = 2048
_MOST_ITEMS = 300
# What a reader of a file is taken to be, before its length is known.
_ASSUMED_LOAD_ROWS = 200_000


@dataclass(frozen=True)
class Whole:
    """What a rehearsal must know of a value, of which it has only a sample."""

    shape: tuple[int, ...]
    # The share of its pages that have been written to.
    written: float
    # Dropping it frees nothing: it is mapped from a file, or something else holds it too.
    pinned: bool


class Sampler:
    """Chooses the rows for each length in ``scale``, and takes them from each large value.

    ``passes`` keeps what was found in whole columns, for the next run. A value is left out if its
    sample would take more than ``most_bytes``.
    """

    def __init__(
        self,
        summary: CellSummary,
        scale: Scale,
        cohorts: Cohorts,
        passes: dict[Any, Any],
        most_bytes: float = math.inf,
    ) -> None:
        self._most_bytes = most_bytes
        self._summary = summary
        self._scale = scale
        self._cohorts = cohorts
        self._passes = passes

    def samples(self, namespace: dict[str, Any]) -> Iterator[tuple[Any, Any, Whole]]:
        """Each value that is too large to use whole, with its sample, which is taken only then."""
        names = sorted(self._summary.variables)
        holders = collections.Counter(id(namespace[name]) for name in names)
        shared = {id(namespace[name]) for name in names if _is_shared(namespace, name, holders)}
        values = {id(found): found for name in names for found in large_values(namespace[name])}
        self._plan(list(values.values()))
        for key, value in values.items():
            written = _written_share(value)
            if (sample := self._take(value)) is not value:
                pinned = key in shared or tables.is_mapped(value)
                yield value, sample, Whole(shape_of(value) or (), written, pinned)

    def _plan(self, values: list[Any]) -> None:
        """Choose the rows for each length, longest first, and then by their keys."""
        scale = self._scale
        by_length: dict[int, list[Any]] = {}
        for value in values:
            by_length.setdefault(_sampled_length(value), []).append(value)
        scale.longest = _ASSUMED_LOAD_ROWS if self._summary.reads else 0
        sampled = []
        for length, alike in sorted(by_length.items(), reverse=True, key=lambda item: item[0]):
            power = max((shape_of(value) or ()).count(length) for value in alike)
            row_bytes = sum(_bytes_of(value) for value in alike) / max(length, 1) ** power
            rows = scale.rows(length, row_bytes, sharing=1 + len(by_length) // 6, power=power)
            if rows < length and power == 1 and self._summary.keys:
                sampled.append((length, row_bytes))
        # A shorter table may link the key of a longer one to another key.
        for length, row_bytes in reversed(sampled):
            for number, value in enumerate(by_length[length]):
                table = _as_table(value, (length, number), row_bytes, self._summary.keys)
                if table and self._cohorts.choose(table, scale, self._passes):
                    break

    def _take(self, value: Any) -> Any:
        shape, chosen = shape_of(value) or (), {}
        for axis, length in enumerate(shape if isinstance(value, np.ndarray) else shape[:1]):
            sampled = length == _sampled_length(value) or (axis == 0 and length > ALWAYS_WHOLE / 8)
            if sampled and (self._scale.known_rows(length) or length) < length:
                chosen[axis] = self._scale.positions(length)
        table = tables.table_type(value)
        share = math.prod(len(positions) / shape[axis] for axis, positions in chosen.items())
        if (
            not chosen
            or _bytes_of(value) * max(share, bool(table and table.copies_all_to_take(value)))
            > self._most_bytes
        ):
            return value
        return (
            tables.take_along(value, chosen)
            if chosen.keys() != {0}
            else take_rows(value, chosen[0])
        )


def rows_of(value: Any, rows: slice, labels: Sequence[Any]) -> Any:
    """Some neighbouring rows of a value, with only those of its columns that are named."""
    table = tables.table_type(value)
    return table.part(value, rows, labels) if table else value[rows]


def grouping_of(grouped: Any) -> tuple[Any, ...] | None:
    """The arguments for ``regroup``, if this is a frame's groupby by the names of columns."""
    if not isinstance(grouped, pd.GroupBy) or not isinstance(grouped.obj, pd.DataFrame):
        return None
    keys = grouped.keys if isinstance(grouped.keys, list) else [grouped.keys]
    if not all(type(key) is str for key in keys):
        return None
    options = {name: getattr(grouped, name) for name in ("as_index", "sort", "observed", "dropna")}
    return grouped.obj, grouped.keys, options, selection_of(grouped)


def regroup(frame: Any, keys: Any, options: dict[str, Any], selection: Any) -> Any:
    grouped = frame.groupby(keys, **options)
    return grouped if selection is None else grouped[selection]


def columns_of(table: Any, wanted: Sequence[Any] | None = None) -> pd.DataFrame | None:
    """A table's columns, and the levels of its index, as a frame."""
    kind = tables.table_type(table)
    if kind and (frame := kind.as_frame(table)) is not None:
        if frame is not table:
            return frame
        columns = table
    elif (column := as_column(table)) is not None:
        columns = column.to_frame(0 if column.name is None else column.name)
    else:
        return None
    index = columns.index
    if isinstance(index, pd.RangeIndex) or (wanted and all(label in columns for label in wanted)):
        return columns
    columns = columns.copy(deep=False)
    for level, name in enumerate(index.names):
        label = f"<level {level}>" if name is None else name
        if label not in columns and not isinstance(columns.columns, pd.MultiIndex):
            columns[label] = index.get_level_values(level)
    return columns


def _as_table(value: Any, name: Any, row_bytes: float, keys: list[Labels]) -> Table | None:
    """A frame or a Series, with the columns of these keys; None for any other value."""
    if not isinstance(value, pd.DataFrame | pd.Series):
        return None
    labels = list({label for key in keys for label in key})
    positions = spread_positions(len(value), min(len(value), _PROBE_ROWS))
    if isinstance(value, pd.Series):
        probe = columns_of(take_rows(value, positions))
    else:
        # Column by column, so that neither other columns nor other rows are copied.
        probe = columns_of(pd.DataFrame(index=value.index.take(positions)))
        plain = value.columns.is_unique and value.columns.nlevels == 1
        for label in labels:
            if probe is not None and plain and label in value.columns:
                probe[label] = take_rows(value[label], positions).array
    if probe is None:
        return None

    def batches(labels: Sequence[Any]) -> Iterator[list[pd.Series]] | None:
        starts = range(0, len(value), BATCH_ROWS)
        rows = (rows_of(value, slice(start, start + BATCH_ROWS), labels) for start in starts)
        parts = (columns_of(part, labels) for part in rows)
        columns = ([part[label] for label in labels] for part in parts if part is not None)
        first = next(columns)
        objects = sum(map(_objects_in, first)) * len(starts)
        return None if objects > 2 * MOST_OBJECTS else itertools.chain([first], columns)

    return Table(name, len(value), row_bytes, probe, batches)


def _objects_in(column: pd.Series) -> int:
    """The number of distinct Python objects in a column."""
    if column.dtype != object:
        return 0
    return len(pd.unique(np.frombuffer(column.to_numpy().tobytes(), np.uintp)))


def _written_share(value: Any) -> float:
    """The share of an array that is resident: an earlier cell's `np.zeros` may be unfilled."""
    plain = type(value) is np.ndarray and value.flags.owndata and value.nbytes > _WORTH_PROBING
    return resident_share(value.ctypes.data, value.nbytes) if plain else 1


def _is_long_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) > _MOST_ITEMS


def parts_of(value: Any, depth: int) -> dict[Any, Any]:
    """What a small container, or an object of the user's own class, holds."""
    if depth >= 3:
        return {}
    if isinstance(value, list | tuple | dict):
        if len(value) > _MOST_ITEMS:
            return {}
        return dict(value) if isinstance(value, dict) else dict(enumerate(value))
    own = type(value) is types.SimpleNamespace or type(value).__module__ == "__main__"
    own = own or (not isinstance(value, type | types.FunctionType) and any(own_functions_of(value)))
    return (
        dict(getattr(value, "__dict__", {}))
        if own and not callable(getattr(value, "__get__", None))
        else {}
    )


def large_values(value: Any, depth: int = 0) -> Iterator[Any]:
    if is_table(value) or _is_long_sequence(value):
        if shape_of(value):
            yield value
    elif isinstance(value, pd.GroupBy):
        yield from large_values(value.obj) if grouping_of(value) else ()
    else:
        for part in parts_of(value, depth).values():
            yield from large_values(part, depth + 1)


def _sampled_length(value: Any) -> int:
    return (shape_of(value) or (0,))[tables.long_axis(value)]


def _bytes_of(value: Any) -> float:
    if is_table(value):
        return tables.shallow_bytes(value)
    return object_bytes(list(value[:8])) / 8 * len(value) + sys.getsizeof(value)


def _is_shared(namespace: dict[str, Any], name: str, holders: collections.Counter[int]) -> bool:
    """Whether `Out`, another variable or a view would keep a variable's memory alive."""
    if not is_table(namespace[name]):
        return False
    if sys.getrefcount(namespace[name]) - 1 > holders[id(namespace[name])]:
        return True
    value = namespace[name]
    if isinstance(value, np.ndarray):
        return value.base is not None and sys.getrefcount(value.base) > 2
    cached = cached_columns(value)
    views: collections.Counter[int] = collections.Counter()
    owners = {}
    for table in (value, *cached):
        for part in tables.arrays_in(table):
            owner = tables.owner_of(part)
            if table is value or part is not owner:
                views[id(owner)] += 1
                owners[id(owner)] = owner
    part = owner = None  # type: ignore[assignment]
    held = sum(
        owners[key].nbytes for key in owners if sys.getrefcount(owners[key]) - 2 > views[key]
    )
    return bool(held > tables.shallow_bytes(value) / 2)
