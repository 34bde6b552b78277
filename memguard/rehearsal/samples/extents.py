"""The full shape that each value in a rehearsal stands for."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.rehearsal.anatomy import CONTAINERS, is_sparse, is_table, shape_of
from memguard.rehearsal.numbers import Count

# A shorter axis is too likely to have a sample's length by chance.
_TELLING_LENGTH = 24
_PLAIN = (str, int, float, bool, type(None), slice, type)


@dataclass(frozen=True)
class Extent:
    sample: tuple[int, ...]
    full: tuple[float, ...]
    # The full size may be off by this factor either way.
    doubt: float = 1
    # The value is a groupby, an indexer or a model, and this is the extent of what it came from.
    carried: bool = False
    # The entries of a sparse matrix's sample. They grow with its rows, not with its width.
    stored: int | None = None
    # Set where they grow with something else: the list of entries that it was made from.
    stored_ratio: float | None = None

    @property
    def ratio(self) -> float:
        if self.stored is not None and self.stored_ratio:
            return self.stored_ratio
        if self.stored is not None and len(set(self.full)) > 1:
            return self.row_ratio
        return math.prod(full / max(sample, 1) for sample, full in self.axes())

    @property
    def cells(self) -> float:
        return math.prod(self.sample) if self.stored is None else self.stored

    @property
    def full_cells(self) -> float:
        return self.cells * self.ratio

    @property
    def row_ratio(self) -> float:
        return self.full[0] / max(self.sample[0], 1)

    @property
    def scaled(self) -> bool:
        return self.sample != self.full or (self.stored_ratio or 1) != 1

    def axes(self) -> Iterator[tuple[int, float]]:
        return zip(self.sample, self.full, strict=True)

    def reshaped(self, shape: tuple[int, ...]) -> Extent:
        """The extent after a change in place: rows keep their ratio, columns are just added."""
        if len(shape) != len(self.sample):
            return replace(self, sample=shape, full=(shape[0] * self.ratio, *shape[1:]))
        full = [full + new - sample for (sample, full), new in zip(self.axes(), shape, strict=True)]
        if shape[0] != self.sample[0]:
            full[0] = shape[0] * self.row_ratio
        return replace(self, sample=shape, full=tuple(full))


class Extents:
    """Remembers extents without keeping a value alive for longer than the cell would."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[object, Extent]] = {}
        # Lists and dicts can't be weakly referred to, so they are held and swept.
        self._held: dict[int, object] = {}
        self._lengths: dict[int, float] = {}
        self.any_scaled = False
        # Set once an axis has been extended that no operand or rule gave the length of.
        self.guessed = False

    def remember(self, value: Any, extent: Extent) -> None:
        key = id(value)
        if not extent.scaled and key not in self._by_id and not self._may_be_mistaken(value):
            return
        if is_sparse(value):
            extent = replace(extent, stored=value.nnz)
        try:
            reference: object = weakref.ref(value, lambda _: self._by_id.pop(key, None))
        except TypeError:
            reference, self._held[key] = None, value
        self._by_id[key] = (reference, extent)
        self.any_scaled |= extent.scaled
        for sample, full in extent.axes():
            if sample != full and sample >= _TELLING_LENGTH:
                self._lengths.setdefault(sample, full)

    def _may_be_mistaken(self, value: Any) -> bool:
        return is_table(value) and (shape_of(value) or (0,))[0] in self._lengths

    def knows(self, value: object) -> bool:
        return id(value) in self._by_id

    def of(self, value: Any) -> Extent | None:
        """The extent of anything with a length, or that came from a scale model."""
        if type(value) is Count:
            return Extent((int(value),), (value.full,))
        entry = self._by_id.get(id(value))
        if entry and entry[1].carried:
            return entry[1]
        shape = None if type(value) in _PLAIN and not entry else shape_of(value)
        if shape is None:
            return None
        if entry:
            known = entry[1]
            if isinstance(value, CONTAINERS) and shape > known.sample:
                return replace(
                    known, sample=shape, full=(known.full[0] + shape[0] - known.sample[0],)
                )
            return known if known.sample == shape else known.reshaped(shape)
        if not is_table(value):
            return Extent(shape, shape)
        parent = self._by_id.get(id(value.base)) if isinstance(value, np.ndarray) else None
        if parent and parent[1].scaled:
            # A view that no hook saw made, as in `red, green, blue = image`.
            lengths = {sample: full for sample, full in parent[1].axes() if sample != full}
            return Extent(shape, tuple(lengths.get(n, n) for n in shape), parent[1].doubt)
        return Extent(shape, (self._lengths.get(shape[0], shape[0]), *shape[1:]))

    def rows_of(self, value: Any) -> float:
        extent = self.of(value)
        return extent.full[0] if extent else 0

    def row_ratio(self, value: Any) -> float:
        extent = self.of(value)
        return extent.row_ratio if extent and extent.scaled else 1

    def sweep(self) -> list[int]:
        """Let go of containers that nothing else holds, and return their ids."""
        gone = [key for key in self._held if sys.getrefcount(self._held[key]) <= 2]
        for key in gone:
            del self._held[key], self._by_id[key]
        return gone

    def infer(
        self,
        shape: tuple[int, ...],
        other: tuple[int, ...] | None,
        operands: Sequence[Extent],
        runs_ratio: float,
        ruled: Sequence[float | None] = (),
    ) -> Extent:
        """The extent of a result, from its operands and its shape in the ``other`` run.

        This run's samples are ``runs_ratio`` times as long as the other's.
        """
        scaled = sorted((o for o in operands if o.scaled), key=lambda o: -o.full_cells)
        if not scaled:
            scaled = [Extent(shape, shape)]
        doubt = max(operand.doubt for operand in scaled)
        others = other if other and len(other) == len(shape) else (None,) * len(shape)
        full = []
        for axis, (length, before) in enumerate(zip(shape, others, strict=True)):
            matched = ruled[axis] if axis < len(ruled) else None
            if matched is None:
                matched = (
                    self._matching_axis(length, before, operands) if scaled[0].scaled else length
                )
            if matched is None:
                self.guessed |= length >= max(_TELLING_LENGTH, axis * scaled[0].sample[0] / 8)
                matched, axis_doubt = _grown_axis(axis, length, before, scaled, runs_ratio)
                doubt *= axis_doubt
            full.append(matched)
        return Extent(shape, tuple(full), min(doubt, 100))

    def _matching_axis(
        self, length: int, before: int | None, operands: Sequence[Extent]
    ) -> float | None:
        matches = [full for o in operands for sample, full in o.axes() if sample == length]
        if length in matches and before in (length, None):
            return length
        # A handful of rows that doesn't change between the runs is no echo of an operand.
        telling = length >= _TELLING_LENGTH or before != length
        return next((full for full in matches if full != length and telling), None)


def _grown_axis(
    axis: int, length: int, before: int | None, scaled: list[Extent], runs_ratio: float
) -> tuple[float, float]:
    """The full length of an axis that no operand has, and its doubt."""
    ratios = [full / max(sample, 1) for o in scaled for sample, full in o.axes() if sample != full]
    if not ratios:
        return length, 1
    ratio = ratios[0]
    if before is None:
        if length < _TELLING_LENGTH or axis:
            return length, 1
        quadratic = length >= max(scaled[0].sample) ** 2 / 4 > 1000
        # An axis far longer than any operand's may just be a constant.
        unlike = length > 4 * sum(operand.sample[0] for operand in scaled)
        return length * ratio ** (2 if quadratic else 1), min(ratio, 30) if unlike else 1.3
    if before == length or not length:
        return length, 1
    power = math.log(length / max(before, 0.5)) / math.log(runs_ratio)
    noise = 2 / math.sqrt(max(min(length, before), 1)) / abs(math.log(runs_ratio))
    if abs(power - 1) <= 0.1 + noise and power > 0.5:
        return length * ratio, 1 + 1 / math.sqrt(length)
    if abs(power - 2) <= 0.3:
        return length * ratio * ratios[min(1, len(ratios) - 1)], 1.1
    if power < 0.1:
        return length, 1.1
    # Growth that slows down, as a count of distinct values does, usually slows further.
    grown = ratio ** (min(power, 3) * (0.75 if power < 1 else 1))
    return length * grown, max(1.2, math.sqrt(grown))
