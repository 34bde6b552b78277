"""All use of pandas' private API by its tables and rules.

Each function takes the public way where it doesn't find the private one, which may be slower or
make a forecast less sharp. This module doesn't import pandas.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

# Where its extension arrays keep their NumPy arrays.
_NUMPY_PARTS = ("_ndarray", "_data", "_mask", "_sparse_values", "_left", "_right")
# A grouper caches its rows' group numbers under one of these, in pandas 2 and 3.
_GROUP_NUMBERS = frozenset({"group_info", "result_index_and_ids"})
# The classes of `loc`, `at`, `iloc` and `iat`.
_INDEXERS = {"_LocIndexer": "loc", "_AtIndexer": "at", "_iLocIndexer": "iloc", "_iAtIndexer": "iat"}


def blocks_of(table: Any) -> list[Any]:
    """The arrays that hold a frame's or a Series' values, some of them several columns wide."""
    try:
        return [block.values for block in table._mgr.blocks]
    except AttributeError:
        columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
        return [_public_values(column) for column in columns]


def values_of(index: Any) -> Any:
    """The array behind an index that is neither a range nor a MultiIndex."""
    values = getattr(index, "_data", None)
    return _public_values(index) if values is None else values


def _public_values(column: Any) -> Any:
    return column.to_numpy() if isinstance(column.dtype, np.dtype) else column.array


def parts_of(array: Any) -> list[Any]:
    """What an extension array may keep its values in."""
    return [getattr(array, name, None) for name in _NUMPY_PARTS]


def arrow_column_of(array: Any) -> Any:
    """The ChunkedArray behind an Arrow-backed array; None for any other."""
    return getattr(array, "_pa_array", None)


def set_arrow_column(array: Any, column: Any) -> None:
    array._pa_array = column


def take_by_block(table: Any, positions: Any, take: Callable[[Any, Any], Any]) -> Any:
    """Those rows of a frame or Series, which ``take`` takes from each of its blocks."""
    try:
        manager = table._mgr
        blocks = [
            each.make_block_same_class(take(each.values, positions)) for each in manager.blocks
        ]
        axes = [*manager.axes[:-1], table.index.take(positions)]
        taken = table._constructor_from_mgr(type(manager).from_blocks(blocks, axes), axes=axes)
    except (AttributeError, TypeError):
        return table.take(positions)
    if table.ndim == 1:
        taken.name = table.name
    return taken


def replace_values(column: Any, values: Any) -> None:
    """Give a Series other values of its dtype, without writing to those that it has."""
    try:
        column._mgr.blocks[0].values = values
    except AttributeError:
        column.iloc[:] = values


def forget_parent(table: Any) -> None:
    """Keep pandas 2 from warning that this is a copy of a slice."""
    if getattr(table, "_is_copy", None) is not None:
        table._is_copy = None


def cached_columns(table: Any) -> list[Any]:
    """The Series that a frame of pandas 2 has handed out and still holds."""
    return list(getattr(table, "__dict__", {}).get("_item_cache", {}).values())


def indexer_of(value: Any) -> tuple[str, Any] | None:
    """For `frame.loc` and the like, that name and the frame; None for any other value."""
    name = _INDEXERS.get(type(value).__name__)
    table = getattr(value, "obj", None) if name else None
    return None if name is None or table is None else (name, table)


def times_of(accessor: Any) -> Any:
    """The Series behind its `dt`; None if that can't be found."""
    return getattr(accessor, "_parent", None)


def grouper_of(grouped: Any) -> Any:
    """The object that a groupby or resampler shares with each selection of its columns.

    Failing that it is the groupby itself, so that a selection is measured without its rule.
    """
    by_group = vars(grouped).get("_groupby")
    return getattr(grouped if by_group is None else by_group, "_grouper", grouped)


def has_numbered_groups(grouped: Any) -> bool:
    """Whether a groupby has already hashed its keys, which its first use does."""
    return not _GROUP_NUMBERS.isdisjoint(getattr(grouper_of(grouped), "_cache", ()))


def group_labels(grouped: Any) -> Any:
    """The index that a reduction of this groupby has."""
    labels = getattr(grouper_of(grouped), "result_index", None)
    return grouped.size().index if labels is None else labels


def selection_of(grouped: Any) -> Any:
    """The columns that were picked from a groupby; None for all of them."""
    return getattr(grouped, "_selection", None)


def grouped_values(grouped: Any) -> Any:
    """The columns that a groupby works on: those that were picked, or all but its keys."""
    return getattr(grouped, "_obj_with_exclusions", grouped.obj)
