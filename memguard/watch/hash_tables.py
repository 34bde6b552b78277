"""pandas' hash tables don't check for a failed allocation, so they must never be refused one.

Joins, group-bys, ``unique`` and the like build their tables with the limit lifted. A call whose
result alone can't fit is refused beforehand.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from memguard.watch import frames
from memguard.watch.clamp import Clamp
from memguard.watch.patches import Patches

# A table for fewer rows fits in the room that the limit always leaves.
_MANY_ROWS = 50_000

# Each function, the bytes that it surely takes for a row, and the modules that hold its name.
_BUILDERS = (
    ("factorize_array", 8, ("core.algorithms", "core.arrays.base", "core.arrays.masked")),
    ("unique_with_mask", 0, ("core.algorithms",)),
    ("compress_group_index", 8, ("core.sorting", "core.groupby.ops", "core.reshape.reshape")),
    ("unique_label_indices", 0, ("core.sorting",)),
    ("_factorize_keys", 8, ("core.reshape.merge",)),
    *(
        (name, 0, ("_libs.hashtable",))
        for name in ("duplicated", "ismember", "mode", "value_count")
    ),
)


def exempt(patches: Patches, clamp: Clamp, room: Callable[[], int]) -> None:
    def wrap(function: Callable[..., Any], bytes_a_row: int = 0) -> Callable[..., Any]:
        exempted = clamp.exempt(function)

        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            try:
                rows = _rows(args[:2] or (kwargs.get("values"),))
                if rows < _MANY_ROWS:
                    return function(*args, **kwargs)
                if rows * bytes_a_row > max(room(), 0) + _MANY_ROWS * 100:
                    raise MemoryError(f"Unable to allocate {rows * bytes_a_row} bytes")
                return exempted(*args, **kwargs)
            except BaseException as error:
                frames.hide_from(error)
                raise

        return call

    index = getattr(sys.modules.get("pandas.core.indexes.base"), "Index", None)
    if index is None:
        return
    for name, bytes_a_row, modules in _BUILDERS:
        wrapper = functools.partial(wrap, bytes_a_row=bytes_a_row)
        for module in modules:
            patches.wrap(sys.modules.get(f"pandas.{module}"), name, wrapper)
    # An index builds its table the first time that it is searched.
    patches.wrap(index, "_get_indexer", wrap)
    patches.wrap(index, "is_unique", lambda cached: type(cached)(wrap(cached.fget)))


def _rows(arguments: tuple[Any, ...]) -> int:
    return sum(len(argument) for argument in arguments if getattr(argument, "ndim", 0))
