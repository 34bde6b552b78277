"""Makes equal strings in an array of objects one object, which changes no value and no type."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from memguard.readers.parts import Array, first_valid
from memguard.values import pandas_compat

_SLICE_ROWS = 64 * 1024
_SAMPLE_ROWS = 4000
_STRINGS_TRIED = 512
# The table of strings met so far may have one entry for so many rows, which bounds its memory.
_ROWS_AN_ENTRY = 8


def object_columns(values: Array) -> list[Array]:
    """Views of the columns of Python objects in a column or a block of columns."""
    if isinstance(values, pd.arrays.NumpyExtensionArray):  # Text that Arrow doesn't hold is one.
        values = pandas_compat.numpy_inside(values)
    holds_objects = isinstance(values, np.ndarray) and values.dtype == object
    return list(np.atleast_2d(values)) if holds_objects else []


def share_strings(column: Array) -> None:
    """Point equal strings in a one-dimensional array at one object, in place."""
    shared: dict[str, str] = {}
    for start in range(0, len(column), _SLICE_ROWS):
        if len(shared) > max(len(column) // _ROWS_AN_ENTRY, 2 * _SLICE_ROWS):
            shared.clear()
        rows = column[start : start + _SLICE_ROWS]
        items = rows.tolist()
        # A subclass of str is equal to the plain string, but isn't the same.
        strings = {id(item): item for item in items if type(item) is str}.values()
        for text, objects in Counter(strings).items():
            if text not in shared:
                # One survivor among its freed twins would keep Python from returning their memory.
                kept = (text + " ")[:-1] if objects > 1 else text
                shared[kept] = kept
        if any(shared[text] is not text for text in strings):
            replaced = (shared[item] if type(item) is str else item for item in items)
            rows[:] = np.fromiter(replaced, object, len(items))


def share_across_pieces(frame: pd.DataFrame, known: Mapping[int, dict[Any, Any]]) -> None:
    """Point a piece's strings at the equal ones that are ``known`` from earlier pieces."""
    for block in pandas_compat.blocks_of(frame):
        for position, column in zip(block.positions, object_columns(block.values), strict=False):
            # A few strings take no room, however often they are made.
            is_varied = len(set(map(id, head := column[:_STRINGS_TRIED]))) > len(head) // 8
            first = column[first_valid(column) or 0]
            if is_varied and column.flags.writeable and isinstance(first, str):
                items = column.tolist()
                column[:] = list(map(known[position].setdefault, items, items))


def object_bytes(column: Array) -> int:
    """The size of the objects in a one-dimensional array, each counted once."""
    addresses = np.fromiter(map(id, column), np.uintp, len(column))
    order = addresses.argsort()
    addresses.sort()
    is_first = np.ones(len(column), bool)
    is_first[1:] = addresses[1:] != addresses[:-1]
    del addresses
    return sum(map(sys.getsizeof, column[order[is_first]]))


def likely_saving(column: Array) -> int:
    """The bytes that ``share_strings`` would free, going by a sample of the rows."""
    # A string that something else holds too, as a sorted copy of the frame does, would stay.
    once = _references_to_strings(np.array([str(id(column))], object))[0]
    freeable = _references_to_strings(column).count(once)
    if not freeable:
        return 0
    strings = [item for item in sample_of(column) if type(item) is str]
    scale = len(column) / min(len(column), _SAMPLE_ROWS)
    twins = likely_distinct(map(id, strings), scale) - likely_distinct(strings, scale)
    each = sum(map(sys.getsizeof, strings)) / len(strings)
    return max(0, round(min(twins, freeable * scale) * each))


def _references_to_strings(column: Array) -> list[int]:
    return [sys.getrefcount(item) for item in sample_of(column) if type(item) is str]


def sample_of(column: Array) -> Array:
    # Evenly spaced rows could fall in with a pattern in the values.
    size = min(len(column), _SAMPLE_ROWS)
    return column[np.random.default_rng(0).choice(len(column), size, replace=False)]


def likely_distinct(sample: Iterable[Hashable], scale: float) -> float:
    """The distinct items in ``scale`` times as many as the sample has, by Chao's estimator."""
    times = Counter(Counter(sample).values())
    unseen = times[1] * (times[1] - 1) / (2 * (times[2] + 1))
    return times.total() + min(unseen, times[1] * (scale - 1))
