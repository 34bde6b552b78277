"""Finds the real largest of the ids or codes that place rows in a matrix, and so set its size.

Codes, as from `factorize` or `cat.codes`, number only the keys that the sample has met.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules
from memguard.rehearsal.model.scaled_numbers import scaled
from memguard.rehearsal.sampling.key_counts import NEARLY_ALL
from memguard.rehearsal.sampling.keys import KEY_BYTES, as_column
from memguard.values import lazy_pandas as pd
from memguard.values.tables import is_table

# A few values without gaps are as likely months or ratings.
_FEWEST_CODES = 24
# For the largest id among only some of the rows.
_UNSEEN_IDS_ERROR = 1.1


def places_for(ids: Any, context: RunContext) -> tuple[int, float]:
    """The length of an axis that these ids index, and its error factor."""
    largest = int(np.max(ids))
    if coded := _largest_code(ids, context):
        return scaled(largest + 1, coded[0] + 1), coded[1]
    column = as_column(ids)
    if column is None or context.scaled_shapes.row_ratio(ids) == 1:
        return largest + 1, 1
    ends, share = context.keys.reduce(column, "largest", lambda part: int(part.max()))
    return max(largest, *ends) + 1, 1 if share > NEARLY_ALL else _UNSEEN_IDS_ERROR


def _largest_code(values: Any, context: RunContext) -> tuple[float, float] | None:
    """The real largest value and its error factor, if these are codes and the sample lacks some."""
    ratio = context.scaled_shapes.row_ratio(values)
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
    found, error_factor = context.keys.behind_codes(
        pd.Series(numbers, copy=False), len(numbers) * ratio
    )
    return (last + found - met, error_factor) if found >= met + 1 else None


def _largest(call: Call, context: RunContext) -> Any:
    values = call.receiver if is_table(call.receiver) else call.args[0] if call.args else None
    alone = len(call.args) == (values is not call.receiver) and not call.kwargs
    coded = _largest_code(values, context) if alone and is_table(values) else None
    return PASS if coded is None else scaled(int(context.measure(call)), coded[0])


def _count_keys(call: Call, context: RunContext) -> Any:
    """Count the keys that a call makes codes of, while their column is still known."""
    if call.library == "sklearn" and type(call.receiver).__name__ != "LabelEncoder":
        return PASS
    keys = call.args[0] if call.args else None
    if (ratio := context.scaled_shapes.row_ratio(keys)) > 1 and (
        column := as_column(keys)
    ) is not None:
        context.keys.distinct([column], len(column) * ratio, KEY_BYTES, sets_sizes=True)
    return PASS


RULES: Rules = [
    ("pandas numpy builtins", "max amax", _largest),
    ("pandas", "Categorical", _count_keys),
    ("sklearn", "fit fit_transform", _count_keys),
]
