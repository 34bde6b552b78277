"""Matrices of all pairs of rows, and sparse ones that fill up."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from memguard.rehearsal.anatomy import is_sparse, is_table
from memguard.rehearsal.calls import PASS, Call, Rules, Ruling
from memguard.rehearsal.stage import Stage
from memguard.rehearsal.words import count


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
    """It fills up as the inner axis grows, but is never more than full."""
    left, right = list(call.operands())[:2]
    first, second = stage.extents.of(left), stage.extents.of(right)
    if not (is_sparse(left) and is_sparse(right) and first and second):
        return PASS
    if not (first.scaled or second.scaled) or (
        call.name == "__mul__" and not hasattr(left, "getH")
    ):
        return PASS
    product = stage.meter.unhooked(call.run)
    stored, cells = max(product.nnz, 1), max(math.prod(product.shape), 1)
    del product
    inner = first.full[1] / max(first.sample[1], 1)
    filled = 1 - (1 - stored / cells) ** inner
    shape = first.full[0], second.full[1]
    # Where a few columns have most of the entries, later rows mostly add to the same cells.
    doubt = 1.1 if inner == 1 else 2
    ratio = filled * math.prod(shape) / stored
    return Ruling(
        shape=shape, ratio=ratio, doubt=doubt, cause=f"{filled:.0%} of the product is filled"
    )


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
    ("scipy", "toarray todense", _densify),
]
