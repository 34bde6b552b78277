"""How Parquet files are cut into row groups, which no reader of partitions can split."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import pyarrow.dataset as ds


class RowGroups(NamedTuple):
    """The rows of some Parquet files, and their largest row group and file."""

    rows: int
    # The most rows in a group and in a file, and the most uncompressed bytes in a group.
    longest: int
    longest_file: int
    largest_bytes: int


def row_groups(paths: Iterable[str]) -> RowGroups:
    """Of files, or folders of them. Reads only footers."""
    files = [
        [(group.num_rows, group.total_byte_size) for group in fragment.row_groups]
        for path in paths
        for fragment in ds.dataset(path, format="parquet").get_fragments()
    ]
    groups = [group for file in files for group in file] or [(0, 0)]
    lengths = [sum(rows for rows, _ in file) for file in files] or [0]
    return RowGroups(sum(lengths), max(groups)[0], max(lengths), max(size for _, size in groups))
