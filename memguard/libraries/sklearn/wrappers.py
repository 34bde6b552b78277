"""Sizes ensembles and other wrappers around an estimator that only a formula can size."""

from __future__ import annotations

from typing import Any

import numpy as np

from memguard.libraries.boosters import tiny_fits
from memguard.libraries.boosters.training_tables import some_rows
from memguard.libraries.sklearn.estimators import cut_short, parts_of
from memguard.libraries.sklearn.pairwise_models import SIZED
from memguard.libraries.sklearn.pipelines import as_one_call
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange
from memguard.rehearsal.model.placeholders import DisplayPlaceholder
from memguard.values.tables import is_table, library_of, shape_of
from memguard.words import names

_BOOSTERS = ("lightgbm", "xgboost")
# These hand their members the table itself. The others hand them a copy of most of it.
_WHOLE = names(
    "VotingClassifier VotingRegressor MultiOutputClassifier MultiOutputRegressor SelectFromModel "
    "OneVsRestClassifier TransformedTargetRegressor"
)
_COPYING = names("StackingClassifier StackingRegressor CalibratedClassifierCV RFE RFECV")
_FITTED_ROWS = 300


def _wrapper(call: Call, context: RunContext) -> Any:
    from sklearn.base import clone

    whole, X, y = call.receiver, call.first_argument(), call.optional_argument(("y", "Y"))
    kind = type(whole).__name__
    hidden = [p for p in parts_of(whole) if library_of(p) in _BOOSTERS or type(p).__name__ in SIZED]
    # Worker processes are left to be unknown.
    plain = getattr(whole, "n_jobs", None) in (None, 1)
    if kind not in _WHOLE | _COPYING or not hidden or not plain or not is_table(X):
        return PASS
    copy, size = DisplayPlaceholder(), context.full_bytes(X) * (kind in _COPYING)
    context.ledger.add_unseen(ByteRange(size / 2, 0, size), copy)
    one_target = np.asarray(y)[:, 0] if len(shape_of(y) or ()) == 2 else y
    listed = [member for _, member in getattr(whole, "estimators", [])]
    for member in listed or [getattr(whole, "regressor", None) or whole.estimator]:
        if member != "drop":
            context.call(call.site, clone(member).fit, X, one_target)
    del copy
    context.measure(
        call, SizeOverride(lambda: _small_fit(whole, X, y), working=ByteRange(), ratio=1)
    )
    result = context.call(call.site, whole.transform, X) if call.name == "fit_transform" else whole
    return as_one_call(call, context, result)


def _small_fit(whole: Any, X: Any, y: Any) -> Any:
    for part in parts_of(whole):
        if library_of(part) in _BOOSTERS:
            part.set_params(n_estimators=tiny_fits.ROUNDS, n_jobs=1, max_depth=2)
    step = getattr(whole, "step", None)
    with cut_short(whole):
        if step is not None:  # An elimination needn't go one feature at a time.
            whole.step = 0.5
        return whole.fit(some_rows(X, _FITTED_ROWS), some_rows(y, _FITTED_ROWS))


RULES: Rules = [("sklearn", "fit fit_transform", _wrapper)]
