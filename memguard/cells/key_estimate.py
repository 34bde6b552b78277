"""Estimates the cells in a join or a reshaping of frames, from a few rows of their keys."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from datetime import date
from itertools import islice
from typing import Any

from memguard.cells.functions import package_of
from memguard.values import pandas_compat

# An extension array is read a value at a time, since picking rows may first join all its chunks.
_ROWS, _ROWS_ONE_BY_ONE = 2000, 200
# Equal pairs that the sample may have missed by chance.
_UNSEEN_PAIRS = 3
_MOST_KEYS = 12
_PLAIN = (str, int, float, bool, type(None), date)


def is_frame(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("pandas"), "DataFrame", None)


def joined_cells(left: Any, right: Any, left_on: Any, right_on: Any) -> float | None:
    """A generous figure for a `merge` of two frames by its keys; None if they aren't columns."""
    if left_on is None and right_on is None:
        left_on = right_on = list(_labels(left) & _labels(right))
    chances = [_chance_of_a_match(left, left_on), _chance_of_a_match(right, right_on)]
    if None in chances:
        return None
    # No two columns match more often than the geometric mean of how each matches itself.
    rows = len(left) * len(right) * math.sqrt(math.prod(filter(None, chances)))
    return float(rows * (left.shape[1] + right.shape[1]))


def spread_cells(values: Iterable[Any], named: Collection[str], *, by_row: bool) -> float | None:
    """The same for a pivot whose keys are among the ``named`` columns, or are levels of an index.

    With ``by_row`` it keeps every row, as dummies do. None if no key is found.
    """
    counts, rows = list[float](), 0
    for value in values:
        if found := list(islice(_distinct_keys(value, named), _MOST_KEYS + 1)):
            counts, rows = counts + found, max(rows, len(value))
    if not 0 < len(counts) <= _MOST_KEYS:
        return None
    *others, most = sorted(counts)
    return most * (rows if by_row or not others else min(rows, math.prod(others)))


def text_labels(frame: Any) -> set[str]:
    return {label for label, values in _columns(frame, None) if values.dtype.kind in "OU"}


def _distinct_keys(value: Any, named: Collection[str]) -> Iterator[float]:
    pandas = sys.modules.get("pandas")
    if pandas is None or type(value) not in (pandas.DataFrame, pandas.Series):
        return
    if isinstance(value.index, pandas.MultiIndex):
        yield from value.index.levshape
    for _, values in _columns(value, named) if is_frame(value) else ():
        sample = _sample(values) or Counter([None])
        # The values that were met once stand for the share of rows whose values weren't met.
        unseen = Counter(sample.values())[1] / sample.total() * len(values)
        yield min(2 * len(sample) + unseen, len(values))


def _chance_of_a_match(frame: Any, labels: Any) -> float | None:
    """That of two rows to have equal keys. It is no more than that of any one of the keys."""
    labels = labels if type(labels) in (list, tuple) else [labels]
    wanted = set([label for label in labels if type(label) is str][:_MOST_KEYS])
    samples = filter(None, (_sample(values) for _, values in _columns(frame, wanted)))
    return min(map(_share_of_equal_pairs, samples), default=None)


def _share_of_equal_pairs(sample: Counter[Any]) -> float:
    equal = sum(math.comb(times, 2) for times in sample.values()) + _UNSEEN_PAIRS
    return equal / math.comb(sample.total(), 2)


def _labels(frame: Any) -> set[str]:
    return {label for label in frame.columns if type(label) is str}


def _columns(frame: Any, labels: Collection[str] | None) -> Iterator[tuple[str, Any]]:
    for label, values in zip(frame.columns, pandas_compat.columns_of(frame), strict=True):
        if type(label) is str and (labels is None or label in labels):
            yield label, values


def _sample(values: Any) -> Counter[Any] | None:
    """How often each value comes in some rows. None where hashing could run the user's code."""
    numpy, pandas = sys.modules["numpy"], sys.modules["pandas"]
    if not len(values) or not type(values).__module__.startswith(("numpy", "pandas")):
        return None
    positions = numpy.random.default_rng(0).integers(len(values), size=_ROWS)
    # Some values have no form in Python, or no hash.
    with suppress(ArithmeticError, TypeError, ValueError):
        if type(values) is numpy.ndarray:
            keys = values[positions].tolist()
        else:
            keys = [values[position] for position in positions[:_ROWS_ONE_BY_ONE].tolist()]
        kinds = set(map(type, keys))
        if all(kind in _PLAIN or package_of(kind) in ("numpy", "pandas") for kind in kinds):
            # pandas matches missing keys with each other.
            return Counter(None if key is pandas.NA or key != key else key for key in keys)
    return None
