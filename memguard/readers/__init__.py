"""Reads that give pandas' result in little more memory than the result itself.

The names are imported on first use, so that importing this package doesn't load pandas.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from memguard.readers.batching import batches
    from memguard.readers.chunking import chunks
    from memguard.readers.estimates import reads_part_by_part, working_memory
    from memguard.readers.narrowing import narrow_dtypes
    from memguard.readers.shrinking import shrink
    from memguard.readers.whole_tables import read_csv, read_many, read_parquet

_MODULES = {
    "batches": "batching",
    "chunks": "chunking",
    "narrow_dtypes": "narrowing",
    "read_csv": "whole_tables",
    "read_many": "whole_tables",
    "read_parquet": "whole_tables",
    "reads_part_by_part": "estimates",
    "shrink": "shrinking",
    "working_memory": "estimates",
}
__all__ = [
    "batches",
    "chunks",
    "narrow_dtypes",
    "read_csv",
    "read_many",
    "read_parquet",
    "reads_part_by_part",
    "shrink",
    "working_memory",
]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
