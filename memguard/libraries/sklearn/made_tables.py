"""Sizes the tables that scikit-learn makes up or resamples, at a stated number of rows."""

from __future__ import annotations

from typing import Any

from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import Call, Rules
from memguard.rehearsal.rules.constructors import with_count


def _samples(call: Call, context: RunContext) -> Any:
    return with_count(call, context, "n_samples", 8 * call.kwargs.get("n_features", 20))


RULES: Rules = [
    ("sklearn", "make_classification make_regression make_blobs make_moons resample", _samples)
]
