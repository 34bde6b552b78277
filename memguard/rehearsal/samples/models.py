"""Replaces the large variables that a cell can reach by scale models."""

from __future__ import annotations

import collections
import copy
import functools
import math
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from memguard.host.pages import resident_share
from memguard.rehearsal import anatomy
from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.accounts.heap import LARGEST_IN_HEAP
from memguard.rehearsal.anatomy import is_table, shape_of, take_rows
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.functions import own_functions_of
from memguard.rehearsal.look import Look
from memguard.rehearsal.samples.extents import Extent
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.samples.scale import ALWAYS_WHOLE
from memguard.rehearsal.samples.tally import hash_rows
from memguard.rehearsal.stage import Stage

_BATCH_ROWS = 1 << 18
# Reading a Python object in a fork copies its page, so fewer of those are read.
_MOST_OBJECTS = 600_000
_FEWEST_GROUPS = 24
_MOST_ITEMS = 300
# What a reader of a file is taken to be, before its length is known.
_ASSUMED_LOAD_ROWS = 200_000


class Modeller:
    def __init__(self, stage: Stage, look: Look) -> None:
        self._stage = stage
        self._look = look
        self._models: dict[int, Any] = {}
        # Models of values that something else also holds, so that dropping them frees nothing.
        self.pinned: list[Any] = []

    def model_variables(self, namespace: dict[str, Any]) -> dict[str, Any]:
        """The variables that have a scale model, or hold something that has."""
        names = sorted(self._look.variables)
        holders = collections.Counter(id(namespace[name]) for name in names)
        shared = {name for name in names if _is_shared(namespace, name, holders)}
        self._plan([found for name in names for found in _large_values(namespace[name], 0)])
        models = {name: self._model(namespace[name], 0) for name in names}
        self.pinned += [models[name] for name in shared]
        self._models.clear()
        return {name: model for name, model in models.items() if model is not namespace[name]}

    def _plan(self, values: list[Any]) -> None:
        """Choose the rows for each length, longest first."""
        scale = self._stage.scale
        by_length: dict[int, list[Any]] = {}
        for value in {id(value): value for value in values}.values():
            by_length.setdefault(_sampled_length(value), []).append(value)
        scale.longest = _ASSUMED_LOAD_ROWS if self._look.reads else 0
        for length, alike in sorted(by_length.items(), reverse=True, key=lambda item: item[0]):
            power = max((shape_of(value) or ()).count(length) for value in alike)
            row_bytes = sum(_bytes_of(value) for value in alike) / max(length, 1) ** power
            rows = scale.rows(length, row_bytes, sharing=1 + len(by_length) // 6, power=power)
            if rows < length:
                self._keep_groups_whole(alike, length, rows)

    def _keep_groups_whole(self, alike: list[Any], length: int, rows: int) -> None:
        frames = [value for value in alike if isinstance(value, pd.DataFrame)]
        for labels in self._look.grouping_keys:
            for frame in frames:
                if frame.columns.is_unique and all(label in frame.columns for label in labels):
                    # Enough for the largest run, of which a smaller one takes a share.
                    most = min(1, rows / length / self._stage.scale.factor)
                    key = ("groups", length, labels)
                    passes = self._stage.direction.passes
                    if key not in passes:
                        passes[key] = _rows_of_some_groups(frame, labels, most)
                    if passes[key] is not None:
                        positions, places = passes[key]
                        chosen = positions[places < rows / length]
                        if rows / 2 < len(chosen) < rows * 2:
                            self._stage.scale.keep_rows(length, chosen)
                            self._stage.keys.whole_groups.add(labels)
                            return

    def _model(self, value: Any, depth: int) -> Any:
        if id(value) not in self._models:
            self._models[id(value)] = self._new_model(value, depth)
        return self._models[id(value)]

    def _new_model(self, value: Any, depth: int) -> Any:
        if is_table(value) or _is_long_sequence(value):
            return self._sample(value)
        if isinstance(value, pd.GroupBy) and _is_by_label(value):
            options = {
                name: getattr(value, name) for name in ("as_index", "sort", "observed", "dropna")
            }
            grouped = self._model(value.obj, depth).groupby(value.keys, **options)
            return grouped if value._selection is None else grouped[value._selection]
        parts = _parts_of(value, depth)
        models = {key: self._model(part, depth + 1) for key, part in parts.items()}
        if all(models[key] is part for key, part in parts.items()):
            return value
        if isinstance(value, tuple):
            return getattr(value, "_make", tuple)(models.values())
        changed = copy.copy(value)
        held = changed if isinstance(value, list | dict) else vars(changed)
        for key, model in models.items():
            held[key] = model
        return changed

    def _sample(self, value: Any) -> Any:
        stage = self._stage
        shape = shape_of(value)
        if shape is None:
            return value
        sample, written = value, _written_share(value)
        for axis, length in enumerate(shape if isinstance(value, np.ndarray) else shape[:1]):
            if length == _sampled_length(value) or (axis == 0 and length > ALWAYS_WHOLE / 8):
                rows = stage.scale.known_rows(length) or length
                if rows < length:
                    sample = take_rows(sample, stage.scale.positions(length), axis)
        if sample is value:
            return value
        extent = Extent(shape_of(sample) or (), shape)
        stage.extents.remember(sample, extent)
        stage.ledger.add(sample, extent, untouched=written < 1)
        stage.ledger.touch(sample, Amount.within(written))
        stage.ledger.close_pool(extent.row_ratio)
        if anatomy.is_mapped(value):
            self.pinned.append(sample)
        if "pandas" not in sys.modules and type(sample) in (np.ndarray, list):
            if math.prod(shape[1:]) == 1:
                stage.keys.postpone(functools.partial(self._add_origin, value, sample.copy()))
        elif len(shape) == 1 or extent.sample[1:] == shape[1:]:
            self._add_origin(value, sample)
        return sample

    def _add_origin(self, value: Any, sample: Any) -> None:
        columns = _columns_of(sample)
        if columns is None:
            return

        def batches(labels: Sequence[Any]) -> Iterator[list[pd.Series]]:
            starts = list(range(0, len(value), _BATCH_ROWS))
            if any(pd.api.types.is_object_dtype(columns_dtypes[label]) for label in labels):
                starts = starts[:: math.ceil(len(value) / _MOST_OBJECTS)]
            # In a scattered order, so that a pass that is cut short has seen all parts.
            for start in sorted(starts, key=lambda start: start / _BATCH_ROWS * 0.618 % 1):
                rows = slice(start, start + _BATCH_ROWS)
                part = _columns_of(
                    value.iloc[rows] if hasattr(value, "iloc") else value[rows], labels
                )
                yield [part[label] for label in labels]  # type: ignore[index]

        columns_dtypes = dict(zip(columns.columns, columns.dtypes, strict=True))
        self._stage.keys.add_origin(columns, len(value), batches)


def _columns_of(table: Any, wanted: Sequence[Any] | None = None) -> pd.DataFrame | None:
    """A table's columns, and the levels of its index, as a frame."""
    if anatomy.is_polars(table) or isinstance(table, anatomy.ARROW):
        if len(getattr(table, "shape", ())) != 2:
            return None
        return (table.select(list(wanted)) if wanted else table).to_pandas()
    if isinstance(table, pd.DataFrame):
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


def _rows_of_some_groups(frame: pd.DataFrame, labels: tuple[str, ...], share: float) -> Any:
    """The rows of that share of the groups, with each one's place between 0 and 1."""
    if len(frame) > 100 * _BATCH_ROWS or (
        len(frame) > 2 * _MOST_OBJECTS and any(frame[label].dtype == object for label in labels)
    ):
        return None
    positions, places = [], []
    for start in range(0, len(frame), _BATCH_ROWS):
        hashes = hash_rows([frame[label].iloc[start : start + _BATCH_ROWS] for label in labels])
        (chosen,) = np.nonzero(hashes < np.uint64(min(share, 0.99) * 2**64))
        positions.append(chosen + start)
        places.append(hashes[chosen] / 2**64)
        if sum(map(len, positions)) > 4 * share * len(frame):
            return None
    found = np.concatenate(places)
    enough = len(np.unique(found)) >= _FEWEST_GROUPS * 4
    return (np.concatenate(positions), found) if enough else None


def _written_share(value: Any) -> float:
    """An `np.zeros` from an earlier cell takes its memory only when it is filled."""
    plain = type(value) is np.ndarray and value.flags.owndata and value.nbytes > LARGEST_IN_HEAP
    return resident_share(value.ctypes.data, value.nbytes) if plain else 1


def _is_long_sequence(value: Any) -> bool:
    return type(value) in (list, tuple) and len(value) > _MOST_ITEMS


def _is_by_label(grouped: Any) -> bool:
    keys = grouped.keys if isinstance(grouped.keys, list) else [grouped.keys]
    return isinstance(grouped.obj, pd.DataFrame) and all(type(key) is str for key in keys)


def _parts_of(value: Any, depth: int) -> dict[Any, Any]:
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


def _large_values(value: Any, depth: int) -> Iterator[Any]:
    if is_table(value) or _is_long_sequence(value):
        if shape_of(value):
            yield value
    elif isinstance(value, pd.GroupBy):
        yield value.obj
    else:
        for part in _parts_of(value, depth).values():
            yield from _large_values(part, depth + 1)


def _sampled_length(value: Any) -> int:
    return (shape_of(value) or (0,))[anatomy.long_axis(value)]


def _bytes_of(value: Any) -> float:
    if is_table(value):
        return anatomy.shallow_bytes(value)
    return anatomy.object_bytes(list(value[:8])) / 8 * len(value) + sys.getsizeof(value)


def _is_shared(namespace: dict[str, Any], name: str, holders: collections.Counter[int]) -> bool:
    """Whether `Out`, another variable or a view would keep a variable's memory alive."""
    if not is_table(namespace[name]):
        return False
    if sys.getrefcount(namespace[name]) - 1 > holders[id(namespace[name])]:
        return True
    value = namespace[name]
    if isinstance(value, np.ndarray):
        return value.base is not None and sys.getrefcount(value.base) > 2
    cached = getattr(value, "_item_cache", {}).values() if isinstance(value, pd.DataFrame) else ()
    views: collections.Counter[int] = collections.Counter()
    owners = {}
    for table in (value, *cached):
        for part in anatomy.arrays_in(table):
            owner = anatomy.owner_of(part)
            if table is value or part is not owner:
                views[id(owner)] += 1
                owners[id(owner)] = owner
    part = owner = None  # type: ignore[assignment]
    held = sum(
        owners[key].nbytes for key in owners if sys.getrefcount(owners[key]) - 2 > views[key]
    )
    return bool(held > anatomy.shallow_bytes(value) / 2)
