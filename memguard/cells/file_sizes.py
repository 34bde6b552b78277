"""Estimates the most that some files could take in memory, from their sizes and footers."""

from __future__ import annotations

import glob
import importlib
import itertools
import math
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress

from memguard.words import names

MOST_FILES = 2000
_MOST_FOOTERS = 3
_UNCOMPRESSED = names(".arrow .bin .csv .dat .db .json .jsonl .log .npy .pkl .sqlite .tsv .txt")
# Bytes in memory for each on disk, before any working copies.
_PLAIN_GROWTH, _PACKED_GROWTH = 3, 100
# A generous mean for a number or a short text.
_VALUE_BYTES = 12


def bytes_in(patterns: Iterable[str]) -> float | None:
    """None if no path, folder or glob among these names a file."""
    paths = list(itertools.islice(paths_in(patterns), MOST_FILES + 1))
    if len(paths) > MOST_FILES:
        return math.inf
    sizes = {}
    for path in paths:
        with suppress(OSError):
            if stat.S_ISREG((facts := os.stat(path)).st_mode):
                sizes[path] = facts.st_size
    if not sizes:
        return None
    parquet = [path for path in sizes if path.endswith((".parquet", ".pq"))]
    largest = sorted(parquet, key=sizes.__getitem__)[-_MOST_FOOTERS:]
    growth = dict.fromkeys(
        parquet, max((_parquet_growth(path, sizes[path]) for path in largest), default=0)
    )
    return sum(size * (growth.get(path) or _growth(path)) for path, size in sizes.items())


def paths_in(patterns: Iterable[str]) -> Iterator[str]:
    """The paths that these name, and all that is in the folders among them."""
    for pattern in map(os.path.expanduser, patterns):
        # A pattern with no name in it, or an unknown start, would search far and wide.
        if len(pattern) > 1000 or "\0" in pattern or not pattern.strip("*./"):
            continue
        vague = pattern.startswith(("*/", "/*"))
        for path in [pattern] if vague or os.path.exists(pattern) else glob.iglob(pattern):
            yield path
            for folder, _, files in os.walk(path):
                yield folder
                yield from (os.path.join(folder, name) for name in files)


def _growth(path: str) -> float:
    return _PLAIN_GROWTH if os.path.splitext(path)[1] in _UNCOMPRESSED else _PACKED_GROWTH


def _parquet_growth(path: str, size: int) -> float:
    """A column of one value takes no room on disk, so only the footer tells."""
    if "pyarrow" not in sys.modules:
        return _PACKED_GROWTH
    try:
        footer = importlib.import_module("pyarrow.parquet").read_metadata(path)
    except Exception:
        return _PACKED_GROWTH
    return float(footer.num_rows * footer.num_columns * _VALUE_BYTES / max(size, 1) + _PLAIN_GROWTH)
