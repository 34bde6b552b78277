"""The memory that parsing delimited text takes beyond its result."""

from __future__ import annotations

from typing import Any

from memguard.sources.load import Cost


def strings_shared_within(load: Any) -> int | None:
    return int(2 ** max(0, (2**20 // load.fields - 1).bit_length() - 1))


def cost(load: Any, result_bytes: int) -> Cost:
    working = int(sum(column.array for column in load.columns) * 1.5)
    return Cost(working, working // 2, working * 2, 0, f"{load.rows:,} rows")
