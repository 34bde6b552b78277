"""Frames taken apart into columns, so that they can be put together one column at a time."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from memguard.host.native import release_unused
from memguard.readers.buffers import Shelf, join_block
from memguard.values import pandas_compat

# A NumPy array or one of pandas' extension arrays, and the dtype of either.
Array = Any
Dtype = Any
# A block's values, and the positions of its columns.
Block = tuple[Array, Sequence[int]]

# pandas warns of a frame with over 100 blocks; one block of objects would double their pointers.
_OBJECT_BLOCKS = 16
_RELEASE_EVERY = 8 * 1024**2
# The values in a part after which it is worth having the allocators give memory back.
LARGE_PART = 1_000_000


UNKNOWN_PANDAS = "memguard doesn't know this version of pandas"


class NotLean(Exception):
    """Only pandas' own whole read can give the exact result. The message says why."""


@dataclass
class ColumnPieces:
    """A frame whose columns are each a list of pieces of one dtype."""

    labels: pd.Index
    index: pd.Index
    columns: list[list[Array]]
    # Columns that are in their final blocks already, and have no pieces.
    blocks: Sequence[Block] = ()


class Store:
    """Copies pieces to where each can be freed by itself."""

    def __init__(self) -> None:
        self._shelves: dict[Hashable, Shelf] = defaultdict(Shelf)
        # How many times what it holds is still expected, where that is known.
        self.to_come = 0.0

    def begin(self, first: Mapping[int, Array], most_rows: int | None) -> None:
        """Note the first piece of each column in a pass that gives no more than that many rows."""

    def finished_blocks(self, kept: list[list[Array]], dtypes: Sequence[Dtype]) -> list[Block]:
        """The columns that need no joining, in blocks. Their pieces are taken out of ``kept``."""
        return []

    def keep(self, label: Hashable, values: Array) -> Array:
        if is_flat(values.dtype):
            return self._shelves[label].put(values, self.to_come)
        return _without_slack(values) if _is_arrow_text(values) else values.copy()

    def take_apart(self, frame: pd.DataFrame) -> ColumnPieces:
        pairs = zip(frame.columns, arrays_of(frame), strict=True)
        columns = [[self.keep(label, values)] for label, values in pairs]
        # An index made by set_index can be a view that pins the frame's block.
        return ColumnPieces(frame.columns, frame.index.copy(deep=True), columns)

    def close(self) -> None:
        """Let go of the segments that were being filled."""
        self._shelves.clear()
        self.to_come = 0.0


def is_flat(dtype: Dtype) -> bool:
    """Whether values of this dtype are plain bytes."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biufcmM"


def unwrap(values: Array) -> Array:
    """The NumPy array behind values that have a NumPy dtype."""
    return np.asarray(values) if isinstance(values.dtype, np.dtype) else values


def arrays_of(frame: pd.DataFrame) -> list[Array]:
    return [unwrap(values) for values in pandas_compat.columns_of(frame)]


def array_of(series: pd.Series | pd.Index) -> Array:
    return series.to_numpy() if isinstance(series.dtype, np.dtype) else series.array


def series_of(values: Array) -> pd.Series:
    """A Series over ``values``, with no inference of strings or dates from objects."""
    return pd.Series(values, dtype=values.dtype, copy=False)


def index_over(levels: list[pd.Index]) -> pd.Index:
    if len(levels) == 1:
        return levels[0]
    if not pd.__version__.startswith("2."):
        return pd.MultiIndex.from_arrays(levels)
    # pandas 2's readers pass bare objects, from which it infers a level's dtype.
    arrays = [level.to_numpy() if level.dtype == object else level for level in levels]
    return pd.MultiIndex.from_arrays(arrays, names=[level.name for level in levels])


def first_valid(values: Array) -> int | None:
    """The position of the first value that isn't missing."""
    if len(values) and not pd.isna(values[:1])[0]:
        return 0
    missing = np.asarray(pd.isna(values))
    return None if missing.all() else int(missing.argmin())


def missing_values(count: int, dtype: Dtype) -> Array:
    return array_of(pd.Series(index=pd.RangeIndex(count), dtype=dtype))


def join_pieces(pieces: list[Array]) -> Array:
    """One array from pieces of the same dtype. Empties ``pieces``."""
    dtype = pieces[0].dtype
    if is_flat(dtype):
        return join_block(_drain([pieces]), (1, sum(map(len, pieces))), dtype)[0]
    if len(pieces) == 1:
        return pieces.pop()
    if isinstance(dtype, np.dtype):
        joined = np.concatenate(pieces)
    else:
        joined = type(pieces[0])._concat_same_type(pieces)
    pieces.clear()
    return joined


def blocks_of(columns: dict[int, list[Array]], rows: int) -> list[Block]:
    """Consolidated blocks from the pieces of the columns at these positions, which it empties."""
    groups: dict[Dtype, list[int]] = defaultdict(list)
    blocks: list[Block] = []
    freed = 0
    for position, pieces in columns.items():
        if isinstance(pieces[0].dtype, np.dtype):
            groups[pieces[0].dtype].append(position)
        else:
            blocks.append((join_pieces(pieces), [position]))
            freed = _release_after(freed + 8 * rows)
    for dtype, positions in groups.items():
        at_once = is_flat(dtype) or 8 * rows * len(positions) < _RELEASE_EVERY
        width = len(positions) if at_once else -(-len(positions) // _OBJECT_BLOCKS)
        for start in range(0, len(positions), width):
            placed = positions[start : start + width]
            drained = _drain([columns[position] for position in placed])
            if is_flat(dtype):
                blocks.append((join_block(drained, (len(placed), rows), dtype), placed))
            else:
                blocks.append((join_pieces(list(drained)).reshape(len(placed), rows), placed))
                freed = _release_after(freed + 8 * rows * len(placed))
    return blocks


def frame_of(blocks: list[Block], index: pd.Index, labels: pd.Index) -> pd.DataFrame:
    """A frame over ``blocks``, which aren't copied."""
    placed = [(values, np.array(positions, dtype=np.intp)) for values, positions in blocks]
    return pandas_compat.frame_from_blocks(placed, index, labels)


def put_together(part: ColumnPieces) -> pd.DataFrame:
    """The frame that ``part`` stands for. Empties it."""
    columns = {position: pieces for position, pieces in enumerate(part.columns) if pieces}
    blocks, part.blocks = [*part.blocks, *blocks_of(columns, len(part.index))], ()
    return frame_of(blocks, part.index, part.labels)


def _is_arrow_text(values: Array) -> bool:
    return isinstance(values, pd.arrays.ArrowStringArray) and len(values) > 0


def _without_slack(values: Array) -> Array:
    """A copy without the spare room that Arrow's builders leave, or the rest of a slice."""
    exact = pa.concat_arrays(values.__arrow_array__().chunks, pa.system_memory_pool())
    return values.dtype.__from_arrow__(exact)


def _drain(columns: list[list[Array]]) -> Iterator[Array]:
    for pieces in columns:
        pieces.reverse()
        while pieces:
            yield pieces.pop()


def _release_after(freed: int) -> int:
    if freed < _RELEASE_EVERY:
        return freed
    release_unused()
    return 0
