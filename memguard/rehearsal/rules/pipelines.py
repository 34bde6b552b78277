"""Pipelines and column transformers, taken apart so that the rules see each of their steps."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from memguard.rehearsal import pandas_on_demand as pd
from memguard.rehearsal.anatomy import is_sparse, take_rows
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.findings import Amount
from memguard.rehearsal.stage import Stage

APPLYING = "transform predict predict_proba predict_log_proba decision_function score"
_HEAD_ROWS = 8


def as_one_call(call: Call, stage: Stage, result: Any) -> Any:
    """The fixes go by what the cell's text calls, not by the steps that it came to."""
    stage.log.forget_sighting(call)
    stage.log.sight(call, result, {})
    return result


def _composite(call: Call, stage: Stage) -> Any:
    kind, X = type(call.receiver).__name__, call.argument(0, "X")
    if kind not in ("Pipeline", "ColumnTransformer") or not stage.extents.of(X):
        return PASS
    if kind == "Pipeline":
        return as_one_call(call, stage, _through_steps(call, stage))
    weighted = call.receiver.transformer_weights
    if weighted or not isinstance(X, pd.DataFrame | np.ndarray):
        return PASS
    return as_one_call(call, stage, _by_columns(call, stage))


def _fitted_and_applied(call: Call, stage: Stage, step: Any, X: Any, y: Any, **options: Any) -> Any:
    if not call.name.startswith("fit"):
        return stage.call(call.site, step.transform, X)
    if hasattr(step, "fit_transform"):
        return stage.call(call.site, step.fit_transform, X, y, **options)
    stage.call(call.site, step.fit, X, y, **options)
    return stage.call(call.site, step.transform, X)


def _through_steps(call: Call, stage: Stage) -> Any:
    X, y = call.argument(0, "X"), call.argument(1, "y")

    def options_of(name: str) -> dict[str, Any]:
        own = (key for key in call.kwargs if key.startswith(f"{name}__"))
        return {key.partition("__")[2]: call.kwargs[key] for key in own}

    *earlier, (name, last) = call.receiver.steps
    for label, step in earlier:
        if step not in (None, "passthrough"):
            X = _fitted_and_applied(call, stage, step, X, y, **options_of(label))
    if last in (None, "passthrough"):
        return call.receiver if call.name == "fit" else X
    if call.name in ("fit_transform", "transform"):
        return _fitted_and_applied(call, stage, last, X, y, **options_of(name))
    labels = (y,) if call.name.startswith(("fit", "score")) else ()
    result = stage.call(call.site, getattr(last, call.name), X, *labels, **options_of(name))
    return call.receiver if call.name == "fit" else result


def _by_columns(call: Call, stage: Stage) -> Any:
    from sklearn.utils import _safe_indexing

    whole, X, y = call.receiver, call.argument(0, "X"), call.argument(1, "y")
    setting = getattr(whole, "_sklearn_output_config", {}).get("transform")
    as_frame = (setting or sys.modules["sklearn"].get_config()["transform_output"]) == "pandas"
    if call.name != "transform":
        stage.measure(call, Ruling(lambda: _settle(whole, X, as_frame), working=Amount(), ratio=1))
    parts = []
    for _, step, columns in whole.transformers_:
        if step != "drop" and (np.isscalar(columns) or isinstance(columns, slice) or len(columns)):
            chosen = stage.call(call.site, _safe_indexing, X, columns, axis=1)
            parts.append(_fitted_and_applied(call, stage, step, chosen, y))
            del chosen
    if call.name != "transform":
        extents = [extent for part in parts if (extent := stage.extents.of(part))]
        density = sum(e.full_cells for e in extents) / max(sum(np.prod(e.full) for e in extents), 1)
        whole.sparse_output_ = any(map(is_sparse, parts)) and density < whole.sparse_threshold
    result = _side_by_side(call, stage, parts, as_frame=as_frame)
    if as_frame:
        result.columns = whole.get_feature_names_out()
    return whole if call.name == "fit" else result


def _settle(whole: Any, X: Any, as_frame: bool) -> None:
    """Have scikit-learn resolve the columns with every step dropped, then put fresh steps in."""
    from sklearn.base import clone
    from sklearn.preprocessing import FunctionTransformer

    given = whole.transformers, whole.remainder
    steps = {name: step for name, step, _ in whole.transformers} | {"remainder": whole.remainder}
    whole.transformers = [(name, "drop", columns) for name, _, columns in whole.transformers]
    whole.remainder = "drop"
    try:
        whole.fit(take_rows(X, np.arange(min(len(X), _HEAD_ROWS))))
    finally:
        whole.transformers, whole.remainder = given

    def fresh(step: Any) -> Any:
        if step != "passthrough":
            return step if step == "drop" else clone(step)
        same = FunctionTransformer(check_inverse=False, feature_names_out="one-to-one")
        return same.set_output(transform="pandas" if as_frame else "default")

    whole.transformers_ = [(n, fresh(steps[n]), columns) for n, _, columns in whole.transformers_]


def _side_by_side(call: Call, stage: Stage, parts: list[Any], *, as_frame: bool) -> Any:
    if call.receiver.sparse_output_:
        sparse = sys.modules["scipy.sparse"]
        blocks = [
            part if is_sparse(part) else stage.call(call.site, np.asarray, part) for part in parts
        ]
        joined = stage.call(call.site, sparse.hstack, blocks)
        return stage.call(call.site, joined.tocsr)
    dense = [stage.call(call.site, part.toarray) if is_sparse(part) else part for part in parts]
    if as_frame:
        return stage.call(call.site, pd.concat, dense, axis=1)
    return stage.call(call.site, np.hstack, dense)


RULES: Rules = [("sklearn", f"fit fit_transform fit_predict {APPLYING}", _composite)]
