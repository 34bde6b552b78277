"""Numbers that come from the length of a sample, and so have two values."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

# Added to a length, a number up to this is an offset of a few rows, and isn't scaled.
FEW_ROWS = 64
_COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)
_SUMS = (operator.add, operator.sub, operator.iadd, operator.isub)


class Count(int):
    """An integer such as ``len(df)``. It has the sample's value, and ``full`` is the real one."""

    full: float

    # The real one may be NumPy's, as a sum or a maximum is. The tracer sees through a partial.
    item = tolist = property(lambda self: functools.partial(int, self))
    astype = property(lambda self: np.int64(int(self)).astype)


class Share(float):
    """As ``Count``, for a float such as ``len(df) * 0.8``."""

    full: float


SCALED = (Count, Share)


def scaled(sample: float, full: float) -> Any:
    if sample == full:
        return sample
    number = Count(sample) if isinstance(sample, int) else Share(sample)
    number.full = round(full) if isinstance(sample, int) else full
    return number


def at_full_size(value: Any) -> Any:
    return value.full if type(value) in SCALED else value


def plain(value: Any) -> Any:
    """The value without its second one: NumPy gives a subclass of int another dtype."""
    kind = type(value)
    if kind in SCALED:
        return int(value) if kind is Count else float(value)
    if kind is slice:
        return slice(plain(value.start), plain(value.stop), plain(value.step))
    if (
        kind in (tuple, list)
        and len(value) <= 8
        and any(type(v) in (*SCALED, slice) for v in value)
    ):
        return kind(plain(item) for item in value)
    return value


def calculate(function: Callable[..., Any], *operands: Any) -> Any:
    """Arithmetic on both values. A condition takes the branch that the real cell would."""
    full = function(*map(at_full_size, operands))
    if function in _COMPARISONS:
        return full
    samples = [plain(operand) for operand in operands]
    if function in (*_SUMS, min, max):
        guide = next(operand for operand in operands if type(operand) in SCALED)
        share = guide / guide.full if guide.full else 1
        if function in (min, max) and full <= min(1024, abs(guide)):
            return full
        samples = [
            sample
            if type(operand) in SCALED or abs(sample) <= FEW_ROWS
            else type(sample)(sample * share)
            for operand, sample in zip(operands, samples, strict=True)
        ]
    try:
        sample = function(*samples)
    except ZeroDivisionError:
        return full
    if not isinstance(sample, int | float):
        return sample
    # `len(df) // 100_000` batches: the sample's value is too coarse to stand for anything.
    return full if abs(sample) < 2 and abs(full) <= 4096 else scaled(sample, full)
