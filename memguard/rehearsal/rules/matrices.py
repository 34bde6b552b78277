"""Matrices of all pairs of rows, and sparse ones that fill up."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from memguard.rehearsal.anatomy import is_sparse, is_table
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count, rough_count


def _all_pairs(call: Call, stage: Stage) -> Any:
    first = call.args[0]
    second = call.args[1] if len(call.args) > 1 and is_table(call.args[1]) else call.kwargs.get("Y")
    rows = stage.extents.rows_of(first), stage.extents.rows_of(first if second is None else second)
    cause = f"every row is compared with every row: {count(rows[0])} x {count(rows[1])} pairs"
    if call.name == "pdist":
        return Ruling(shape=(rows[0] * (rows[0] - 1) / 2,), cause=cause, by_result=True)
    call = replace(
        call, kwargs={name: value for name, value in call.kwargs.items() if name != "n_jobs"}
    )
    return Ruling(call.run, rows, cause=cause, by_result=True, facts={"pairs": True})


def _square_form(call: Call, stage: Stage) -> Any:
    extent = stage.extents.of(call.args[0])
    if extent is None or not extent.scaled:
        return PASS
    if len(extent.full) == 2:
        return Ruling(shape=(extent.full[0] * (extent.full[0] - 1) / 2,))
    side = (1 + math.sqrt(1 + 8 * extent.full[0])) / 2
    return Ruling(shape=(side, side))


def _sparse_product(call: Call, stage: Stage) -> Any:
    """It fills up as the inner axis grows, with at most an entry for each pair that meets."""
    left, right = list(call.operands())[:2]
    first, second = stage.extents.of(left), stage.extents.of(right)
    if not (is_sparse(left) and is_sparse(right) and first and second):
        return PASS
    # For scipy's arrays, unlike its matrices, `*` goes element by element.
    by_element = call.name == "__mul__" and not hasattr(left, "getH")
    if by_element or not (first.scaled or second.scaled):
        return PASS
    stored = max(stage.meter.unhooked(call.run).nnz, 1)
    inner = first.full[1] / max(first.sample[1], 1)
    filled = 1 - (1 - stored / max(first.sample[0] * second.sample[1], 1)) ** inner
    shape = first.full[0], second.full[1]
    full_entries = (extent.ratio * part.nnz for extent, part in ((first, left), (second, right)))
    pairs = math.prod(full_entries) / max(first.full[1], 1) * _skew(left, right)
    entries = min(filled * math.prod(shape), pairs)
    return Ruling(
        shape=shape,
        ratio=entries / stored,
        # Where a few columns have most of the entries, later rows mostly add to the same cells.
        doubt=1.1 if inner == 1 else 2,
        cause=f"the product has about {rough_count(entries)} entries",
    )


def _skew(left: Any, right: Any) -> float:
    """How many times more pairs meet than if the entries were spread evenly."""
    inner = left.shape[1]
    if min(left.nnz, right.nnz) < inner:
        return 1
    meeting = np.diff(left.tocsc().indptr).astype(float) @ np.diff(right.tocsr().indptr)
    return float(meeting * inner / left.nnz / right.nnz)


def _transpose(call: Call, stage: Stage) -> Any:
    extent = stage.extents.of(call.receiver) if is_sparse(call.receiver) else None
    if extent is None or not extent.scaled or (call.name == "__getattr__" and call.args[1] != "T"):
        return PASS
    return Ruling(shape=extent.full[::-1], ratio=extent.ratio)


def _diagonal(call: Call, stage: Stage) -> Any:
    """Its entries grow with its side, and not with its area."""
    ratio = max((extent.row_ratio for extent in stage.meter.extents_of(call)), default=1)
    return Ruling(ratio=ratio) if ratio > 1 and "sparse" in call.module else PASS


def _densify(call: Call, stage: Stage) -> Any:
    extent = stage.extents.of(call.receiver) if is_sparse(call.receiver) else None
    if extent is None:
        return PASS
    cause = (
        f"stores every zero of a sparse {count(extent.full[0])} x {count(extent.full[-1])} matrix"
    )
    # The array starts as untouched zeros, so with few entries, some of its pages stay free.
    return Ruling(
        shape=extent.full, cause=cause, by_result=True, facts={"stored": round(extent.full_cells)}
    )


_PAIRWISE = (
    "cosine_similarity cosine_distances euclidean_distances manhattan_distances pairwise_distances "
    "pairwise_kernels linear_kernel rbf_kernel haversine_distances cdist pdist distance_matrix"
)
RULES: Rules = [
    ("sklearn scipy", _PAIRWISE, _all_pairs),
    ("scipy", "squareform", _square_form),
    ("scipy", "__matmul__ __mul__ dot", _sparse_product),
    ("scipy", "__getattr__ transpose", _transpose),
    ("scipy", "diags diags_array spdiags eye eye_array identity", _diagonal),
    ("scipy", "toarray todense", _densify),
]
