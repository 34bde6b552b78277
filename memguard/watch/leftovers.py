"""What a stopped run leaves bound to names, and releasing the rest."""

from __future__ import annotations

import gc
import itertools
import sys
import traceback
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from memguard.host import native

Snapshot = dict[str, tuple[int, int]]

_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_WORTH_LISTING = 10**6
_MOST_LISTED = 8
_SAMPLE = (200, 12, 4)


def snapshot(variables: Mapping[str, Any]) -> Snapshot:
    return {name: _identity(value) for name, value in list(variables.items())}


def partial_results(variables: Mapping[str, Any], before: Snapshot) -> tuple[tuple[str, int], ...]:
    """The names that were bound or grew since ``before``, with their sizes, largest first."""
    found = []
    for name, value in list(variables.items()):
        is_history = not isinstance(name, str) or name.startswith("_") or name in ("In", "Out")
        if not is_history and before.get(name) != _identity(value):
            # Sizing runs libraries' code on half-built objects.
            with suppress(Exception):
                found.append((name, _size(value, 0, set())))
    found.sort(key=lambda pair: -pair[1])
    return tuple(pair for pair in found[:_MOST_LISTED] if pair[1] >= _WORTH_LISTING)


def release(errors: Iterable[BaseException]) -> None:
    """Free the temporaries that these errors' frames hold."""
    for error in errors:
        traceback.clear_frames(error.__traceback__)
    gc.collect()
    native.release_unused()


def _identity(value: Any) -> tuple[int, int]:
    for kind in (*_CONTAINERS, bytearray):
        if issubclass(type(value), kind):
            return id(value), kind.__len__(value)
    return id(value), 0


def _size(value: Any, depth: int, seen: set[int]) -> int:
    """An estimate from a sample of each container."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    library = type(value).__module__.partition(".")[0]
    if library == "pandas" and hasattr(value, "memory_usage"):
        return _pandas_size(value)
    if library == "polars" and hasattr(value, "estimated_size"):
        return int(value.estimated_size())
    if library in ("numpy", "pyarrow", "torch") and hasattr(value, "nbytes"):
        return int(value.nbytes)
    size = sys.getsizeof(value)
    if depth == len(_SAMPLE) or callable(value) or isinstance(value, type(sys)):
        return size
    if not isinstance(value, _CONTAINERS):
        attributes = getattr(value, "__dict__", None)
        return size + (_size(attributes, depth, seen) if attributes else 0)
    stride = max(1, len(value) // _SAMPLE[depth])
    for items in (value.keys(), value.values()) if isinstance(value, dict) else (value,):
        if isinstance(items, list | tuple):
            sample = list(items[::stride])
        else:
            sample = list(itertools.islice(items, _SAMPLE[depth]))
        size += (
            sum(_size(item, depth + 1, seen) for item in sample) * len(value) // (len(sample) or 1)
        )
    return size


def _pandas_size(value: Any) -> int:
    def total(part: Any, deep: bool) -> int:
        usage = part.memory_usage(deep=deep)
        return int(usage.sum() if hasattr(usage, "sum") else usage)

    sample = getattr(value, "iloc", value)[:: max(1, len(value) // 200)]
    objects = total(sample, deep=True) - total(sample, deep=False)
    return total(value, deep=False) + objects * len(value) // max(1, len(sample))
