"""Integers that say where a row goes in a matrix. The largest one sets the matrix's size.

Codes, as from `factorize` or `cat.codes`, number only the keys that the sample has met.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import is_table
from memguard.rehearsal.calls import PASS, Call, Rules
from memguard.rehearsal.numbers import scaled
from memguard.rehearsal.samples.keys import as_column
from memguard.rehearsal.stage import Stage

# A few values without gaps are as likely months or ratings.
_FEWEST_CODES = 24


def places_for(ids: Any, stage: Stage) -> tuple[int, float]:
    """The length of an axis that these ids index, and its doubt."""
    largest = int(np.max(ids))
    if coded := _largest_code(ids, stage):
        return scaled(largest + 1, coded[0] + 1), coded[1]
    column = as_column(ids)
    if column is None or stage.extents.row_ratio(ids) == 1:
        return largest + 1, 1
    ends, share = stage.keys.reduce(column, "largest", lambda part: int(part.max()))
    return max(largest, *ends) + 1, 1 if share > 0.97 else 1.1


def _largest_code(values: Any, stage: Stage) -> tuple[float, float] | None:
    """The real largest value and its doubt, if these are codes and the sample lacks some."""
    ratio = stage.extents.row_ratio(values)
    if ratio == 1 or getattr(values, "ndim", None) != 1 or not len(values):
        return None
    if not isinstance(values.dtype, np.dtype) or values.dtype.kind not in "iu":
        return None
    numbers = np.asarray(values)
    first, last = int(numbers.min()), int(numbers.max())
    met = last - first + 1
    # -1 is pandas' code for a missing key.
    if abs(first) > 1 or not _FEWEST_CODES <= met <= len(numbers) or len(np.unique(numbers)) < met:
        return None
    found, doubt = stage.keys.behind_codes(pd.Series(numbers, copy=False), len(numbers) * ratio)
    return (last + found - met, doubt) if found >= met + 1 else None


def _largest(call: Call, stage: Stage) -> Any:
    values = call.receiver if is_table(call.receiver) else call.args[0] if call.args else None
    alone = len(call.args) == (values is not call.receiver) and not call.kwargs
    coded = _largest_code(values, stage) if alone and is_table(values) else None
    return PASS if coded is None else scaled(int(stage.measure(call)), coded[0])


def _count_keys(call: Call, stage: Stage) -> Any:
    """Only here is it known which column the codes come from."""
    if call.library == "sklearn" and type(call.receiver).__name__ != "LabelEncoder":
        return PASS
    keys = call.args[0] if call.args else None
    if (ratio := stage.extents.row_ratio(keys)) > 1 and (column := as_column(keys)) is not None:
        stage.keys.distinct([column], len(column) * ratio, 64)
    return PASS


RULES: Rules = [
    ("pandas numpy builtins", "max amax", _largest),
    ("pandas", "Categorical", _count_keys),
    ("sklearn", "fit fit_transform", _count_keys),
]
