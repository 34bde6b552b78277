"""One module a rewrite. Each takes the cell's script and yields what it proposes."""

from __future__ import annotations

from memguard.fixes.proposal import Rewrite
from memguard.fixes.rewrites import (
    allocate_once,
    categories,
    chunked,
    copied_slice,
    downcast,
    fewer_columns,
    float32,
    floored_time,
    free_first,
    lean_reads,
    many_reads,
    mistakes,
    neighbours,
    observed,
    one_hot,
    sampled,
    shrunk,
    stay_sparse,
)

# Rewrites that can keep the result, in order of preference.
KEEPING: tuple[Rewrite, ...] = (
    many_reads.propose,
    lean_reads.propose,
    fewer_columns.propose,
    floored_time.propose,
    copied_slice.propose,
    allocate_once.propose,
    free_first.propose,
    chunked.propose,
)
# Rewrites that always change it. The last is tried only if nothing else fits.
CHANGING: tuple[Rewrite, ...] = (
    mistakes.matching_shapes,
    mistakes.unique_keys,
    one_hot.without_ids,
    observed.propose,
    stay_sparse.propose,
    one_hot.sparse,
    float32.propose,
    neighbours.propose,
    downcast.propose,
    shrunk.propose,
    categories.propose,
    sampled.propose,
)
