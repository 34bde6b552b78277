"""What `memory_usage(deep=True)` and its kin say of a kernel's variables. Runs in that kernel."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

# A longer list is taken for plain values, which have no `memory_usage`.
LONGEST = 100_000


def _tables(value: Any) -> Iterator[tuple[Any, int]]:
    """A view stands for the array that owns its bytes, and a mapped file for nothing."""
    library = type(value).__module__.partition(".")[0]
    if library == "pandas" and hasattr(value, "memory_usage"):
        usage = value.memory_usage(deep=True)
        yield value, int(usage.sum() if hasattr(usage, "sum") else usage)
    elif library == "polars" and hasattr(value, "estimated_size"):
        yield value, value.estimated_size()
    elif library == "pyarrow" and hasattr(value, "nbytes"):
        yield value, value.nbytes
    elif library == "scipy" and hasattr(value, "nnz"):
        for part in ("data", "indices", "indptr", "row", "col"):
            yield from _tables(getattr(value, part, None))
    elif library == "numpy" and type(value) is sys.modules["numpy"].ndarray:
        while hasattr(getattr(value, "base", None), "__array_interface__"):
            value = value.base
        if type(value) is sys.modules["numpy"].ndarray:
            yield value, value.nbytes


def nominal_sizes(namespace: dict[str, Any]) -> dict[str, int]:
    """By identity: the frames and arrays that are variables, or items of one."""
    sizes = {}
    for name, value in list(namespace.items()):
        if name.startswith("_") or name in ("In", "Out"):
            continue
        if type(value) not in (list, tuple, dict):
            items = [value]
        elif len(value) <= LONGEST:
            items = value.values() if type(value) is dict else value
        else:
            continue
        sizes.update({str(id(table)): size for item in items for table, size in _tables(item)})
    return sizes
