"""One module a rewrite. Each takes the cell's script and yields what it proposes.

An adapter's ``rewrites`` module may have the same two lists.
"""

from __future__ import annotations

from memguard.fixes.proposal import Ranked
from memguard.fixes.rewrites import (
    allocate_once,
    apply_in_parts,
    before_training,
    byte_images,
    categories,
    chunked,
    copied_slice,
    downcast,
    fewer_columns,
    flattened_files,
    float32,
    floored_time,
    free_first,
    lean_reads,
    many_reads,
    mistakes,
    narrow_first,
    neighbours,
    null_keys,
    observed,
    one_hot,
    pool_tasks,
    sampled,
    shared_categories,
    sparse_crosstab,
    spill_unused,
    streamed_fit,
    thin_svd,
    windows,
)

# Rewrites that can keep the result.
SAME_RESULT = (
    Ranked(10, many_reads.propose),
    Ranked(20, lean_reads.propose),
    Ranked(30, fewer_columns.propose),
    Ranked(40, floored_time.propose),
    Ranked(50, copied_slice.propose),
    Ranked(60, allocate_once.propose),
    Ranked(110, apply_in_parts.propose),
    Ranked(120, pool_tasks.inherited_data),
    Ranked(130, pool_tasks.threads),
    Ranked(140, pool_tasks.fewer_workers),
    Ranked(160, chunked.propose),
    Ranked(300, spill_unused.propose),
)
# Rewrites that change it, or lose a variable if the cell fails.
# The last is tried only if nothing else fits.
OTHER_RESULT = (
    Ranked(10, free_first.propose),
    Ranked(20, mistakes.matching_shapes, mends_a_mistake=True),
    Ranked(21, null_keys.propose, mends_a_mistake=True),
    Ranked(30, mistakes.unique_keys, mends_a_mistake=True),
    Ranked(40, one_hot.without_ids, mends_a_mistake=True),
    Ranked(50, observed.propose),
    Ranked(51, shared_categories.for_merge),
    Ranked(52, shared_categories.for_concat),
    Ranked(55, windows.propose),
    Ranked(56, thin_svd.propose),
    Ranked(57, flattened_files.propose),
    Ranked(70, one_hot.sparse),
    Ranked(71, sparse_crosstab.propose),
    Ranked(80, float32.propose),
    Ranked(85, byte_images.propose),
    Ranked(90, neighbours.propose),
    Ranked(100, streamed_fit.propose),
    Ranked(150, before_training.free_sources),
    Ranked(180, downcast.propose),
    Ranked(190, narrow_first.propose),
    Ranked(200, categories.propose),
    Ranked(220, sampled.propose),
)
