"""Takes pipelines and column transformers apart, so that the rules see each of their steps."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from memguard.libraries.sklearn import compat
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.findings import ByteRange
from memguard.values import lazy_pandas as pd
from memguard.values.tables import is_sparse, take_rows

APPLYING = "transform predict predict_proba predict_log_proba decision_function score"
_HEAD_ROWS = 8


def as_one_call(call: Call, context: RunContext, result: Any) -> Any:
    """Record a call that was taken apart as one observation.

    The fixes go by what the cell's text calls, not by the steps that it came to.
    """
    context.log.forget_observation(call)
    context.log.observe(call, result)
    return result


def _composite(call: Call, context: RunContext) -> Any:
    kind, X = type(call.receiver).__name__, call.first_argument()
    if kind not in ("Pipeline", "ColumnTransformer") or not context.scaled_shapes.of(X):
        return PASS
    if kind == "Pipeline":
        return as_one_call(call, context, _through_steps(call, context))
    weighted = call.receiver.transformer_weights
    if weighted or not isinstance(X, pd.DataFrame | np.ndarray):
        return PASS
    return as_one_call(call, context, _by_columns(call, context))


def _fitted_and_applied(
    call: Call, context: RunContext, step: Any, X: Any, y: Any, **options: Any
) -> Any:
    if not call.name.startswith("fit"):
        return context.call(call.site, step.transform, X)
    if hasattr(step, "fit_transform"):
        return context.call(call.site, step.fit_transform, X, y, **options)
    context.call(call.site, step.fit, X, y, **options)
    return context.call(call.site, step.transform, X)


def _through_steps(call: Call, context: RunContext) -> Any:
    X, y = call.first_argument(), call.optional_argument("y")

    def options_of(name: str) -> dict[str, Any]:
        own = (key for key in call.kwargs if key.startswith(f"{name}__"))
        return {key.partition("__")[2]: call.kwargs[key] for key in own}

    *earlier, (name, last) = call.receiver.steps
    for label, step in earlier:
        if step not in (None, "passthrough"):
            X = _fitted_and_applied(call, context, step, X, y, **options_of(label))
    if last in (None, "passthrough"):
        return call.receiver if call.name == "fit" else X
    if call.name in ("fit_transform", "transform"):
        return _fitted_and_applied(call, context, last, X, y, **options_of(name))
    labels = (y,) if call.name.startswith(("fit", "score")) else ()
    result = context.call(call.site, getattr(last, call.name), X, *labels, **options_of(name))
    return call.receiver if call.name == "fit" else result


def _by_columns(call: Call, context: RunContext) -> Any:
    whole, X, y = call.receiver, call.first_argument(), call.optional_argument("y")
    as_frame = compat.gives_frames(whole)
    if call.name != "transform":
        context.measure(
            call,
            SizeOverride(
                lambda: _resolve_columns(whole, X, as_frame), working=ByteRange(), ratio=1
            ),
        )
    parts = []
    for _, step, columns in whole.transformers_:
        if step != "drop" and (np.isscalar(columns) or isinstance(columns, slice) or len(columns)):
            chosen = context.call(call.site, compat.indexer(), X, columns, axis=1)
            parts.append(_fitted_and_applied(call, context, step, chosen, y))
            del chosen
    if call.name != "transform":
        shapes = [shape for part in parts if (shape := context.scaled_shapes.of(part))]
        cells = sum(np.prod(shape.full) for shape in shapes)
        density = sum(shape.full_cells for shape in shapes) / max(cells, 1)
        whole.sparse_output_ = any(map(is_sparse, parts)) and density < whole.sparse_threshold
    result = _side_by_side(call, context, parts, as_frame=as_frame)
    if as_frame:
        result.columns = whole.get_feature_names_out()
    return whole if call.name == "fit" else result


def _resolve_columns(whole: Any, X: Any, as_frame: bool) -> None:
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


def _side_by_side(call: Call, context: RunContext, parts: list[Any], *, as_frame: bool) -> Any:
    if call.receiver.sparse_output_:
        sparse = sys.modules["scipy.sparse"]
        blocks = [
            part if is_sparse(part) else context.call(call.site, np.asarray, part) for part in parts
        ]
        joined = context.call(call.site, sparse.hstack, blocks)
        return context.call(call.site, joined.tocsr)
    dense = [context.call(call.site, part.toarray) if is_sparse(part) else part for part in parts]
    if as_frame:
        return context.call(call.site, pd.concat, dense, axis=1)
    return context.call(call.site, np.hstack, dense)


RULES: Rules = [("sklearn", f"fit fit_transform fit_predict {APPLYING}", _composite)]
