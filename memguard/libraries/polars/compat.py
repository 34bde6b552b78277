"""The parts of polars' private or unstable API that memguard uses, and what varies by version."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any


def address_of(column: Any) -> int | None:
    """Where a column's values lie. Only a column of numbers in one piece tells."""
    try:
        return int(column._get_buffer_info()["pointer"])
    except Exception:
        return None


def buffers_of(column: Any) -> Iterator[tuple[int, int]]:
    """The address and size of each of a column's buffers."""
    polars = sys.modules["polars"]
    # Without the newest layout text is copied, and then counts as new in every frame.
    levels = getattr(polars, "CompatLevel", None)
    options = {"compat_level": levels.newest()} if levels else {}
    for chunk in column.get_chunks():
        for part in filter(None, chunk.to_arrow(**options).buffers()):
            yield part.address, part.size


def collects_by_streaming() -> bool:
    """Whether a plain `collect()` uses the streaming engine."""
    return int(sys.modules["polars"].__version__.partition(".")[0]) >= 2
