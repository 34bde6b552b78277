"""A store that writes each piece straight to its place, where the number of rows is known."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby

import numpy as np

from memguard.readers.concat import convert
from memguard.readers.parts import Array, Block, Dtype, Store, first_valid, is_flat


class WholeColumns(Store):
    """Allocates the frame's blocks by the types of the first piece, so that nothing is joined.

    Integers that turn out to be part of a column of floats are converted where they lie.
    """

    def __init__(self) -> None:
        super().__init__()
        self._blocks: list[Block] = []
        self._columns: dict[Hashable, Array] = {}
        self._filled: Counter[Hashable] = Counter()

    def begin(self, first: Mapping[int, Array], most_rows: int | None) -> None:
        groups: dict[Dtype, list[int]] = defaultdict(list)
        for position, values in first.items() if most_rows else ():
            # A column that begins with nulls may turn out to be text.
            if is_flat(values.dtype) and first_valid(values) is not None:
                groups[values.dtype].append(position)
        self._blocks, self._columns, self._filled = [], {}, Counter()
        for dtype, positions in groups.items():
            block = np.empty((len(positions), most_rows or 0), dtype)
            self._blocks.append((block, positions))
            self._columns.update(zip(positions, block, strict=True))

    def keep(self, label: Hashable, values: Array) -> Array:
        if (column := self._columns.get(label)) is None:
            return super().keep(label, values)
        start = self._filled[label]
        end = self._filled[label] = start + len(values)
        if not _can_hold(column, values.dtype):
            return super().keep(label, values)
        place = column[start:end].view(values.dtype)
        place[:] = values
        return place

    def finished_blocks(self, kept: list[list[Array]], dtypes: Sequence[Dtype]) -> list[Block]:
        finished: list[Block] = []
        for block, positions in self._blocks:
            end, rows = 0, self._filled[positions[0]]
            for dtype, alike in groupby(positions, dtypes.__getitem__):
                run = list(alike)
                start, end = end, end + len(run)
                if _can_hold(block, dtype):
                    values = block[start:end, :rows].view(dtype)
                    for position, column in zip(run, values, strict=True):
                        _complete(column, kept[position])
                    finished.append((values, run))
        self.begin({}, None)
        return finished


def _can_hold(place: Array, dtype: Dtype) -> bool:
    return is_flat(dtype) and bool(place.itemsize == dtype.itemsize)


def _complete(column: Array, pieces: list[Array]) -> None:
    """Write the pieces that aren't in their places with the column's type. Empties ``pieces``."""
    end = 0
    for piece in pieces:
        start, end = end, end + len(piece)
        if piece.dtype != column.dtype or not np.may_share_memory(piece, column):
            column[start:end] = convert(piece, column.dtype)
    pieces.clear()
