"""Keeps the full shape that each value in a rehearsal stands for."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memguard.rehearsal.model.scaled_numbers import Count
from memguard.rehearsal.sampling.provenance import Provenance
from memguard.values import lazy_pandas as pd
from memguard.values.tables import CONTAINERS, is_sparse, is_table, shape_of

# A shorter axis is too likely to have a sample's length by chance.
_DISTINCTIVE_LENGTH = 24
_PLAIN = (str, int, float, bool, type(None), slice, type)
_LARGEST_ERROR = 100
# With one run, an axis is all pairs of the rows only if there are more pairs than this.
_FEWEST_PAIRS = 1000
# Error factors with one run: of an axis like an operand's, and the most for a far longer one.
_ONE_RUN_ERROR, _UNLIKE_AXIS_ERROR = 1.3, 30
# With two runs, how far the power of an axis's growth may be from 0 or 1, and from 2.
_POWER_TOLERANCE, _QUADRATIC_TOLERANCE = 0.1, 0.3
# Error factors with two runs: of a whole power, and the least of any other.
_WHOLE_POWER_ERROR, _OTHER_POWER_ERROR = 1.1, 1.2
# Growth that slows down, as a count of distinct values does, goes on at this share of its power.
_FURTHER_SLOWING = 0.75


@dataclass(frozen=True)
class ScaledShape:
    """A sample's shape, and the full shape that it stands for."""

    sample: tuple[int, ...]
    full: tuple[float, ...]
    # The full size may be off by this factor either way.
    error_factor: float = 1
    # The value is a groupby, an indexer or a model, and this is the shape of what it came from.
    carried: bool = False
    # The entries of a sparse matrix's sample. They grow with its rows, not with its width.
    stored: int | None = None
    # Set where they grow with something else: the list of entries that it was made from.
    stored_ratio: float | None = None
    provenance: Provenance = Provenance.NONE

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

    def reshaped(self, shape: tuple[int, ...]) -> ScaledShape:
        """The shape after a change in place: rows keep their ratio, columns are just added."""
        if len(shape) != len(self.sample):
            return replace(self, sample=shape, full=(shape[0] * self.ratio, *shape[1:]))
        full = [full + new - sample for (sample, full), new in zip(self.axes(), shape, strict=True)]
        if shape[0] != self.sample[0]:
            full[0] = shape[0] * self.row_ratio
        return replace(self, sample=shape, full=tuple(full))


class ScaledShapes:
    """Remembers scaled shapes without keeping a value alive for longer than the cell would."""

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[object, ScaledShape]] = {}
        # Lists and dicts can't be weakly referred to, so they are held and swept.
        self._held: dict[int, object] = {}
        self._lengths: dict[int, float] = {}
        self.any_scaled = False
        # Set once an axis has been extended that no operand or rule gave the length of.
        self.guessed = False

    def remember(self, value: Any, scaled_shape: ScaledShape) -> None:
        key = id(value)
        if not scaled_shape.scaled and key not in self._by_id and not self._may_be_mistaken(value):
            return
        if is_sparse(value):
            scaled_shape = replace(scaled_shape, stored=value.nnz)
        try:
            reference: object = weakref.ref(value, lambda _: self._by_id.pop(key, None))
        except TypeError:
            reference, self._held[key] = None, value
        self._by_id[key] = (reference, scaled_shape)
        self.any_scaled |= scaled_shape.scaled
        for sample, full in scaled_shape.axes():
            if sample != full and sample >= _DISTINCTIVE_LENGTH:
                self._lengths.setdefault(sample, full)

    def mark(self, value: Any, provenance: Provenance) -> None:
        """Add to the provenance of a value whose shape is remembered."""
        if provenance and (entry := self._by_id.get(id(value))):
            reference, known = entry
            marked = replace(known, provenance=known.provenance | provenance)
            self._by_id[id(value)] = reference, marked

    def provenance_of(self, value: Any) -> Provenance:
        entry = self._by_id.get(id(value))
        return entry[1].provenance if entry else Provenance.NONE

    def _may_be_mistaken(self, value: Any) -> bool:
        return is_table(value) and (shape_of(value) or (0,))[0] in self._lengths

    def stands_for(self, rows: float) -> bool:
        """Whether a sample of that many rows has been made, which another must line up with."""
        return rows in self._lengths.values()

    def knows(self, value: object) -> bool:
        return id(value) in self._by_id

    def of(self, value: Any) -> ScaledShape | None:
        """The scaled shape of anything with a length, or that came from a sample."""
        if type(value) is Count:
            return ScaledShape((int(value),), (value.full,))
        entry = self._by_id.get(id(value))
        if entry and entry[1].carried:
            return entry[1]
        if not entry and isinstance(value, pd.GroupBy) and (grouped := self.of(value.obj)):
            return replace(grouped, carried=True)  # An earlier cell made it.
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
            return ScaledShape(shape, shape)
        parent = self._by_id.get(id(value.base)) if isinstance(value, np.ndarray) else None
        if parent and parent[1].scaled:
            # A view that the tracer didn't see made, as in `red, green, blue = image`.
            lengths = {sample: full for sample, full in parent[1].axes() if sample != full}
            return ScaledShape(
                shape, tuple(lengths.get(n, n) for n in shape), parent[1].error_factor
            )
        return ScaledShape(shape, (self._lengths.get(shape[0], shape[0]), *shape[1:]))

    def rows_of(self, value: Any) -> float:
        scaled_shape = self.of(value)
        return scaled_shape.full[0] if scaled_shape else 0

    def row_ratio(self, value: Any) -> float:
        scaled_shape = self.of(value)
        return scaled_shape.row_ratio if scaled_shape and scaled_shape.scaled else 1

    def sweep(self) -> list[tuple[Any, float]]:
        """Give up the containers that nothing else holds, each with its real length."""
        gone = [key for key in self._held if sys.getrefcount(self._held[key]) <= 2]
        return [(self._held.pop(key), self._by_id.pop(key)[1].full[0]) for key in gone]

    def infer(
        self,
        shape: tuple[int, ...],
        other: tuple[int, ...] | None,
        operands: Sequence[ScaledShape],
        runs_ratio: float,
        given: Sequence[float | None] = (),
    ) -> ScaledShape:
        """The scaled shape of a result, from its operands and its shape in the ``other`` run.

        This run's samples are ``runs_ratio`` times as long as the other's.
        """
        scaled = sorted((o for o in operands if o.scaled), key=lambda o: -o.full_cells)
        if not scaled:
            scaled = [ScaledShape(shape, shape)]
        error_factor = max(operand.error_factor for operand in scaled)
        others = other if other and len(other) == len(shape) else (None,) * len(shape)
        full = []
        for axis, (length, before) in enumerate(zip(shape, others, strict=True)):
            matched = given[axis] if axis < len(given) else None
            if matched is None:
                matched = (
                    self._matching_axis(length, before, operands) if scaled[0].scaled else length
                )
            if matched is None:
                self.guessed |= length >= max(_DISTINCTIVE_LENGTH, axis * scaled[0].sample[0] / 8)
                matched, axis_error = _grown_axis(axis, length, before, scaled, runs_ratio)
                error_factor *= axis_error
            full.append(matched)
        return ScaledShape(shape, tuple(full), min(error_factor, _LARGEST_ERROR))

    def _matching_axis(
        self, length: int, before: int | None, operands: Sequence[ScaledShape]
    ) -> float | None:
        matches = [full for o in operands for sample, full in o.axes() if sample == length]
        if length in matches and before in (length, None):
            return length
        # A handful of rows that doesn't change between the runs doesn't come from an operand.
        distinctive = length >= _DISTINCTIVE_LENGTH or before != length
        return next((full for full in matches if full != length and distinctive), None)


def _grown_axis(
    axis: int, length: int, before: int | None, scaled: list[ScaledShape], runs_ratio: float
) -> tuple[float, float]:
    """The full length of an axis that no operand has, and its error factor."""
    ratios = [full / max(sample, 1) for o in scaled for sample, full in o.axes() if sample != full]
    if not ratios:
        return length, 1
    ratio = ratios[0]
    if before is None:
        if length < _DISTINCTIVE_LENGTH or axis:
            return length, 1
        quadratic = length >= max(scaled[0].sample) ** 2 / 4 > _FEWEST_PAIRS
        # An axis far longer than any operand's may just be a constant.
        unlike = length > 4 * sum(operand.sample[0] for operand in scaled)
        return length * ratio ** (2 if quadratic else 1), min(
            ratio, _UNLIKE_AXIS_ERROR
        ) if unlike else _ONE_RUN_ERROR
    if before == length or not length:
        return length, 1
    power = math.log(length / max(before, 0.5)) / math.log(runs_ratio)
    noise = 2 / math.sqrt(max(min(length, before), 1)) / abs(math.log(runs_ratio))
    if abs(power - 1) <= _POWER_TOLERANCE + noise and power > 0.5:
        return length * ratio, 1 + 1 / math.sqrt(length)
    if abs(power - 2) <= _QUADRATIC_TOLERANCE:
        return length * ratio * ratios[min(1, len(ratios) - 1)], _WHOLE_POWER_ERROR
    if power < _POWER_TOLERANCE:
        return length, _WHOLE_POWER_ERROR
    grown = ratio ** (min(power, 3) * (_FURTHER_SLOWING if power < 1 else 1))
    return length * grown, max(_OTHER_POWER_ERROR, math.sqrt(grown))
