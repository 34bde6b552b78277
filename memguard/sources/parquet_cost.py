"""The memory that reading Parquet takes beyond its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from memguard.sources.load import Cost


@dataclass(frozen=True)
class Reading:
    scans: bool = False
    threaded: bool = True
    buffers_ahead: bool = False
    fills_frame: bool = False


def cost(load: Any, result_bytes: int) -> Cost:
    table = sum(load.arrow_bytes().values())
    working = int(table * (1.3 if load.frame_columns() else 0.5))
    return Cost(working, working // 2, working * 2, 0, f"{load.rows:,} rows")
