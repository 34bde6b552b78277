"""Sizes matrices of all pairs of rows, and the steps that fill a sparse matrix."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.libraries.scipy import constructors
from memguard.rehearsal.context import RunContext
from memguard.rehearsal.model.calls import PASS, Call, Rules, SizeOverride
from memguard.rehearsal.model.details import AllPairs, MadeDense
from memguard.rehearsal.model.rule_sets import RuleSet, WorkerCosts
from memguard.values.tables import is_sparse, shape_of
from memguard.words import count, rough_count

_IMPORT_BYTES = 20e6


def _all_pairs(call: Call, context: RunContext) -> Any:
    first, second = call.first_argument(), call.optional_argument(("Y", "XB", "y"))
    second = second if shape_of(second) and not isinstance(second, str) else None
    rows = (
        context.scaled_shapes.rows_of(first),
        context.scaled_shapes.rows_of(first if second is None else second),
    )
    cause = f"every row is compared with every row: {count(rows[0])} x {count(rows[1])} pairs"
    if call.name == "pdist":
        return SizeOverride(shape=(rows[0] * (rows[0] - 1) / 2,), cause=cause, by_result=True)
    call = replace(
        call, kwargs={name: value for name, value in call.kwargs.items() if name != "n_jobs"}
    )
    return SizeOverride(call.run, rows, cause=cause, by_result=True, details=[AllPairs()])


def _square_form(call: Call, context: RunContext) -> Any:
    scaled_shape = context.scaled_shapes.of(call.argument("X"))
    if scaled_shape is None or not scaled_shape.scaled:
        return PASS
    if len(scaled_shape.full) == 2:
        return SizeOverride(shape=(scaled_shape.full[0] * (scaled_shape.full[0] - 1) / 2,))
    side = (1 + math.sqrt(1 + 8 * scaled_shape.full[0])) / 2
    return SizeOverride(shape=(side, side))


def _sparse_product(call: Call, context: RunContext) -> Any:
    """Size a product of sparse matrices.

    It fills up as the inner axis grows, with at most an entry for each pair that meets.
    """
    left, right = list(call.operands())[:2]
    first, second = context.scaled_shapes.of(left), context.scaled_shapes.of(right)
    if not (is_sparse(left) and is_sparse(right) and first and second):
        return PASS
    # For scipy's arrays, unlike its matrices, `*` goes element by element.
    by_element = call.name == "__mul__" and not hasattr(left, "getH")
    if by_element or not (first.scaled or second.scaled):
        return PASS
    stored = max(context.meter.unhooked(call.run).nnz, 1)
    inner = first.full[1] / max(first.sample[1], 1)
    filled = 1 - (1 - stored / max(first.sample[0] * second.sample[1], 1)) ** inner
    shape = first.full[0], second.full[1]
    full_entries = (
        scaled_shape.ratio * part.nnz for scaled_shape, part in ((first, left), (second, right))
    )
    pairs = math.prod(full_entries) / max(first.full[1], 1) * _skew(left, right)
    entries = min(filled * math.prod(shape), pairs)
    return SizeOverride(
        shape=shape,
        ratio=entries / stored,
        # Where a few columns have most of the entries, later rows mostly add to the same cells.
        error_factor=1.1 if inner == 1 else 2,
        cause=f"the product has about {rough_count(entries)} entries",
    )


def _skew(left: Any, right: Any) -> float:
    """How many times more pairs meet than if the entries were spread evenly."""
    inner = left.shape[1]
    if min(left.nnz, right.nnz) < inner:
        return 1
    meeting = np.diff(left.tocsc().indptr).astype(float) @ np.diff(right.tocsr().indptr)
    return float(meeting * inner / left.nnz / right.nnz)


def _transpose(call: Call, context: RunContext) -> Any:
    scaled_shape = context.scaled_shapes.of(call.receiver) if is_sparse(call.receiver) else None
    if (
        scaled_shape is None
        or not scaled_shape.scaled
        or (call.name == "__getattr__" and call.args[1] != "T")
    ):
        return PASS
    return SizeOverride(shape=scaled_shape.full[::-1], ratio=scaled_shape.ratio)


def _diagonal(call: Call, context: RunContext) -> Any:
    """Size a sparse diagonal matrix. Its entries grow with its side, and not with its area."""
    ratio = max(
        (scaled_shape.row_ratio for scaled_shape in context.meter.scaled_shapes_of(call)), default=1
    )
    return SizeOverride(ratio=ratio) if ratio > 1 and "sparse" in call.module else PASS


def _densify(call: Call, context: RunContext) -> Any:
    scaled_shape = context.scaled_shapes.of(call.receiver) if is_sparse(call.receiver) else None
    if scaled_shape is None:
        return PASS
    full = scaled_shape.full
    cause = f"stores every zero of a sparse {count(full[0])} x {count(full[-1])} matrix"
    # The array starts as untouched zeros, so with few entries, some of its pages stay free.
    return SizeOverride(shape=full, cause=cause, by_result=True, details=[MadeDense()])


_PAIRWISE = (
    "cosine_similarity cosine_distances euclidean_distances manhattan_distances pairwise_distances "
    "pairwise_kernels linear_kernel rbf_kernel haversine_distances cdist pdist distance_matrix"
)
RULES: Rules = [
    *constructors.RULES,
    ("sklearn scipy", _PAIRWISE, _all_pairs),
    ("scipy", "squareform", _square_form),
    ("scipy", "__matmul__ __mul__ dot", _sparse_product),
    ("scipy", "__getattr__ transpose", _transpose),
    ("scipy", "diags diags_array spdiags eye eye_array identity", _diagonal),
    ("scipy", "toarray todense", _densify),
]
RULE_SET = RuleSet(RULES, in_workers=WorkerCosts("scipy", _IMPORT_BYTES))
